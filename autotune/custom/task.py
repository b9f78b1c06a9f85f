"""A user's kernel at one problem, as the tuner sees it."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from autotune.builder import cost
from autotune.builder.compiler import Binary
from autotune.custom.arguments import bytes_moved
from autotune.custom.build import build
from autotune.custom.digest import digest_of
from autotune.custom.kernel import Kernel
from autotune.device import Device
from autotune.kernel_config import KernelConfig
from autotune.problems import KernelProblem
from autotune.report.measurements import Record
from autotune.tuning.gpus import Gpu
from autotune.tuning.protocol import Rig
from autotune.tuning.schedule import Assignment


class KernelTask:
    def __init__(self, kernel: Kernel, problem: KernelProblem, device: Device) -> None:
        self.kernel, self.problem, self.device = kernel, problem, device
        self.arguments = kernel.arguments_for(problem)

    def axes(self) -> Mapping[str, Sequence[Any]]:
        return self.kernel.axes

    def candidates(self) -> list[KernelConfig]:
        return self.kernel.configs(self.problem)

    def variations(self, config: KernelConfig) -> list[KernelConfig]:
        return []  # every legal config is a candidate

    def is_legal(self, config: KernelConfig) -> bool:
        return self.kernel.refusal(self.problem, config) is None and self.kernel.declared(config) == config

    def estimate_us(self, config: KernelConfig) -> float:
        return self.floor_us()

    def floor_us(self) -> float:
        return bytes_moved(self.arguments) / cost.peak_bytes_per_us(self.device)

    def build(self, config: KernelConfig) -> Binary:
        return build(self.kernel, self.arguments, config, self.device.arch)

    def rig(self) -> Rig:
        from autotune.custom.rig import KernelRig

        return KernelRig(self)


def assign(kernel: Kernel, problem: KernelProblem, gpu: Gpu) -> Assignment:
    task = KernelTask(kernel, problem, gpu.device)
    record = Record(
        problem=problem,
        device=gpu.device,
        toolchain=replace(gpu.toolchain, kernel_source=kernel.source_hash),
        floor_us=task.floor_us(),
        peak_flops_per_us=0,
        peak_bytes_per_us=cost.peak_bytes_per_us(gpu.device),
    )
    return Assignment(task, record, digest_of([task.arguments, kernel.grid, kernel.reference]))
