"""The guided sampler for a user's kernel, which has no cost model and no axes known to matter less."""

from functools import cached_property

from autotune.kernel_config import AnyConfig
from autotune.tuning.guided import GuidedSampler, Kind
from autotune.tuning.surrogate import Surrogate


class UnmodelledSampler(GuidedSampler):
    @cached_property
    def _surrogate(self) -> Surrogate:
        surrogate = Surrogate(self.task.axes(), (), self.task.estimate_us)
        surrogate.add(self.candidates)
        return surrogate

    def _refinements(self) -> dict[AnyConfig, tuple[AnyConfig, Kind]]:
        return {}
