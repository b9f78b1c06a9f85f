"""PyTorch's tunableop_results*.csv and tunableop_untuned*.csv."""

import re
from collections.abc import Iterator

from autotune.errors import InputError
from autotune.workloads.columns import whole_number
from autotune.workloads.imports.products import (
    ROW_SCALES,
    TENSOR_SCALES,
    Matrix,
    Skipped,
    element_type,
    row_major_fields,
    rows_of_lines,
    typed_product,
)
from autotune.workloads.row import Row

SIGNATURE = re.compile(r"^(Validator,PT_VERSION,|\w{1,40}TunableOp_[^,\n]{1,100},[nt]{2}_\d)", re.MULTILINE)

_LINE = re.compile(
    r"(?P<kind>Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(?P<types>[^,]+)_[NT]{2},"
    r"(?P<transposes>[nt]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<leading>\d+_\d+_\d+))?(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)
_TYPE = re.compile(r"Float\d_[a-z0-9]+(?:_x2)?|[^_]+")  # the 8-bit types have "_" in their names


def read_tunableop(text: str, label: str, skipped: Skipped) -> Iterator[Row]:
    lines = (
        (line_number, ",".join(line.strip().split(",")[:2]))
        for line_number, line in enumerate(text.splitlines(), 1)
        if line.strip() and not line.startswith("Validator,")
    )
    return rows_of_lines(lines, _row, label, skipped)


def _row(line: str) -> Row:
    match = _LINE.fullmatch(line)
    if not match or len(types := _TYPE.findall(match["types"])) not in (1, 3):
        raise InputError(f"{line[:120]!r} is no TunableOp product that we know")
    dtypes = [element_type("float" if name == "tf32" else name) for name in types] * (3 // len(types))
    strides = [(whole_number(text),) for text in match["leading"].split("_")] if match["leading"] else [()] * 3
    row_major = [letter == "t" for letter in match["transposes"] + "n"]  # BLAS is column-major
    m, n, k = (whole_number(match[size]) for size in "mnk")
    fields = row_major_fields(m, n, k, *map(Matrix, dtypes, row_major, strides))
    bias_dtype = element_type(match["bias"]) if match["bias"] not in (None, "None") else ""
    epilogue = "acc" if match["kind"] != "ScaledGemm" else ROW_SCALES if match["rowwise"] == "1" else TENSOR_SCALES
    fields["epilogue"] = epilogue + (" + bias[n]" if bias_dtype or match["kind"] == "GemmAndBias" else "")
    fields["batch"] = whole_number(match["batch"] or "1")
    fields["precision"] = "tf32" if types == ["tf32"] else "full"
    return Row(typed_product(fields, bias=bias_dtype))
