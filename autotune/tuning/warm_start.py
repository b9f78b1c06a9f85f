"""The configs that tables already hold for a problem or its neighbours, which make its first trials."""

from typing import NamedTuple

from autotune.device import Device
from autotune.kernel_config import AnyConfig
from autotune.problems import AnyProblem, KernelProblem
from autotune.runtime.index import LoadedTable, kernel_entries_near
from autotune.runtime.lookup import lookup, tables
from autotune.runtime.table import Entry, Table

NEIGHBOURS = 2  # sizes of the directory's table, besides the problem's own


class Known(NamedTuple):
    holders: tuple[AnyConfig, ...] = ()  # winners of this very problem, which keep their place unless beaten in a final
    neighbours: tuple[AnyConfig, ...] = ()


class WarmStart:
    def __init__(self, own: Table) -> None:
        """`own` is the output directory's table, which comes before those that the runtime has."""
        self._own = LoadedTable("the directory's table", own)

    def known(self, problem: AnyProblem, device: Device) -> Known:
        entries = self._entries(problem, device)
        holders = [entry.config for entry in entries if entry.key == (problem, device)]
        others = dict.fromkeys(entry.config for entry in entries if entry.config not in holders)
        return Known(tuple(dict.fromkeys(holders)), tuple(others))

    def _entries(self, problem: AnyProblem, device: Device) -> list[Entry]:
        if isinstance(problem, KernelProblem):
            near = kernel_entries_near([self._own, *tables()], problem, device.arch, device)
            return [entry for entry, _ in near[: 1 + NEIGHBOURS]]
        found = self._own.around(problem, device.arch, 1 + NEIGHBOURS)
        entries = sorted((each.entry for each in found), key=lambda entry: entry.device != device)
        if chosen := lookup(problem, device=device).entry:
            entries.append(chosen)
        return entries
