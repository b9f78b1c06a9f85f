"""Matrix products: plain, grouped, and the ones that convolutions are computed as."""

from functools import lru_cache
from typing import Any, ClassVar, Self

import msgspec
from msgspec.structs import asdict, replace

from autotune.arithmetic import ceil_div
from autotune.dtypes import FP4_PAIR, FP8_DTYPES, values_per_element
from autotune.errors import InputError
from autotune.problems.halo import Halo
from autotune.problems.micro_scaling import MICRO_SCALINGS, MicroScaling
from autotune.problems.typed import TMA_ALIGNMENT, Typed, checked_size

SCALE_BLOCK = 128  # block scales cover 1x128 of a and 128x128 of b


class Gemm(Typed, msgspec.Struct, frozen=True, kw_only=True, cache_hash=True, forbid_unknown_fields=True,
           tag_field="op", tag="gemm"):  # fmt: skip
    """out[m, n] = epilogue(a[m, k] @ b[k, n]), `batch` times. Fields left empty are derived."""

    SIZES: ClassVar[tuple[str, ...]] = ("m", "n", "k", "batch")

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bf16"
    out_dtype: str = ""  # by default the factors' type; bf16 for fp8, and for int8 with an epilogue; else int32
    a_layout: str = "row"
    b_layout: str = "col"
    out_layout: str = "row"  # "strided" is any other view, a permuted one included
    # The alignment class: which of "a", "b" and "out" are not aligned runs of 16 bytes, joined by "+", or "none".
    # "out" also covers the epilogue's [m, n] operands. By default, what packed arrays of these sizes give.
    misaligned: str = ""
    epilogue: str = ""
    operand_dtypes: tuple[str, ...] = ()  # in the order of tree.operands
    scaling: str = "none"  # "block": fp8 factors with 1x128 and 128x128 scales; or "mxfp8" or "nvfp4"
    precision: str = "full"  # "tf32" for fp32, or "fast" for fp8 sums that are not promoted
    deterministic: bool = True

    def __post_init__(self) -> None:
        for name in self.SIZES:
            self._set(name, checked_size(name, getattr(self, name)))
        self._settle_types(or_packed=True)
        self._settle_scaling()
        self._choose("a_layout", "row", "col")
        self._choose("b_layout", "row", "col")
        self._choose("out_layout", "row", "strided")
        if self.tree.gated and self.n % 2:
            raise InputError(f"gate and up are the halves of the sum, so n must be even, not {self.n}")
        if self.tree.gated and self.scaling == "block" and self.n % (2 * SCALE_BLOCK):
            raise InputError(f"with block scales, gate and up must each be whole blocks of 128 columns; n is {self.n}")
        for name, index, _ in self.tree.operands:
            if "g" in index and self.ragged_axis in ("", "list"):
                raise InputError(f"{name} is indexed by group, which only a grouped product with offsets allows")
        self._settle_alignment()

    def _settle_scaling(self) -> None:
        if self.dtype == FP4_PAIR and self.scaling == "none":
            self._set("scaling", "nvfp4")
        self._choose("scaling", "none", "block", *MICRO_SCALINGS)
        dtypes = self.micro_scaling.dtypes if self.micro_scaling else FP8_DTYPES
        if self.scaling != "none" and self.dtype not in dtypes:
            raise InputError(f"{self.scaling} scales need {' or '.join(dtypes)} factors, not {self.dtype}")
        if self.scaling == "block":
            self._set("precision", "full")
        if self.k % self.values_per_element:
            raise InputError(f"{self.dtype} holds K in pairs, so k must be even, not {self.k}")

    def _settle_alignment(self) -> None:
        names = set(self.misaligned.split("+")) - {"none"} if self.misaligned else self._packed_misalignment()
        if not names <= {"a", "b", "out"}:
            raise InputError(f"misaligned must be none, or a, b and out joined by '+', not {self.misaligned!r}")
        # No stride helps an output whose rows end inside a 16-byte unit: a TMA store would fill that unit.
        if "out" in self._packed_misalignment():
            names.add("out")
        self._set("misaligned", "+".join(sorted(names)) or "none")

    def _packed_misalignment(self) -> set[str]:
        pitches = {
            "a": (self.stored_k if self.a_layout == "row" else self.m) * self.element_bytes,
            "b": (self.n if self.b_layout == "row" else self.stored_k) * self.element_bytes,
            "out": self.out_columns * min(self.matrix_element_bytes, default=TMA_ALIGNMENT),
        }
        return {name for name, pitch in pitches.items() if pitch % TMA_ALIGNMENT}

    def resized(self, **sizes: int) -> Self:
        """The same product at other sizes, on packed arrays if this one is."""
        packed = set(self.misaligned.split("+")) - {"none"} == self._packed_misalignment()
        fields: dict[str, Any] = asdict(self) | sizes | ({"misaligned": ""} if packed else {})
        return type(self)(**fields)

    def is_misaligned(self, name: str) -> bool:
        return name in self.misaligned.split("+")

    @property
    def key(self) -> "Gemm":
        """The problem under which tables hold its winner."""
        return self

    @property
    def gemm(self) -> "Gemm":
        """The product that the kernel computes."""
        return self

    @property
    def micro_scaling(self) -> MicroScaling | None:
        return MICRO_SCALINGS.get(self.scaling)

    @property
    def scales(self) -> tuple[str, int, int]:
        """The block scales' type, and how many lie along K and along N."""
        if micro := self.micro_scaling:
            return micro.scale_dtype, ceil_div(self.stored_k, micro.scaled_bytes), self.n
        return "fp32", ceil_div(self.k, SCALE_BLOCK), ceil_div(self.n, SCALE_BLOCK)

    @property
    def widened(self) -> "Gemm":
        """What is left of an MXFP8 or NVFP4 product once a pass has applied its scales. Any other is itself."""
        return _widened(self) if self.micro_scaling else self

    @property
    def for_any_size(self) -> "Gemm":
        """Without the sizes that a kernel could compile in, so that each of its kernels serves other sizes too."""
        return self

    @property
    def values_per_element(self) -> int:
        return values_per_element(self.dtype)

    @property
    def stored_k(self) -> int:
        """K in the factors' elements."""
        return self.k // self.values_per_element

    @property
    def ragged_axis(self) -> str:
        return ""

    @property
    def listed(self) -> int:
        """How many independent products one launch is given, or 0."""
        return 0

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.tree.gated else self.n

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """Each input read once and each output written once."""
        return self.batch * self._bytes_moved(1, 1)

    def _bytes_moved(self, weights: int, outputs: int) -> int:
        scales = self.scales[1] if self.micro_scaling else 0
        factors = (self.m + weights * self.n) * (self.stored_k * self.element_bytes + scales)
        return factors + outputs * self.m * self.out_columns * sum(self.matrix_element_bytes)


@lru_cache(maxsize=4096)
def _widened(problem: Gemm) -> Gemm:
    changes = {"dtype": "bf16", "scaling": "none", "a_layout": "row", "b_layout": "col"}
    fields: dict[str, Any] = (
        asdict(problem) | changes | {"misaligned": "out" if problem.is_misaligned("out") else "none"}
    )
    return type(problem)(**fields)


class GroupedGemm(Gemm, frozen=True, kw_only=True, tag="grouped_gemm"):
    """`groups` products in one launch. `ragged` names the size that is the total over the groups:

    m     a[m, k] and b[groups, k, n] give out[m, n]
    k     a[m, k] and b[k, n] give out[groups, m, n]
    list  independent arrays; m is the total of their rows, and n and k are the largest
    """

    SIZES: ClassVar[tuple[str, ...]] = ("m", "n", "k", "groups")

    groups: int
    ragged: str = "m"
    # The sizes to tune on. A call's sizes lie on the device, so lookup ignores them. By default, seeded uneven ones.
    group_sizes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("ragged", "m", "k", "list")
        if self.ragged != "m":
            self._choose("scaling", "none")
        self._set("group_sizes", tuple(checked_size("a group size", size) for size in self.group_sizes))
        if self.ragged == "k" and self.tree.gated:
            raise InputError("gate and up do not apply to a product with ragged K")
        if self.batch != 1:
            raise InputError(f"a grouped product has no batch, but batch is {self.batch}")
        if self.group_sizes and (len(self.group_sizes) != self.groups or sum(self.group_sizes) > self.ragged_size):
            raise InputError(
                f"group_sizes must be {self.groups} sizes that add up to at most {self.ragged_size}, "
                f"not {len(self.group_sizes)} that add up to {sum(self.group_sizes)}"
            )

    @property
    def ragged_axis(self) -> str:
        return self.ragged

    @property
    def listed(self) -> int:
        return self.groups if self.ragged == "list" else 0

    @property
    def ragged_size(self) -> int:
        return self.k if self.ragged == "k" else self.m

    @property
    def active_groups(self) -> int:
        """How many groups are not empty: expected, where the sizes are not given."""
        if self.group_sizes or not self.groups:
            return sum(map(bool, self.group_sizes))
        return round(self.groups * (1 - (1 - 1 / self.groups) ** self.ragged_size))

    @property
    def mean_group_size(self) -> int:
        return ceil_div(self.ragged_size, max(self.active_groups, 1))

    @property
    def bytes_moved(self) -> int:
        return self._bytes_moved(1, self.groups) if self.ragged == "k" else self._bytes_moved(self.active_groups, 1)


class ImplicitGemm(Gemm, frozen=True, kw_only=True, tag="implicit_gemm"):
    """A convolution as its kernel sees it. One factor is the patches of an image, which no memory holds as a matrix."""

    patches: str  # "a" or "b"
    rank: int  # spatial axes
    phases: int  # above 1, the sizes are those of a typical phase of a strided data gradient
    array_bytes: int
    structural_zeros: bool = False  # whether the image is also multiplied by zeros that the filter does not have
    odd_channels: bool = False  # whether a pixel's channels end inside a 16-byte unit
    activates: bool = False  # whether there is an input activation that a loader could apply
    needs_gather: bool = False  # whether strides, padding or dilation are beyond TMA
    halo: Halo | None = None  # where the halo loader can serve

    @property
    def for_any_size(self) -> Gemm:
        return replace(self, halo=None)

    @property
    def ragged_axis(self) -> str:
        return "list" if self.phases > 1 else ""

    @property
    def listed(self) -> int:
        return self.batch if self.phases > 1 else 0

    @property
    def bytes_moved(self) -> int:
        return self.array_bytes
