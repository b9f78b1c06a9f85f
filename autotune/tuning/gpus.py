"""The local GPUs, described without a CUDA context."""

import os
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from autotune.builder.toolchain import Toolchain
from autotune.device import Device
from autotune.errors import GpuError, InputError
from autotune.report.measurements import Record
from autotune.tuning.schedule import Assignment
from autotune.tuning.worker import Worker, WorkerProcess
from autotune.workloads import Row


@dataclass(frozen=True)
class Gpu:
    """A subclass can bring another kernel family."""

    device: Device
    toolchain: Toolchain
    visible_as: str  # the CUDA_VISIBLE_DEVICES that shows only this one
    uuid: str = ""  # as NVML spells it

    def worker(self, log: Path) -> Worker:
        return WorkerProcess(self.visible_as, self.uuid, log)

    def assign(self, row: Row) -> Assignment:
        from autotune.builder import cost
        from autotune.tuning.gemm_task import GemmTask

        record = Record(
            problem=row.problem,
            name=row.name,
            count=row.count,
            device=self.device,
            toolchain=self.toolchain,
            floor_us=cost.floor_us(row.problem, self.device),
            peak_flops_per_us=cost.peak_flops_per_us(row.problem, self.device),
            peak_bytes_per_us=cost.peak_bytes_per_us(self.device),
        )
        return Assignment(GemmTask(row.problem, self.device), record)


def visible_as(ordinal: int) -> str:
    """Ordinals count within the user's own CUDA_VISIBLE_DEVICES, which may hold numbers or UUIDs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[ordinal].strip() if visible else str(ordinal)


def local_gpus(reserve_sms: int = 0, any_arch: bool = False) -> list[Gpu]:
    """By default, only those for which there are built-in kernels."""
    from autotune.runtime import driver

    devices = [driver.describe_device(ordinal) for ordinal in range(driver.device_count())]
    if not devices:
        raise GpuError(
            "this needs an NVIDIA GPU and its driver, and none was found; "
            "without one, `autotune tune demo --replay` shows tuning on recorded measurements"
        )
    from autotune.search_spaces import ARCHITECTURES, has_kernels

    usable = {ordinal: device for ordinal, device in enumerate(devices) if any_arch or has_kernels(device.arch)}
    if not usable:
        found = ", ".join(f"{device.name} ({device.arch})" for device in devices)
        raise GpuError(f"there are no kernels for {found}; they are for {', '.join(ARCHITECTURES)} and later")
    if reserve_sms >= (sms := min(device.sms for device in usable.values())):
        raise InputError(f"reserve_sms must be less than the GPU's {sms} SMs, not {reserve_sms}")
    toolchain = driver.current_toolchain()
    return [
        Gpu(replace(device, reserved_sms=reserve_sms), toolchain, visible_as(ordinal), driver.device_uuid(ordinal))
        for ordinal, device in usable.items()
    ]
