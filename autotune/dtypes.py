"""Element types and their spellings."""

from typing import NamedTuple

from autotune.errors import InputError


class DType(NamedTuple):
    name: str
    size: int  # bytes
    array_name: str  # as NumPy, ml_dtypes, CuPy and PyTorch spell it
    precision_bits: int  # significant bits, the hidden one included
    largest: float
    aliases: tuple[str, ...] = ()


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bf16", 2, "bfloat16", 8, 3.3895313892515355e38),
        DType("fp16", 2, "float16", 11, 65504.0, ("f16", "half")),
        DType("fp32", 4, "float32", 24, 3.4028234663852886e38, ("f32", "float", "single")),
        DType("fp64", 8, "float64", 53, 1.7976931348623157e308, ("f64", "double")),
        DType("e4m3", 1, "float8_e4m3fn", 4, 448.0, ("fp8", "fp8_e4m3", "float8_e4m3", "fe4m3")),
        DType("e5m2", 1, "float8_e5m2", 3, 57344.0, ("fp8_e5m2", "fe5m2")),
        DType("e8m0", 1, "float8_e8m0fnu", 1, 2.0**127),
        DType("e2m1x2", 1, "uint8", 2, 6.0, ("e2m1", "fp4", "float4_e2m1fn_x2")),  # only PyTorch has a type for it
        DType("int8", 1, "int8", 7, 127.0, ("i8", "s8")),
        DType("int32", 4, "int32", 31, 2.0**31 - 1, ("i32", "s32")),
        DType("bool", 1, "bool", 1, 1.0),
    )
}
FACTOR_DTYPES = ("bf16", "fp16", "e4m3", "e5m2", "int8", "fp32", "fp64")
FP8_DTYPES = ("e4m3", "e5m2")
FP4_PAIR = "e2m1x2"  # two neighbours along K in a byte, the first in its low half; only for NVFP4 factors
WHOLE_DTYPES = ("int8", "int32", "bool")

_SPELLINGS = {
    spelling: dtype.name for dtype in DTYPES.values() for spelling in (dtype.name, dtype.array_name, *dtype.aliases)
}


def values_per_element(dtype: str) -> int:
    return 2 if dtype == FP4_PAIR else 1


def dtype_name(spelling: object, *, or_packed: bool = False) -> str:
    """Our name for a type given as text, or as a NumPy, CuPy or PyTorch type."""
    if spelling is float:  # Python's has 64 bits, unlike the word "float" in a workload
        return "fp64"
    text = str(getattr(spelling, "__name__", spelling)).strip().lower().removeprefix("torch.")
    packed = _SPELLINGS.get(text) == FP4_PAIR
    if text not in _SPELLINGS or (packed and not or_packed):
        names = ", ".join(name for name in DTYPES if name != FP4_PAIR)
        hint = ", which serves only for NVFP4 factors with block_scales" * packed
        raise InputError(f"unsupported element type {text!r}{hint}; use one of {names}")
    return _SPELLINGS[text]


def compute_dtype(factor_dtype: str) -> str:
    """The type of the epilogue's arithmetic."""
    return "fp64" if factor_dtype == "fp64" else "fp32"


def sum_dtype(factor_dtype: str) -> str:
    """The type in which products of this type are summed."""
    return "int32" if factor_dtype == "int8" else compute_dtype(factor_dtype)
