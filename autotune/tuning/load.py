"""Notices other work on a GPU, through NVML."""

import time
from functools import cached_property
from typing import Any

import pynvml

from autotune.runtime import driver

BUSY_PERCENT = 10
SAMPLE_PERIOD_S = 1.0  # NVML's utilisation is an average over at most this long
READINGS = 10


def has_context(uuid: str) -> bool:
    """Whether this process has the GPU open, as a script that ran a model before it tunes does. Opens nothing."""
    for ordinal in range(driver.device_count()):
        if driver.device_uuid(ordinal) == uuid:
            handle = driver.checked(driver.api().cuDeviceGet(ordinal))
            return bool(driver.checked(driver.api().cuDevicePrimaryCtxGetState(handle)))
    return False


class LoadWatch:
    """Inside a container NVML gives the host's process ids, or no processes at all. So they are counted, not matched,
    and the utilisation is read as well, at the one moment when none of it can be ours."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._busy_percent: int | None = None

    @cached_property
    def _handle(self) -> Any:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(self._uuid)

    def before_work(self) -> None:
        if self._busy_percent is None:
            try:
                self._busy_percent = self._settled_percent()
            except pynvml.NVMLError:
                self._busy_percent = 0

    def _settled_percent(self) -> int:
        """What the caller ran just before it called is given time to leave the average."""
        for _ in range(READINGS):
            percent: int = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
            if percent < BUSY_PERCENT or not has_context(self._uuid):
                break
            time.sleep(2 * SAMPLE_PERIOD_S / READINGS)
        return percent

    def other_load(self) -> str:
        """Ask while our worker has the GPU open. Empty if there is none, or if NVML cannot tell."""
        try:
            others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) - 1 - has_context(self._uuid)
        except pynvml.NVMLError:
            others = 0
        signs = []
        if (self._busy_percent or 0) >= BUSY_PERCENT:
            signs.append(f"the GPU was {self._busy_percent}% busy before tuning began")
        if others > 0:
            signs.append(f"{others} other process{'es' * (others > 1)} had the GPU open")
        return ", and ".join(signs)
