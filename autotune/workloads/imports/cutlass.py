"""The CSV of the CUTLASS profiler, read by column name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from autotune.errors import InputError
from autotune.problems import GroupedGemm
from autotune.workloads.columns import row_from_cells, whole_number
from autotune.workloads.imports.products import (
    Matrix,
    Skipped,
    element_type,
    row_major_fields,
    rows_of_lines,
    typed_product,
)
from autotune.workloads.row import Row
from autotune.workloads.spreadsheet import records

SIGNATURE = re.compile(r"\bProvider\W{1,4}OperationKind\b", re.IGNORECASE)

# The other columns describe the kernel and how it did.
_PROBLEM_COLUMNS = re.compile(
    r"operationkind|[A-D]|[mnkhwcrsg]|alpha|beta|batch_count|op_class|problem-sizes|conv_kind|activation|output"
    r"|(pad|stride|dilation)_[hw]"
)

Cells = dict[str, str]


def read_cutlass(text: str, label: str, skipped: Skipped) -> Iterator[Row]:
    """A line is one kernel on one problem, so lines that repeat a problem count once."""
    problems = dict.fromkeys(row.problem for row in rows_of_lines(_lines(text, label), _row, label, skipped))
    return map(Row, problems)


def _lines(text: str, label: str) -> Iterator[tuple[int, str]]:
    # The profiler's printed output has pages of text above the table.
    lines_above = SIGNATURE.split(text, maxsplit=1)[0].count("\n")
    columns: list[str] = []
    for line_number, cells in records(text, label, ("provider", "operationkind"), lines_above):
        if "operationkind" in map(str.lower, cells):
            columns = [cell if len(cell) == 1 else cell.lower() for cell in cells]  # C is a tensor, c the channels
        else:
            named = zip(columns, cells, strict=False)
            yield (
                line_number,
                json.dumps({key: cell for key, cell in named if cell and _PROBLEM_COLUMNS.fullmatch(key)}),
            )


def _row(line: str) -> Row:
    cells: Cells = json.loads(line)
    readers = {"gemm": _gemm, "grouped_gemm": _grouped_gemm, "conv2d": _convolution}
    try:
        if cells["operationkind"] not in readers:
            raise InputError(f"the operation kind {cells['operationkind'][:40]!r} is not supported")
        return readers[cells["operationkind"]](cells)
    except KeyError as error:
        raise InputError(f"there is no value in column {error.args[0]!r}") from None


def _dtype(tensor: str) -> str:
    name = tensor.partition(":")[0]
    return element_type("f32" if name == "tf32" else name)


def _matrix(tensor: str) -> Matrix:
    layout = tensor.partition(":")[2]
    if layout not in ("row", "column"):
        raise InputError(f"the layout of {tensor[:40]!r} is not supported")
    return Matrix(_dtype(tensor), layout == "row")


def _precision(cells: Cells) -> str:
    return "tf32" if "tensorop" in cells.get("op_class", "") else "full"  # tensor cores round fp32 to tf32


def _fields(cells: Cells, sizes: list[str]) -> dict[str, Any]:
    m, n, k = map(whole_number, sizes)
    fields = row_major_fields(m, n, k, *map(_matrix, (cells["A"], cells["B"], cells.get("D") or cells["C"])))
    epilogue = "acc" if re.fullmatch(r"1(\.0*)?", cells.get("alpha", "1")) else "alpha * acc"
    if _c_dtype(cells):
        epilogue += " + beta * c[m, n]"
    return fields | {"epilogue": epilogue, "precision": _precision(cells)}


def _c_dtype(cells: Cells) -> str:
    """Empty if C is not read."""
    unread = cells["C"].startswith("void") or re.fullmatch(r"0(\.0*)?", cells.get("beta", "0"))
    return "" if unread else _dtype(cells["C"])


def _gemm(cells: Cells) -> Row:
    fields = _fields(cells, [cells[size] for size in "mnk"]) | {"batch": whole_number(cells.get("batch_count", "1"))}
    return Row(typed_product(fields, c=_c_dtype(cells)))


def _grouped_gemm(cells: Cells) -> Row:
    groups = [_fields(cells, list(sizes)) for sizes in re.findall(r"\[(\d+)x(\d+)x(\d+)\]", cells["problem-sizes"])]
    if not groups:
        raise InputError("problem-sizes has no [MxNxK]")
    largest = {size: max(group[size] for group in groups) for size in "mnk"}
    varying = "".join(size for size in "mnk" if any(group[size] != largest[size] for group in groups))
    ragged = {"": "m", "m": "m", "k": "k"}.get(varying, "list")
    total = "k" if ragged == "k" else "m"
    sizes = tuple(group[total] for group in groups)
    fields = groups[0] | largest | {total: sum(sizes), "groups": len(groups), "ragged": ragged, "group_sizes": sizes}
    return Row(typed_product(fields, GroupedGemm, c=_c_dtype(cells)))


def _convolution(cells: Cells) -> Row:
    ours = {"op": f"conv_{cells['conv_kind']}", "batch": cells["n"], "groups": cells.get("g", "1")}
    ours |= {"in_channels": cells["c"], "out_channels": cells["k"], "dtype": _dtype(cells["activation"])}
    ours |= {"size": f"{cells['h']}x{cells['w']}", "filter": f"{cells['r']}x{cells['s']}"}
    for column, theirs in {"padding": "pad", "stride": "stride", "dilation": "dilation"}.items():
        ours[column] = f"{cells[f'{theirs}_h']}x{cells[f'{theirs}_w']}"
    if ours["dtype"] == "fp32" and _precision(cells) == "tf32":
        ours["dtype"] = "tf32"
    return row_from_cells(ours)
