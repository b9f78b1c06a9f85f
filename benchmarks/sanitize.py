"""Launches the selftest's kernels for compute-sanitizer: python -m benchmarks.sanitize [SHARE SHARES]

Each array has an allocation of its own, so that memcheck sees any access outside it. sanitize.sh runs this.
"""

import sys

import cupy
import numpy
from msgspec.structs import replace

from autotune.arithmetic import ceil_div
from autotune.problems import TMA_ALIGNMENT, Conv, Problem
from autotune.runtime import driver
from autotune.runtime.operands import View
from autotune.runtime.planner import plan_for
from autotune.tuning.selftest import PROBLEMS, chosen_configs
from autotune.tuning.verification import Verifier
from autotune.workloads import problem_text, read_problem

USED_SMS = 8  # so that a block takes several tiles of a problem that is small enough for racecheck


def shrunk(problem: Problem) -> Problem:
    """A size keeps its remainder, and so its alignment."""
    if isinstance(problem, Conv):
        return replace(problem, size=(13, 14))
    return replace(problem, m=problem.m % 256 + 128, n=problem.n % 256 + 256, k=problem.k % 256 + 512)


def own_copy(view: View, buffer: cupy.ndarray) -> cupy.ndarray:
    """From the 16-byte boundary before it to the one after it, since loads may take whole units."""
    first, end = view.pointer // TMA_ALIGNMENT, ceil_div(view.pointer + view.span[1], TMA_ALIGNMENT)
    with cupy.cuda.using_allocator(None):
        return buffer[first * TMA_ALIGNMENT : end * TMA_ALIGNMENT].copy()


if __name__ == "__main__":
    share, shares = map(int, sys.argv[1:] or (0, 1))
    gpu = driver.gpu_at(0)
    device = replace(gpu.device, reserved_sms=gpu.device.sms - USED_SMS)
    problems = [shrunk(read_problem(text)) for text in PROBLEMS[1:]]
    for turn, (problem, all_configs) in enumerate(chosen_configs(problems, device)):
        # Shared out by config, since racecheck takes far longer over some problems than over others.
        if not (configs := all_configs[(share + turn) % shares :: shares]):
            continue
        verifier = Verifier(problem, cupy)
        copies = {each: own_copy(each, verifier.random.buffer) for each in verifier.arguments if isinstance(each, View)}
        values = [
            copies[each].data.ptr + each.pointer % TMA_ALIGNMENT if each in copies else each
            for each in verifier.arguments
        ]
        for config in configs:
            plan = plan_for(verifier.description, config, gpu, device.reserved_sms)
            with cupy.cuda.using_allocator(None):
                workspace = cupy.empty(plan.workspace.size, numpy.uint8)
            plan.run([*values, workspace.data.ptr], 0)
            cupy.cuda.runtime.deviceSynchronize()
            print(f"ran {problem_text(problem)} | {config}", flush=True)
