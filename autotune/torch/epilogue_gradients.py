"""From the gradients of an epilogue's outputs to those of its sum and its operands."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from autotune.dtypes import dtype_name, sum_dtype
from autotune.errors import InputError
from autotune.fusion import parse
from autotune.fusion.torch_walk import walk
from autotune.fusion.tree import Operand, Tree
from autotune.runtime.conv_tensors import image_axes_to_add
from autotune.runtime.describe_epilogue import axes_to_add
from autotune.torch.call import Call, Values
from autotune.torch.convolutions import sum_shape
from autotune.torch.products import extents_of

DIFFERENTIABLE = ("bf16", "fp16", "fp32", "fp64")
Gradients = tuple[Tensor, list[Tensor | None]]  # of the sum, and of each operand
Shaper = Callable[[str, Tensor], Tensor]  # views an indexed operand so that it broadcasts against the sum


def check_differentiable(call: Call, factor: Tensor) -> None:
    tree = parse(call.epilogue)
    casts = [str(node.value) for node in tree.nodes if node.op == "cast"]
    results = [output.dtype or call.out_dtype for output in tree.outputs]
    for name in (dtype_name(factor.dtype), *casts, *results):
        if name not in (*DIFFERENTIABLE, "bool", None):  # a mask is a step, whose slope really is 0
            raise InputError(
                f"a tensor needs a gradient, but there is none through {name}; "
                "detach it, use torch.no_grad(), or call from your own torch.autograd.Function"
            )


def only_adds(tree: Tree) -> bool:
    """Whether the one output is the sum plus operands, each once. Then no value is needed for any gradient."""
    uses = [arg for node in tree.nodes for arg in node.args]
    plain = len(tree.outputs) == 1 and tree.outputs[0].is_matrix and tree.outputs[0].dtype != "bool"
    return plain and len(uses) == len(set(uses)) and all(node.op in ("acc", "operand", "add") for node in tree.nodes)


@lru_cache(maxsize=1024)
def keeping_the_sum(epilogue: str, factor_dtype: torch.dtype) -> str:
    """With the unrounded sum, or its halves, as further outputs. Unchanged if none is needed or there is no room."""
    tree, wide = parse(epilogue), sum_dtype(dtype_name(factor_dtype))
    extra = "".join(f", {wide}({part})" for part in (("gate", "up") if tree.gated else ("acc",)))
    try:
        return epilogue if only_adds(tree) else parse(tree.text + extra).text
    except InputError:
        return epilogue


def through_product(call: Call, values: Values, total: Tensor | None, dys: Values, wanted: Sequence[bool]) -> Gradients:
    _, rows, _, groups = extents = extents_of(call, values)
    row_groups = live_rows = None
    if groups:  # rows past the last offset belong to no group, and are 0 whatever the operands are
        row_groups = torch.bucketize(torch.arange(rows, device=values[2].device), values[2], right=True)
        live_rows, row_groups = row_groups[:, None] < groups, row_groups.clamp(max=groups - 1)

    def shaped(index: str, x: Tensor) -> Tensor:
        for axis in axes_to_add(index, x.shape, extents):
            x = x.unsqueeze(axis)
        return x.expand(groups, 1, -1)[row_groups, 0] if "g" in index and groups else x

    return _through(call, total, values[len(values) - len(wanted) :], wanted, dys, shaped, live_rows)


def through_conv(call: Call, values: Values, total: Tensor | None, dys: Values, wanted: Sequence[bool]) -> Gradients:
    (outer, _, *sizes), operands = sum_shape(call, values), values[2:]

    def aligned(index: str, x: Tensor) -> Tensor:
        for axis in image_axes_to_add(index, x.dim(), len(sizes)):
            x = x.unsqueeze(axis)
        return x

    def by_pixel(x: Tensor) -> Tensor:
        x = x[(None,) * (len(sizes) + 2 - x.dim())]
        return x.expand(outer, -1, *sizes).movedim(1, -1).flatten(0, -2)

    if total is None:
        return _through(call, None, operands, wanted, dys, aligned)
    dys = [
        dy if dy is None or "m" in output.over else dy.flatten() if output.over else by_pixel(dy)
        for dy, output in zip(dys, parse(call.epilogue).outputs, strict=True)
    ]
    slope, others = _through(call, by_pixel(total), operands, wanted, dys, lambda *each: by_pixel(aligned(*each)))
    return slope.unflatten(0, (outer, *sizes)).movedim(-1, 1), others


def _through(
    call: Call,
    total: Tensor | None,
    operands: Values,
    wanted: Sequence[bool],
    dys: Values,
    shaped: Shaper,
    live_rows: Tensor | None = None,
) -> Gradients:
    """The gradients of the sum and of the wanted operands. `total`, the sum, is None for a tree that only adds."""
    tree, twice = parse(call.epilogue), torch.is_grad_enabled()

    def leaf(x: Tensor) -> Tensor:
        """An alias, since an operand may also be a factor, and that path is not the epilogue's."""
        return x.view_as(x) if twice and x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        leaves = [leaf(x) if want else x for x, want in zip(operands, wanted, strict=True)]
        views: list[Any] = [
            shaped(operand.index, x) if operand.index else x.reshape(()) if isinstance(x, Tensor) else float(x)
            for operand, x in zip(tree.operands, leaves, strict=True)
        ]
        if live_rows is not None:  # also keeps a NaN slope in the other rows from an operand's gradient
            views = [x.where(live_rows, x.detach()) if want else x for x, want in zip(views, wanted, strict=True)]
        asked = [x for x, want in zip(leaves, wanted, strict=True) if want]
        if total is None:
            outputs: list[Any] = [x for x, want in zip(views, wanted, strict=True) if want]
            pairs = [(x, _summed_like(dys[0], x)) for x in outputs]
        else:
            asked.append(total := leaf(total))
            wide = [_widened(operand, x, views, total) for operand, x in zip(tree.operands, views, strict=True)]
            outputs = list(walk(tree, total, wide, [dtype_name(total.dtype)] * len(dys), live_rows))
            pairs = [(y, dy) for y, dy in zip(outputs, dys, strict=True) if dy is not None and y.requires_grad]
        found = [None] * len(asked)
        if pairs:
            ys, slopes = zip(*pairs, strict=True)
            found = list(torch.autograd.grad(ys, asked, slopes, create_graph=twice, allow_unused=True))
    gradients = iter(torch.zeros_like(x) if each is None else each for x, each in zip(asked, found, strict=True))
    of_operands = [next(gradients) if want else None for want in wanted]
    return next(gradients, dys[0]), of_operands


def _summed_like(dy: Tensor, x: Tensor) -> Tensor:
    """In the wider of the two types, without a widened copy of dy."""
    axes = [axis for axis in range(-dy.dim(), 0) if axis < -x.dim() or x.shape[axis] != dy.shape[axis]]
    return dy.sum(axes, dtype=torch.promote_types(dy.dtype, x.dtype)).reshape(x.shape) if axes else dy


def _widened(operand: Operand, x: Any, views: Values, total: Tensor) -> Any:
    if not isinstance(x, Tensor):
        return x
    x = x.to(total.dtype)
    for guard in operand.guards:  # the kernel did not read what a zero multiplies
        x = x.masked_fill(~x.isfinite() & (views[guard] == 0), 0)
    return x
