"""A convolution through PyTorch, with cuDNN in benchmark mode."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from autotune.errors import InputError
from autotune.fusion.torch_walk import walk
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime.operands import View
from autotune.tuning.baselines.arguments import Arguments, Route
from autotune.tuning.baselines.pytorch import as_tensor, on_stream


def cudnn_route(problem: Conv, sets: Sequence[Arguments]) -> Route:
    """`a` and `b` are the direction's two arrays in PyTorch's shapes, and `block_scales` the input's scale and bias."""
    if problem.element_bytes == 1:
        raise InputError(f"PyTorch has no {problem.dtype} convolution")
    wrapped = {each.a.pointer: _tensors(each) for each in sets}

    def route(arguments: Arguments, stream: int) -> object:
        flags = {"enabled": True, "benchmark": True, "allow_tf32": problem.precision == "tf32"}
        with on_stream(stream, arguments.a.device), torch.backends.cudnn.flags(**flags):
            return convolved(problem, *wrapped[arguments.a.pointer])

    return route


def _tensors(arguments: Arguments) -> tuple[list[torch.Tensor], list[torch.Tensor | float]]:
    arrays = [as_tensor(view) for view in (arguments.a, arguments.b, arguments.out, *(arguments.block_scales or ()))]
    return arrays, [as_tensor(each) if isinstance(each, View) else each for each in arguments.operands.values()]


def convolved(problem: Conv, arrays: Sequence[torch.Tensor], operands: Sequence[torch.Tensor | float]) -> object:
    first, second, out, *activation = arrays
    rank, padding = len(problem.size), problem.padding
    if activation:
        scale, bias = (each.to(first.dtype).view(-1, *[1] * rank) for each in activation)
        first = torch.addcmul(bias, first, scale).relu_()
    if problem.padding_end:
        if isinstance(problem, ConvDgrad):
            raise InputError("PyTorch has no data gradient with uneven padding")
        sides = [side for pair in zip(padding[::-1], problem.padding_end[::-1], strict=True) for side in pair]
        first, padding = F.pad(first, sides), (0,) * rank
    settings = problem.stride, padding, problem.dilation, False, (0,) * rank, problem.groups
    if isinstance(problem, ConvDgrad):  # `out` only lends its shape and layout
        result = torch.ops.aten.convolution_backward(
            second, out.to(first.dtype), first, None, *settings, (True, False, False)
        )[0]
    elif isinstance(problem, ConvWgrad):
        result = torch.ops.aten.convolution_backward(
            second, first, out.to(first.dtype), None, *settings, (False, True, False)
        )[1]
    else:
        result = torch.convolution(first, second, None, *settings)
    if not problem.epilogue:
        return result
    tree, columns = problem.tree, result.shape[1] >> problem.tree.gated
    flat = [
        value
        if not isinstance(value, torch.Tensor) or "m" not in index
        else value.reshape(-1, 1)
        if index == "m"
        else value.movedim(1, -1).reshape(-1, columns)
        for (_, index, _), value in zip(tree.operands, operands, strict=True)
    ]
    return walk(
        tree,
        result.movedim(1, -1).reshape(-1, result.shape[1]),
        flat,
        [problem.output_dtype(each) for each in tree.outputs],
    )
