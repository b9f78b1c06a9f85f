"""The tree's primitives on float64 arrays of NumPy or CuPy."""

import importlib
import math
import operator
from typing import Any

from autotune.arithmetic import ceil_div
from autotune.dtypes import DTYPES, FP8_DTYPES
from autotune.fusion.tree import REDUCED_AXES, Node, Output

Array = Any  # of NumPy or of CuPy, as the module `xp` is

_LOWEST_NORMAL_EXPONENT = {"bf16": -126, "fp16": -14, "fp32": -126, "e4m3": -6, "e5m2": -14}


def round_to(values: Array, dtype: str, xp: Any) -> Array:
    """`values` as the tree's `cast` rounds them, still in float64: CuPy has no arithmetic in most of the types."""
    values = xp.asarray(values, dtype=xp.float64)
    largest = DTYPES[dtype].largest
    if dtype == "fp64":
        return values
    if dtype == "bool":
        return xp.asarray(values != 0, dtype=xp.float64)
    if dtype in ("int8", "int32"):
        return xp.where(values != values, 0.0, xp.rint(clip(values, -largest - 1, largest, xp)))
    if dtype == "e8m0":  # has neither sign nor zero
        values = clip(values, 1 / largest, largest, xp)
        last_bit = xp.frexp(values)[1] - 1
        return xp.ldexp(xp.ceil(xp.ldexp(values, -last_bit)), last_bit)
    if dtype in FP8_DTYPES:
        values = clip(values, -largest, largest, xp)
    last_bit = xp.maximum(xp.frexp(values)[1], _LOWEST_NORMAL_EXPONENT[dtype] + 1) - DTYPES[dtype].precision_bits
    values = xp.ldexp(xp.rint(xp.ldexp(values, -last_bit)), last_bit)
    return xp.where(values > largest, math.inf, xp.where(values < -largest, -math.inf, values))


def clip(values: Array, low: float, high: float, xp: Any) -> Array:
    """Keeps NaN."""
    return xp.minimum(xp.maximum(values, low), high)


class Exact:
    """Arithmetic in which a value is one array that broadcasts to `shape`, which is [..., m, columns]."""

    def __init__(self, shape: tuple[int, ...], xp: Any) -> None:
        self.shape, self.xp = shape, xp

    def leaf(self, values: Array) -> Array:
        return self.xp.asarray(values, dtype=self.xp.float64)

    def step(self, node: Node, *args: Array) -> Array:
        xp = self.xp
        value: Any = node.value
        match node.op:
            case "neg" | "add" | "sub" | "mul":
                return getattr(operator, node.op)(*args)
            case "div":
                return args[0] / args[1]
            case "lt" | "le" | "eq" | "ne":
                return self.leaf(getattr(operator, node.op)(*args))
            case "where":
                return xp.where(args[0] != 0, args[1], args[2])
            case "sigmoid":
                return 1 / (1 + xp.exp(-args[0]))
            case "erf":
                special = "cupyx.scipy.special" if xp.__name__ == "cupy" else "scipy.special"
                return importlib.import_module(special).erf(args[0])
            case "cast":
                return round_to(args[0], value, xp)
            case "block_max":
                return self._block_max(args[0], value)
            case "topk_softmax":
                top = self.largest(args[0], value)
                weights = [xp.exp(entry - top[0][0]) for entry, _ in top]
                share = xp.exp(args[0] - top[0][0]) / sum(weights)
                return share * self.leaf(self.outranks(args[0], *top[-1], or_is=True))
        return getattr(xp, node.op)(*args)

    def finish(self, output: Output, values: Array) -> Array:
        """An output in its stored shape."""
        values = self.spread(values)
        if output.reduce:
            return getattr(values, output.reduce)(axis=REDUCED_AXES[output.over])
        return values[..., :: output.block]

    def spread(self, values: Array) -> Array:
        return values if values.shape == self.shape else self.xp.broadcast_to(values, self.shape)

    def largest(self, values: Array, count: int) -> list[tuple[Array, Array]]:
        """Each row's `count` largest values with their columns, each [..., m, 1]; -inf once a row runs out."""
        values, found = self.spread(values), []
        for _ in range(count):
            column = values.argmax(axis=-1)[..., None]  # the first among equals
            found.append((values.max(axis=-1)[..., None], column))
            values = self.xp.where(self._columns() == column, -math.inf, values)
        return found

    def outranks(self, values: Array, rival: Array, rival_column: Array, *, or_is: bool) -> Array:
        """Where a value comes before its row's rival in topk_softmax's order."""
        return (values > rival) | ((values == rival) & (self._columns() < rival_column + int(or_is)))

    def _block_max(self, values: Array, block: int) -> Array:
        *rows, columns = self.shape
        blocks = ceil_div(columns, block)
        padded = self.xp.minimum(self.xp.arange(blocks * block), columns - 1)  # a short block repeats its last column
        maxima = self.spread(values).take(padded, axis=-1).reshape(*rows, blocks, block).max(axis=-1)
        return maxima.take(self._columns() // block, axis=-1)

    def _columns(self) -> Array:
        return self.xp.arange(self.shape[-1])
