"""An Optuna journal that outlives kill -9 and a full disk. Optuna's own file backend can read it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import BaseJournalBackend

from autotune.errors import InputError

FILE_NAME = "study.journal"
# They are written for Optuna's own tools. Each trial repeats every axis, which read back takes a megabyte a problem.
UNREAD_FIELDS = ("params", "distributions")


class Journal(BaseJournalBackend):
    """A line counts once it has its newline. JournalStorage serialises the threads of one process."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offsets = [0]  # where each line that has been read starts, and the next

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """Gives the file's size. The kernel frees this lock when its holder dies."""
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            yield os.fstat(self._descriptor).st_size
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        del self._offsets[log_number_from + 1 :]
        logs = []
        with self._locked(), open(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._offsets[-1])
            for line in takewhile(lambda line: line.endswith(b"\n"), file):
                try:
                    log = msgspec.json.decode(line, type=dict)
                    logs.append({key: value for key, value in log.items() if key not in UNREAD_FIELDS})
                except ValueError:
                    raise InputError(f"line {len(self._offsets)} of {FILE_NAME} is damaged: delete the file") from None
                self._offsets.append(self._offsets[-1] + len(line))
        return logs

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = b"".join(msgspec.json.encode(log) + b"\n" for log in logs)
        with self._locked() as size:
            unread = os.pread(self._descriptor, max(size - self._offsets[-1], 0), self._offsets[-1])
            whole_bytes = self._offsets[-1] + unread.rfind(b"\n") + 1
            if whole_bytes < size:
                os.ftruncate(self._descriptor, whole_bytes)
            while data:  # no fsync: the page cache outlives the process
                data = data[os.write(self._descriptor, data) :]


@contextmanager
def open_storage(directory: Path, url: str | None = None) -> Iterator[BaseStorage]:
    """The database at `url`, or else the directory's journal."""
    if url is None:
        with (directory / FILE_NAME).open("a+b", buffering=0) as file:
            yield JournalStorage(Journal(file.fileno()))
        return
    try:
        database = RDBStorage(url)
    except Exception as error:  # each database driver has its own
        raise InputError(f"cannot open the storage: {error}") from error
    try:
        yield database
    finally:
        database.engine.dispose()
