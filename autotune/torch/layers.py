"""Routes a model's layers through the tables. A layer only changes its class, to a subclass with another forward."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from autotune.errors import InputError
from autotune.problems import Conv, Problem
from autotune.runtime.lookup import tables
from autotune.torch.functional import convolution, grouped, linear
from autotune.torch.routing import PLAIN_TENSORS, beats_library


def _plain(x: Any, weight: Tensor) -> bool:
    """Sharded, quantised, nested and sparse tensors have products of their own."""
    if type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS or x.is_nested:
        return False
    return bool(x.layout == weight.layout == torch.strided and x.dim() > 0)


class _Routed:
    stock: Any

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class is made at run time, so a pickle names the two that it is made of."""
        return _empty_layer, type(self).__bases__, self.stock.__getstate__(self)


class _Linear(_Routed):
    def forward(self: Any, input: Tensor) -> Tensor:
        return (linear if _plain(input, self.weight) else F.linear)(input, self.weight, self.bias)


class _TransformersConv1D(_Routed):
    def forward(self: Any, x: Tensor) -> Tensor:
        if not (_plain(x, self.weight) and x.is_contiguous()):
            return self.stock.forward(self, x)
        return linear(x, self.weight, self.bias, False)


class _Convolution(_Routed):
    def forward(self: Any, input: Tensor) -> Tensor:
        pads = self._reversed_padding_repeated_twice
        if not (_plain(input, self.weight) and input.dim() == self.weight.dim() and pads[::2] == pads[1::2]):
            return self.stock.forward(self, input)
        padding = tuple(pads[::-2])
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, pads, self.padding_mode), (0,) * len(padding)
        return convolution(input, self.weight, self.bias, (self.stride, padding, self.dilation, self.groups))


class _Experts(_Routed):
    """Their own code still sorts the tokens and applies the gate."""

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        with _RoutedProducts():
            return self.stock.forward(self, *args, **keywords)


class _RoutedProducts(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch._grouped_mm:
            given = [each for each in (*args, *kwargs.values()) if each is not None]
            if len(given) == 3 and _plain(*given[:2]) and given[0].dim() == 2 and given[2].dtype == torch.int32:
                return grouped(*given)
        elif function is F.linear and not kwargs and _plain(*args[:2]) and args[1].dim() == 2:
            return linear(args[0], args[1], args[2] if len(args) > 2 else None)
        return function(*args, **kwargs)


@cache
def _routed_class(routed: type, stock: type) -> type:
    return type(stock.__name__, (routed, stock), {"stock": stock, "__module__": __name__})


def _empty_layer(routed: type, stock: type) -> Any:
    return object.__new__(_routed_class(routed, stock))


@dataclass
class Acceleration:
    """What `accelerate` did, by each layer's name in the model."""

    routed: dict[str, str] = field(default_factory=dict)  # its kind
    left: dict[str, str] = field(default_factory=dict)  # the reason

    def __str__(self) -> str:
        lines = [f"routed {count} {kind}" for kind, count in Counter(self.routed.values()).items()] or ["routed none"]
        for reason, count in Counter(self.left.values()).items():
            first = next(name for name in self.left if self.left[name] == reason)
            lines.append(f"left {first or 'the model'}{f' and {count - 1} more' * (count > 1)}: {reason}")
        return "\n".join(lines)


def accelerate(model: nn.Module) -> Acceleration:
    """Route, in place, the layers at whose sizes a loaded table beats the library. Each call is then decided anew."""
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a torch.nn.Module, not a {type(model).__name__}")
    won = {
        pair
        for table in tables()
        for entry in table.table.entries
        if beats_library(entry)
        for pair in _pairs(entry.problem)
    }
    report = Acceleration()
    for name, layer in model.named_modules():
        kind = _kind_of(layer)
        if kind and not isinstance(layer, _Routed):
            if reason := _reason_to_leave(layer, *kind, won):
                report.left[name] = reason
                continue
            layer.__class__ = _routed_class(kind[0], layer.__class__)
            if kind[0] is _Experts:  # Dynamo shows a mode only the functions in this set, unlike eager code
                torch._dynamo.variables.torch.get_overridable_functions().add(torch._grouped_mm)
        if kind:
            report.routed[name] = type(layer).__name__
    return report


def _pairs(problem: Problem) -> list[frozenset[int]]:
    """The widths of a weight that this problem could be about, in any direction."""
    if isinstance(problem, Conv):
        return [frozenset((problem.in_channels, problem.out_channels))]
    return [frozenset((problem.n, problem.k)), frozenset((problem.m, problem.n))]


def _kind_of(layer: nn.Module) -> tuple[Any, Any] | None:
    """Our forward for it, and the class whose forward that stands for."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())
    convolutions = [(_Convolution, each) for each in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.conv._ConvNd)]
    for routed, stock in ((_Linear, nn.Linear), (_TransformersConv1D, conv1d), *convolutions):
        if isinstance(layer, stock):
            return routed, stock
    if type(layer).__name__.endswith("Experts") and any(each.dim() == 3 for each in layer.parameters(recurse=False)):
        return _Experts, type(layer)
    return None


def _reason_to_leave(layer: Any, routed: type, stock: Any, won: set[frozenset[int]]) -> str | None:
    if routed is _Convolution and layer.transposed:
        return "transposed convolutions are not routed"
    methods = ("forward", "_conv_forward") if routed is _Convolution else ("forward",)
    if any(getattr(type(layer), name) is not getattr(stock, name) or name in vars(layer) for name in methods):
        return "it has a forward of its own"
    if parametrize.is_parametrized(layer) or isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is parametrized or lazy"
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention uses its weight without calling it"
    weights = layer.parameters(recurse=False) if routed is _Experts else [layer.weight]
    widths = [(layer.in_channels, layer.out_channels)] if routed is _Convolution else [w.shape[-2:] for w in weights]
    if won.isdisjoint(map(frozenset, widths)):
        return "no loaded entry beats the library at its sizes"
    return None
