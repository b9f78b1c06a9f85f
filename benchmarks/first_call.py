"""A new server's first calls, from a bundle and with a cold and a warm cache: python -m benchmarks.first_call"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import autotune

TUNED_M, UNTUNED_M, N, K = 16, 37, 4096, 4096
LARGE_M = 5000


def serve(source):
    import cupy
    import ml_dtypes
    import numpy

    x, w = (cupy.asarray(numpy.ones((rows, K), ml_dtypes.bfloat16)) for rows in (LARGE_M, N))
    print(Path(source).name)
    if source.endswith(".bundle"):
        started = time.perf_counter()
        autotune.load(source, compile=False)
        print(f"load: {(time.perf_counter() - started) * 1e3:.0f} ms")
    for m in (UNTUNED_M, TUNED_M, LARGE_M):
        started = time.perf_counter()
        y = autotune.matmul(x[:m], w.T)
        cupy.cuda.Device().synchronize()
        print(f"first call at m={m}: {(time.perf_counter() - started) * 1e3:.1f} ms")
        assert (y.get() == K).all()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:
        from autotune.runtime.bundling import write_bundle

        table = autotune.Table(entries=(autotune.lookup(autotune.Gemm(m=TUNED_M, n=N, k=K)).entry,))
        with tempfile.TemporaryDirectory() as folder:
            write_bundle(table, path := f"{folder}/table.bundle")
            os.environ["AUTOTUNE_CACHE"] = f"{folder}/cache"
            for source in (path, "cold cache", "warm cache"):
                subprocess.run([sys.executable, "-m", "benchmarks.first_call", source], check=True)
