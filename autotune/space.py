"""What every architecture's search space does with its own axes, rules and `auto` choices."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any, ClassVar

import msgspec
from msgspec.structs import asdict, replace

from autotune.config import Config
from autotune.device import Device, target_of
from autotune.errors import InputError, RefusedError
from autotune.footprint import Footprint, footprint_of, summed_by
from autotune.hardware import Hardware
from autotune.problems import Gemm, Problem

# Axis -> value. What is left out is auto; "carveout" gives bytes that auto stages leave free.
Choices = Mapping[str, Any]
Rule = Callable[[Gemm, Config, Footprint, Hardware], str | None]  # why a config cannot run, if any

TILE_AXES = ("mainloop", "swap", "schedule", "tile")
# A listing enumerates these last. A cluster makes nothing legal and takes no shared memory, so with one it tries only
# the configs and stage counts that it found without.
CLUSTER_AXES = ("cluster_k", "cluster")
WARP_AXES = ("warp_k", "warp_tile")  # and these before them: `auto` finds a warp tile wherever there is a legal one


class Space(ABC):
    rules: ClassVar[Sequence[Rule]]
    schedulers: ClassVar[Mapping[str, str]]  # tag -> scheduler

    def __init__(self, arch: str, hardware: Hardware) -> None:
        self.arch, self.hardware, self.target = arch, hardware, target_of(arch)
        self.reference_device = replace(hardware.device, arch=arch)
        self._ranks = {rule.__name__: rank for rank, rule in enumerate(self.rules)}

    def lacks_on(self, other: Hardware) -> str | None:
        """Why a GPU of another architecture cannot run these kernels, if it cannot."""
        if other.capability < min(self.hardware.capability, 90) or (
            "wgmma" in self.hardware.rates and "wgmma" not in other.rates
        ):
            return "it lacks some of the instructions"
        if other.shared_bytes < self.hardware.shared_bytes or other.largest_cluster < self.hardware.largest_cluster:
            return "it has less shared memory, or smaller clusters"
        return None

    @abstractmethod
    def axes(self, problem: Problem) -> Mapping[str, Sequence[Any]]:
        """The values that are searched. A config with others is legal too, if the rules pass."""

    @abstractmethod
    def completions(self, problem: Gemm, device: Device, choices: Choices) -> Iterator[Config]:
        """The choices with every other axis at its auto value, then with second choices to fall back on."""

    @abstractmethod
    def promising(self, problem: Gemm, device: Device, few: bool) -> Iterator[Choices]:
        """Guesses at what is not slow. With `few`, only tiles from a short list, so that kernels are shared."""

    @abstractmethod
    def suits_related_devices(self, problem: Problem, config: Config) -> bool:
        """Whether a winner may be borrowed by another model of GPU with this architecture."""

    @abstractmethod
    def resident_clusters(self, footprint: Footprint, device: Device) -> int:
        """An estimate for use without a GPU; a launch asks the driver."""

    @abstractmethod
    def flops_per_clock(self, problem: Gemm, mainloop: str | None = None) -> int:
        """Of one SM; by default with the fastest mainloop that the problem's precision allows."""

    def refusal(self, problem: Problem, config: Config) -> RefusedError | None:
        footprint = footprint_of(problem, config)
        for rule in self.rules:
            if reason := rule(footprint.problem, config, footprint, self.hardware):
                return RefusedError(rule.__name__, reason)
        return None

    def select_scheduler(self, problem: Problem, tag: str = "auto") -> str:
        if tag in ("auto", "persistent") and problem.gemm.ragged_axis:
            tag = "group"
        scheduler = self.schedulers.get("persistent" if tag == "auto" else tag)
        if scheduler is None:
            raise RefusedError(
                "scheduler", f"{self.arch} has no {tag!r} scheduler; it has {', '.join(self.schedulers)}"
            )
        return scheduler

    def resolve(self, problem: Problem, device: Device, choices: Choices) -> Config:
        """The legal config with these choices. If there is none, raises the refusal that came closest to one."""
        return next(self._resolutions(problem, device, choices))

    def _resolutions(
        self, problem: Problem, device: Device, choices: Choices, fall_backs: Sequence[Choices] = ({},)
    ) -> Iterator[Config]:
        """The first legal completion, and then each legal one that has room for more stages."""
        gemm, refusals, most_stages = summed_by(problem, choices.get("mainloop")), [], 0
        for config in (each for more in fall_backs for each in self.completions(gemm, device, {**choices, **more})):
            if config.stages <= most_stages:
                continue
            if refusal := self.refusal(problem, config):
                refusals.append(refusal)
            else:
                most_stages = config.stages
                yield config
        if most_stages:
            return
        refusal = max(reversed(refusals), key=lambda each: self._ranks[each.rule])
        if refusal.rule == "shared_memory" and choices.get("carveout") and "stages" not in choices:
            raise RefusedError(refusal.rule, f"with {choices['carveout']} B carved out, {refusal.reason}")
        raise refusal

    def legal_configs(
        self, problem: Problem, device: Device, pinned: Choices, rejected: Counter[str], vary: Sequence[str] = ()
    ) -> Iterator[Config]:
        """Every legal tile, scheduler, cluster, stage count and value of `vary`, with the other axes at auto."""
        axes = {name: [pinned[name]] if name in pinned else values for name, values in self.axes(problem).items()}
        first = dict.fromkeys(
            name
            for name in (*TILE_AXES, "loader", "scheduler", *vary)
            if name in axes and name not in (*WARP_AXES, *CLUSTER_AXES, "stages")
        )
        levels = [tuple(first), *((name,) for name in (*WARP_AXES, *CLUSTER_AXES) if name in axes)]

        def with_stages(resolutions: Sequence[Config]) -> Iterator[Config]:
            fewest = Footprint(problem, resolutions[0]).fewest_stages
            for config in resolutions[:1] if "carveout" in pinned else resolutions:  # there, no more than auto gives
                yield from (
                    replace(config, stages=count) for count in axes["stages"] if fewest <= count <= config.stages
                )
                fewest = config.stages + 1

        def descend(choices: Choices, depth: int, above: Sequence[Config]) -> Iterator[Config]:
            beneath = len(axes["stages"]) * prod(len(axes[name]) for level in levels[depth + 1 :] for name in level)
            fall_backs: list[Choices] = [{}]
            if levels[depth][0] in CLUSTER_AXES:
                fall_backs = [{"stages": each.stages, "epilogue_schedule": each.epilogue_schedule} for each in above]
            for values in product(*(axes[name] for name in levels[depth])):
                chosen = {**choices, **dict(zip(levels[depth], values, strict=True))}
                try:
                    if levels[depth] == ("warp_tile",):  # most fail on their shape, which no fall-back changes
                        refusal = self.refusal(problem, replace(above[0], warp_tile=values[0]))
                        if refusal and self._ranks[refusal.rule] <= self._ranks["warp_tile"]:
                            raise refusal
                    resolutions = list(self._resolutions(problem, device, chosen, fall_backs))
                except RefusedError as error:
                    rejected[error.rule] += beneath
                    continue
                if depth + 1 < len(levels):
                    yield from descend(chosen, depth + 1, resolutions)
                    continue
                legal = list(with_stages(resolutions))
                rejected["shared_memory"] += beneath - len(legal)
                yield from legal

        return descend(pinned, 0, ())

    def candidates(self, problem: Problem, device: Device, *, few: bool = False) -> list[Config]:
        return self.resolved(problem, device, self.promising(problem.gemm.widened, device, few))

    def resolved(self, problem: Problem, device: Device, guesses: Iterable[Choices]) -> list[Config]:
        """Those that are legal, each once."""
        found: dict[Config, None] = {}
        for choices in guesses:
            with suppress(RefusedError):
                found[self.resolve(problem, device, choices)] = None
        return list(found)

    @abstractmethod
    def variations(self, problem: Gemm, device: Device, config: Config) -> Iterator[Choices]:
        """Changes worth a try on a config that is already fast. A value of None puts an axis back to auto."""

    def varied(self, problem: Problem, device: Device, config: Config) -> list[Config]:
        guesses = (
            {axis: value for axis, value in {**asdict(config), **change}.items() if value is not None}
            for change in self.variations(summed_by(problem, config.mainloop), device, config)
        )
        return [other for other in self.resolved(problem, device, guesses) if other != config]

    def sample(self, problem: Problem, device: Device, rng: random.Random, pinned: Choices | None = None) -> Config:
        """A legal config with every axis drawn at random, one after the other, from the values that keep it legal."""
        axes, choices = self.axes(problem), dict(pinned or {})
        first = [name for name in TILE_AXES if name not in choices]
        for _ in range(10_000):
            with suppress(RefusedError):
                drawn = choices | {name: rng.choice(axes[name]) for name in first}
                config, choices = self.resolve(problem, device, drawn), drawn
                break
        else:
            raise InputError(f"no legal config was found with {choices}")
        for name in [*rng.sample(sorted(set(axes) - {"stages"}), len(axes) - 1), "stages"]:
            for value in rng.sample(axes[name], len(axes[name])) if name not in choices else ():
                with suppress(RefusedError):
                    config = self.resolve(problem, device, choices | {name: value})
                    choices[name] = value
                    break
        return config


def parse_choices(texts: Mapping[str, str]) -> dict[str, Any]:
    """Axis values as the command line spells them, such as "128x256x64", "true" or "auto"."""
    types = {field.name: field.type for field in msgspec.structs.fields(Config)} | {"scheduler": str, "carveout": int}
    choices = {}
    for axis, text in texts.items():
        if axis not in types:
            raise InputError(f"there is no axis {axis!r}; the axes are {', '.join(types)}")
        if (text := text.strip().lower()) == "auto":
            continue
        try:
            value = text.split("x") if axis in ("tile", "warp_tile", "cluster", "epilogue_tile") else text
            choices[axis] = msgspec.convert(value, types[axis], strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{text!r} is no value for {axis}: {error}") from error
    if choices.get("carveout", 0) < 0:
        raise InputError(f"a carve-out is a number of bytes, not {choices['carveout']}")
    return choices
