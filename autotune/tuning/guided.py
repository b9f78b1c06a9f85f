"""The default sampler: the cost model, corrected by the trials so far, and then the leaders' variations."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import astuple
from optuna import Study
from optuna.trial import FrozenTrial

from autotune.config import SHAPE_AXES, Config
from autotune.kernel_config import AnyConfig
from autotune.problems import AnyProblem
from autotune.tuning.protocol import Task
from autotune.tuning.sampler import FAILED, ConfigSampler
from autotune.tuning.surrogate import Surrogate

EXPLORING_SHARE = 0.6  # of the trials; the rest refine the leaders
EXPLORING_OPTIMISM = 2.0  # deviations below the predicted time
REFINING_OPTIMISM = 1.0
JITTER = 0.003  # in log(time): the seed settles near ties
LEADERS = 3
PATIENCE = 2  # tries of one kind of fine variation, unless one has helped
HELPED = 0.995  # of the time of the config that was varied
SIMILAR_PROBLEMS = 3
MAX_BORROWED = 4
FINE_AXES = set(Config.__struct_fields__) - set(SHAPE_AXES)  # no axis of a user's kernel is known to matter less

Kind = frozenset[str]  # the axes that a variation changes


def problem_distance(first: AnyProblem, second: AnyProblem) -> float:
    """Doublings between the sizes, plus two for each other field that differs."""
    if type(first) is not type(second):
        return math.inf
    return sum(
        abs(math.log2(max(a, 1) / max(b, 1))) if type(a) is type(b) is int else 2.0
        for a, b in zip(astuple(first), astuple(second), strict=True)
        if a != b
    )


class GuidedSampler(ConfigSampler):
    ahead = 8  # more would choose blind; other problems in flight keep the compilers busy
    opening = 16

    def __init__(
        self,
        task: Task,
        seed: int,
        trials: int,
        winners: Mapping[AnyProblem, AnyConfig],
        first: Sequence[AnyConfig] = (),
    ) -> None:
        """`winners` are the best configs so far of the job's problems. Other threads add to them."""
        super().__init__(task, seed)
        self._trials, self._winners = trials, winners
        self._first = list(filter(task.is_legal, self.axes.covered(first)))
        self._borrowed = 0
        self._distances: dict[AnyProblem, float] = {}
        self._variations: dict[AnyConfig, dict[AnyConfig, Kind]] = {}
        self._varied: dict[AnyConfig, tuple[AnyConfig, Kind]] = {}  # by each variation tried, what it varied and how

    def _variations_of(self, config: AnyConfig) -> dict[AnyConfig, Kind]:
        if config not in self._variations:
            legal = self.task.is_legal(config)  # a resumed trial may predate a rule
            self._variations[config] = {
                each: frozenset(
                    axis for axis in self.axes.distributions if getattr(each, axis) != getattr(config, axis)
                )
                for each in self.axes.covered(self.task.variations(config) if legal else ())
            }
        return self._variations[config]

    @cached_property
    def _first_refining_trial(self) -> float:
        """A longer budget on a resumed study is split in the same way."""
        return len(self.times_us) + EXPLORING_SHARE * (self._trials - len(self.times_us))

    @cached_property
    def _surrogate(self) -> Surrogate:
        surrogate = Surrogate(self.task.axes(), FINE_AXES, self.task.estimate_us)
        surrogate.add(self.candidates)
        return surrogate

    def _refinements(self) -> dict[AnyConfig, tuple[AnyConfig, Kind]]:
        """Untried variations of the fastest config in each of the fastest few families."""
        passed = {config: time_us for config, time_us in self.times_us.items() if time_us and time_us != FAILED}
        leaders: dict[tuple[object, ...], AnyConfig] = {}
        for config in sorted(passed, key=passed.__getitem__):
            leaders.setdefault(tuple(getattr(config, axis, None) for axis in SHAPE_AXES), config)
        futile = self._futile_kinds()
        return {
            config: (leader, kind)
            for leader in [*leaders.values()][:LEADERS]
            for config, kind in self._variations_of(leader).items()
            if config not in self.times_us and kind not in futile
        }

    def _futile_kinds(self) -> set[Kind]:
        """On a given problem most fine axes change nothing, and their trials are better spent on other shapes."""
        tries = Counter(kind for _, kind in self._varied.values() if kind.isdisjoint(SHAPE_AXES))
        for config, (leader, kind) in self._varied.items():
            if (self.times_us.get(config) or FAILED) < HELPED * (self.times_us[leader] or FAILED):
                del tries[kind]
        return {kind for kind, count in tries.items() if count >= PATIENCE}

    def _borrow(self) -> AnyConfig | None:
        winners = dict(self._winners)
        winners.pop(self.task.problem, None)
        for problem in winners.keys() - self._distances.keys():
            self._distances[problem] = problem_distance(self.task.problem, problem)
        nearest = heapq.nsmallest(SIMILAR_PROBLEMS, winners, key=self._distances.__getitem__)
        configs = self.axes.covered(self.untried(winners[problem] for problem in nearest))
        return next(filter(self.task.is_legal, configs), None)

    def has_next(self) -> bool:
        return super().has_next() or bool(self.untried(self._first) or self._refinements())

    def choose(self, study: Study, trial: FrozenTrial) -> AnyConfig:
        refining = self._first_refining_trial <= len(self.times_us) or not super().has_next()
        if first := self.untried(self._first):
            return first[0]
        if not refining and len(self.times_us) % 2 and self._borrowed < MAX_BORROWED and (borrowed := self._borrow()):
            self._borrowed += 1
            return borrowed
        refinements = self._refinements() if refining else {}
        surrogate = self._surrogate
        surrogate.add([*self.times_us, *refinements])
        mean, deviation = surrogate.predict(self.times_us)
        eligible = [*range(len(self.candidates)), *(surrogate.rows[config] for config in refinements)]
        bounds = np.full(len(mean), math.inf)
        bounds[eligible] = (mean - (REFINING_OPTIMISM if refinements else EXPLORING_OPTIMISM) * deviation)[eligible]
        bounds += np.random.default_rng([self.seed, len(self.times_us)]).normal(0, JITTER, len(bounds))
        bounds[[surrogate.rows[config] for config in self.times_us]] = math.inf
        chosen = surrogate.configs[int(bounds.argmin())]
        if chosen in refinements:
            self._varied[chosen] = refinements[chosen]
        return chosen
