"""What the importers share: another tool's product as ours, and the list of what we cannot run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from autotune.dtypes import DTYPES, FACTOR_DTYPES, dtype_name
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT, Gemm
from autotune.workloads.row import MAX_ROWS, Row

Skipped = Callable[[str], None]
TENSOR_SCALES = "acc * a_scale * b_scale"
ROW_SCALES = "acc * a_scale[m] * b_scale[n]"


class Matrix(NamedTuple):
    dtype: str
    row_major: bool
    strides: tuple[int, ...] = ()  # the leading dimension and the batch stride, in elements, where they are known

    def transposed(self) -> "Matrix":
        return self._replace(row_major=not self.row_major)


def element_type(spelling: str) -> str:
    try:
        return dtype_name(spelling)
    except InputError:
        raise InputError(f"the type {spelling[:40]!r} is not supported") from None


def row_major_fields(m: int, n: int, k: int, a: Matrix, b: Matrix, out: Matrix) -> dict[str, Any]:
    """The fields of out = a @ b. Our output is row-major, so a column-major one becomes out.T = b.T @ a.T."""
    if not out.row_major:
        return row_major_fields(n, m, k, b.transposed(), a.transposed(), out.transposed())
    if a.dtype != b.dtype or a.dtype not in FACTOR_DTYPES:
        raise InputError(f"a product of {a.dtype} and {b.dtype} is not supported")
    fields = {"m": m, "n": n, "k": k, "dtype": a.dtype, "out_dtype": out.dtype}
    fields |= {"a_layout": "row" if a.row_major else "col", "b_layout": "row" if b.row_major else "col"}
    if a.strides:
        misaligned = [
            name
            for name, matrix in {"a": a, "b": b, "out": out}.items()
            if any(stride * DTYPES[matrix.dtype].size % TMA_ALIGNMENT for stride in matrix.strides)
        ]
        fields["misaligned"] = "+".join(misaligned) or "none"
    return fields


def typed_product(fields: Mapping[str, Any], cls: type[Gemm] = Gemm, **operand_dtypes: str) -> Gemm:
    """The product, with those of the named operands that its epilogue has in the given types."""
    problem = cls(**fields)
    defaults = zip(problem.tree.operands, problem.operand_dtypes, strict=True)
    return cls(**fields, operand_dtypes=tuple(operand_dtypes.get(operand.name) or dtype for operand, dtype in defaults))


def rows_of_lines(
    lines: Iterable[tuple[int, str]], read: Callable[[str], Row], label: str, skipped: Skipped
) -> Iterator[Row]:
    """Reads each distinct line once, and counts it. Each reason for leaving lines out is reported once."""
    counts: Counter[str] = Counter()
    first_line: dict[str, int] = {}
    for line_number, line in lines:
        counts[line] += 1
        first_line.setdefault(line, line_number)
        if len(counts) > MAX_ROWS:
            raise InputError(f"{label} has more than the {MAX_ROWS} different rows that a workload may have")
    refused: dict[str, list[str]] = {}
    for line, count in counts.items():
        try:
            row = read(line)
        except InputError as error:
            refused.setdefault(str(error), []).append(line)
        else:
            yield Row(row.problem, row.name, count)
    for reason, texts in refused.items():
        others = sum(counts[text] for text in texts) - 1
        skipped(f"{label}, line {first_line[texts[0]]}{f' and {others} more' if others else ''}: {reason}")
