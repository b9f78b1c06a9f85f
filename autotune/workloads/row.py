"""One line of a workload."""

import re
from collections import Counter
from collections.abc import Iterable

import msgspec
from msgspec.structs import force_setattr, replace

from autotune.errors import InputError
from autotune.problems import Gemm, Problem

MAX_ROWS = 20_000
MAX_COUNT = 10**18

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


class Row(msgspec.Struct, frozen=True):
    """A problem that runs `count` times. With `m_last`, M varies from problem.m to m_last over those calls."""

    problem: Problem
    name: str = ""
    count: int = 1
    m_last: int | None = None

    def __post_init__(self) -> None:
        # A name is one line of text, which cannot steer a terminal.
        force_setattr(self, "name", _CONTROL_CHARACTERS.sub(" ", self.name).strip())
        if not 1 <= self.count <= MAX_COUNT:
            raise InputError(f"count must be from 1 to {MAX_COUNT}, not {self.count}")
        if self.m_last is None:
            return
        if not isinstance(self.problem, Gemm):
            raise InputError(f"only a matrix product has a range of m, not a {self.problem.op}")
        if self.m_last < self.problem.m:
            raise InputError(f"a range must ascend, but m is {self.problem.m}..{self.m_last}")
        if self.m_last == self.problem.m:
            force_setattr(self, "m_last", None)

    def problems(self) -> list[Problem]:
        """The problems that stand for this row: itself, or a range's ends and the powers of two between."""
        if self.m_last is None or not isinstance(self.problem, Gemm):
            return [self.problem]
        powers = (2**exponent for exponent in range(self.problem.m.bit_length(), (self.m_last - 1).bit_length()))
        return [self.problem, *(self.problem.resized(m=m) for m in (*powers, self.m_last))]


def merged(rows: Iterable[Row], max_rows: float = MAX_ROWS) -> list[Row]:
    """Adds up rows that differ only in count, in order of first appearance."""
    counts: Counter[Row] = Counter()
    for row in rows:
        counts[replace(row, count=1)] += row.count
        if len(counts) > max_rows:
            raise InputError(f"a workload may have at most {max_rows} different rows")
    return [replace(row, count=count) for row, count in counts.items()]
