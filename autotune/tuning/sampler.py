"""Optuna samplers that propose only whole, legal configs that are neither measured nor running."""

import math
import random
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from autotune.config import axis_text
from autotune.kernel_config import AnyConfig
from autotune.tuning.protocol import Task

RUNNING = None
FAILED = math.inf


class SharedDistribution(CategoricalDistribution):
    """One object for all the trials in memory. Optuna would copy and compare its hundreds of choices at every step."""

    def __eq__(self, other: object) -> bool:
        return self is other or super().__eq__(other)

    __hash__ = CategoricalDistribution.__hash__

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Axes:
    """A task's axes as Optuna's parameters: one fixed distribution each, over the values' names."""

    def __init__(self, task: Task, kind: type[CategoricalDistribution] = CategoricalDistribution) -> None:
        """Optuna's journals and databases hold only its own kinds of distribution."""
        self._names = {axis: {value: axis_text(value) for value in values} for axis, values in task.axes().items()}
        self.distributions: dict[str, BaseDistribution] = {
            axis: kind(tuple(names.values())) for axis, names in self._names.items()
        }
        self.searched = {axis: values for axis, values in self.distributions.items() if not values.single()}

    def params(self, config: AnyConfig) -> dict[str, str]:
        return {axis: names[getattr(config, axis)] for axis, names in self._names.items()}

    def covered(self, configs: Iterable[AnyConfig]) -> list[AnyConfig]:
        """The distinct configs whose values all lie on the axes."""
        axes = self._names.items()
        distinct = dict.fromkeys(configs)
        return [each for each in distinct if all(getattr(each, axis, None) in names for axis, names in axes)]


class ConfigSampler(BaseSampler):
    """Picks a config as each trial starts, and hands it to Optuna axis by axis. Ask only while `has_next()`."""

    ahead = 32  # trials asked for and not yet measured: enough to keep every compiler busy
    opening = 0  # a larger first batch, which is built while the GPU's worker starts

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed = task, seed
        self.axes = Axes(task, SharedDistribution)
        self.times_us: dict[AnyConfig, float | None] = {}  # or RUNNING, or FAILED
        self.chosen: AnyConfig

    @cached_property
    def candidates(self) -> list[AnyConfig]:
        return self.axes.covered(self.task.candidates())

    def untried(self, configs: Iterable[AnyConfig]) -> list[AnyConfig]:
        return [config for config in configs if config not in self.times_us]

    def has_next(self) -> bool:
        return any(config not in self.times_us for config in self.candidates)

    @cached_property
    def _order(self) -> list[AnyConfig]:
        return self.candidates

    def choose(self, study: Study, trial: FrozenTrial) -> AnyConfig:
        return self.untried(self._order)[0]

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self.chosen = self.choose(study, trial)
        self.times_us[self.chosen] = RUNNING

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.axes.searched

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self.axes.params(self.chosen)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not an axis of this task")


class ListedSampler(ConfigSampler):
    """Those of the given configs that are legal, in their order."""

    def __init__(self, task: Task, configs: Sequence[AnyConfig]) -> None:
        super().__init__(task, seed=0)
        self.candidates = list(filter(task.is_legal, self.axes.covered(configs)))


class ExhaustiveSampler(ConfigSampler):
    """The cost model's order, so that a sweep cut short has seen the likeliest."""

    @cached_property
    def _order(self) -> list[AnyConfig]:
        return sorted(self.candidates, key=self.task.estimate_us)


class RandomSampler(ConfigSampler):
    @cached_property
    def _order(self) -> list[AnyConfig]:
        return random.Random(self.seed).sample(self.candidates, len(self.candidates))


class TpeSampler(RandomSampler):
    """Optuna's TPE. Most of its proposals are illegal, so each moves to the candidate that shares most values."""

    ahead = 8

    @cached_property
    def _tpe(self) -> TPESampler:
        return TPESampler(seed=self.seed, multivariate=True, constant_liar=False)

    @cached_property
    def _params(self) -> dict[AnyConfig, frozenset[tuple[str, str]]]:
        return {config: frozenset(self.axes.params(config).items()) for config in self._order}

    def choose(self, study: Study, trial: FrozenTrial) -> AnyConfig:
        proposal = set(self._tpe.sample_relative(study, trial, self.axes.searched).items())  # empty in its random start
        return max(self.untried(self._order), key=lambda config: len(proposal & self._params[config]))
