"""Notices other work on a GPU, through NVML."""

from functools import cached_property
from typing import Any

import pynvml

BUSY_PERCENT = 10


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
                self._busy_percent = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
            except pynvml.NVMLError:
                self._busy_percent = 0

    def other_load(self) -> str:
        """Ask while our worker has the GPU open. Empty if there is none, or if NVML cannot tell."""
        try:
            others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) - 1
        except pynvml.NVMLError:
            others = 0
        signs = []
        if (self._busy_percent or 0) >= BUSY_PERCENT:
            signs.append(f"the GPU was {self._busy_percent}% busy before tuning began")
        if others > 0:
            signs.append(f"{others} other process{'es' * (others > 1)} had the GPU open")
        return ", and ".join(signs)
