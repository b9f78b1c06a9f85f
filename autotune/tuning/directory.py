"""A run's directory, which several jobs may share."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock
from msgspec.structs import replace

from autotune.problems import KernelProblem
from autotune.report import measurements
from autotune.report.measurements import Finalist, Record, read_measurements, write_measurements
from autotune.runtime.table import Entry, KernelEntry, Table, read_table, update_table

WRITING_SHARE = 0.05  # of the job's time, at most


class RunDirectory:
    def __init__(self, path: Path) -> None:
        """Refuses damaged files now, before any time is spent."""
        self.path = path
        self.table_path = path / "table.json"
        self.measurements_path = path / measurements.FILE_NAME
        self.log_path = path / "worker.log"
        self._pending: list[Record] = []
        self._expected: list[Record] = []
        self._next_write = 0.0
        self._writing = threading.RLock()
        self.table()
        self._records()

    def create(self) -> None:
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)

    def lock(self, name: str) -> FileLock:
        return FileLock(self.path / ".locks" / name)

    def table(self) -> Table:
        return read_table(self.table_path) if self.table_path.exists() else Table()

    def _records(self) -> list[Record]:
        return read_measurements(self.measurements_path) if self.measurements_path.exists() else []

    def expect(self, records: Iterable[Record]) -> None:
        """Writes add those that the file lacks, so that a killed job's report shows what it left undone."""
        self._expected = list(records)

    def store(self, record: Record, may_write: bool = True) -> None:
        """Both files are rewritten whole, so as they grow, records wait for the next write or for `flush`."""
        with self._writing:
            self._pending.append(record)
            if may_write and time.monotonic() >= self._next_write:
                self.flush()

    def flush(self) -> None:
        with self._writing, self.lock("results"):
            started = time.monotonic()
            if entries := [_entry(record, record.winner) for record in self._pending if record.winner]:
                update_table(self.table_path, entries)
            old = {(each.problem, each.device): each for each in self._records()}
            records = dict(old)
            for record in self._pending:
                key = record.problem, record.device
                records[key] = _merged(records[key], record) if key in records else record
            for record in self._expected:
                records.setdefault((record.problem, record.device), record)
            if records != old:
                write_measurements(self.measurements_path, records.values())
            self._pending.clear()
            self._next_write = started + (time.monotonic() - started) / WRITING_SHARE


def _entry(record: Record, winner: Finalist) -> Entry:
    library, theirs = record.best_library
    kind: Callable[..., Entry] = KernelEntry if isinstance(record.problem, KernelProblem) else Entry
    return kind(
        problem=record.problem,
        config=winner.config,
        device=record.device,
        toolchain=record.toolchain,
        time_us=winner.time.median_us,
        spread_us=winner.time.spread_us,
        time_without_dependent_launch_us=winner.time_without_dependent_launch.median_us,
        library_us=theirs.median_us if theirs else None,
        library=library,
        replayed=record.replayed,
    )


def _merged(old: Record, new: Record) -> Record:
    """A winner is replaced only by another, and a measured one never by a replayed one."""
    if old.winner and (not new.winner or new.replayed > old.replayed):
        return old
    if (old.toolchain, old.replayed) != (new.toolchain, new.replayed):
        return new
    searched = (old.trials, old.final) != (new.trials, new.final)
    return replace(new, wall_seconds=old.wall_seconds + searched * new.wall_seconds)
