"""The tree's primitives on ranges that hold whatever a correct kernel computes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.dtypes import DTYPES
from autotune.fusion.exact import Array, Exact, clip, round_to
from autotune.fusion.tree import REDUCED_AXES, Node, Output

_OWN_ERROR = 2.0**-50  # the bounds are themselves computed in float64


class Range(NamedTuple):
    """Both ends are NaN where the value may be NaN, or is otherwise unknown."""

    low: Array
    high: Array

    def mapped(self, rising: Callable[[Array], Array]) -> "Range":
        low = rising(self.low)
        return Range(low, low if self.high is self.low else rising(self.high))


class Intervals:
    """Arithmetic in which a value is a Range. Steps that do not round, such as maximum, do not widen it."""

    def __init__(self, exact: Exact, step_error: float, function_error: float, longest_sum: int | None) -> None:
        self.exact, self.xp, self.longest_sum = exact, exact.xp, longest_sum
        self.step_error, self.function_error = step_error, function_error
        self.dtype = "fp32" if step_error > 2.0**-40 else "fp64"
        self.smallest_normal = 2.0 ** (-126 if self.dtype == "fp32" else -1022)

    def leaf(self, values: Array) -> Range:
        values = self.exact.leaf(values)
        return self.converted(Range(values, values))

    def converted(self, x: Range) -> Range:
        """Covers an input's conversion to the kernel's type, and stays exact where that is."""
        rounded = x.mapped(lambda end: round_to(end, self.dtype, self.xp))
        return Range(self.xp.minimum(x.low, rounded.low), self.xp.maximum(x.high, rounded.high))

    def step(self, node: Node, *args: Range) -> Range:
        xp, x, y = self.xp, args[0], args[-1]
        exactly = functools.partial(self.exact.step, node)
        value: Any = node.value
        match node.op:
            case "neg":
                return Range(-x.high, -x.low)
            case "abs":
                return self._abs(x)
            case "minimum" | "maximum":
                return Range(exactly(x.low, y.low), exactly(x.high, y.high))
            case "block_max":
                return x.mapped(exactly)
            case "add":
                return self._widened(Range(x.low + y.low, x.high + y.high), self.step_error)
            case "sub":
                return self._widened(Range(x.low - y.high, x.high - y.low), self.step_error)
            case "mul" if x is y:  # a square is never negative
                return self._widened(self._abs(x).mapped(lambda end: end * end), self.step_error)
            case "mul":
                return self._widened(self._corners(exactly, x, y), self.step_error)
            case "div":
                y = y.mapped(lambda end: xp.where((args[1].low <= 0) & (args[1].high >= 0), math.nan, end))
                return self._widened(self._corners(exactly, x, y), self.function_error)
            case "sqrt" | "tanh" | "erf":
                return self._widened(x.mapped(exactly), self.function_error)
            case "log":
                return self._widened(x.mapped(exactly), self.function_error, self.function_error)
            case "exp" | "sigmoid":
                return self._widened(self._rescaled(x).mapped(exactly), self.function_error)
            case "sin" | "cos":
                low, high = self._rescaled(x)
                middle, radius = exactly((low + high) / 2), (high - low) / 2  # no slope exceeds 1
                wave = Range(middle - radius, middle + radius).mapped(lambda end: clip(end, -1.0, 1.0, xp))
                return self._widened(wave, self.function_error, self.function_error)
            case "lt":
                return self._truth(x.high < y.low, x.low >= y.high)
            case "le":
                return self._truth(x.high <= y.low, x.low > y.high)
            case "eq":
                return self._truth(*self._equal_and_unequal(x, y))
            case "ne":
                return self._truth(*self._equal_and_unequal(x, y)[::-1])
            case "where":
                return self._where(*args)
            case "cast":
                return self.cast(x, value)
        assert node.op == "topk_softmax", node.op
        return self._topk_softmax(x, value)

    def finish(self, output: Output, x: Range) -> Range:
        """An output in its stored shape."""
        result = x.mapped(functools.partial(self.exact.finish, output))
        if output.reduce != "sum":
            return result
        terms = math.prod(size for axis, size in zip("mn", self.exact.shape[-2:], strict=True) if axis in output.over)
        additions = min(terms - 1, self.longest_sum or terms)
        magnitude = self.exact.spread(self._abs(x).high).sum(axis=REDUCED_AXES[output.over])
        slack = magnitude * (additions * (self.step_error + _OWN_ERROR))
        return self._widened(Range(result.low - slack, result.high + slack), 0.0)

    def cast(self, x: Range, dtype: str) -> Range:
        if dtype == "bool":
            return self._truth(*self._equal_and_unequal(x, Range(0.0, 0.0))[::-1])
        if dtype in ("int8", "int32"):  # these round NaN to 0, but an unknown value to anything
            unknown = x.low != x.low
            x = Range(self.xp.where(unknown, -math.inf, x.low), self.xp.where(unknown, math.inf, x.high))
        return x.mapped(lambda end: round_to(end, dtype, self.xp))

    def _widened(self, x: Range, relative: float, absolute: float = 0.0) -> Range:
        low, high = -self._raised(-x.low, relative, absolute), self._raised(x.high, relative, absolute)
        return Range(self.xp.minimum(low, high), self.xp.maximum(low, high))  # gives either end's NaN to both

    def _raised(self, end: Array, relative: float, absolute: float) -> Array:
        """The most that `end` may become, through underflow and overflow too. Only `absolute` changes a sign."""
        xp, relative = self.xp, relative + _OWN_ERROR
        end = end + xp.minimum(xp.abs(end), self.smallest_normal)
        end = xp.maximum(end * (1 + relative), end * (1 - relative))
        return xp.where(end > DTYPES[self.dtype].largest, math.inf, end + absolute if absolute else end)

    def _rescaled(self, x: Range) -> Range:
        """The hardware's exp, sin and cos first multiply their argument by a rounded constant."""
        return self._widened(x, 2 * self.step_error)

    def _abs(self, x: Range) -> Range:
        return Range(self.xp.maximum(self.xp.maximum(x.low, -x.high), 0.0), self.xp.maximum(-x.low, x.high))

    def _corners(self, operation: Callable[[Array, Array], Array], x: Range, y: Range) -> Range:
        low = high = operation(x.low, y.low)
        for pair in ((x.low, y.high), (x.high, y.low), (x.high, y.high)):
            corner = operation(*pair)
            low, high = self.xp.minimum(low, corner), self.xp.maximum(high, corner)
        return Range(low, high)

    def _truth(self, surely_true: Array, surely_false: Array) -> Range:
        return Range(self.exact.leaf(surely_true), 1 - self.exact.leaf(surely_false))

    @staticmethod
    def _equal_and_unequal(x: Range, y: Range) -> tuple[Array, Array]:
        """Where each is certain."""
        return (x.high <= y.low) & (x.low >= y.high), (x.high < y.low) | (x.low > y.high)

    def _where(self, condition: Range, x: Range, y: Range) -> Range:
        false, true = self._equal_and_unequal(condition, Range(0.0, 0.0))
        xp = self.xp
        low = xp.where(true, x.low, xp.where(false, y.low, xp.minimum(x.low, y.low)))
        return Range(low, xp.where(true, x.high, xp.where(false, y.high, xp.maximum(x.high, y.high))))

    def _topk_softmax(self, x: Range, k: int) -> Range:
        """A near-tie may go either way. The denominator rises with every input, whichever columns win."""
        xp, exact = self.xp, self.exact
        lows, highs = exact.largest(x.low, k), exact.largest(x.high, k + 1)
        surely_chosen = exact.outranks(x.low, *highs[k], or_is=False)
        maybe_chosen = exact.outranks(x.high, *lows[-1], or_is=True)

        def share(values: Array, rivals: list[tuple[Array, Array]], direction: int) -> Array:
            peak = rivals[0][0]
            exponent = self._widened(Range(values - peak, values - peak), 3 * self.step_error)[direction]
            return xp.minimum(xp.exp(exponent) / sum(xp.exp(rival - peak) for rival, _ in rivals), 1.0)

        low = share(x.low, highs[:k], 0) * exact.leaf(surely_chosen)
        high = share(x.high, lows, 1) * exact.leaf(maybe_chosen)
        # Two exponentials and a division; k additions, whose terms' exponents are rounded too.
        return self._widened(Range(low, high), 3 * self.function_error + 3 * k * self.step_error)
