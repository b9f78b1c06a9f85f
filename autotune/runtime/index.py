"""A loaded table, arranged to find the entries at and around a problem."""

import heapq
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from autotune.config import axis_text
from autotune.device import Device
from autotune.problems import KernelProblem, Problem
from autotune.runtime.table import Entry, KernelEntry, Table

Key = tuple[Any, ...]
MAX_DOUBLINGS = 4.0  # a winner from further away says little about this problem


class _Keys(NamedTuple):
    """Splits the fields of one class of problem. group_sizes is in no key: a call's lie on the device."""

    sizes: Callable[[Problem], Key]
    family: Callable[[Problem], Key]  # what a neighbour must share


@cache
def _keys(kind: type[Problem]) -> _Keys:
    crossed = {*kind.SIZES, "operand_dtypes", "group_sizes"}
    shared = [name for name in kind.__struct_fields__ if name not in crossed]
    return _Keys(attrgetter(*kind.SIZES), attrgetter("__class__", *shared))


def _log_sizes(sizes: Key) -> list[float]:
    return [math.log2(1 + size) for field in sizes for size in (field if isinstance(field, tuple) else (field,))]


class Found(NamedTuple):
    entry: Entry
    table: "LoadedTable"
    doublings: float = 0.0  # the distance from the problem, in log2 sizes
    other_weights: bool = False  # differs in more than the first size, the one that varies from call to call


class _Family:
    """Entries that differ only in what `nearest` may cross. The latest comes first."""

    def __init__(self) -> None:
        self.by_sizes: dict[Key, list[Entry]] = {}

    @cached_property
    def _points(self) -> list[tuple[Key, list[float]]]:
        return [(sizes, _log_sizes(sizes)) for sizes in self.by_sizes]

    def around(self, target: Key) -> Iterator[tuple[bool, float, Key]]:
        centre, weights = _log_sizes(target), target[1:]
        for sizes, point in self._points:
            if len(point) == len(centre) and (doublings := math.dist(point, centre)) <= MAX_DOUBLINGS:
                yield sizes[1:] != weights, doublings, sizes


class LoadedTable:
    def __init__(self, name: str, table: Table, *, shipped: bool = False) -> None:
        self.name, self.table, self.shipped = name, table, shipped
        self.unwarned = threading.Lock()  # the one thread that takes it warns, and keeps it

    @cached_property
    def _families(self) -> dict[tuple[str, Key], _Family]:
        families: dict[tuple[str, Key], _Family] = defaultdict(_Family)
        for entry in reversed(self.table.entries):
            if entry.problem.key is not entry.problem:
                entry = replace(entry, problem=entry.problem.key)
            keys = _keys(type(entry.problem))
            family = families[entry.device.arch, keys.family(entry.problem)]
            family.by_sizes.setdefault(keys.sizes(entry.problem), []).append(entry)
        return dict(families)

    def _family(self, problem: Problem, arch: str) -> _Family:
        return self._families.get((arch, _keys(type(problem)).family(problem))) or _Family()

    def at(self, problem: Problem, arch: str) -> list[Found]:
        """This problem's entries, on any device of the architecture."""
        entries = self._family(problem, arch).by_sizes.get(_keys(type(problem)).sizes(problem), ())
        return [Found(entry, self) for entry in entries if entry.problem.operand_dtypes == problem.operand_dtypes]

    def around(self, problem: Problem, arch: str, limit: int) -> list[Found]:
        """The entries at the `limit` closest sizes."""
        family = self._family(problem, arch)
        closest = heapq.nsmallest(limit, family.around(_keys(type(problem)).sizes(problem)), key=itemgetter(0, 1))
        return [
            Found(entry, self, doublings, other_weights)
            for other_weights, doublings, sizes in closest
            for entry in family.by_sizes[sizes]
        ]

    def with_sizes_of(self, problem: Problem) -> Iterator[Problem]:
        sizes = _keys(type(problem)).sizes(problem)
        for family in self._families.values():
            yield from (e.problem for e in family.by_sizes.get(sizes, ()) if type(e.problem) is type(problem))


def kernel_entries_near(
    tables: Iterable[LoadedTable], problem: KernelProblem, arch: str, device: Device | None
) -> list[tuple[KernelEntry, LoadedTable]]:
    """Of a user's kernel: the closest sizes first, then those of this device, then in the tables' order."""
    sizes = dict(problem.sizes)
    centre = _log_sizes(tuple(sizes.values()))

    def remoteness(found: tuple[KernelEntry, LoadedTable]) -> tuple[float, bool]:
        tuned = dict(found[0].problem.sizes)
        return math.dist(centre, _log_sizes(tuple(map(tuned.get, sizes)))), found[0].device != device

    found = (
        (entry, table)
        for table in tables
        for entry in reversed(table.table.kernel_entries)
        if (entry.problem.kernel, entry.device.arch) == (problem.kernel, arch)
        and dict(entry.problem.sizes).keys() == sizes.keys()
    )
    return sorted(found, key=remoteness)


def warn_if_tuned_otherwise(tables: Iterable[LoadedTable], problem: Problem) -> None:
    """Once for each user's table: it has these sizes, but none of their tables has them in this layout and type."""
    fields = [name for name in problem.__struct_fields__ if name.endswith(("layout", "dtype", "precision"))]
    mismatches = [
        (table, tuned, [name for name in fields if getattr(tuned, name) != getattr(problem, name)])
        for table in tables
        if not table.shipped
        for tuned in table.with_sizes_of(problem)
    ]
    if not mismatches or not all(names for _, _, names in mismatches):
        return
    table, tuned, names = min(mismatches, key=lambda mismatch: len(mismatch[2]))
    if table.unwarned.acquire(blocking=False):
        warnings.warn(
            f"{table.name} has {fields_text(problem, problem.SIZES)} with {fields_text(tuned, names)}, but this call "
            f"has {fields_text(problem, names)}, so that entry is not used; tune the problem as it is called",
            stacklevel=2,
        )


def fields_text(problem: Problem, names: Iterable[str]) -> str:
    return " ".join(f"{name}={axis_text(getattr(problem, name))}" for name in names)
