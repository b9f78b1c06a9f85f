"""A call in the kernel's terms. It names arguments by position, so it holds for any call with the same signature."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from autotune.dtypes import DTYPES
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT, Problem
from autotune.runtime.operands import View

WORKSPACE = -1  # its address follows the arguments'
HOST_NUMBER = "number"
MAX_FOLDED_AXES = 4
Axes = tuple[tuple[int, int], ...]  # (extent, stride), the slowest first


class Options(NamedTuple):
    out_dtype: Any
    epilogue: str
    precision: str
    deterministic: bool


class Arguments(NamedTuple):
    """Positions in `views`: the inputs of the operation, the epilogue's operands, then the outputs if given."""

    views: Sequence[View | None]  # None for a host number
    inputs: Sequence[int]
    operands: Mapping[str, int]
    outs: Sequence[int]

    def array(self, slot: int, name: str) -> View:
        if (view := self.views[slot]) is None:
            raise InputError(f"{name} must be an array, not a number")
        return view


class Matrix(NamedTuple):
    """Strides are in elements. For a factor and its scales, m runs along its rows (M or N) and n along K."""

    slot: int
    dtype: str
    stride_m: int = 0
    stride_n: int = 0
    stride_batch: int = 0
    offset: int = 0  # bytes
    folds: tuple[Axes, Axes] | None = None  # of a permuted output: the axes that make up m, and those of n

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def transposed(self) -> "Matrix":
        folds = self.folds and (self.folds[1], self.folds[0])
        return self._replace(stride_m=self.stride_n, stride_n=self.stride_m, folds=folds)

    def tma_addressable(self, pointer: int, columns: int) -> bool:
        """With n as the contiguous axis."""
        strides = [stride * self.element_bytes for stride in (self.stride_m, self.stride_batch)]
        aligned = all(value % TMA_ALIGNMENT == 0 for value in (pointer + self.offset, *strides))
        return (
            aligned
            and self.stride_n == 1
            and self.stride_m >= max(columns, 1)
            and 0 <= min(strides) <= max(strides) < 2**40
        )


class Product(NamedTuple):
    m: int
    n: int  # the output's columns
    k: int
    batch: int  # or groups
    a: Matrix
    b: Matrix
    tensors: tuple[Matrix, ...]  # the epilogue's operands, then its outputs
    scales: tuple[Matrix, ...] = ()


class Description(NamedTuple):
    problem: Problem
    products: Sequence[Product]  # a list's problems, or the batch axes that do not merge into one
    results: Sequence[View]  # the outputs to allocate, which then follow the arguments; none if they were given
    offsets: int | None = None  # slot


def merged(axes: Sequence[tuple[int, Sequence[int]]]) -> list[tuple[int, Sequence[int]]]:
    """Of (extent, each array's stride), slowest first: drops axes of length 1, and joins those that all arrays allow."""
    kept: list[tuple[int, Sequence[int]]] = []
    for extent, strides in axes:
        if extent == 1:
            continue
        if kept and all(outer == extent * inner for outer, inner in zip(kept[-1][1], strides, strict=True)):
            extent *= kept.pop()[0]
        kept.append((extent, strides))
    return kept


def folded_axes(shape: Sequence[int], strides: Sequence[int], rows: int, columns: int) -> tuple[Axes, Axes] | None:
    """Splits a view's axes into leading ones that multiply to `rows` and trailing ones that multiply to `columns`."""
    for split in range(len(shape) + 1):
        if (prod(shape[:split]), prod(shape[split:])) == (rows, columns):
            axes = [(extent, [stride]) for extent, stride in zip(shape, strides, strict=True)]
            leading, trailing = (
                tuple((extent, each[0]) for extent, each in merged(part)) for part in (axes[:split], axes[split:])
            )
            if max(len(leading), len(trailing)) > MAX_FOLDED_AXES:
                raise InputError(f"out may spread m and n over at most {MAX_FOLDED_AXES} separate axes each")
            return leading, trailing
    return None
