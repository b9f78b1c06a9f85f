"""A row as one line of text: gemm m=16 n=4096 k=4096 dtype=bf16."""

import shlex

from autotune.errors import InputError
from autotune.problems import AnyProblem, KernelProblem
from autotune.workloads.columns import FREE_TEXT, cells_of, check_columns, column_name, needed_columns, row_from_cells
from autotune.workloads.row import Row

MAX_INLINE_CHARACTERS = 65_536


def read_inline(text: str) -> Row:
    if len(text) > MAX_INLINE_CHARACTERS:
        raise InputError(f"inline text may have at most {MAX_INLINE_CHARACTERS} characters")
    try:
        words = shlex.split(text)
        if words and "=" not in words[0]:
            words[0] = f"op={words[0]}"
        cells = [_cell(word) for word in words]
        check_columns([column for column, _ in cells])
        return row_from_cells(dict(cells))
    except ValueError as error:  # shlex's, and our InputError
        raise InputError(f"in {text[:200]!r}: {error}") from None


def _cell(word: str) -> tuple[str, str]:
    heading, equals, value = word.partition("=")
    if not (heading and equals):
        raise InputError(f"expected column=value, not {word[:80]!r}; quote a value with spaces: epilogue='acc * 2'")
    column = column_name(heading)
    if "," in value and column not in FREE_TEXT:  # m=1,128 must not pass for 1128
        raise InputError(f"{word[:80]!r} has a comma; part columns with spaces, and write a range as m=1..128")
    return column, value


def problem_text(problem: AnyProblem) -> str:
    """The shortest inline form that names the op and the type. `read_problem` reads a built-in one back."""
    if isinstance(problem, KernelProblem):
        return str(problem)
    row = Row(problem)
    shown = needed_columns(row) - {"op"}
    words = [f"{column}={shlex.quote(text)}" for column, text in cells_of(row).items() if column in shown]
    return " ".join([problem.op, *words])
