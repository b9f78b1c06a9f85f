"""Convolutions in their three directions, and the matrix product that each is computed as."""

from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, ClassVar

import msgspec

from autotune.errors import InputError
from autotune.problems.correlation import Axis, Correlation
from autotune.problems.gemm import Gemm, ImplicitGemm
from autotune.problems.halo import halo_of
from autotune.problems.typed import MAX_SIZE, TMA_ALIGNMENT, Typed, checked_size

MAX_PHASES = 2**12
MAX_TAPS = 2**16
LAYOUTS = ("channels_last", "channels_first")


class Conv(Typed, msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, forbid_unknown_fields=True,
           tag_field="op", tag="conv_fprop"):  # fmt: skip
    """The forward direction. In all three, the sizes are those of the forward convolution, in PyTorch's words."""

    SIZES: ClassVar[tuple[str, ...]] = ("batch", "size", "in_channels", "out_channels")

    batch: int
    in_channels: int
    out_channels: int
    size: tuple[int, ...]  # of the input
    filter: tuple[int, ...]
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    padding_end: tuple[int, ...] = ()  # after each axis, where that is not `padding`
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    dtype: str = "bf16"
    out_dtype: str = ""
    # Of the result and of the filter. "channels_first" also stands for any other strides, and for odd alignment.
    layout: str = "channels_last"
    filter_layout: str = "channels_last"
    input_activation: bool = False  # x is relu(scale * x + bias), by channel, before it is padded
    epilogue: str = ""
    operand_dtypes: tuple[str, ...] = ()
    precision: str = "full"
    deterministic: bool = True

    def __post_init__(self) -> None:
        for name, least in (("batch", 0), ("in_channels", 1), ("out_channels", 1), ("groups", 1)):
            self._set(name, checked_size(name, getattr(self, name), least))
        rank = len(self.size) if isinstance(self.size, tuple | list) else 1
        if not 1 <= rank <= 3:
            raise InputError(f"a convolution has 1 to 3 spatial axes, not {rank}")
        self._set("padding_end", self.padding if self.padding_end in ((), []) else self.padding_end)
        for name in ("size", "filter", "stride", "padding", "padding_end", "dilation"):
            given = getattr(self, name)
            values = tuple(given) if isinstance(given, tuple | list) else (given,)
            if len(values) not in (1, rank):
                raise InputError(f"{name} must be one number or {rank}, not {given!r}")
            self._set(
                name,
                tuple(checked_size(name, each, int("padding" not in name)) for each in values * (rank // len(values))),
            )
        if self.padding_end == self.padding:
            self._set("padding_end", ())
        self._settle_types()
        self._choose("layout", *LAYOUTS)
        self._choose("filter_layout", *LAYOUTS)
        self._check()

    def _check(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise InputError(
                f"groups={self.groups} must divide the channels, {self.in_channels} in and {self.out_channels} out"
            )
        if min(self.out_size) < 1:
            raise InputError(
                f"the filter {self.filter} with dilation {self.dilation} is larger than the input {self.size}, padded"
            )
        if self.batch * max(prod(self.size), prod(self.out_size)) > MAX_SIZE or prod(self.filter) > MAX_TAPS:
            raise InputError(
                f"a convolution has at most {MAX_SIZE} pixels in its batch, and {MAX_TAPS} taps in its filter"
            )
        if name := next((name for name, index, _ in self.tree.operands if "g" in index), ""):
            raise InputError(f"{name} is indexed by group; in a convolution, index it by channel, as {name}[n]")
        whole_rows = self.tree.gated or any(node.op in ("block_max", "topk_softmax") for node in self.tree.nodes)
        if (whole_rows or any(output.over == "n" for output in self.tree.outputs)) and (
            self.groups > 1 or type(self) is not Conv
        ):
            raise InputError("steps that combine a pixel's channels need a forward convolution with one group")
        if self.tree.gated and self.out_channels % 2:
            raise InputError(
                f"gate and up are the halves of the sum, so out_channels must be even, not {self.out_channels}"
            )

    @property
    def padding_pairs(self) -> tuple[tuple[int, int], ...]:
        """Before and after each axis, as a call takes them."""
        return tuple(zip(self.padding, self.padding_end or self.padding, strict=True))

    @property
    def axes(self) -> list[Axis]:
        axes = []
        for size, taps, stride, dilation, (before, after) in zip(
            self.size, self.filter, self.stride, self.dilation, self.padding_pairs, strict=True
        ):
            outputs = (size + before + after - (taps - 1) * dilation - 1) // stride + 1
            axes.append(Axis(size, outputs, taps, stride, dilation, -before))
        return axes

    @property
    def out_size(self) -> tuple[int, ...]:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of x, w and y."""
        filter_shape = (self.out_channels, self.in_channels // self.groups, *self.filter)
        return (self.batch, self.in_channels, *self.size), filter_shape, (self.batch, self.out_channels, *self.out_size)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.batch, self.out_channels >> self.tree.gated, *self.out_size

    @property
    def flops(self) -> int:
        return 2 * self.batch * prod(self.out_size) * prod(self.shapes[1])

    @property
    def bytes_moved(self) -> int:
        return self._bytes_moved(self._input_elements + prod(self.shapes[1]))

    @property
    def _input_elements(self) -> int:
        """A stride that is longer than the filter skips some."""
        return self.batch * self.in_channels * prod(min(axis.size, axis.outputs * axis.taps) for axis in self.axes)

    def _bytes_moved(self, factor_elements: int) -> int:
        return factor_elements * self.element_bytes + prod(self.result_shape) * sum(self.matrix_element_bytes)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matrix product on the arrays as they lie."""
        simple = all(axis == Axis(axis.size, axis.size, 1, dilation=axis.dilation) for axis in self.axes)
        return (
            simple
            and self.groups == 1
            and not self.input_activation
            and {self.layout, self.filter_layout} == {LAYOUTS[0]}
        )

    def correlations(self) -> list[Correlation]:
        sizes = self.in_channels // self.groups, self.out_channels // self.groups, self.groups
        return [
            Correlation(self.axes, *sizes, self.element_bytes, min(self.matrix_element_bytes, default=TMA_ALIGNMENT))
        ]

    def reads_filter_in_place(self, correlations: list[Correlation]) -> bool:
        aligned = self.in_channels // self.groups * self.element_bytes % TMA_ALIGNMENT == 0
        return aligned and self.filter_layout == LAYOUTS[0] and all(each.keeps_filter for each in correlations)

    @property
    def key(self) -> "Conv | Gemm":
        """The problem under which tables hold its winner."""
        return self.gemm if self.is_pointwise else self

    @property
    def gemm(self) -> Gemm:
        """The product that the kernel computes."""
        return _lowered(self)

    def _pointwise(self) -> dict[str, Any]:
        return {"m": self.batch * prod(self.size), "n": self.out_channels, "k": self.in_channels}

    def _implicit(self, correlations: list[Correlation]) -> dict[str, Any]:
        """The sizes and layouts of the product over patches."""
        first, phases = correlations[0], len(correlations)
        strided = self.layout != LAYOUTS[0]
        return {
            "m": self.batch * first.pixels,
            "n": first.joined * first.filters,
            "k": sum(each.depth for each in correlations) // phases,
            "batch": first.groups * phases,
            "out_layout": "strided" if strided or phases > 1 else "row",
            "misaligned": "out" if strided else "none",
        }


class ConvDgrad(Conv, frozen=True, kw_only=True, tag="conv_dgrad"):
    """The gradient of the input, which is also the transposed convolution."""

    def _check(self) -> None:
        super()._check()
        _check_gradient_type(self)
        if self.input_activation:
            raise InputError("a data gradient does not read x, so it has no input activation")
        if prod(map(min, self.stride, self.size)) > MAX_PHASES:
            raise InputError(
                f"the strides of a data gradient may multiply to at most {MAX_PHASES}; they are {self.stride}"
            )

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def bytes_moved(self) -> int:
        return self._bytes_moved(prod(self.shapes[1]) + prod(self.shapes[2]))

    def correlations(self) -> list[Correlation]:
        sizes = self.out_channels // self.groups, self.in_channels // self.groups, self.groups
        out_bytes = min(self.matrix_element_bytes, default=TMA_ALIGNMENT)
        phases = product(*(axis.gradient_phases() for axis in self.axes))
        return [Correlation(axes, *sizes, self.element_bytes, out_bytes) for axes in phases]

    def reads_filter_in_place(self, correlations: list[Correlation]) -> bool:
        """It is then read with K not contiguous, and nothing ends a K tile at the end of a group."""
        whole_strips = self.groups == 1 or correlations[0].channels % correlations[0].strip == 0
        return self.element_bytes == 2 and whole_strips and super().reads_filter_in_place(correlations)

    def _pointwise(self) -> dict[str, Any]:
        return {"m": self.batch * prod(self.size), "n": self.in_channels, "k": self.out_channels, "b_layout": "row"}

    def _implicit(self, correlations: list[Correlation]) -> dict[str, Any]:
        in_place = self.reads_filter_in_place(correlations)
        return super()._implicit(correlations) | {"b_layout": "row" if in_place else "col"}


class ConvWgrad(Conv, frozen=True, kw_only=True, tag="conv_wgrad"):
    """The gradient of the filter, whose layout `layout` gives."""

    def _check(self) -> None:
        super()._check()
        _check_gradient_type(self)
        self._set("filter_layout", LAYOUTS[0])
        if any(each.index in ("m", "n") for each in self.tree.operands) or not all(
            each.is_matrix for each in self.tree.outputs
        ):
            raise InputError(
                "a weight gradient's epilogue is elementwise, over scalars and [m, n] operands of w's shape"
            )

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shapes[1]

    @property
    def bytes_moved(self) -> int:
        return self._bytes_moved(self._input_elements + prod(self.shapes[2]))

    def correlations(self) -> list[Correlation]:
        sizes = self.in_channels // self.groups, self.out_channels // self.groups, self.groups
        return [Correlation(self.axes, *sizes, self.element_bytes, self.element_bytes)]  # dy's groups must be aligned

    def writes_filter_in_place(self, correlation: Correlation) -> bool:
        return correlation.keeps_filter and correlation.channels % correlation.strip == 0

    def _pointwise(self) -> dict[str, Any]:
        sizes = {"m": self.out_channels, "n": self.in_channels, "k": self.batch * prod(self.size)}
        return {**sizes, "a_layout": "col", "b_layout": "row"}

    def _implicit(self, correlations: list[Correlation]) -> dict[str, Any]:
        (only,) = correlations
        strided = self.layout != LAYOUTS[0] and self.writes_filter_in_place(only)
        return {
            "m": only.joined * only.filters,
            "n": only.depth,
            "k": self.batch * only.pixels,
            "batch": only.groups,
            "a_layout": "col",
            "b_layout": "row",
            "out_layout": "strided" if strided else "row",
            "misaligned": "out" if strided else "none",
        }


def _check_gradient_type(conv: Conv) -> None:
    if conv.element_bytes == 1:
        raise InputError(f"{conv.dtype} convolutions run forward only")


@lru_cache(maxsize=4096)
def _lowered(conv: Conv) -> Gemm:
    shared = ("dtype", "out_dtype", "epilogue", "operand_dtypes", "precision", "deterministic")
    types = {name: getattr(conv, name) for name in shared}
    if conv.is_pointwise:
        return Gemm(**types, **conv._pointwise())
    correlations, sums_over_pixels = conv.correlations(), isinstance(conv, ConvWgrad)
    first, windowed = correlations[0], [each.windowed for each in correlations]  # a window is read from a padded copy
    pixel_bytes = first.groups * first.joined * first.channels * conv.element_bytes
    odd_channels = pixel_bytes % TMA_ALIGNMENT != 0 and not all(windowed)
    # A weight gradient drops the products that its filter does not have.
    structural_zeros = not sums_over_pixels and any(each.has_structural_zeros for each in correlations)
    has_rows = len(correlations) == 1 and conv.batch > 0
    return ImplicitGemm(
        **types,
        **conv._implicit(correlations),
        patches="b" if sums_over_pixels else "a",
        rank=len(conv.size),
        phases=len(correlations),
        array_bytes=conv.bytes_moved,
        structural_zeros=structural_zeros,
        odd_channels=odd_channels,
        activates=conv.input_activation and not (any(windowed) or odd_channels or structural_zeros),
        needs_gather=any(each.needs_gather for each in correlations),
        halo=halo_of(first, conv.element_bytes, sums_over_pixels=sums_over_pixels) if has_rows else None,
    )
