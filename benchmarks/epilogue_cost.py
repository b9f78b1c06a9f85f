"""What a bias and an activation add to a tuned product: python -m benchmarks.epilogue_cost DIR"""

import sys

import autotune
from autotune.runtime import driver
from autotune.tuning.rig import GpuRig
from autotune.tuning.timing import interleaved
from benchmarks.timed import verified_graph

SIZES = ((4096, 4096, 1024), (2048, 4096, 4096), (16, 4096, 4096))
EPILOGUES = ("", "bias_gelu_tanh", "bias_gelu", "bias_silu")

if __name__ == "__main__":
    device = driver.describe_device(0)
    rows = [[autotune.Gemm(m=m, n=n, k=k, epilogue=epilogue) for epilogue in EPILOGUES] for m, n, k in SIZES]
    autotune.load(autotune.tune([problem for row in rows for problem in row], out=sys.argv[1]))
    print(device.name)
    for row in rows:
        graphs = {problem: verified_graph(GpuRig(problem, device), autotune.lookup(problem).config) for problem in row}
        plain, *fused = (timing.median_us for timing in interleaved(graphs, 45).values())
        extras = (f"{name} {time_us / plain - 1:+.1%}" for name, time_us in zip(EPILOGUES[1:], fused, strict=True))
        print(f"{row[0].m}x{row[0].n}x{row[0].k}: {plain:.1f} us;", ", ".join(extras))
