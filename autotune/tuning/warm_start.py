"""The configs that tables already hold for a problem or its neighbours, which make its first trials."""

from typing import NamedTuple

from autotune.config import Config
from autotune.device import Device
from autotune.problems import Problem
from autotune.runtime.index import LoadedTable
from autotune.runtime.lookup import lookup
from autotune.runtime.table import Table

NEIGHBOURS = 2  # sizes of the directory's table, besides the problem's own


class Known(NamedTuple):
    holders: tuple[Config, ...] = ()  # winners of this very problem, which keep their place unless beaten in a final
    neighbours: tuple[Config, ...] = ()


class WarmStart:
    def __init__(self, own: Table) -> None:
        """`own` is the output directory's table, which comes before those that the runtime has."""
        self._own = LoadedTable("the directory's table", own)

    def known(self, problem: Problem, device: Device) -> Known:
        found = self._own.around(problem, device.arch, 1 + NEIGHBOURS)
        entries = sorted((each.entry for each in found), key=lambda entry: entry.device != device)
        if chosen := lookup(problem, device=device).entry:
            entries.append(chosen)
        holders = [entry.config for entry in entries if entry.key == (problem, device)]
        others = dict.fromkeys(entry.config for entry in entries if entry.config not in holders)
        return Known(tuple(dict.fromkeys(holders)), tuple(others))
