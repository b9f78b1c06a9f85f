"""The tuner's check, on kernels that are written in NumPy with one fault each."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from autotune import Gemm, GroupedGemm
from autotune.runtime import driver
from autotune.runtime.planner import plan_for
from autotune.search_spaces import space_for
from autotune.tuning.arena import GUARD_BYTES
from autotune.tuning.protocol import OutOfBoundsError, WrongResultError
from autotune.tuning.verification import Verifier

TILE_K = 64
SMALL = Gemm(m=24, n=16, k=256)


def kernel(verifier, multiply=np.matmul, then=lambda buffer, out: None):
    arena, (part,) = verifier.arena, verifier.inputs.parts

    def run(buffer):
        arena.write(buffer, part.outs[0], multiply(arena.read(buffer, part.a), arena.read(buffer, part.b)))
        then(buffer, part.outs[0])

    return run


def summed(dtype, parts, stored_as=None):
    """Adds equal parts of K in `dtype`, each of which may first be stored in another type."""

    def multiply(a, b):
        pairs = zip(np.array_split(a.astype(dtype), parts, 1), np.array_split(b.astype(dtype), parts), strict=True)
        return sum((left @ right).astype(stored_as or dtype).astype(dtype) for left, right in pairs)

    return multiply


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "e4m3", "int8", "tf32", "fp32", "fp64"])
def test_one_dropped_k_tile_in_500_000_is_rejected(dtype):
    verifier = Verifier(Gemm(m=8, n=8, k=500_000, dtype=dtype), np)
    verifier.check(kernel(verifier, summed(np.float64 if dtype in ("fp64", "int8") else np.float32, 100)))
    for tile in (slice(0, TILE_K), slice(256_000, 256_000 + TILE_K), slice(500_000 // TILE_K * TILE_K, None)):
        with pytest.raises(WrongResultError):
            verifier.check(kernel(verifier, lambda a, b, tile=tile: a @ b - a[:, tile] @ b[tile]))


@pytest.mark.parametrize(
    ("dtype", "partial", "k"),
    [
        *product(("bf16", "fp16"), (np.float16, ml_dtypes.bfloat16), (128, 4096, 32_768)),
        ("e4m3", ml_dtypes.bfloat16, 4096),  # fp8 tensor cores themselves keep little more than fp16 does
    ],
)
def test_16_bit_partial_sums_are_rejected(dtype, partial, k):
    verifier = Verifier(Gemm(m=32, n=32, k=k, dtype=dtype), np)
    verifier.check(kernel(verifier, summed(np.float32, 2)))
    with pytest.raises(WrongResultError):
        verifier.check(kernel(verifier, summed(np.float32, 2, stored_as=partial)))


@pytest.mark.parametrize("k", [16, 4096, 500_000])
@pytest.mark.parametrize("fault", [summed(np.float32, 1), summed(np.float64, 2, stored_as=np.float32)])
def test_fp32_arithmetic_in_an_fp64_problem_is_rejected(fault, k):
    verifier = Verifier(Gemm(m=4, n=4, k=k, dtype="fp64"), np)
    verifier.check(kernel(verifier, summed(np.float64, 7)))
    with pytest.raises(WrongResultError, match="on random inputs"):
        verifier.check(kernel(verifier, fault))


@pytest.mark.parametrize("k", [64, 4096, 65_536])
def test_tf32_passes_only_where_it_was_asked_for(k):
    def tf32(a, b):
        return np.matmul(*((each.astype(np.float32).view(np.uint32) >> 13 << 13).view(np.float32) for each in (a, b)))

    def one_term_at_a_time(a, b):
        return np.float32([(row[:, None] * b).cumsum(0, dtype=np.float32)[-1] for row in a])

    allowed, true = (Verifier(Gemm(m=16, n=16, k=k, dtype=dtype), np) for dtype in ("tf32", "fp32"))
    allowed.check(kernel(allowed, tf32))
    true.check(kernel(true, one_term_at_a_time))
    with pytest.raises(WrongResultError):
        true.check(kernel(true, tf32))


@pytest.mark.parametrize("out_dtype", ["bf16", "fp32", "e4m3", "int8"])
def test_an_unwritten_output_is_rejected_even_after_a_right_kernel(out_dtype):
    verifier = Verifier(Gemm(m=24, n=16, k=256, out_dtype=out_dtype), np)
    rounded = np.rint if out_dtype == "int8" else np.asarray
    verifier.check(kernel(verifier, lambda a, b: rounded(a @ b)))
    with pytest.raises(WrongResultError, match="of 384 elements of output 0"):
        verifier.check(lambda buffer: None)


def test_one_unwritten_element_is_rejected_and_named():
    verifier = Verifier(SMALL, np)
    arena, (out,) = verifier.arena, verifier.inputs.parts[0].outs

    def all_but_the_last(buffer):
        last = arena.bits(buffer, out)[-1, -1]
        kernel(verifier)(buffer)
        arena.bits(buffer, out)[-1, -1] = last

    with pytest.raises(WrongResultError, match=r"1 of 384 elements .* at \[23, 15\] it is nan"):
        verifier.check(all_but_the_last)


def test_rows_after_the_last_group_must_be_zeroed():
    verifier = Verifier(GroupedGemm(m=24, n=16, k=64, groups=1, group_sizes=(20,)), np)
    verifier.check(kernel(verifier, lambda a, b: a @ b[0] * (np.arange(24) < 20)[:, None]))
    with pytest.raises(WrongResultError, match=r"at \[20, 0\]"):
        verifier.check(kernel(verifier, lambda a, b: a @ b[0]))


def test_groups_are_uneven_unless_the_workload_gives_their_sizes():
    sizes = Verifier(GroupedGemm(m=200, n=8, k=8, groups=8), np).inputs.group_sizes
    assert (sum(sizes), len(sizes), len(set(sizes)) > 4) == (200, 8, True)
    assert Verifier(GroupedGemm(m=9, n=8, k=8, groups=3, group_sizes=(4, 0, 4)), np).inputs.group_sizes == [4, 0, 4]


@pytest.mark.parametrize("offset", [-GUARD_BYTES, -1, 24 * 16 * 2, 24 * 16 * 2 + GUARD_BYTES - 1])
def test_a_write_into_a_guard_band_is_rejected(offset):
    verifier = Verifier(SMALL, np)
    with pytest.raises(OutOfBoundsError, match="1 bytes outside"):
        verifier.check(kernel(verifier, then=lambda buffer, out: buffer.put(out.pointer + offset, 0)))


def test_a_real_kernel_that_overruns_its_workspace_is_rejected(emulated):
    problem, space = Gemm(m=64, n=16, k=256), space_for("sm90")
    choices = {"tile": (64, 16, 64), "scheduler": "stream_k", "splits": 4}
    verifier = Verifier(problem, np)
    plan = plan_for(verifier.description, space.resolve(problem, space.reference_device, choices), driver.gpu_at(0))
    verifier.check_plan(plan, 0)
    plan.workspace.size -= 64 * 16 * 4 + 256  # the spare slot, and the end of the last part's
    with pytest.raises(OutOfBoundsError):
        verifier.check_plan(plan, 0)
