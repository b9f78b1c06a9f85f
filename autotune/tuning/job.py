"""`tune`: from workloads to a table and a report."""

import os
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from autotune.device import Device
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.problems import Problem
from autotune.report import write_report
from autotune.report.measurements import Record
from autotune.runtime.table import Table
from autotune.tuning.directory import RunDirectory
from autotune.tuning.gpus import Gpu, local_gpus
from autotune.tuning.replay import replay_assignments
from autotune.tuning.runner import Crew, Progress, Runner, Settings
from autotune.tuning.worker import Worker, WorkerProcess
from autotune.workloads import Row, problem_text, read_workloads
from autotune.workloads.row import MAX_COUNT

Source = Problem | Row | PathLike


@dataclass(frozen=True)
class JobResult:
    directory: RunDirectory
    records: list[Record]  # of this job's problems, in their order
    skipped: list[Problem]
    wall_seconds: float
    report: Path | None

    @property
    def notes(self) -> list[str]:
        return [f"skipped '{problem_text(problem)}': it has a zero size" for problem in self.skipped] + [
            f"failed '{problem_text(record.problem)}': {record.error}" for record in self.records if record.error
        ]


def tune(
    problems: Source | Iterable[Source],
    out: PathLike = "run",
    *,
    trials: int = 48,
    seconds: float | None = None,
    seed: int = 0,
    sampler: str = "guided",
    replay: bool = False,
    reserve_sms: int = 0,
    storage: str | None = None,
    warm_start: bool = True,
) -> Table:
    """Tune problems, rows or workloads into the directory `out`, and return its table. Run again, it resumes.

    A problem that cannot be tuned gives a warning and no entry. docs/tuning.md explains the options.
    """
    result = run_job(problems, out, Settings(trials, seconds, seed, sampler, replay, reserve_sms, storage, warm_start))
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
    started = time.monotonic()
    rows = _one_row_a_problem(problems)
    skipped = [row.problem for row in rows if _is_empty(row.problem)]
    rows = [row for row in rows if not _is_empty(row.problem)]
    directory = RunDirectory(Path(out).absolute())
    if settings.replay:
        crews = [Crew([Worker()], replay_assignments(rows, settings.reserve_sms))]
    else:
        crews = _deal(rows, gpus or local_gpus(settings.reserve_sms), directory.log_path)
    directory.create()
    Runner(directory, settings, progress).run(crews)
    wall_seconds = time.monotonic() - started

    by_problem = {each.record.problem: each.record for crew in crews for each in crew.assignments}
    records = [by_problem[row.problem] for row in rows]
    records = [each if each.winner or each.error else replace(each, error="the time ran out") for each in records]
    with directory.lock("results"):
        report = write_report(directory.path) if directory.measurements_path.exists() else None
    return JobResult(directory, records, skipped, wall_seconds, report)


def _is_empty(problem: Problem) -> bool:
    return any(getattr(problem, size) == 0 for size in problem.SIZES)


def _rows(source: object) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        return read_workloads([source if isinstance(source, str) else Path(source)])
    if isinstance(source, Problem):
        return [Row(source)]
    if isinstance(source, Row):
        return [source]
    raise InputError(f"cannot tune a {type(source).__name__}: give problems, rows, or workloads as text or paths")


def _one_row_a_problem(problems: Source | Iterable[Source]) -> list[Row]:
    """A range's count is shared among its problems, and a problem that recurs keeps its first name."""
    sources = problems if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    rows: dict[Problem, Row] = {}
    for row in (row for source in sources for row in _rows(source)):
        members = row.problems()
        for problem in members:
            first = rows.get(problem)
            count = max(row.count // len(members), 1) + (first.count if first else 0)
            rows[problem] = Row(problem, first.name if first else row.name, min(count, MAX_COUNT))
    if not rows:
        raise InputError("there are no problems to tune")
    return list(rows.values())


def _deal(rows: Sequence[Row], gpus: Sequence[Gpu], log: Path) -> list[Crew]:
    """Identical GPUs share a queue. Between models the deal is fixed, so that a second run finds its studies."""
    assignments = [gpus[index % len(gpus)].assign(row) for index, row in enumerate(rows)]
    workers: dict[Device, list[Worker]] = {}
    for gpu in gpus:
        workers.setdefault(gpu.device, []).append(WorkerProcess(gpu.visible_as, log))
    return [
        Crew(crew, [each for each in assignments if each.record.device == device]) for device, crew in workers.items()
    ]
