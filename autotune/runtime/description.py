"""A call in the kernel's terms. It names arguments by position, so it holds for any call with the same signature."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from autotune.arithmetic import round_up
from autotune.dtypes import DTYPES
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT, Problem
from autotune.problems.correlation import Axis, Correlation
from autotune.runtime.operands import View

WORKSPACE = -1  # its address follows the arguments'
WORKSPACE_ALIGNMENT = 256
CHANNEL_CHECK, NO_CHECK = 3, 4  # the checks before them are the spatial axes'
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
    # Set by the tuner, whose arrays may also fit a narrower key: a single row has both layouts, for one.
    problem: Problem | None = None

    def array(self, slot: int, name: str) -> View:
        if (view := self.views[slot]) is None:
            raise InputError(f"{name} must be an array, not a number")
        return view

    def with_skews(self, product: "Product") -> "Product":
        """Of a product whose factors are arguments as they lie."""
        a, b = (
            each._replace(pointer_skew=self.array(each.slot, "a factor").pointer % TMA_ALIGNMENT)
            for each in (product.a, product.b)
        )
        return product._replace(a=a, b=b)


class Matrix(NamedTuple):
    """Strides are in elements. For a factor and its scales, m runs along its rows (M or N) and n along K."""

    slot: int
    dtype: str
    stride_m: int = 0
    stride_n: int = 0
    stride_batch: int = 0
    offset: int = 0  # bytes
    folds: tuple[Axes, Axes] | None = None  # of a permuted output: the axes that make up m, and those of n
    pointer_skew: int | None = None  # its argument's bytes past a 16-byte boundary, where that is known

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


class Lines(NamedTuple):
    """A stack of matrices whose n is the contiguous axis, or is to be made so."""

    matrix: Matrix
    outer: int
    inner: int
    batches: int


class Workspace:
    def __init__(self, size: int = 0) -> None:
        self.size = size

    def reserve(self, count: int, dtype: str = "int8") -> Matrix:
        start, self.size = self.size, self.size + round_up(max(count, 1) * DTYPES[dtype].size, WORKSPACE_ALIGNMENT)
        return Matrix(WORKSPACE, dtype, offset=start)


class Image(NamedTuple):
    start: Matrix
    extents: Sequence[int]  # the channels, the spatial axes from the fastest, and the batch
    strides: Sequence[int]  # of all but the channels
    unactivated: "Unactivated | None" = None


class Unactivated(NamedTuple):
    """The caller's own image, for a loader that applies the input activation by itself and so spares a pass."""

    image: Image
    activation: Sequence[Matrix]
    aligned: bool  # whether the scale and the bias start on 16-byte boundaries
    spared: "Pass"


class Patches(NamedTuple):
    """A convolution's factors; see Geometry in kernels/params.cuh. Here the spatial axes come slowest first."""

    image: Image
    axes: Sequence[Axis]
    strips: int
    other: Lines  # the filter, or the output's gradient
    group_channels: int = 0
    group_rows: int = 0
    first_tap: int = 0
    tap_steps: Sequence[int] = ()
    correlation: Correlation | None = None  # where `other` is a filter


class Digit(NamedTuple):
    extent: int
    stride: int
    check: int = NO_CHECK
    weight: int = 0
    packed_stride: int = 0


class Rearrangement(NamedTuple):
    """See kernels/passes/rearrange.cuh. A check that is not listed holds only at 0."""

    array: Matrix
    packed: Matrix
    inner: Sequence[Digit]
    outer: Sequence[Digit]
    line: int
    checks: Mapping[int, tuple[int, int]]  # (origin, limit)
    unpack: bool = False
    activation: Sequence[Matrix] = ()


class Transposition(NamedTuple):
    source: Lines
    copy: Matrix


class Reduction(NamedTuple):
    """Combines the lines of each matrix. `results` steps along them by its stride_n."""

    operation: str
    slots: Lines
    results: Matrix
    offsets: Matrix | None = None  # of `groups` groups; results from the last on are zeros
    groups: int = 0


Pass = Rearrangement | Transposition | Reduction


class Product(NamedTuple):
    m: int
    n: int  # the output's columns
    k: int
    batch: int  # or groups
    a: Matrix
    b: Matrix
    tensors: tuple[Matrix, ...]  # the epilogue's operands, then its outputs
    scales: tuple[Matrix, ...] = ()
    patches: Patches | None = None


class Description(NamedTuple):
    problem: Problem
    products: Sequence[Product]  # a list's problems, or the batch axes that do not merge into one
    results: Sequence[View]  # the outputs to allocate, which then follow the arguments; none if they were given
    offsets: int | None = None  # slot
    workspace_bytes: int = 0
    before: Sequence[Pass] = ()
    after: Sequence[Pass] = ()


def merged(axes: Sequence[tuple[int, Sequence[int]]]) -> list[tuple[int, Sequence[int]]]:
    """Of (extent, each array's stride), slowest first: drops axes of length 1, and joins those that all allow."""
    kept: list[tuple[int, Sequence[int]]] = []
    for extent, strides in axes:
        if extent == 1:
            continue
        if kept and all(outer == extent * inner for outer, inner in zip(kept[-1][1], strides, strict=True)):
            extent *= kept.pop()[0]
        kept.append((extent, strides))
    return kept


def merged_axes(axes: Iterable[tuple[int, int]]) -> Axes:
    return tuple((size, stride) for size, (stride,) in merged([(size, [step]) for size, step in axes]))


def folded_axes(shape: Sequence[int], strides: Sequence[int], rows: int, columns: int) -> tuple[Axes, Axes] | None:
    """Splits a view's axes into leading ones that multiply to `rows` and trailing ones that multiply to `columns`."""
    for split in range(len(shape) + 1):
        if (prod(shape[:split]), prod(shape[split:])) == (rows, columns):
            axes = list(zip(shape, strides, strict=True))
            leading, trailing = merged_axes(axes[:split]), merged_axes(axes[split:])
            if max(len(leading), len(trailing)) > MAX_FOLDED_AXES:
                raise InputError(f"out may spread m and n over at most {MAX_FOLDED_AXES} separate axes each")
            return leading, trailing
    return None
