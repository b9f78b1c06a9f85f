"""The three directions of a convolution. Each one's gradients are the other two."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autotune.arithmetic import ceil_div
from autotune.fusion import parse
from autotune.fusion.tree import Output
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime.describe_conv import ACTIVATION, NAMES, describe_conv
from autotune.torch.call import Call, Operation, Step, Values

KINDS: dict[str, type[Conv]] = {"conv": Conv, "conv_dgrad": ConvDgrad, "conv_wgrad": ConvWgrad}
_GIVES = {"conv": "dy", "conv_dgrad": "x", "conv_wgrad": "w"}  # the array whose shape the result has
_GIVEN_BY = {name: operation for operation, name in _GIVES.items()}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _any_channels_last(tensors: Values) -> bool:
    return any(each.stride(1) == 1 and each.stride(-1) != 1 for each in tensors)


def in_format_of(image: Tensor, *others: Tensor) -> Tensor:
    """As PyTorch lays out an image for cuDNN: channels-last if one of the others is."""
    last = _any_channels_last(others)
    return image.contiguous(memory_format=_CHANNELS_LAST.get(image.dim() * last, torch.contiguous_format))


def _out_sizes(call: Call, x: Tensor, w: Tensor) -> Iterator[int]:
    rank = x.dim() - 2
    by_axis = [(each if isinstance(each, tuple) else (each,)) * rank for each in call.geometry[:3]]
    for size, taps, stride, padding, dilation in zip(x.shape[2:], w.shape[2:], *by_axis, strict=False):
        span = (taps - 1) * dilation
        added = sum(padding) if isinstance(padding, tuple) else {"same": span, "valid": 0}.get(padding, 2 * padding)
        yield (size + added - span - 1) // stride + 1


def sum_shape(call: Call, values: Values) -> tuple[int, ...]:
    return call.shape or (values[0].shape[0], values[1].shape[0], *_out_sizes(call, *values[:2]))


def _result(call: Call, values: Values, output: Output) -> tuple[tuple[int, ...], bool]:
    outer, channels, *sizes = sum_shape(call, values)
    channels = ceil_div(channels // (1 + parse(call.epilogue).gated), output.block)
    shapes = {"": (outer, channels, *sizes), "m": (channels,), "n": (outer, *sizes), "mn": ()}
    image = values[call.operation == "conv_dgrad"]
    return shapes[output.over], not output.reduce and bool(image.stride(1) == 1)


def _gradient(call: Call, values: Values, dy: Tensor, position: int) -> Step:
    names = NAMES[KINDS[call.operation]]
    arrays: dict[str, Any] = dict(zip(names, values, strict=True))
    arrays[_GIVES[call.operation]] = in_format_of(dy, values[0]) if call.operation == "conv" else dy
    operation = _GIVEN_BY[names[position]]
    shape = () if operation == "conv" else tuple(values[position].shape)
    return Step(call._replace(operation=operation, shape=shape), [arrays[name] for name in NAMES[KINDS[operation]]])


def _library(call: Call, values: Values) -> Tensor:
    stride, padding, dilation, groups = call.geometry
    geometry = stride, padding, dilation, False, [0] * len(stride), groups
    if call.operation == "conv":
        return torch.convolution(*values[:2], values[2] if call.epilogue else None, *geometry)
    of_x, (known, dy) = call.operation == "conv_dgrad", values
    # Only its shape and format are read, but one that is not packed would be copied.
    absent = empty(dy, call.shape, _any_channels_last(values))
    x, w = (absent, known) if of_x else (known, absent)
    return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, (of_x, not of_x, False))[not of_x]


def empty(like: Tensor, shape: tuple[int, ...], channels_last: bool, **keywords: Any) -> Tensor:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    return torch.empty_permuted(shape, order, **{"dtype": like.dtype, "device": like.device} | keywords)


CONVOLUTIONS = {
    name: Operation(describe_conv, NAMES[kind], ACTIVATION, _result, _gradient, _library)
    for name, kind in KINDS.items()
}
