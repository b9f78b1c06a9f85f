"""The schema of measurements.json: every trial of a run, as reports draw it and `--replay` reads it."""

import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from autotune.builder.toolchain import Toolchain
from autotune.device import Device
from autotune.errors import InputError
from autotune.files import write_atomically
from autotune.kernel_config import AnyConfig
from autotune.problems import AnyProblem

FORMAT = 1
FILE_NAME = "measurements.json"

NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Outcome = Literal["ok", "pruned", "wrong", "out_of_bounds", "crashed", "hung", "unbuildable"]


class Timing(msgspec.Struct, frozen=True):
    median_us: NonNegative
    spread_us: NonNegative  # the interquartile range of the rounds


class Finalist(msgspec.Struct, frozen=True):
    config: AnyConfig
    time: Timing
    time_without_dependent_launch: Timing


class Final(msgspec.Struct, frozen=True, omit_defaults=True):
    """Finalists and library routes, timed in interleaved rounds."""

    finalists: tuple[Finalist, ...]
    libraries: dict[str, Timing]
    missing_libraries: dict[str, str]  # route -> why it did not load
    other_load: str = ""  # signs of other work on the GPU, during the trials or the final


class Trial(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    config: AnyConfig
    outcome: Outcome = "ok"  # "pruned" is right, but so slow that its timing stopped early
    time_us: NonNegative | None = None  # for "ok" and "pruned"
    estimate_us: NonNegative | None = None  # the cost model's
    detail: str = ""  # why it failed


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The search for one problem on one device. It has a winner, or the error that stopped it."""

    problem: AnyProblem
    name: str = ""
    count: Annotated[int, msgspec.Meta(ge=0)] = 1
    device: Device
    toolchain: Toolchain
    floor_us: NonNegative  # an estimate, from the two peaks
    peak_flops_per_us: NonNegative
    peak_bytes_per_us: NonNegative
    wall_seconds: NonNegative = 0.0
    replayed: bool = False  # the times come from a recording, not from this run
    trials: tuple[Trial, ...] = ()  # in the order in which they ended
    final: Final | None = None
    winner: Finalist | None = None
    error: str = ""

    @property
    def other_load(self) -> str:
        return self.final.other_load if self.final else ""

    @property
    def best_library(self) -> tuple[str, Timing | None]:
        """The fastest library route in the final, and its time."""
        libraries = self.final.libraries if self.final else {}
        name = min(libraries, key=lambda route: libraries[route].median_us, default="")
        return name, libraries.get(name)


class _Header(msgspec.Struct):
    format: int


class _Measurements(_Header):
    records: list[Record]


def read_measurements(path: str | Path) -> list[Record]:
    """The records of a file, which is compressed if its name ends in .gz."""
    path = Path(path)
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        version = msgspec.json.decode(data, type=_Header).format
        if version == FORMAT:
            return msgspec.json.decode(data, type=_Measurements).records
    except (ValueError, EOFError, RecursionError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds no measurements: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    advice = "; upgrade gpu-autotune" if version > FORMAT else ""
    raise InputError(f"{path} has format {version}, and this version reads format {FORMAT}{advice}")


def write_measurements(path: str | Path, records: Iterable[Record]) -> None:
    """Replace the file atomically, compressing it if its name ends in .gz."""
    path = Path(path)
    data = msgspec.json.encode(_Measurements(FORMAT, list(records)))
    write_atomically(path, gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
