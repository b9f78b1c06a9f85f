"""`autotune bench`."""

import csv
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from autotune.cli.options import Tables, load_tables, plain_console, print_columns, ratio_text
from autotune.cli.workload import SeparateProjections, TensorParallel, Tokens, Workloads, rows_from
from autotune.errors import GpuError

if TYPE_CHECKING:
    from autotune.device import Device
    from autotune.problems import Problem
    from autotune.tuning.bench import BenchRow
    from autotune.tuning.protocol import Timing

Item = TypeVar("Item")
CsvFile = Annotated[Path | None, typer.Option("--csv", help="Write every route's time here, a line for each.")]


def bench(
    workloads: Workloads = None,
    tables: Tables = None,
    csv_file: CsvFile = None,
    tokens: Tokens = None,
    tensor_parallel: TensorParallel = 1,
    separate_projections: SeparateProjections = False,
) -> None:
    """Verify the public call, and time it beside the libraries and the floor. Exits 1 if a problem fails."""
    by_workload = _problems_by_workload(workloads or [], tokens, tensor_parallel, separate_projections)
    problems = list(dict.fromkeys(problem for group in by_workload.values() for problem in group))
    load_tables(tables)
    device = required_gpu()
    results: dict[Problem, BenchRow] = {}
    with Path(csv_file or os.devnull).open("w", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(("problem", "origin", "config", "device", "route", "time_us", "spread_us"))
        for problem in with_progress(problems):
            if row := bench_or_report(problem):
                results[problem] = row
                writer.writerows(_csv_lines(row, device))
    _print_rows(problems, results)
    print(f"\nMeasured on {device.name}. Times are medians in us, ± the interquartile range; the floor is an estimate.")
    print("A ratio is the best library's time over ours. 'no DL' is without dependent launch.\n")
    _print_means([*by_workload.items(), *([("overall", problems)] if len(by_workload) > 1 else [])], results)
    print_missing_baselines(results.values())
    exit_if_failed(len(problems) - len(results), len(problems))


def _problems_by_workload(
    workloads: Sequence[str], tokens: str | None, tensor_parallel: int, separate_projections: bool
) -> "dict[str, Collection[Problem]]":
    if not workloads:
        rows_from(workloads)  # raises the error that every command gives
    # A workload that is read alone refuses a model's options, unless it is a model's config or folder.
    models = [name for name in workloads if name.endswith(".json") or os.path.isdir(name)] or workloads  # noqa: PTH112
    rows = {
        name: rows_from([name], tokens, tensor_parallel, separate_projections) if name in models else rows_from([name])
        for name in workloads
    }
    return {name: dict.fromkeys(problem for row in rows[name] for problem in row.problems()) for name in rows}


def required_gpu() -> "Device":
    from autotune.runtime import driver

    if not driver.device_count():
        raise GpuError("this command measures on an NVIDIA GPU, and none was found")
    return driver.describe_device(0)


def with_progress(items: Sequence[Item]) -> Iterable[Item]:
    from rich.progress import track

    console = plain_console(stderr=True)
    return track(items, "Timing", console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)


def bench_or_report(problem: "Problem") -> "BenchRow | None":
    from autotune.tuning.bench import bench_problem
    from autotune.workloads import problem_text

    try:
        return bench_problem(problem)
    except Exception as error:  # CuPy's and the libraries' too: one problem must not cost the others
        print(f"failed: {problem_text(problem)}: {type(error).__name__}: {error}", file=sys.stderr)
        return None


def speedup(row: "BenchRow", time: "Timing") -> float | None:
    library_us = min((timing.median_us for timing in row.libraries.values()), default=0.0)
    return library_us / time.median_us if library_us and time.median_us else None


def print_missing_baselines(rows: "Iterable[BenchRow]") -> None:
    if missing := {route: why for row in rows for route, why in row.missing_libraries.items()}:
        print("\nThese baselines could not be loaded, so this run meets no target:")
        for route, why in missing.items():
            print(f"  {route}: {why}")


def exit_if_failed(failed: int, total: int) -> None:
    if failed:
        print(f"{failed} of {total} failed", file=sys.stderr)
        raise typer.Exit(1)


def _csv_lines(row: "BenchRow", device: "Device") -> Iterator[tuple[object, ...]]:
    from autotune.workloads import problem_text

    start = (problem_text(row.problem), row.origin, row.config, device.name)
    ours = {"autotune": row.time, "autotune without dependent launch": row.time_without_dependent_launch}
    for route, timing in (ours | row.libraries).items():
        yield *start, route, f"{timing.median_us:.3f}", f"{timing.spread_us:.3f}"
    for route in row.missing_libraries:
        yield *start, route, "", ""
    yield *start, "floor (estimate)", f"{row.floor_us:.3f}", ""


def _print_rows(problems: "Iterable[Problem]", results: "Mapping[Problem, BenchRow]") -> None:
    from autotune.workloads import problem_text

    print_columns(
        ("problem", "origin", ">time", ">no DL", ">library", "best library", ">floor", ">ratio"),
        ((problem_text(p), *(_cells(results[p]) if p in results else ["failed"])) for p in problems),
    )


def _cells(row: "BenchRow") -> tuple[str, ...]:
    best = min(row.libraries, key=lambda route: row.libraries[route].median_us, default=None)
    return (
        row.origin,
        f"{row.time.median_us:.2f} ± {row.time.spread_us:.2f}",
        f"{row.time_without_dependent_launch.median_us:.2f}",
        f"{row.libraries[best].median_us:.2f}" if best else "-",
        best or "none",
        f"{row.floor_us:.2f}",
        ratio_text(speedup(row, row.time)),
    )


def _print_means(groups: "Iterable[tuple[str, Collection[Problem]]]", results: "Mapping[Problem, BenchRow]") -> None:
    lines = []
    for name, problems in groups:
        rows = [results[problem] for problem in problems if problem in results]
        pairs = [(speedup(row, row.time), speedup(row, row.time_without_dependent_launch)) for row in rows]
        ratios = [(with_it, without) for with_it, without in pairs if with_it and without]
        means = [ratio_text(geometric_mean(column)) for column in zip(*ratios, strict=True)]
        lines.append((name, f"{len(ratios)} of {len(problems)}", *(means or ["-", "-"])))
    print_columns(("workload", ">compared", ">geometric mean", ">no DL"), lines)
