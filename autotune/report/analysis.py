"""What the report concludes from the two tables."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from autotune.report.frames import TIMED_OUTCOMES, axes_of, one_line
from autotune.report.measurements import Record

HEAT_MAP_TILES, HEAT_MAP_STAGES = 16, 14


class Saving(NamedTuple):
    """Over the problems that have both a winner and a library time. The totals are weighted by count."""

    library_us: float
    ours_us: float
    geometric_mean: float

    @property
    def saved_us(self) -> float:
        return self.library_us - self.ours_us


def saving(compared: pd.DataFrame, ours_us: "pd.Series[float]") -> Saving:
    library_total, our_total = (float((times * compared["count"]).sum()) for times in (compared.library_us, ours_us))
    return Saving(library_total, our_total, float(np.exp(np.log(compared.library_us / ours_us).mean())))


def best_so_far(trials: pd.DataFrame) -> pd.DataFrame:
    """Slowdown by trial number, a column a problem. A search that has ended keeps its last value."""
    return trials.pivot(index="trial", columns="row", values="slowdown").cummin().ffill().dropna(axis=1, how="all")


def tile_by_stages(timed: pd.DataFrame) -> pd.DataFrame:
    """The median over problems of each pair's best slowdown, for the tiles and stage counts that were tried most."""
    cells = timed.groupby(["tile", "stages", "row"], observed=True).slowdown.min()
    grid = cells.groupby(["tile", "stages"], observed=True).median().unstack()
    tiles = timed.tile.value_counts().index.intersection(grid.index, sort=False)[:HEAT_MAP_TILES]
    stages = timed.stages.value_counts().index.intersection(grid.columns, sort=False)[:HEAT_MAP_STAGES]
    grid = grid.loc[sorted(tiles, key=lambda tile: [*map(int, tile.split("x"))]), sorted(stages, key=int)]
    return grid.dropna(how="all").dropna(axis=1, how="all")


def axis_costs(timed: pd.DataFrame) -> pd.DataFrame:
    """What another value of each axis cost, by its best trial: medians over the problems that tried one."""
    costs = {}
    for axis in axes_of(timed):
        by_value = timed.groupby(["row", axis], observed=True).slowdown.min().sort_values()
        others = by_value[by_value.groupby("row").cumcount() > 0].groupby("row")
        if others.ngroups:
            costs[axis] = others.median().median(), others.min().median(), others.ngroups
    return pd.DataFrame(costs.values(), list(costs), ["typical", "next_best", "problems"]).sort_values("typical")


def failures(trials: pd.DataFrame) -> list[tuple[str, int, int, str]]:
    """Each kind of failed trial: how many, in how many problems, and its commonest message."""
    failed = trials[~trials.outcome.isin(TIMED_OUTCOMES)].groupby("outcome")
    kinds = [(str(kind), len(rows), rows.row.nunique(), rows.detail.mode().iloc[0]) for kind, rows in failed]
    return sorted(kinds, key=lambda kind: -kind[1])


def missing_baselines(records: Sequence[Record]) -> list[tuple[str, int, str]]:
    """Each route that did not load: for how many problems, and its commonest reason."""
    reasons: dict[str, Counter[str]] = {}
    for record in records:
        for route, reason in record.final.missing_libraries.items() if record.final else ():
            reasons.setdefault(one_line(route), Counter())[one_line(reason)] += 1
    return [(route, counts.total(), counts.most_common(1)[0][0]) for route, counts in sorted(reasons.items())]
