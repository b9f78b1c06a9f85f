"""A user's kernel: its declaration, and the configs that are legal for it."""

import hashlib
import inspect
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from autotune.custom.arguments import Arguments, Grid, Output, checked_arguments, whole_numbers
from autotune.device import Device
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.kernel_config import AXIS_NAME, AxisValue, KernelConfig
from autotune.problems.kernel import IDENTIFIER, KernelProblem

if TYPE_CHECKING:
    from autotune.custom.choice import KernelChoice
    from autotune.runtime.table import Table

MAX_COMBINATIONS = 100_000  # each is put to the rules, for each problem
LAUNCH_RULE = "CUDA's limits on blocks and threads"

# The functions get a KernelProblem and a KernelConfig, whose attributes only the user knows.
Rule = Callable[[Any, Any], object]


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """The `extern "C" __global__` function `name` in `source`, in which each axis is a macro."""

    name: str
    source: str
    _: KW_ONLY
    sizes: Sequence[str]
    axes: Mapping[str, Sequence[AxisValue]]
    arguments: Callable[[Any], Mapping[str, object]]
    grid: Callable[[Any, Any], Grid]
    reference: Callable[..., Any]
    rules: Mapping[str, Rule] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not _matches(IDENTIFIER, self.name):
            raise InputError(f"a kernel's name must be that of its function in the source, not {self.name!r}")
        if not (isinstance(self.source, str) and self.name in self.source) or "\0" in self.source:
            raise InputError(f"source must be CUDA C++ text that defines {self.name}")
        if not isinstance(self.rules, Mapping):
            raise InputError("rules must be a dict from a description to a function of (problem, config)")
        functions = {"arguments": self.arguments, "grid": self.grid, "reference": self.reference}
        for role, function in [*functions.items(), *((f"the rule {k!r}", v) for k, v in self.rules.items())]:
            if not callable(function):
                raise InputError(f"{role} must be a function, not {function!r}")
        # Copies, so that nothing unchecked can be added later.
        for name, value in (("sizes", _checked_sizes(self.sizes)), ("axes", _checked_axes(self.axes))):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"<autotune.Kernel {self.name}>"

    def problem(self, /, **sizes: int) -> KernelProblem:
        if sizes.keys() != set(self.sizes):
            raise InputError(f"{self.name} has the sizes {', '.join(self.sizes)}, not {', '.join(sizes) or 'none'}")
        values = [whole_numbers(name, [sizes[name]], 1)[0] for name in self.sizes]
        if max(values) >= 2**63:
            raise InputError(f"a size must be below 2**63, not {max(values)}")
        return KernelProblem(self.name, tuple(zip(self.sizes, values, strict=True)))

    def configs(self, problem: KernelProblem) -> list[KernelConfig]:
        """The legal ones. If there are none, the error says what each rule removed."""
        self.check_problem(problem)
        settings = ([(axis, value) for value in values] for axis, values in self.axes.items())
        broken = {each: self._broken_rule(problem, each) for each in map(KernelConfig, itertools.product(*settings))}
        if legal := [config for config, rule in broken.items() if rule is None]:
            return legal
        removed = ", ".join(f"{count} by {rule!r}" for rule, count in Counter(broken.values()).items())
        raise InputError(f"'{problem}' has no legal config; removed: {removed}")

    def tune(
        self,
        problems: KernelProblem | Iterable[KernelProblem],
        out: PathLike = "run",
        *,
        trials: int = 32,
        seconds: float | None = None,
        seed: int = 0,
        sampler: str = "guided",
        storage: str | None = None,
        warm_start: bool = True,
        cluster: str | None = None,
        timeout: float = 10,
    ) -> "Table":
        """As autotune.tune. A candidate that is not verified and timed in `timeout` seconds counts as hung."""
        from autotune.custom.job import timeouts_of, tune_kernel
        from autotune.tuning.settings import Settings

        timeouts = timeouts_of(timeout)
        settings = Settings(
            trials, seconds, seed, sampler, storage=storage, warm_start=warm_start, cluster=cluster, timeouts=timeouts
        )
        return tune_kernel(self, problems, out, settings)

    def lookup(
        self, problem: KernelProblem, *, arch: str | None = None, device: int | Device | None = None
    ) -> "KernelChoice":
        """The loaded tables' winner for the problem, or else the nearest legal one. With `arch` it needs no GPU."""
        from autotune.custom.choice import choose

        return choose(self, problem, arch, device)

    def run(self, problem: KernelProblem, /, *inputs: Any, **arguments: Any) -> Any:
        """Launch `lookup`'s choice on CuPy or PyTorch arrays, and return the output, or a tuple of several.

        Inputs go in order or by name. Outputs not given by name are allocated, and scalars are as declared.
        """
        from autotune.custom.call import run

        return run(self, problem, inputs, arguments)

    def check_problem(self, problem: object) -> None:
        if not (isinstance(problem, KernelProblem) and problem == self.problem(**dict(problem.sizes))):
            sizes = ", ".join(f"{name}=..." for name in self.sizes)
            raise InputError(f"{self.name} takes a problem from its own problem({sizes}), not {problem!r}")

    def declared(self, config: KernelConfig) -> KernelConfig:
        """The same config, made of the user's own values. One from a file reaches the source only through here."""
        given = dict(config.settings)
        if given.keys() != self.axes.keys():
            raise InputError(f"its axes are {', '.join(given) or 'none'}, not {', '.join(self.axes)}")
        for axis, values in self.axes.items():
            if type(given[axis]) is not type(values[0]) or given[axis] not in values:
                raise InputError(f"{axis}={given[axis]!r:.80} is not among the declared values")
        return KernelConfig(tuple((axis, values[values.index(given[axis])]) for axis, values in self.axes.items()))

    def refusal(self, problem: KernelProblem, config: KernelConfig) -> str | None:
        try:
            config = self.declared(config)
        except InputError as error:
            return str(error)
        rule = self._broken_rule(problem, config)
        return None if rule is None else f"it breaks the rule {rule!r}"

    def _broken_rule(self, problem: KernelProblem, config: KernelConfig) -> str | None:
        for description, holds in self.rules.items():
            if not holds(problem, config):
                return str(description)
        return None if self.grid_for(problem, config).can_be_launched else LAUNCH_RULE

    def grid_for(self, problem: KernelProblem, config: KernelConfig) -> Grid:
        if not isinstance(grid := self.grid(problem, config), Grid):
            raise InputError(f"grid must return an autotune.Grid(blocks, threads), not {grid!r}")
        return grid

    def arguments_for(self, problem: KernelProblem) -> Arguments:
        return checked_arguments(self.arguments(problem))

    def reference_parameters(self, arguments: Arguments) -> list[str]:
        """The inputs and scalars that the reference asks for, by name."""
        offered = [name for name, each in arguments.items() if not isinstance(each, Output)]
        try:
            signature = inspect.signature(self.reference)
            wanted = [name for name in offered if name in signature.parameters]
            signature.bind(**dict.fromkeys(wanted))
        except (TypeError, ValueError) as error:
            raise InputError(f"the reference's parameters must be among {', '.join(offered)}: {error}") from None
        return wanted

    @property
    def source_hash(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]


def _matches(pattern: str, name: object) -> bool:
    return isinstance(name, str) and bool(re.search(pattern, name))


def _checked_sizes(sizes: object) -> tuple[str, ...]:
    if not (isinstance(sizes, list | tuple) and sizes and all(_matches(IDENTIFIER, name) for name in sizes)):
        raise InputError(f"sizes must be a list of names, such as ['rows', 'columns'], not {sizes!r}")
    for name in sizes:
        if sizes.count(name) > 1 or name in KernelProblem.__struct_fields__:
            raise InputError(f"the name {name!r} is taken; give that size another")
    return tuple(sizes)


def _checked_axes(axes: object) -> dict[str, tuple[AxisValue, ...]]:
    if not (isinstance(axes, Mapping) and axes):
        raise InputError(f"axes must be a dict such as {{'THREADS': [128, 256]}}, not {axes!r}")
    for axis, values in axes.items():
        if not _matches(AXIS_NAME, axis):
            raise InputError(f"an axis is a macro, named with capitals, digits and underscores, not {axis!r}")
        if not (isinstance(values, list | tuple | range) and 0 < len(values) <= MAX_COMBINATIONS):
            raise InputError(f"the axis {axis} needs a list of 1 to {MAX_COMBINATIONS:,} values, not {values!r:.80}")
        if {type(value) for value in values} not in ({int}, {bool}, {float}, {str}):
            raise InputError(f"the values of {axis} must all be of one type, int, bool, float or str: {values!r:.80}")
        for value in values:
            if not _fits_a_macro(value):
                raise InputError(f"{axis}={value!r} is neither a finite 64-bit number nor one line with no backslash")
    distinct = {axis: tuple(dict.fromkeys(values)) for axis, values in axes.items()}
    if (combinations := math.prod(map(len, distinct.values()))) > MAX_COMBINATIONS:
        raise InputError(f"the axes have {combinations:,} combinations, and at most {MAX_COMBINATIONS:,} are allowed")
    return distinct


def _fits_a_macro(value: AxisValue) -> bool:
    if isinstance(value, str):
        return value.isprintable() and "\\" not in value
    return math.isfinite(value) if isinstance(value, float) else abs(value) < 2**63
