"""Tunes a row-wise RMSNorm kernel, and runs the winner: python -m examples.rmsnorm OUT_DIR"""

import argparse
from pathlib import Path

import numpy

import autotune
from autotune import Grid, Input, Output

SOURCE = r"""
struct alignas(4 * VECTOR) Pack { float values[VECTOR]; };

// A block has ROWS rows, and THREADS threads for each.
extern "C" __global__ void __launch_bounds__(THREADS * ROWS)
rmsnorm(const Pack* __restrict__ x, const Pack* __restrict__ weight, Pack* __restrict__ y, int rows, int columns,
        float epsilon) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float warp_sums[ROWS][WARPS];
  const int slot = threadIdx.x / THREADS, thread = threadIdx.x % THREADS, packs = columns / VECTOR;
  const long long row = 1ll * blockIdx.x * ROWS + slot;
  const int end = row < rows ? packs : 0;  // the threads of a row past the last must still reach the barrier

  float sum = 0;
  for (int i = thread; i < end; i += THREADS) {
    const Pack pack = x[row * packs + i];
    for (float value : pack.values) sum += value * value;
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (thread % 32 == 0) warp_sums[slot][thread / 32] = sum;
  __syncthreads();
  sum = 0;
  for (float part : warp_sums[slot]) sum += part;

  const float scale = 1 / sqrt(sum / columns + epsilon);
  for (int i = thread; i < end; i += THREADS) {
    Pack pack = x[row * packs + i];
    const Pack weights = weight[i];
    for (int j = 0; j < VECTOR; ++j) pack.values[j] *= scale * weights.values[j];
    y[row * packs + i] = pack;
  }
}
"""
EPSILON = 1e-6


def reference(x, weight, epsilon):
    return x * ((x * x).mean(axis=1, keepdims=True) + epsilon) ** -0.5 * weight


rmsnorm = autotune.Kernel(
    "rmsnorm",
    SOURCE,
    sizes=["rows", "columns"],
    axes={"THREADS": [32, 64, 128, 256, 512, 1024], "ROWS": [1, 2, 4], "VECTOR": [1, 2, 4]},
    rules={
        "vectors divide a row": lambda p, c: p.columns % c.VECTOR == 0,
        "every warp has work": lambda p, c: p.columns > (c.THREADS - 32) * c.VECTOR,
    },
    arguments=lambda p: {
        "x": Input((p.rows, p.columns), "fp32"),
        "weight": Input(p.columns, "fp32"),
        "y": Output((p.rows, p.columns), "fp32"),
        "rows": numpy.int32(p.rows),
        "columns": numpy.int32(p.columns),
        "epsilon": numpy.float32(EPSILON),
    },
    grid=lambda p, c: Grid(blocks=(p.rows + c.ROWS - 1) // c.ROWS, threads=c.THREADS * c.ROWS),
    reference=reference,
)


def main(out: Path, rows: int, columns: int) -> None:
    problem = rmsnorm.problem(rows=rows, columns=columns)
    rmsnorm.tune(problem, out, trials=24)

    autotune.load(out / "table.json")
    choice = rmsnorm.lookup(problem)
    entry = choice.entry
    print(f"{problem} on {entry.device.name}, with {len(rmsnorm.configs(problem))} legal configs")
    print(f"winner: {choice.config} ({choice.origin})")
    print(f"time: {entry.time_us:.2f} us" + (f"; the reference: {entry.library_us:.2f} us" if entry.library_us else ""))

    import cupy

    rng = numpy.random.default_rng(1)
    x, weight = rng.standard_normal((rows, columns), "float32"), rng.standard_normal(columns, "float32")
    y = cupy.asnumpy(rmsnorm.run(problem, cupy.asarray(x), cupy.asarray(weight)))
    wanted = reference(x.astype(float), weight, EPSILON)
    numpy.testing.assert_allclose(y, wanted, rtol=1e-5)
    print(f"check: on new inputs, the largest error against the reference is {abs(y - wanted).max():.1e}")
    print(f"report: {out / 'report.html'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--columns", type=int, default=4096)
    try:
        main(**vars(parser.parse_args()))
    except autotune.AutotuneError as error:
        parser.exit(2, f"error: {error}\n")
