"""CuPy compiles each array operation at its first use. One after the other, a verifier's take seconds."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import cupy
import numpy

from autotune.builder.compiler import compiler_version
from autotune.tuning.arena import any_set


@cache
def warm_up(meanwhile: Callable[[], object]) -> None:
    """Compiles, on all cores, those that a plain 16-bit product needs."""
    f64, f32, i32, i64, u8, u16, u32, mask = (cupy.asarray(numpy.zeros((4, 4), code)) for code in "dfilBHI?")
    operations: list[Callable[[], object]] = [
        *(partial(unary, f64) for unary in (cupy.abs, cupy.frexp, cupy.rint)),
        *(partial(binary, f64, f64) for binary in (cupy.matmul, cupy.add, cupy.subtract, cupy.equal)),
        *(partial(binary, f64, 1.0) for binary in (cupy.add, cupy.multiply, cupy.greater, cupy.less)),
        *(partial(binary, i32, 1) for binary in (cupy.maximum, cupy.subtract)),
        *(partial(pool.ravel().take, picks.ravel()) for pool, picks in ((u16, u32), (f64, u16), (u8, i64))),
        *(partial(cupy.less_equal, *pair) for pair in ((f32, f64), (f64, f32))),
        partial(cupy.ldexp, f64, i32),
        partial(cupy.negative, i32),
        partial(cupy.where, mask, 1.0, f64),
        partial(f64.astype, numpy.float32),
        partial(cupy.equal, f32, f32),
        partial(cupy.not_equal, u8, 1),
        partial(cupy.bitwise_and, mask, mask),
        partial(cupy.invert, mask),
        partial(cupy.ascontiguousarray, u16.T),
        partial(u8.ravel().fill, 1),
        partial(any_set, mask),
        partial(cupy.multiply, 1.0, f64),
        lambda: cupy.random.default_rng(0).integers(0, 2, 4, dtype=numpy.uint32),
    ]
    compiler_version()  # loads NVRTC, which two threads must not do at once
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = [pool.submit(operation) for operation in reversed(operations)]
        meanwhile()
    for result in results:
        result.result()
    cupy.cuda.Device().synchronize()
