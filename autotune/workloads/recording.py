"""Counts the calls that a program makes, and adds them to a workload file."""

import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.files import write_atomically
from autotune.problems import Gemm, GroupedGemm, Problem
from autotune.workloads.row import Row, merged
from autotune.workloads.spreadsheet import decoded, read_csv, to_csv

MAX_EXACT_SIZES = 4  # more neighbouring values of M than this become a range
HOT_SHARE = 0.25  # an M with more than this share of its range's calls keeps its own row


class Recorder:
    """Any number of threads may share one, and any number of processes may record into one file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self._counts: Counter[Problem] = Counter()
        self._lock = threading.Lock()
        self._saved_rows()  # a file that is no workload is refused now, not after the run

    def add(self, problem: Problem) -> None:
        with self._lock:
            self._counts[problem] += 1

    def save(self) -> None:
        """Adds the calls since the last save to the file. If that fails, they are kept for the next."""
        from filelock import FileLock  # slow to import

        with self._lock:
            counts, self._counts = self._counts, Counter()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                rows = self._saved_rows() + [Row(problem, count=count) for problem, count in counts.items()]
                # Too many rows to tune is still better than a lost recording.
                write_atomically(self.path, to_csv(merged(folded(rows), max_rows=math.inf)).encode())
        except Exception:
            with self._lock:
                self._counts.update(counts)
            raise

    def _saved_rows(self) -> list[Row]:
        data = self.path.read_bytes() if self.path.exists() else b""
        return list(read_csv(decoded(data, str(self.path)), str(self.path))) if data.strip() else []


def folded(rows: Iterable[Row]) -> Iterator[Row]:
    """Turns many rows that differ only in M into ranges, keeping the total count. Named rows are left alone."""
    families: defaultdict[tuple[Problem, str], list[Row]] = defaultdict(list)
    for row in rows:
        problem = row.problem
        if row.name or not isinstance(problem, Gemm) or (isinstance(problem, GroupedGemm) and problem.group_sizes):
            yield row
        else:
            families[problem.resized(m=0), problem.misaligned].append(row)
    for family in families.values():
        for run in _runs(family):
            yield from _folded_run(run)


def _last(row: Row) -> int:
    return row.m_last or row.problem.gemm.m


def _runs(family: list[Row]) -> list[list[Row]]:
    """Parts the rows wherever M more than doubles, so that decode and prefill stay apart."""
    runs: list[list[Row]] = []
    reach = -1
    for row in sorted(family, key=lambda row: (row.problem.gemm.m, _last(row))):
        if row.problem.gemm.m > reach:
            runs.append([])
        runs[-1].append(row)
        reach = max(reach, 2 * _last(row))
    return runs


def _folded_run(run: list[Row]) -> list[Row]:
    exact: Counter[Problem] = Counter()
    for row in run:
        if row.m_last is None:
            exact[row.problem] += row.count
    if len(exact) <= MAX_EXACT_SIZES and all(row.m_last is None for row in run):
        return run
    calls = sum(row.count for row in run)
    hot = {problem for problem, count in exact.items() if count > HOT_SHARE * calls}
    kept = [row for row in run if row.m_last is None and row.problem in hot]
    rest = [row for row in run if row not in kept]
    return [Row(rest[0].problem, count=sum(row.count for row in rest), m_last=max(map(_last, rest))), *kept]
