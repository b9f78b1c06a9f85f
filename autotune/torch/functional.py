"""PyTorch's linear, convolution and grouped product, on our kernels where a table says that they win."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from autotune.problems import TMA_ALIGNMENT
from autotune.runtime.dispatch import MAX_SIGNATURES, Settings
from autotune.runtime.lookup import on_load
from autotune.torch.autograd import apply, needs_gradient
from autotune.torch.call import Call
from autotune.torch.convolutions import in_format_of
from autotune.torch.handover import autocast
from autotune.torch.routing import PLAIN_TENSORS, is_ours, precision_of

BIAS = "acc + bias[n]"
_misses: set[object] = set()
on_load(_misses.clear)


def stock_call(operation: str, first: Tensor, biased: bool = False, geometry: tuple[Any, ...] = ()) -> Call:
    """The call that stands for one of PyTorch's, both when it is recorded and when it is routed."""
    precision = precision_of(first, convolution=bool(geometry))
    return Call(operation, BIAS * biased, ("bias",) * biased, None, precision, True, geometry, routed=True)


def _routed(operation: str, inputs: tuple[Tensor, ...], bias: Any = None, geometry: tuple[Any, ...] = ()) -> Any:
    """None if neither this call nor its gradients are ours."""
    values = inputs if bias is None else (*inputs, bias)
    call = stock_call(operation, inputs[0], bias is not None, geometry)
    return apply(call, values)[0] if is_ours(call, values, or_a_gradient=needs_gradient(values)) else None


def _or_stock(ours: Callable[..., Any], stock: Callable[..., Tensor], x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """Remembers misses, so that they cost the host little more than the stock layer. `rest` is a tensor and a key."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return stock(x, weight, *rest)
    key = None
    if type(x) in PLAIN_TENSORS:  # not being traced
        key = (
            *(ours, x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % TMA_ALIGNMENT, x.requires_grad),
            *(weight.shape, weight.stride(), weight.requires_grad, rest[0] is None, rest[1:], Settings.reserved_sms),
            torch.is_grad_enabled(),
            torch._C._is_any_autocast_enabled() and torch.get_autocast_dtype(x.device.type),
            precision_of(x, convolution=ours is _our_convolution),
        )
        if key in _misses:
            return stock(x, weight, *rest)
    if (y := ours(x, weight, *rest)) is not None:
        return y
    if len(_misses) >= MAX_SIGNATURES:
        _misses.clear()
    _misses.add(key)
    return stock(x, weight, *rest)


def _stock_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return F.linear(x, weight if transposed else autocast(weight).t(), bias)


def _our_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Any:
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    fused = x.dim() == 2 or x.is_contiguous()  # only then does PyTorch fuse the bias, and so record it
    rows = x.flatten(0, -2) if x.dim() > 1 else x[None]
    y = _routed("matmul", (rows, weight.t() if transposed else weight), bias if fused else None)
    if y is None or x.dim() == 2:
        return y
    y = y.view(*x.shape[:-1], y.shape[1])
    return y if fused or bias is None else y + bias


def _our_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    x, weight, bias = autocast(x), autocast(weight), autocast(bias)
    return _routed("conv", (in_format_of(x, x, weight), weight), bias, geometry)


def _our_grouped(a: Tensor, b: Tensor, offsets: Tensor) -> Any:
    return _routed("grouped_matmul", (a, b, offsets))


# Dynamo puts these three in its graph unread, and they are decided when AOTAutograd runs them on fake tensors.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = True) -> Tensor:
    return _or_stock(_our_linear, _stock_linear, x, weight, bias, transposed)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]) -> Tensor:
    return _or_stock(_our_convolution, (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3], x, weight, bias, *geometry)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def grouped(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return _or_stock(_our_grouped, torch._grouped_mm, a, b, offsets)
