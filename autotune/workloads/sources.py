"""Tells what a workload is (a file, a suite's name or inline text) and hands it to its reader."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from autotune.errors import InputError
from autotune.problems import Problem
from autotune.workloads.columns import CLASSES, suggestion
from autotune.workloads.imports import cublaslt, cutlass, model_config, tunableop
from autotune.workloads.imports.model_config import ModelOptions
from autotune.workloads.imports.products import Skipped
from autotune.workloads.inline import read_inline
from autotune.workloads.row import Row, merged
from autotune.workloads.spreadsheet import decoded, read_csv

SUITES = {path.stem: path for path in sorted((Path(__file__).parent / "suites").glob("*.csv"))}
MAX_FILE_BYTES = 32 * 2**20  # a cuBLASLt log may be longer, since it is streamed
MAX_LOG_LINE_CHARACTERS = 2**20


def _warn(message: str) -> None:
    warnings.warn(f"skipped {message}", stacklevel=1)


def read_workloads(
    sources: Sequence[str | Path],
    *,
    tokens: Sequence[int] = (),
    tensor_parallel: int = 1,
    separate_projections: bool = False,
    skipped: Skipped = _warn,
) -> list[Row]:
    """The rows of files, built-in suites and inline texts. `skipped` is told of all that we cannot run, and why.

    `tokens`, `tensor_parallel` and `separate_projections` are for model configs.
    """
    if min([tensor_parallel, *tokens]) < 1:
        raise InputError(f"tokens and tensor_parallel must be at least 1, not {list(tokens)} and {tensor_parallel}")
    reader = _Reader(ModelOptions(tuple(tokens), tensor_parallel, separate_projections), skipped)
    rows = merged(chain.from_iterable(map(reader.rows, [sources] if isinstance(sources, str | Path) else sources)))
    if reader.options != ModelOptions() and not reader.saw_model_config:
        raise InputError("tokens, tensor-parallel and separate-projections apply only to a model's config.json")
    return rows


def read_problem(text: str | Path) -> Problem:
    """The problem of a workload that has exactly one."""
    problems = {problem for row in read_workloads([text]) for problem in row.problems()}
    if len(problems) != 1:
        raise InputError(f"expected one problem, such as 'gemm m=16 n=4096 k=4096', but {text} has {len(problems)}")
    return problems.pop()


class _Reader:
    def __init__(self, options: ModelOptions, skipped: Skipped) -> None:
        self.options, self.skipped = options, skipped
        self.saw_model_config = False

    def rows(self, source: str | Path) -> list[Row]:
        # Unlike Path's, these functions say no to text that is too long for a file name.
        is_file = os.path.exists(source) and not os.path.isdir(source)  # noqa: PTH110, PTH112
        if isinstance(source, str) and not is_file:
            if source.lower() in SUITES:
                source = SUITES[source.lower()]
            elif not source.strip() or ("=" in source and "/" not in source.partition("=")[0]):
                return [read_inline(source)]
            elif source in CLASSES:
                raise InputError(f"inline text is one argument, so quote it: '{source} m=16 n=4096 k=4096'")
        path = Path(source)
        try:
            rows = merged(self._file_rows(path / "config.json" if path.is_dir() else path))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise InputError(_missing(str(error.filename))) from None
        except OSError as error:
            raise InputError(f"cannot read {str(path)[:200]}: {error.strerror}") from None
        if not rows:
            raise InputError(f"{path} has no problem that we can run")
        return rows

    def _file_rows(self, path: Path) -> Iterator[Row]:
        with path.open("rb") as file:
            head = file.read(MAX_FILE_BYTES + 1)
            if len(head) <= MAX_FILE_BYTES:
                yield from self._text_rows(decoded(head, str(path)), str(path))
            elif cublaslt.SIGNATURE.search(head.decode("latin-1")):
                head += file.readline(MAX_LOG_LINE_CHARACTERS)
                lines = chain(io.BytesIO(head), iter(partial(file.readline, MAX_LOG_LINE_CHARACTERS), b""))
                yield from cublaslt.read_cublaslt((line.decode("latin-1") for line in lines), str(path), self.skipped)
            else:
                raise InputError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, which only a cuBLASLt log may be")

    def _text_rows(self, text: str, label: str) -> Iterable[Row]:
        if cublaslt.SIGNATURE.search(text):
            return cublaslt.read_cublaslt(text.split("\n"), label, self.skipped)
        if model_config.SIGNATURE.match(text):
            self.saw_model_config = True
            return model_config.read_model_config(text, label, self.options, self.skipped)
        if tunableop.SIGNATURE.search(text[: 2**16]):
            return tunableop.read_tunableop(text, label, self.skipped)
        if cutlass.SIGNATURE.search(text):
            return cutlass.read_cutlass(text, label, self.skipped)
        return read_csv(text, label)


def _missing(name: str) -> str:
    if "/" in name or "." in name:
        return f"there is no file {name!r}"
    return f"{name!r} is neither a file nor a built-in suite; {suggestion(name, SUITES)}"
