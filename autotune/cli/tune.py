"""`autotune tune`."""

import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import plain_console, print_columns, ratio_text
from autotune.cli.workload import SeparateProjections, TensorParallel, Tokens, Workloads, rows_from

if TYPE_CHECKING:
    from autotune.tuning.job import JobResult

DEMO = ["demo"]
CLEAN_UP_S = 1.0


def tune(
    workloads: Workloads = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the table, study and report go.")] = Path("run"),
    trials: Annotated[int, typer.Option(help="Candidates to try for each problem, earlier runs included.")] = 32,
    seconds: Annotated[float | None, typer.Option(help="A time limit for the whole search.")] = None,
    seed: Annotated[int, typer.Option(help="The sampler's seed.")] = 0,
    sampler: Annotated[str, typer.Option(help="guided, tpe, random, or exhaustive (ignores --trials).")] = "guided",
    replay: Annotated[bool, typer.Option("--replay", help="Search recorded measurements, with no GPU.")] = False,
    reserve_sms: Annotated[int, typer.Option(help="SMs to leave free for other work.")] = 0,
    storage: Annotated[str | None, typer.Option(metavar="URL", help="An Optuna database for the studies.")] = None,
    warm_start: Annotated[bool, typer.Option(help="Begin with the configs that tables hold.")] = True,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Use a Dask scheduler's GPUs.")] = None,
    tokens: Tokens = None,
    tensor_parallel: TensorParallel = 1,
    separate_projections: SeparateProjections = False,
) -> None:
    """Find the fastest kernel for each problem (by default, of the suite demo). Run it again to resume."""
    from rich.progress import MofNCompleteColumn, Progress

    from autotune.tuning.job import run_job
    from autotune.tuning.settings import Settings

    workloads = workloads or DEMO
    rows = rows_from(workloads, tokens, tensor_parallel, separate_projections)
    messages = plain_console(stderr=True)
    if workloads == DEMO and not replay and cluster is None and not _has_gpu():
        messages.print("No GPU was found, so this run replays recorded measurements. Nothing is timed here.")
        replay = True
    settings = Settings(trials, seconds, seed, sampler, replay, reserve_sms, storage, warm_start, cluster)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)
    with _interrupted_once(), progress:
        bar = progress.add_task("replayed trials" if replay else "trials", total=None)
        result = run_job(rows, out, settings, lambda done, total: progress.update(bar, completed=done, total=total))
    _print_winners(result, replay)
    _print_ranges(result)
    _print_notes(result)
    if any(record.error for record in result.records):
        raise typer.Exit(1)


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """`timeout` and job schedulers signal twice, and a second KeyboardInterrupt would skip steps of the clean-up."""
    times: list[float] = []

    def interrupt(*_: object) -> None:
        times.append(time.monotonic())
        if len(times) == 1:
            raise KeyboardInterrupt
        if times[-1] - times[0] > CLEAN_UP_S:
            os._exit(130)  # as safe as kill -9

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, interrupt if before is signal.default_int_handler else before)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _has_gpu() -> bool:
    from autotune.runtime.driver import device_count

    return device_count() > 0


def _print_winners(result: "JobResult", replayed: bool) -> None:
    from autotune.workloads import problem_text

    if not result.records:
        return
    rows, ratios = [], []
    for record in result.records:
        cells = ["none", "-", "-", "-"]
        if winner := record.winner:
            cells[:2] = str(winner.config), f"{winner.time.median_us:.2f}"
            if (library := record.best_library[1]) and library.median_us:
                ratios.append(library.median_us / winner.time.median_us)
                cells[2:] = f"{library.median_us:.2f}", ratio_text(ratios[-1])
        rows.append((problem_text(record.problem), *cells))
    devices = ", ".join(dict.fromkeys(record.device.name for record in result.records))
    console = plain_console()
    console.print(f"Times replayed from a recording on {devices}" if replayed else f"Measured on {devices}")
    print_columns(("problem", "winner", ">time µs", ">library µs", ">ratio"), rows)
    label = " (replayed)" if replayed else ""
    if ratios:
        mean = statistics.geometric_mean(ratios)
        console.print(f"geometric mean: {mean:.3f}x the best library's speed, over {len(ratios)} problems{label}")
    each_s = result.wall_seconds / len(result.records)
    console.print(f"wall time: {result.wall_seconds:.1f} s, {each_s:.2f} s a problem{label}")


def _print_ranges(result: "JobResult") -> None:
    from autotune.workloads import problem_text

    winners = {record.problem: record.winner.config for record in result.records if record.winner}
    for row, points in result.ranges.items():
        configs = [winners[point] for point in points if point in winners]
        counts = f"configs: {len(set(configs))}, points: {len(configs)}"
        plain_console().print(f"range {problem_text(row.problem)} to m={row.m_last}: {counts}", soft_wrap=True)


def _print_notes(result: "JobResult") -> None:
    console = plain_console()
    missing: dict[str, str] = {}
    for record in result.records:
        missing = (record.final.missing_libraries if record.final else {}) | missing
    lines = result.trial_notes
    lines += [f"baseline {route} did not load: {reason}" for route, reason in missing.items()]
    files = {"table": result.directory.table_path, "measurements": result.directory.measurements_path}
    lines += result.notes + [f"{name}: {path}" for name, path in files.items() if path.exists()]
    for line in lines + ([f"report: {result.report}"] if result.report else []):
        console.print(line, soft_wrap=True)
