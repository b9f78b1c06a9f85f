"""The schedulers alone, and beside a kernel that holds 16 SMs as communication does: python -m benchmarks.busy_sms"""

import statistics
import time

import cupy
from msgspec.structs import replace

from autotune import Gemm
from autotune.runtime import driver
from autotune.search_spaces import space_for
from autotune.tuning.rig import GpuRig
from autotune.tuning.timing import Graph
from benchmarks.timed import verified_graph

PROBLEM = Gemm(m=8192, n=4096, k=4096)
HELD_SMS, HELD_NS, HELD_SHARED_BYTES, ROUNDS = 16, 15_000_000, 200_000, 9
HOLD = r"""
__device__ long long now() { long long ns; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(ns)); return ns; }
extern "C" __global__ void hold(long long ns) { for (long long end = now() + ns; now() < end;) __nanosleep(1000); }
"""
CONTENDERS = {  # the choices, and the SMs to reserve
    "static_persistent": ({}, 0),
    "stream_k": ({"scheduler": "stream_k", "decomposition": "hybrid"}, 0),
    "dynamic_persistent": ({"scheduler": "dynamic_persistent"}, 0),
    "static_persistent, 16 reserved": ({}, HELD_SMS),
}


def graph_of(choices: dict[str, object], reserved_sms: int) -> Graph:
    device = replace(driver.describe_device(0), reserved_sms=reserved_sms)
    config = space_for(device.arch).resolve(PROBLEM, device, {"tile": (128, 256, 64), **choices})
    return verified_graph(GpuRig(PROBLEM, device), config)


if __name__ == "__main__":
    hold, other_stream = cupy.RawKernel(HOLD, "hold"), cupy.cuda.Stream(non_blocking=True)
    hold.max_dynamic_shared_size_bytes = HELD_SHARED_BYTES

    def time_us(graph: Graph, held: bool) -> float:
        cupy.cuda.Device().synchronize()
        if held:
            hold((HELD_SMS,), (32,), (HELD_NS,), shared_mem=HELD_SHARED_BYTES, stream=other_stream)
        time.sleep(0.001 if held else 0.010)  # lets it start; without it the chip rests about as long
        return graph.time_us()

    graphs = {name: graph_of(*contender) for name, contender in CONTENDERS.items()}
    rounds = [
        {(name, held): time_us(graphs[name], held) for name in graphs for held in (False, True)} for _ in range(ROUNDS)
    ]
    print(
        f"{driver.describe_device(0).name}, {PROBLEM.m}x{PROBLEM.n}x{PROBLEM.k}: us alone, and with {HELD_SMS} SMs held"
    )
    for name in graphs:
        print(
            f"{name:32}", *(f"{statistics.median(each[name, held] for each in rounds):8.1f}" for held in (False, True))
        )
