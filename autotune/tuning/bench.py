"""The public call, verified and then timed beside every library route."""

from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from autotune.builder import cost
from autotune.config import Config
from autotune.dtypes import DTYPES
from autotune.problems import Problem
from autotune.runtime import driver
from autotune.runtime.dispatch import Settings, call_for
from autotune.runtime.prepared import request_of
from autotune.tuning.protocol import Timing

ROUNDS = 15


class BenchRow(msgspec.Struct, frozen=True):
    problem: Problem
    config: Config
    origin: str
    time: Timing
    time_without_dependent_launch: Timing
    libraries: dict[str, Timing]
    missing_libraries: dict[str, str]
    floor_us: float


def bench_problem(problem: Problem) -> BenchRow:
    """On PyTorch tensors if it is installed, or else on CuPy arrays."""
    import cupy

    from autotune.tuning.rig import GpuRig, placed_in, torch_has_cuda
    from autotune.tuning.timing import Graph, interleaved, on_stream

    device = replace(driver.describe_device(0), reserved_sms=Settings.reserved_sms)
    rig, with_torch = GpuRig(problem, device), torch_has_cuda()

    def public_call(buffer: Any) -> "partial[Any]":
        def array(view: Any) -> Any:
            if with_torch:
                from autotune.tuning.baselines.pytorch import as_tensor

                return as_tensor(placed_in(buffer)(view))
            strides = [stride * view.element_bytes for stride in view.strides]
            return cupy.ndarray(view.shape, DTYPES[view.dtype].array_name, buffer.data + view.pointer, strides)

        operation, args, keywords = rig.verifier.inputs.call(array)
        return partial(operation, *args, **keywords)

    with on_stream(with_torch):
        rig.verifier.check(lambda buffer: public_call(buffer)())
        launches = {id(buffer): public_call(buffer) for buffer in rig.buffers}
    first = launches[id(rig.buffers[0])]
    call, _ = call_for(*request_of(first.func, *first.args, **first.keywords)[:2])
    config, origin = call.choice.config, call.choice.origin
    libraries, missing = rig.library_graphs(compiled=True)
    ours = {
        True: Graph([launches[id(buffer)] for buffer in rig.rotation], with_torch),
        False: rig.graph(rig.plan(replace(config, dependent_launch=False))),
    }
    times = interleaved(ours | libraries, ROUNDS)
    library_times = {name: times[name] for name in libraries}
    return BenchRow(
        problem, config, origin, times[True], times[False], library_times, missing, cost.floor_us(problem, device)
    )
