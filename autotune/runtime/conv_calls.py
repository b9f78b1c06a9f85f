"""The convolutions that users call. docs/convolution.md describes them."""

from collections.abc import Sequence
from typing import Any

from autotune.errors import InputError
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime.arrays import GradientNeededError
from autotune.runtime.describe_conv import ACTIVATION, NAMES, describe_conv
from autotune.runtime.dispatch import dispatch
from autotune.runtime.requests import SEQUENCES, Request, request
from autotune.runtime.torch_state import torch_takes_over

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


def conv(
    x: Any,
    w: Any,
    /,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    input_scale: Any = None,
    input_bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: str = "",
    precision: str = "full",
    deterministic: bool = True,
    **operands: Any,
) -> Any:
    """epilogue(the convolution of x[batch, channels, ...] with w[filters, channels / groups, ...]), as in PyTorch.

    `padding` may also give (before, after) for each axis. With `input_scale` and `input_bias`, x is first replaced by
    relu(input_scale * x + input_bias), by channel; the padding stays zero.
    """
    geometry, options = (stride, padding, dilation, groups), (out_dtype, epilogue, precision, deterministic)
    return _run(Conv, (), (x, w), geometry, (input_scale, input_bias), options, operands, out)


def conv_dgrad(
    x_shape: Sequence[int],
    w: Any,
    dy: Any,
    /,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: str = "",
    precision: str = "full",
    deterministic: bool = True,
    **operands: Any,
) -> Any:
    """The gradient of `conv` with respect to x, which is also the transposed convolution of dy."""
    geometry, options = (stride, padding, dilation, groups), (out_dtype, epilogue, precision, deterministic)
    return _run(ConvDgrad, x_shape, (w, dy), geometry, (None, None), options, operands, out)


def conv_wgrad(
    x: Any,
    w_shape: Sequence[int],
    dy: Any,
    /,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    input_scale: Any = None,
    input_bias: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: str = "",
    precision: str = "full",
    deterministic: bool = True,
    **operands: Any,
) -> Any:
    """The gradient of `conv` with respect to w."""
    geometry, options = (stride, padding, dilation, groups), (out_dtype, epilogue, precision, deterministic)
    return _run(ConvWgrad, w_shape, (x, dy), geometry, (input_scale, input_bias), options, operands, out)


def _run(kind: type[Conv], shape: Sequence[int], inputs: tuple[Any, ...], *rest: Any) -> Any:
    if not torch_takes_over(inputs[0]):
        try:
            results = dispatch(*conv_request(kind, shape, inputs, *rest))
            return results[0] if len(results) == 1 else tuple(results)
        except GradientNeededError:
            pass
    from autotune.torch import handover

    operation = "conv" if kind is Conv else "conv_dgrad" if kind is ConvDgrad else "conv_wgrad"
    return handover.conv(operation, shape, inputs, *rest)


def conv_request(
    kind: type[Conv],
    shape: Sequence[int],
    inputs: tuple[Any, ...],
    geometry: tuple[Any, ...],
    activation: tuple[Any, Any],
    options: tuple[Any, ...],
    operands: dict[str, Any],
    out: Any,
) -> Request:
    names: tuple[str, ...] = NAMES[kind]
    if activation[0] is not None or activation[1] is not None:
        if activation[0] is None or activation[1] is None:
            raise InputError("input_scale and input_bias go together")
        names, inputs = names + ACTIVATION, inputs + activation
    if not isinstance(shape, SEQUENCES):
        raise InputError(
            f"the shape of {'x' if kind is ConvDgrad else 'w'} must be a tuple, not a {type(shape).__name__}"
        )
    try:
        hash(geometry)  # quicker than looking for lists in it
    except TypeError:
        geometry = _hashable(geometry)
    return request(describe_conv, options, (kind, tuple(shape), *geometry), names, inputs, None, operands, out)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, SEQUENCES) else value
