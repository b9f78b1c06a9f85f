"""`autotune workload`, and the arguments of every command that takes workloads."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.workloads import Row

Workloads = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="WORKLOAD...",
        help="Files, built-in suites, or inline text such as 'gemm m=16 n=4096 k=4096'.",
        show_default=False,
    ),
]
Tokens = Annotated[
    str | None,
    typer.Option("--tokens", metavar="1,16,512", help="For a model config: the numbers of tokens in a step."),
]
TensorParallel = Annotated[
    int, typer.Option("--tensor-parallel", min=1, help="For a model config: the number of GPUs that share each layer.")
]
SeparateProjections = Annotated[
    bool,
    typer.Option(
        "--separate-projections", help="For a model config: q, k, v, gate and up apart, as Transformers runs them."
    ),
]


def rows_from(
    workloads: Sequence[str] | None,
    tokens: str | None = None,
    tensor_parallel: int = 1,
    separate_projections: bool = False,
) -> "list[Row]":
    """Reads a command's workloads, and lists on stderr what cannot be run."""
    from autotune.workloads import SUITES, read_workloads
    from autotune.workloads.columns import whole_number

    if not workloads:
        raise InputError(f"name a workload: a file, inline text, or one of the suites {', '.join(SUITES)}")
    try:
        token_counts = [whole_number(text, smallest=1) for text in tokens.split(",")] if tokens else []
    except InputError as error:
        raise InputError(f"--tokens takes a list such as 1,16,512: {error}") from None
    return read_workloads(
        workloads,
        tokens=token_counts,
        tensor_parallel=tensor_parallel,
        separate_projections=separate_projections,
        skipped=lambda message: print(f"skipped {message}", file=sys.stderr),
    )


def workload(
    workloads: Workloads = None,
    tokens: Tokens = None,
    tensor_parallel: TensorParallel = 1,
    separate_projections: SeparateProjections = False,
) -> None:
    """Print the problems of workloads as canonical CSV."""
    from autotune.workloads import to_csv

    rows = rows_from(workloads, tokens, tensor_parallel, separate_projections)
    typer.echo(to_csv(rows).encode(), nl=False)  # UTF-8 in any locale
