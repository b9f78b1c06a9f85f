"""The dispatch table on disk: validated when read, and only ever replaced whole, under a lock."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from autotune.builder.toolchain import Toolchain
from autotune.config import Config
from autotune.device import Device
from autotune.errors import InputError
from autotune.files import PathLike, write_atomically
from autotune.kernel_config import KernelConfig
from autotune.problems import KernelProblem, Problem

FORMAT = 1
MAX_TABLE_BYTES = 2**27  # about 110,000 entries

Microseconds = Annotated[float, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """The winner for one problem on one device."""

    problem: Problem
    config: Config
    device: Device
    toolchain: Toolchain
    time_us: Microseconds
    spread_us: Microseconds
    time_without_dependent_launch_us: Microseconds
    library_us: Microseconds | None  # the best library route in the same run, if any loaded
    library: str
    replayed: bool = False  # the times come from a recording

    @property
    def key(self) -> tuple[Problem, Device]:
        return self.problem, self.device

    @property
    def speedup(self) -> float | None:
        return self.library_us / self.time_us if self.library_us and self.time_us else None


class KernelEntry(Entry, frozen=True):
    """That of a user's own kernel. Only the Kernel can say whether its config is legal."""

    problem: KernelProblem  # type: ignore[assignment]
    config: KernelConfig  # type: ignore[assignment]


class Table(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    entries: tuple[Entry, ...] = ()
    kernel_entries: tuple[KernelEntry, ...] = ()

    @property
    def all_entries(self) -> tuple[Entry, ...]:
        return self.entries + self.kernel_entries


class _TableFile(msgspec.Struct, forbid_unknown_fields=True):
    format: Annotated[int, msgspec.Meta(ge=1, le=FORMAT)]
    entries: tuple[Entry, ...]
    kernel_entries: tuple[KernelEntry, ...] = ()


class _Header(msgspec.Struct):
    """What every format has, so that a newer table is not mistaken for a damaged one."""

    format: Annotated[int, msgspec.Meta(ge=1)]


Preference = Callable[[Entry, Entry], Entry]  # (old, new) -> the one to keep


def newer(old: Entry, new: Entry) -> Entry:
    return old if new.replayed and not old.replayed else new


def better(old: Entry, new: Entry) -> Entry:
    """Runs differ in clocks and load, so each is judged by its own library time. Without that, by time alone."""
    if old.replayed != new.replayed:
        return newer(old, new)
    if old.speedup and new.speedup:
        return old if old.speedup > new.speedup else new
    return old if old.time_us < new.time_us else new


def read_table(path: PathLike) -> Table:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the table {path}: {error.strerror}") from error
    return decode_table(data, str(path))


def update_table(path: PathLike, entries: Iterable[Entry], prefer: Preference = newer) -> Table:
    """Add entries to a table, which need not exist. `prefer` settles two for the same problem and device."""
    from filelock import FileLock  # slow to import, and readers need no lock

    target, added = Path(path).resolve(), tuple(entries)
    with FileLock(target.with_name(f".{target.name}.lock")):
        kept: dict[tuple[Problem, Device], Entry] = {}
        for entry in (read_table(path).all_entries if target.exists() else ()) + added:
            kept[entry.key] = prefer(kept[entry.key], entry) if entry.key in kept else entry
        built_in = _lines(entry for entry in kept.values() if not isinstance(entry, KernelEntry))
        users = [entry for entry in kept.values() if isinstance(entry, KernelEntry)]
        kernel_entries = b', "kernel_entries": %b' % _lines(users) if users else b""
        data = b'{"format": %d, "entries": %b%b}\n' % (FORMAT, built_in, kernel_entries)
        table = decode_table(data, f"the update to {path}")  # never write what would not load
        write_atomically(target, data)
    return table


def _lines(entries: Iterable[Entry]) -> bytes:
    return b"[\n%b\n]" % b",\n".join(map(msgspec.json.encode, entries))


def decode_table(data: bytes, name: str) -> Table:
    if len(data) > MAX_TABLE_BYTES:
        raise InputError(f"{name} is too large: a table holds at most {MAX_TABLE_BYTES >> 20} MiB")
    try:
        return Table(**msgspec.structs.asdict(msgspec.json.decode(data, type=_TableFile)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} {_diagnosis(data, error)}") from error


def _diagnosis(data: bytes, fault: Exception) -> str:
    try:
        header = msgspec.json.decode(data, type=_Header)
    except msgspec.ValidationError as error:
        return f"is not a table: {error}"
    except (ValueError, RecursionError) as error:
        return f"is damaged, or is not a table: {error}"
    if header.format > FORMAT:
        return f"has the newer format {header.format}, and this release reads format {FORMAT}; upgrade gpu-autotune"
    return f"is damaged, or comes from a newer release: {fault}"
