"""A run's directory, which several jobs may share."""

from pathlib import Path

from filelock import FileLock
from msgspec.structs import replace

from autotune.report import measurements
from autotune.report.measurements import Record, read_measurements, write_measurements
from autotune.runtime.table import Entry, Table, read_table, update_table


def best_library(record: Record) -> tuple[str, float | None]:
    """The fastest library route in the final, and its time."""
    libraries = record.final.libraries if record.final else {}
    name = min(libraries, key=lambda route: libraries[route].median_us, default="")
    return name, libraries[name].median_us if name else None


class RunDirectory:
    def __init__(self, path: Path) -> None:
        """Refuses damaged files now, before any time is spent."""
        self.path = path
        self.table_path = path / "table.json"
        self.measurements_path = path / measurements.FILE_NAME
        self.log_path = path / "worker.log"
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

    def store(self, record: Record) -> None:
        """A winner is replaced only by another, and a measured one never by a replayed one."""
        with self.lock("results"):
            if winner := record.winner:
                library, library_us = best_library(record)
                entry = Entry(
                    problem=record.problem,
                    config=winner.config,
                    device=record.device,
                    toolchain=record.toolchain,
                    time_us=winner.time.median_us,
                    spread_us=winner.time.spread_us,
                    time_without_dependent_launch_us=winner.time_without_dependent_launch.median_us,
                    library_us=library_us,
                    library=library,
                    replayed=record.replayed,
                )
                update_table(self.table_path, [entry])
            records = {(each.problem, each.device): each for each in self._records()}
            old = records.get((record.problem, record.device))
            if old and old.winner and (not record.winner or record.replayed > old.replayed):
                return
            if old and (old.toolchain, old.replayed) == (record.toolchain, record.replayed):
                searched = (old.trials, old.final) != (record.trials, record.final)
                record = replace(record, wall_seconds=old.wall_seconds + searched * record.wall_seconds)
            if record != old:
                records[record.problem, record.device] = record
                write_measurements(self.measurements_path, records.values())
