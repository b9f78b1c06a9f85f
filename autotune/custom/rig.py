"""A user's kernel on the GPU: verifies candidates, and times them beside the reference."""

from collections.abc import Sequence
from functools import partial

import cupy

from autotune.builder.compiler import Binary
from autotune.custom.arguments import bytes_moved
from autotune.custom.plan import plan_of
from autotune.custom.task import KernelTask
from autotune.custom.verification import KernelVerifier
from autotune.kernel_config import KernelConfig
from autotune.runtime import driver
from autotune.runtime.launch import Plan
from autotune.tuning.protocol import Final, Finalist
from autotune.tuning.timing import FINAL_ROUNDS, Graph, interleaved, on_stream, rotated, stream
from autotune.tuning.worker_main import describe

BASELINE = "reference"


class KernelRig:
    def __init__(self, task: KernelTask) -> None:
        self._task, self._gpu = task, driver.gpu_at(0)
        self._plans: dict[KernelConfig, Plan] = {}
        with on_stream():
            self._verifier = KernelVerifier(task.kernel, task.arguments, cupy)
            first = self._verifier.pristine.copy()
            _, self._rotation = rotated(first, bytes_moved(task.arguments), task.floor_us(), task.device.l2_bytes)

    def measure(self, config: KernelConfig, binary: Binary, cutoff_us: float) -> float:
        task, verifier = self._task, self._verifier
        grid = task.kernel.grid_for(task.problem, config)
        plan = plan_of(binary, task.kernel.name, len(task.arguments), grid, self._gpu)
        with on_stream() as handle:
            verifier.check(lambda buffer: plan.run(verifier.words(buffer), handle))
        self._plans[config] = plan
        return self._graph(config).trial_us(cutoff_us)

    def compare(self, configs: Sequence[KernelConfig]) -> Final:
        graphs: dict[KernelConfig | str, Graph] = {config: self._graph(config) for config in configs}
        missing = {}
        try:
            graphs[BASELINE] = self._baseline_graph()
        except Exception as error:  # it may synchronise, or call a library that cannot be captured
            missing[BASELINE] = describe(error).splitlines()[0][:200]
        times = interleaved(graphs, FINAL_ROUNDS)
        finalists = tuple(Finalist(config, times[config], times[config]) for config in configs)
        return Final(finalists, {} if missing else {BASELINE: times[BASELINE]}, missing)

    def _graph(self, config: KernelConfig) -> Graph:
        run = self._plans[config].run
        return Graph([partial(run, self._verifier.words(buffer), stream().ptr) for buffer in self._rotation])

    def _baseline_graph(self) -> Graph:
        """Its temporaries go back to CuPy's pool, so nothing may allocate until its last replay."""
        with on_stream():
            self._verifier.baseline(self._rotation[0])  # compiles its kernels
        return Graph([partial(self._verifier.baseline, buffer) for buffer in self._rotation])
