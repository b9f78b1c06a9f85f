"""The log that cuBLASLt writes under CUBLASLT_LOG_MASK=2."""

import re
from collections.abc import Iterable, Iterator

from autotune.dtypes import FP8_DTYPES
from autotune.errors import InputError
from autotune.workloads.columns import whole_number
from autotune.workloads.imports.products import (
    ROW_SCALES,
    Matrix,
    Skipped,
    row_major_fields,
    rows_of_lines,
    typed_product,
)
from autotune.workloads.row import Row

SIGNATURE = re.compile(r"\]\[cublasLt\]\[\w+\]\[\w+\]\[")

_TYPES = {
    **{"R_16F": "fp16", "R_16BF": "bf16", "R_32F": "fp32", "R_64F": "fp64"},
    **{"R_8F_E4M3": "e4m3", "R_8F_E5M2": "e5m2", "R_8I": "int8", "R_32I": "int32"},
}
# cuBLASLt's GELU is the tanh form. Its other epilogues write a second output or belong to a backward pass.
_ACTIVATIONS = {"": "{}", "DEFAULT": "{}", "RELU": "relu({})", "GELU": "gelu_tanh({})"}
_BLOCK_SCALES = ["VEC128_32F", "BLK128x128_32F"]
_MEANINGFUL = re.compile(r" (?:[ABCD]desc=\[[^\[\]]*\]|computeDesc=\[[^\[\]]*\]|beta=\S+|C=0X0\b)")
_POINTER = re.compile(r"Pointer=0[xX]0*[1-9a-fA-F][0-9a-fA-F]*")
_DESCRIPTOR = re.compile(r" (\w+)=\[([^\]]*)\]")

Descriptor = dict[str, str]


def read_cublaslt(lines: Iterable[str], label: str, skipped: Skipped) -> Iterator[Row]:
    """A Trace line with descriptors is one call. Heuristic queries repeat the descriptors at another level."""
    calls = (
        (line_number, _POINTER.sub("Pointer=set", "".join(_MEANINGFUL.findall(line))))
        for line_number, line in enumerate(lines, 1)
        if "][Trace][" in line and " Adesc=" in line and "][cublasLt][" in line
    )
    return rows_of_lines(calls, _row, label, skipped)


def _row(call: str) -> Row:
    descriptors = {
        name: dict(item.partition("=")[::2] for item in items.split()) for name, items in _DESCRIPTOR.findall(call)
    }
    try:
        a, b, c, out, compute = (descriptors[key] for key in ("Adesc", "Bdesc", "Cdesc", "Ddesc", "computeDesc"))
        a_transposed, b_transposed = (compute.get(key, "OP_N") != "OP_N" for key in ("transa", "transb"))
        m, n, k = map(whole_number, (out["rows"], out["cols"], a["rows" if a_transposed else "cols"]))
        output = _matrix(out)
        fields = row_major_fields(m, n, k, _matrix(a, a_transposed), _matrix(b, b_transposed), output)
        reads_c = " C=0X0" not in call and not re.search(r" beta=0(\.0*)?( |$)", call)
        c_dtype = _dtype(c["type"]) if reads_c else ""
    except KeyError as error:
        raise InputError(f"the line is incomplete: it has no {error.args[0]}") from None

    factors = "ab" if output.row_major else "ba"  # the log's names for our a and b
    modes = [compute.get(f"{factor}ScaleMode", "SCALAR_32F") for factor in factors]
    if modes == _BLOCK_SCALES:
        fields["scaling"], text = "block", "acc"
    elif modes == ["OUTER_VEC_32F"] * 2:
        text = ROW_SCALES
    elif modes == ["SCALAR_32F"] * 2:
        names = zip(("a_scale", "b_scale"), factors, strict=True)
        text = " * ".join(["acc", *(ours for ours, theirs in names if compute.get(f"{theirs}ScalePointer") == "set")])
    else:
        raise InputError(f"scales of the kind {' and '.join(dict.fromkeys(modes))} are not supported")
    if reads_c:
        text += " + beta * c[m, n]"
    text = _finished(text, compute.get("epilogue", ""), bias_index="m" if output.row_major else "n")
    if output.dtype in FP8_DTYPES and compute.get("dScalePointer") == "set":
        text = f"({text}) * out_scale"

    fields |= {"epilogue": text, "batch": whole_number(out.get("batchCount", "1")), "precision": _precision(compute)}
    bias_dtype = "bf16" if output.dtype in FP8_DTYPES else output.dtype
    if "biasDataType" in compute:
        bias_dtype = _dtype(compute["biasDataType"])
    return Row(typed_product(fields, c=c_dtype, bias=bias_dtype))


def _dtype(name: str) -> str:
    if name not in _TYPES:
        raise InputError(f"the type {name[:40]!r} is not supported")
    return _TYPES[name]


def _matrix(descriptor: Descriptor, transposed: bool = False) -> Matrix:
    order = descriptor.get("order", "ORDER_COL")
    if order not in ("ORDER_COL", "ORDER_ROW"):
        raise InputError(f"the tiled layout {order[:40]!r} is not supported")
    strides = [descriptor["ld"], descriptor.get("stridedBatchOffset", "0")]
    return Matrix(
        _dtype(descriptor["type"]),
        row_major=(order == "ORDER_ROW") != transposed,
        strides=tuple(whole_number(stride, largest=2**63) for stride in strides),
    )


def _finished(text: str, epilogue: str, bias_index: str) -> str:
    name = epilogue.removeprefix("EPILOGUE_")
    activation = name.removesuffix("BIAS").removesuffix("_")
    if activation not in _ACTIVATIONS:
        raise InputError(f"the epilogue {epilogue[:40]!r} is not imported; write it as a row's epilogue text")
    return _ACTIVATIONS[activation].format(f"{text} + bias[{bias_index}]" if name.endswith("BIAS") else text)


def _precision(compute: Descriptor) -> str:
    if compute.get("computeType") == "COMPUTE_32F_FAST_TF32":
        return "tf32"
    return "fast" if compute.get("fastAccumMode", "0") != "0" else "full"
