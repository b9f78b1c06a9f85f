"""The launch of one config of a user's kernel."""

import ctypes

from msgspec.structs import replace

from autotune.builder.compiler import Binary
from autotune.custom.arguments import POINTER_BYTES, Grid
from autotune.runtime import driver
from autotune.runtime.description import Workspace
from autotune.runtime.launch import Launch, Plan


class _Launch(Launch):
    """Each parameter has a word of its own, of which the driver reads the low bytes."""

    def __init__(self, parameters: int) -> None:
        super().__init__(ctypes.c_uint64 * parameters)
        first = ctypes.addressof(self.params)
        self._addresses = (ctypes.c_void_p * parameters)(*(first + POINTER_BYTES * i for i in range(parameters)))
        self.argument_list = ctypes.addressof(self._addresses)
        self.pointers = [(i, i, 0) for i in range(parameters)]


def plan_of(binary: Binary, name: str, parameters: int, grid: Grid, gpu: driver.Gpu) -> Plan:
    """Its `run` takes each array's address and each scalar's bits."""
    launch = _Launch(parameters)
    # A loaded function has one limit on shared memory, and problems that share a binary may differ in theirs.
    loaded_as = replace(binary, key=f"{binary.key} {grid.shared_bytes}")
    launch.function = gpu.function(loaded_as, name, grid.shared_bytes)
    launch.config = config = driver.launch_config(1, 1, grid.shared_bytes, cluster=1, dependent=False)
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks
    config.blockDimX, config.blockDimY, config.blockDimZ = grid.threads
    plan = Plan(gpu, Workspace())
    plan.launches.append(launch)
    return plan
