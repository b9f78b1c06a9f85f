"""Arguments and options that several commands share."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

if TYPE_CHECKING:
    from rich.console import Console

    from autotune.problems import Problem

ProblemText = Annotated[
    str,
    typer.Argument(metavar="PROBLEM", help='A workload of one row, such as "gemm m=16 n=4096 k=4096 dtype=bf16".'),
]
Arch = Annotated[str | None, typer.Option("--arch", help="An architecture, such as sm90. With it, no GPU is needed.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Tables = Annotated[list[Path] | None, typer.Option("--table", help="A table to load. Repeat it; later tables win.")]


def problem_from(text: str) -> "Problem":
    from autotune.workloads import read_problem

    return read_problem(text)


def load_tables(tables: list[Path] | None) -> None:
    from autotune.runtime.lookup import load

    for table in tables or ():
        load(table)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def plain_console(*, stderr: bool = False) -> "Console":
    """Prints users' text as it is, with no markup, and does not wrap what goes to a pipe."""
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def print_columns(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A heading that starts with ">" marks a column of numbers, which is set to the right."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        number = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if number else "left", overflow="fold", no_wrap=number)
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)


def ratio_text(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"
