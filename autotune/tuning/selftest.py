"""Verifies a few kernels of every family in a GPU's space, as the tuner would verify its candidates."""

import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from autotune.builder import cost
from autotune.builder.pool import CompilerPool
from autotune.config import Config
from autotune.device import Device
from autotune.dtypes import FACTOR_DTYPES
from autotune.errors import BuildError, GpuError
from autotune.problems import Problem
from autotune.search_spaces import space_of
from autotune.tuning.gpus import Gpu
from autotune.tuning.worker import RemoteRig, Timeouts
from autotune.tuning.worker_main import TrialError, describe
from autotune.workloads import Row

_GEMM = "gemm m=520 n=528 k=1040"  # no tile divides these
_IMAGE = "batch=3 size=29x30 filter=3 padding=1 dtype=fp16"  # which every architecture sums on tensor cores
_DIRECTIONS = ("conv_fprop", "conv_dgrad", "conv_wgrad")
PROBLEMS = (
    "gemm m=3000 n=2056 k=1040",  # several waves of tiles
    *(f"{_GEMM} dtype={dtype}" for dtype in (*FACTOR_DTYPES, "tf32")),
    f"{_GEMM} dtype=e4m3 scaling=block",
    f"{_GEMM} dtype=e4m3 scaling=mxfp8",
    f"{_GEMM} dtype=e2m1",
    f"{_GEMM} dtype=fp16 a_layout=col b_layout=row batch=3",
    "gemm m=17 n=1001 k=4099",
    *(f"{_GEMM} epilogue={each}" for each in ("bias_gelu_tanh", "bias_residual", "swiglu", "'acc, sum(acc, m)'")),
    *(f"grouped_gemm m=520 n=528 k=1040 groups=5 ragged={axis}" for axis in ("m", "k", "list")),
    *(f"{op} {_IMAGE} in_channels=64 out_channels=72" for op in _DIRECTIONS),
    *(f"{op} {_IMAGE} in_channels=128 out_channels=128 groups=128" for op in _DIRECTIONS[::2]),
    f"conv_dgrad {_IMAGE} in_channels=64 out_channels=72 stride=2",
    f"conv_fprop {_IMAGE} in_channels=3 out_channels=64 stride=2",
    f"conv_fprop {_IMAGE} in_channels=64 out_channels=72 input_activation=true",
)
FAMILY_AXES = ("mainloop", "loader", "schedule", "scheduler", "realign", "resident_b", "sum_pass")
SHORT_AXIS = 6  # values. A longer axis, such as the tile, only sizes the same code
DRAWS = 12


class Check(NamedTuple):
    problem: Problem
    config: Config
    failure: str  # empty if it passed


def chosen_configs(problems: Sequence[Problem], device: Device) -> Iterator[tuple[Problem, list[Config]]]:
    """The cost model's choice for each problem, then candidates until none brings a new value of a family axis.

    Between them, the problems also put each mainloop with the values of every other short axis.
    """
    space, rng, met = space_of(device), random.Random(0), set[tuple[object, ...]]()
    for problem in problems:
        short = [axis for axis, values in space.axes(problem).items() if len(values) <= SHORT_AXIS]
        candidates = space.candidates(problem, device)
        drawn = [space.sample(problem, device, rng) for _ in range(DRAWS)]  # the tuner reaches these by variation
        drawn += space.resolved(problem, device, ({"scheduler": name} for name in space.axes(problem)["scheduler"]))
        config, chosen = cost.model_choice(problem, device), []
        unmet = {
            each: {(problem, axis, getattr(each, axis)) for axis in FAMILY_AXES}
            | {(each.mainloop, axis, getattr(each, axis)) for axis in short}
            for each in (config, *rng.sample(candidates, len(candidates)), *drawn)
        }
        while unmet[config]:
            chosen.append(config)
            met |= unmet[config]
            unmet = {each: traits - met for each, traits in unmet.items()}
            config, _ = max(unmet.items(), key=lambda item: len(item[1]))
        yield problem, chosen


def run_checks(gpu: Gpu, problems: Sequence[Problem], log: Path, timeouts: Timeouts) -> Iterator[Check]:
    compilers = CompilerPool()
    try:
        queued = []
        for problem, configs in chosen_configs(problems, gpu.device):
            task = gpu.assign(Row(problem)).task
            queued.append((problem, task, {config: compilers.submit(task.build, config) for config in configs}))
        with closing(gpu.worker(log)) as worker:
            for problem, task, builds in queued:
                with RemoteRig(worker, task, timeouts) as rig:
                    for config, build in builds.items():
                        failure = ""
                        try:
                            rig.measure(config, build.result(), cutoff_us=0)
                        except BuildError as error:
                            failure = f"unbuildable: {describe(error)}"
                        except (TrialError, GpuError) as error:
                            failure = describe(error)
                        yield Check(problem, config, failure)
    finally:
        compilers.shutdown(cancel_futures=True)
