"""All that the tuner knows about a kernel family."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from autotune.errors import AutotuneError
from autotune.kernel_config import AnyConfig
from autotune.problems import AnyProblem
from autotune.report.measurements import Final, Finalist, Timing

__all__ = ["Final", "Finalist", "OutOfBoundsError", "Rig", "Task", "Timing", "WrongResultError"]

OwnConfig = Any  # of the one class that the task itself lists


class WrongResultError(AutotuneError):
    """A candidate's output differs from the reference."""


class OutOfBoundsError(WrongResultError):
    """A candidate wrote into the guard band of one of its buffers."""


class Rig(Protocol):
    """One problem's private inputs and reference, on the GPU. It lives in the worker process."""

    def measure(self, config: OwnConfig, binary: Any, cutoff_us: float) -> float:
        """Verify, then time in microseconds. Timing stops early once the candidate is above `cutoff_us`.

        Raises WrongResultError. After any other exception the CUDA context may be lost.
        """

    def compare(self, configs: Sequence[OwnConfig]) -> Final:
        """Time configs that `measure` has passed on this rig beside the libraries."""


class Task(Protocol):
    """One problem on one device. It can be pickled, and only `rig` needs a GPU."""

    @property
    def problem(self) -> AnyProblem: ...

    def axes(self) -> Mapping[str, Sequence[Any]]:
        """Every value of every axis that the search may propose."""

    def candidates(self) -> Sequence[AnyConfig]:
        """The legal configs that are not probably slow: some hundreds to a few thousand."""

    def variations(self, config: OwnConfig) -> Sequence[AnyConfig]:
        """Legal configs that differ in one choice, on the axes that `candidates` leaves at auto."""

    def is_legal(self, config: OwnConfig) -> bool: ...

    def estimate_us(self, config: OwnConfig) -> float: ...

    def build(self, config: OwnConfig) -> Any:
        """Compile, or read the cache. Thread-safe; raises BuildError. The result can be pickled."""

    def rig(self) -> Rig:
        """Raises MemoryError if the problem does not fit on the GPU."""
