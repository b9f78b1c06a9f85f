"""A task whose space is the configs that a real run measured, and whose GPU is that run's record."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from autotune import paths
from autotune.config import SHAPE_AXES
from autotune.errors import GpuError
from autotune.kernel_config import AnyConfig, axis_values
from autotune.problems import AnyProblem
from autotune.report.measurements import Final, Record, read_measurements
from autotune.tuning.schedule import Assignment
from autotune.tuning.worker_main import TrialError
from autotune.workloads import Row, problem_text


class ReplayTask:
    """Its own rig, too."""

    def __init__(self, recording: Record) -> None:
        self.problem = recording.problem
        self._recording = recording
        # Sorted, so that the recorded search's order gives the replayed one no hint.
        self._trials = {each.config: each for each in sorted(recording.trials, key=lambda each: each.config)}
        fields = axis_values(next(iter(self._trials)))
        self._axes = {axis: sorted({getattr(config, axis) for config in self._trials}) for axis in fields}

    def axes(self) -> dict[str, list[Any]]:
        return self._axes

    def candidates(self) -> list[AnyConfig]:
        return list(self._trials)

    def variations(self, config: AnyConfig) -> list[AnyConfig]:
        """The recorded configs of the same kernel shape that differ in one choice."""
        values = axis_values(config).items()
        return [
            other
            for other in self._trials
            if all(getattr(other, axis, None) == getattr(config, axis, None) for axis in SHAPE_AXES)
            and sum(getattr(other, axis) != value for axis, value in values) == 1
        ]

    def is_legal(self, config: AnyConfig) -> bool:
        return config in self._trials

    def estimate_us(self, config: AnyConfig) -> float:
        return self._trials[config].estimate_us or 1.0  # with no estimates, the model has no preference

    def build(self, config: AnyConfig) -> None:
        return None

    def rig(self) -> "ReplayTask":
        return self

    def measure(self, config: AnyConfig, binary: None, cutoff_us: float) -> float:
        trial = self._trials[config]
        if not trial.time_us:
            raise TrialError(trial.outcome, trial.detail)
        return trial.time_us

    def compare(self, configs: Sequence[AnyConfig]) -> Final:
        """Only recorded finalists have a spread and a library time: those among `configs`, or failing that all."""
        final = self._recording.final
        assert final is not None
        return replace(
            final, finalists=tuple(each for each in final.finalists if each.config in configs) or final.finalists
        )


def read_recordings(folder: Path, reserve_sms: int = 0) -> dict[AnyProblem, Record]:
    """For each problem, the finished real run with most trials."""
    files = sorted([*folder.glob("*.json"), *folder.glob("*.json.gz")])
    records = [record for file in files for record in read_measurements(file)]
    return {
        record.problem: record
        for record in sorted(records, key=lambda record: len(record.trials))
        if record.trials and record.final and not record.replayed and record.device.reserved_sms == reserve_sms
    }


def replay_assignments(rows: Sequence[Row], reserve_sms: int = 0) -> list[Assignment]:
    recordings = read_recordings(paths.RECORDINGS, reserve_sms)
    if missing := [row.problem for row in rows if row.problem not in recordings]:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        wanted = f"'{problem_text(missing[0])}'{others}" + f" with {reserve_sms} SMs reserved" * (reserve_sms > 0)
        raise GpuError(f"there is no recording of {wanted} to replay: tune it on a GPU")
    return [_assignment(row, recordings[row.problem]) for row in rows]


def _assignment(row: Row, recording: Record) -> Assignment:
    blank = replace(recording, trials=(), final=None, winner=None, error="")
    record = replace(blank, name=row.name, count=row.count, replayed=True)
    return Assignment(ReplayTask(recording), record, hashlib.sha256(msgspec.json.encode(recording)).hexdigest())
