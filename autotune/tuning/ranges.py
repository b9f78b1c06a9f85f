"""The points of a range try each other's winners, and then settle on a few that serve them all."""

from collections.abc import Collection, Mapping, Sequence

from autotune.kernel_config import AnyConfig
from autotune.report.measurements import Final, Finalist

TOLERANCE = 1.03  # over a point's fastest finalist
ENTRY_MARGIN = 1.08  # trials are rougher than finals


def contenders_of(offered: Collection[AnyConfig], ranking: Mapping[AnyConfig, float]) -> tuple[AnyConfig, ...]:
    times_us = {config: time_us for config, time_us in ranking.items() if config in offered}
    return tuple(config for config, time_us in times_us.items() if time_us <= ENTRY_MARGIN * min(times_us.values()))


def shared_winners(finals: Sequence[Final]) -> list[Finalist]:
    """One for each final. A greedy cover: the config that serves most of the remaining points goes first."""
    slowdowns = list(map(_acceptable_slowdowns, finals))
    chosen: set[AnyConfig] = set()
    while remaining := [point for point in slowdowns if chosen.isdisjoint(point)]:
        serves: dict[AnyConfig, list[float]] = {}
        for point in remaining:
            for config, slowdown in point.items():
                serves.setdefault(config, []).append(slowdown)
        chosen.add(min(serves, key=lambda config: (-len(serves[config]), sum(serves[config]), config)))
    return [
        min((each for each in final.finalists if each.config in chosen), key=lambda each: each.time.median_us)
        for final in finals
    ]


def _acceptable_slowdowns(final: Final) -> dict[AnyConfig, float]:
    fastest_us = min(each.time.median_us for each in final.finalists)
    slowdowns = {each.config: each.time.median_us / fastest_us for each in final.finalists}
    return {config: slowdown for config, slowdown in slowdowns.items() if slowdown <= TOLERANCE}
