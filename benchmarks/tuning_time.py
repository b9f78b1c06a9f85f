"""Wall time with cold caches, beside torch.compile's max-autotune: python -m benchmarks.tuning_time WORKLOAD NEW_DIR

Each side's time includes its imports. The workload's products are plain, or have the epilogue bias_gelu_tanh.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import autotune
from autotune.workloads import problem_text, read_workloads

CACHES = ("AUTOTUNE_CACHE", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
ROTATED_BYTES = 150 << 20


def arguments(problem):
    def random(rows, columns, layout):
        values = torch.randn(rows * columns, device="cuda", dtype=torch.bfloat16) / problem.k**0.25
        return values.view(rows, columns) if layout == "row" else values.view(columns, rows).T

    factors = random(problem.m, problem.k, problem.a_layout), random(problem.k, problem.n, problem.b_layout)
    return (*factors, random(1, problem.n, "row")[0]) if problem.epilogue else factors


def theirs(a, b, bias=None):
    return a @ b if bias is None else torch.nn.functional.gelu(torch.addmm(bias, a, b), approximate="tanh")


def ours(a, b, bias=None):
    return autotune.matmul(a, b) if bias is None else autotune.matmul(a, b, epilogue="bias_gelu_tanh", bias=bias)


def kernel_speedup(problem, compiled):
    from autotune.tuning.timing import Graph, interleaved

    sets = [arguments(problem) for _ in range(2 + ROTATED_BYTES // problem.bytes_moved)]
    torch.testing.assert_close(ours(*sets[0]), compiled(*sets[0]), atol=0.05, rtol=0.02)
    torch.cuda.synchronize()
    graphs = {call: Graph([partial(call, *each) for each in sets], with_torch=True) for call in (ours, compiled)}
    times = interleaved(graphs, 15)
    return times[compiled].median_us / times[ours].median_us


if __name__ == "__main__":
    workload, out = sys.argv[1], Path(sys.argv[2])
    problems = [row.problem for row in read_workloads([workload])]
    out.mkdir(parents=True)  # an earlier study would be a warm cache
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ |= {name: f"{caches}/{name}" for name in CACHES}
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "autotune", "tune", workload, "--out", out], check=True)
        our_s, started = time.monotonic() - started, time.monotonic()
        print(f"autotune: {our_s:.1f} s", flush=True)

        import torch

        torch._dynamo.config.recompile_limit = 2 * len(problems)
        compiled = torch.compile(theirs, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
        for problem in problems:
            compiled(*arguments(problem))
            their_s = time.monotonic() - started
            print(f"torch.compile: {their_s:.1f} s after {problem_text(problem)}", flush=True)
        print(f"{torch.cuda.get_device_name()}: {their_s / our_s:.2f}x less wall time", flush=True)

        autotune.load(out / "table.json")
        speedups = [kernel_speedup(problem, compiled) for problem in problems]
        print("our kernels' speed-ups:", *(f"{each:.2f}" for each in speedups), f"mean {geometric_mean(speedups):.3f}")
