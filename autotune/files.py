"""Writing files that other processes may be reading."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, data: bytes) -> None:
    """Readers see the old bytes or the new, even after a crash. Creates the folder; keeps links and permissions."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(target.parent)
    while not _replaced(target, data):
        pass


def _replaced(target: Path, data: bytes) -> bool:
    """False if another writer took the draft for an abandoned one, in the moment before it was locked."""
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")  # not tempfile, whose files only the owner may read
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                draft.replace(target)
                return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of writers that were killed, whose locks the kernel has freed."""
    for draft in folder.glob(f".{'[0-9a-f]' * 16}.tmp"):
        with suppress(OSError), draft.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()
