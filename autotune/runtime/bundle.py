"""A table with its compiled kernels, as a ZIP file. Every later release must read what this one writes.

bundle.json   {"format", "release", "kernel_source"}, whose meaning never changes
table.json    a table file, which is read whatever has become of the kernels
kernels       MessagePack, private to the release that wrote it
"""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from autotune import __version__
from autotune.builder.compiler import Binary, Bundled
from autotune.builder.toolchain import kernel_source_hash
from autotune.config import Config
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.problems import Problem
from autotune.runtime.index import LoadedTable
from autotune.runtime.table import MAX_TABLE_BYTES, Table, decode_table, read_table

FORMAT = 1
MAX_BYTES = {"bundle.json": 2**16, "table.json": MAX_TABLE_BYTES, "kernels": 2**31}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)

T = TypeVar("T")


class Header(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)]
    release: str = ""
    kernel_source: str = ""


class Kernels(msgspec.Struct):
    binaries: dict[str, Binary]  # by source_key
    fallbacks: dict[str, list[Config]]  # by kind_of: for any size, one of them is legal


def current_header() -> Header:
    return Header(FORMAT, __version__, kernel_source_hash())


def kind_of(problem: Problem) -> str:
    return repr((problem.op, problem.dtype, problem.precision, problem.epilogue))


def is_bundle(path: PathLike) -> bool:
    try:
        if not Path(path).is_file():  # a pipe can be read only once
            return False
        with Path(path).open("rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError:
        return False


def table_in(path: PathLike) -> Table:
    """Of a table file or a bundle."""
    return _header_and_table(path)[1] if is_bundle(path) else read_table(path)


class LoadedBundle(LoadedTable):
    """Reading one offers its kernels to the compiler."""

    def __init__(self, name: str, path: PathLike, *, compile: bool) -> None:
        header, table = _header_and_table(path)
        super().__init__(name, table)
        self.compile, self._fallbacks = compile, dict[str, list[Config]]()
        if header == current_header():
            kernels = _decoded(path, "kernels", Kernels)
            self._fallbacks, Bundled.binaries = kernels.fallbacks, {**Bundled.binaries, **kernels.binaries}
            return
        stale = (
            f"{path} was built by release {header.release} from kernel source {header.kernel_source}; this is "
            f"{__version__} with {kernel_source_hash()}. Build it again with `autotune table bundle {path}`"
        )
        if not compile:
            raise InputError(f"{stale}, or load it without compile=False, which uses its table and compiles")
        warnings.warn(f"{stale}. Until then its table is used, and its kernels are compiled afresh", stacklevel=4)

    def configs_for(self, problem: Problem) -> list[Config]:
        return self._fallbacks.get(kind_of(problem), [])


def _header_and_table(path: PathLike) -> tuple[Header, Table]:
    header = _decoded(path, "bundle.json", Header)
    if header.format > FORMAT:
        raise InputError(
            f"{path} has the newer format {header.format}, and this release reads format {FORMAT}; upgrade gpu-autotune"
        )
    return header, decode_table(_member(path, "table.json"), f"the table in {path}")


def _member(path: PathLike, name: str) -> bytes:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(name) as member:
            if (size := archive.getinfo(name).file_size) <= MAX_BYTES[name]:
                return member.read(size + 1)  # to its end, where the checksum is compared
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged, or is not a bundle: {error}") from error
    raise InputError(f"{path} is too large: its {name} may have at most {MAX_BYTES[name]} bytes")


def _decoded(path: PathLike, name: str, kind: type[T]) -> T:
    data = _member(path, name)
    try:
        return (msgspec.json if name.endswith(".json") else msgspec.msgpack).decode(data, type=kind)  # type: ignore[no-any-return]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a bundle: in {name}, {error}") from error
