"""A job's options. docs/tuning.md explains them."""

from dataclasses import dataclass, field

from autotune.errors import InputError
from autotune.tuning.worker import Timeouts

SAMPLERS = ("guided", "tpe", "random", "exhaustive")


@dataclass(frozen=True)
class Settings:
    trials: int = 32
    seconds: float | None = None
    seed: int = 0
    sampler: str = "guided"
    replay: bool = False
    reserve_sms: int = 0
    storage: str | None = None
    warm_start: bool = True
    cluster: str | None = None
    timeouts: Timeouts = field(default_factory=Timeouts)

    def __post_init__(self) -> None:
        for name, least in (("trials", 1), ("seed", 0), ("reserve_sms", 0)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value < 2**32:
                raise InputError(f"{name} must be a whole number from {least} to {2**32 - 1}, not {value!r}")
        if self.seconds is not None and not (isinstance(self.seconds, int | float) and self.seconds > 0):
            raise InputError(f"seconds must be a number above 0, not {self.seconds!r}")
        if self.sampler not in SAMPLERS:
            raise InputError(f"sampler must be one of {', '.join(SAMPLERS)}, not {self.sampler!r}")
        if self.cluster is not None and not (isinstance(self.cluster, str) and self.cluster.strip()):
            raise InputError(f"cluster must be a Dask scheduler's address, not {self.cluster!r}")
