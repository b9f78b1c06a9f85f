"""What the benchmarks share."""

from autotune.config import Config
from autotune.tuning.gemm_task import GemmTask
from autotune.tuning.rig import GpuRig
from autotune.tuning.timing import Graph


def verified_graph(rig: GpuRig, config: Config) -> Graph:
    rig.measure(config, GemmTask(rig.problem, rig.device).build(config), 0)
    return rig.graph(rig.plan(config))
