"""Tells what a workload is (a file, a suite's name or inline text) and hands it to its reader."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from autotune.errors import InputError
from autotune.problems import Problem
from autotune.workloads.columns import suggestion
from autotune.workloads.inline import read_inline
from autotune.workloads.row import Row, merged
from autotune.workloads.spreadsheet import read_csv

SUITES = {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.csv"))}


def _warn(message: str) -> None:
    warnings.warn(f"skipped {message}", stacklevel=2)


def read_workloads(
    sources: Sequence[str | Path],
    *,
    tokens: Sequence[int] = (),
    tensor_parallel: int = 1,
    separate_projections: bool = False,
    skipped: Callable[[str], None] = _warn,
) -> list[Row]:
    return merged(row for source in sources for row in _read(source))


def read_problem(text: str | Path) -> Problem:
    """The problem of a workload that has exactly one."""
    problems = {problem for row in read_workloads([text]) for problem in row.problems()}
    if len(problems) != 1:
        raise InputError(f"expected one problem, such as 'gemm m=16 n=4096 k=4096', but {text} has {len(problems)}")
    return problems.pop()


def _read(source: str | Path) -> Iterator[Row]:
    if isinstance(source, str) and not os.path.isfile(source):  # noqa: PTH113
        if "=" in source:
            return iter([read_inline(source)])
        if source not in SUITES:
            raise InputError(f"{source!r} is neither a file nor a built-in suite; {suggestion(source, SUITES)}")
        source = SUITES[source]
    return read_csv(Path(source).read_text(), str(source))
