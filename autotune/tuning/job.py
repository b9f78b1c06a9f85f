"""`tune`: from workloads to a table and a report."""

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from operator import methodcaller
from pathlib import Path

from msgspec.structs import replace

from autotune.builder.pool import CompilerPool
from autotune.builder.toolchain import Toolchain
from autotune.device import Device
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.problems import AnyProblem, KernelProblem, Problem
from autotune.report import load_libraries, write_report
from autotune.report.measurements import Record
from autotune.runtime.table import Table
from autotune.tuning.directory import RunDirectory
from autotune.tuning.gpus import Gpu, local_gpus
from autotune.tuning.replay import replay_assignments
from autotune.tuning.runner import Crew, Progress, Runner
from autotune.tuning.schedule import Assignment
from autotune.tuning.settings import Settings
from autotune.tuning.station import LocalStation, Station
from autotune.tuning.worker import Worker
from autotune.workloads import Row, problem_text, read_workloads
from autotune.workloads.row import MAX_COUNT

Source = Problem | Row | PathLike
Orders = dict[AnyProblem, Callable[[Gpu], Assignment]]  # each problem's assignment, once it has been dealt a GPU


@dataclass(frozen=True)
class JobResult:
    directory: RunDirectory
    records: list[Record]  # of this job's problems, in their order
    skipped: list[Problem]
    ranges: dict[Row, list[Problem]]  # the points that share winners
    wall_seconds: float
    report: Path | None

    @property
    def notes(self) -> list[str]:
        return (
            [f"skipped '{problem_text(problem)}': it has a zero size" for problem in self.skipped]
            + [f"failed '{problem_text(record.problem)}': {record.error}" for record in self.records if record.error]
            + self._load_notes
        )

    @property
    def trial_notes(self) -> list[str]:
        """A line for each kind of failed trial."""
        failures: dict[str, list[str]] = {}
        for record in self.records:
            for trial in record.trials:
                if trial.time_us is None:
                    where = f"{problem_text(record.problem)} with {trial.config}"
                    failures.setdefault(trial.outcome, []).append(f"{where}: {trial.detail}")
        return [f"{kind} trials: {len(details)}; the first was {details[0]}" for kind, details in failures.items()]

    @property
    def _load_notes(self) -> list[str]:
        loads = [record.other_load for record in self.records if record.other_load]
        share = f"{len(loads)} of {len(self.records)} problems"
        return [f"other load may have disturbed the times of {share}: {loads[0]}"] if loads else []


def tune(
    problems: Source | Iterable[Source],
    out: PathLike = "run",
    *,
    trials: int = 32,
    seconds: float | None = None,
    seed: int = 0,
    sampler: str = "guided",
    replay: bool = False,
    reserve_sms: int = 0,
    storage: str | None = None,
    warm_start: bool = True,
    cluster: str | None = None,
) -> Table:
    """Tune problems, rows or workloads into the directory `out`, and return its table. Run again, it resumes.

    A problem that cannot be tuned gives a warning and no entry. docs/tuning.md explains the options.
    """
    settings = Settings(trials, seconds, seed, sampler, replay, reserve_sms, storage, warm_start, cluster)
    result = run_job(problems, out, settings)
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result.directory.table()


def run_job(
    problems: Source | Iterable[Source],
    out: PathLike,
    settings: Settings,
    progress: Progress = lambda done, total: None,
    gpus: Sequence[Gpu] | None = None,
) -> JobResult:
    """`tune`, with every record. `gpus` are by default all the local ones."""
    sources = problems if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    given = [row for source in sources for row in _rows(source)]
    rows, ranges = _one_row_a_problem(given), _ranges(given)
    skipped = [row.problem for row in rows if _is_empty(row.problem)]
    rows = [row for row in rows if not _is_empty(row.problem)]
    orders: Orders = {row.problem: methodcaller("assign", row) for row in rows}
    replayed = replay_assignments(rows, settings.reserve_sms) if settings.replay else None
    discover = (lambda: gpus) if gpus and not settings.cluster else partial(local_gpus, settings.reserve_sms)
    return dataclasses.replace(run_orders(orders, out, settings, discover, progress, ranges, replayed), skipped=skipped)


def run_orders(
    orders: Orders,
    out: PathLike,
    settings: Settings,
    discover: Callable[[], Sequence[Gpu]],
    progress: Progress,
    ranges: dict[Row, list[Problem]],
    replayed: Sequence[Assignment] | None = None,
) -> JobResult:
    """A job of any kernel family. `discover` lists the GPUs of the machine that calls it."""
    started = time.monotonic()
    directory = RunDirectory(Path(out).absolute())
    with ExitStack() as stack:
        crews = _crews(orders, replayed, settings, discover, directory.log_path, stack)
        directory.create()
        stack.enter_context(ThreadPoolExecutor(1)).submit(load_libraries)  # while the GPUs' workers start
        Runner(directory, settings, progress).run(crews, ranges.values())
    wall_seconds = time.monotonic() - started

    by_problem = {each.record.problem: each.record for crew in crews for each in crew.assignments}
    records = [by_problem[problem] for problem in orders]
    records = [each if each.winner or each.error else replace(each, error="the time ran out") for each in records]
    with directory.lock("results"):
        report = write_report(directory.path) if directory.measurements_path.exists() else None
    return JobResult(directory, records, [], ranges, wall_seconds, report)


def _is_empty(problem: Problem) -> bool:
    sizes = (getattr(problem, name) for name in problem.SIZES)
    return any(0 in size if isinstance(size, tuple) else size == 0 for size in sizes)


def _rows(source: object) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        return read_workloads([source if isinstance(source, str) else Path(source)])
    if isinstance(source, Problem):
        return [Row(source)]
    if isinstance(source, Row):
        return [source]
    if isinstance(source, KernelProblem):
        raise InputError(f"only its Kernel has the source of '{source}': call that Kernel's tune")
    raise InputError(f"cannot tune a {type(source).__name__}: give problems, rows, or workloads as text or paths")


def _one_row_a_problem(given: Sequence[Row]) -> list[Row]:
    """A range's count is shared among its problems, and a problem that recurs keeps its first name."""
    rows: dict[Problem, Row] = {}
    for row in given:
        members = row.problems()
        for problem in members:
            first = rows.get(problem)
            count = max(row.count // len(members), 1) + (first.count if first else 0)
            rows[problem] = Row(problem, first.name if first else row.name, min(count, MAX_COUNT))
    if not rows:
        raise InputError("there are no problems to tune")
    return list(rows.values())


def _ranges(given: Sequence[Row]) -> dict[Row, list[Problem]]:
    """A point belongs to the first range that has it, unless it has a row of its own, and so keeps its own winner."""
    taken = {row.problem for row in given if row.m_last is None}
    ranges = {}
    for row in given:
        if points := [each for each in row.problems() if each not in taken and not _is_empty(each)]:
            ranges[row] = points
            taken.update(points)
    return ranges


def _crews(
    orders: Orders,
    replayed: Sequence[Assignment] | None,
    settings: Settings,
    discover: Callable[[], Sequence[Gpu]],
    log: Path,
    stack: ExitStack,
) -> list[Crew]:
    if settings.cluster:
        if not find_spec("distributed"):
            raise InputError("a cluster needs Dask: install gpu-autotune[cluster]")
        from autotune.tuning.cluster import connect

        cluster = stack.enter_context(connect(settings.cluster))
        if replayed is not None:
            return [Crew(cluster.claim_for_replay(), replayed)]
        return _deal(orders, cluster.claim_gpus(discover))
    compilers = CompilerPool()
    if replayed is not None:
        return [Crew([LocalStation(Worker(), compilers)], replayed)]
    return _deal(orders, [(gpu, LocalStation(gpu.worker(log), compilers)) for gpu in discover()])


def _deal(orders: Orders, stations: Sequence[tuple[Gpu, Station]]) -> list[Crew]:
    """Identical GPUs share a queue. Between models the deal is fixed, so that a second run finds its studies."""
    dealt = [(gpu, assign(gpu)) for (gpu, _), assign in zip(cycle(stations), orders.values())]
    crews: dict[tuple[Device, Toolchain], list[Station]] = {}
    for gpu, station in stations:
        crews.setdefault((gpu.device, gpu.toolchain), []).append(station)
    return [
        Crew(crew, [assignment for gpu, assignment in dealt if (gpu.device, gpu.toolchain) == model])
        for model, crew in crews.items()
    ]
