"""A call apart from its values, and what autograd and tracing must know of its operation. Sizes may be symbolic."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autotune.fusion.tree import Output
from autotune.runtime.dispatch import Describe

Values = Sequence[Any]  # a call's input tensors, then its epilogue's operands: tensors or numbers


class Call(NamedTuple):
    operation: str
    epilogue: str = ""
    operands: tuple[str, ...] = ()
    out_dtype: str | None = None
    precision: str = "full"
    deterministic: bool = True
    geometry: tuple[Any, ...] = ()  # a convolution's stride, padding, dilation and groups
    shape: tuple[int, ...] = ()  # of the array whose gradient a convolution gives
    routed: bool = False  # runs on the library unless a table says that ours is faster

    def plain(self) -> "Call":
        """Without the epilogue."""
        return self._replace(epilogue="", operands=(), out_dtype=None)


class Step(NamedTuple):
    """The call that gives a gradient, or the gradient's transpose."""

    call: Call
    values: Values
    transposed: bool = False


class Operation(NamedTuple):
    """Each gradient is laid out as PyTorch lays out its own, so that the workload recorded from a stock model is the
    one that the accelerated model looks up."""

    describe: Describe
    inputs: tuple[str, ...]
    optional_inputs: tuple[str, ...]
    result: Callable[[Call, Values, Output], tuple[tuple[int, ...], bool]]  # its shape, and whether channels are last
    gradient: Callable[[Call, Values, Tensor, int], Step]  # of the plain call, for input 0 or 1
    library: Callable[[Call, Values], Tensor]  # PyTorch's own form: plain, or with a bias
