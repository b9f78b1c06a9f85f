"""A matrix product, as the tuner sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from autotune.builder import compiler, cost
from autotune.builder.product_source import build_product
from autotune.config import Config
from autotune.device import Device
from autotune.errors import BuildError
from autotune.problems import Problem
from autotune.search_spaces import space_of
from autotune.space import Space
from autotune.tuning.protocol import Rig


class GemmTask(msgspec.Struct, frozen=True):
    problem: Problem
    device: Device

    @property
    def space(self) -> Space:
        return space_of(self.device)

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return self.space.axes(self.problem)

    def candidates(self) -> Sequence[Config]:
        return self.space.candidates(self.problem, self.device)

    def variations(self, config: Config) -> Sequence[Config]:
        return self.space.varied(self.problem, self.device, config)

    def is_legal(self, config: Config) -> bool:
        return self.space.refusal(self.problem, config) is None

    def estimate_us(self, config: Config) -> float:
        return cost.estimate_us(self.problem, config, self.device)

    def build(self, config: Config) -> compiler.Binary:
        binary = build_product(self.problem, config, self.device.arch)
        if binary.serialised:
            raise BuildError("ptxas serialised its wgmma instructions")
        return binary

    def rig(self) -> Rig:
        from autotune.tuning.rig import GpuRig

        return GpuRig(self.problem, self.device)
