"""Configs drawn at random from each space build, and pass the tuner's own check."""

import math
import random

import pytest

from autotune import Gemm, lookup
from autotune.builder import compiler
from autotune.builder.pool import CompilerPool
from autotune.builder.product_source import build_product
from autotune.errors import AutotuneError
from autotune.footprint import Footprint
from autotune.hardware import MAX_REGISTERS
from autotune.runtime import driver
from autotune.runtime.planner import plan_for
from autotune.search_spaces import ARCHITECTURES, space_for
from autotune.tuning.verification import Verifier
from autotune.workloads import problem_text
from tests.random_problems import FAMILIES, PINNED

OTHERS = [arch for arch in ARCHITECTURES if arch != "sm90"]
# Problems, and configs for each. On a GPU that is 520 configs of 16-bit products and 480 of the other families.
ON_GPU = {
    "halo": (36, 2),
    "convolution": (48, 2),
    "half": (20, 22),
    "long_k": (4, 20),
    "trees": (24, 2),
    "grouped": (24, 4),
}
# Problems of each family, with two configs each. sm86 and sm103 have the kernels of sm80 and sm100.
STANDING_IN = {"sm70": 4, "sm75": 4, "sm80": 7, "sm86": 1, "sm89": 3, "sm100": 2, "sm103": 1, "sm120": 4}
STRAY_BYTES = 16  # ptxas may park a counter or two in a kernel with registers to spare, and each version parks others


def drawn(arch, family, problems, configs, scale=1, seed=0):
    rng, space = random.Random(f"{family} {seed}" + arch.partition("-")[0] * (arch != "sm90")), space_for(arch)
    for _ in range(problems):
        problem = FAMILIES[family](rng, scale)
        pinned = PINNED.get(family) if arch == "sm90" else None
        yield problem, [space.sample(problem, space.reference_device, rng, pinned) for _ in range(configs)]


def built(cases, arch):
    kernels = [(problem, config) for problem, configs in cases for config in configs]
    with CompilerPool() as pool:
        return list(pool.map(lambda kernel: build_product(*kernel, arch), kernels))


def failures(cases, xp):
    for problem, configs in cases:
        verifier = Verifier(problem, xp)
        for config in configs:
            try:
                verifier.check_plan(plan_for(verifier.description, config, driver.gpu_at(0)), 0)
            except AutotuneError as error:
                yield f"{problem_text(problem)} | {config} {config.epilogue_tile}: {error}"


def assert_right(cases, machine):
    built(cases, driver.describe_device(0).arch)
    if wrong := list(failures(cases, machine.xp)):
        pytest.fail("\n".join(wrong))


def may_be_serialised(footprint):
    """Later compilers set the halo mainloop's zero fragments after its fence, in some stream-K kernels."""
    halo, config = footprint.halo, footprint.config
    has_zeros = halo and not config.swap and halo.tap_bytes % 32
    return has_zeros and config.scheduler == "stream_k" and compiler.compiler_version() > "NVRTC 13.0"


def assert_no_spills(cases, arch):
    for (problem, (config,)), binary in zip(cases, built(cases, arch), strict=True):
        # A step along whole rows may leave no tile that fits.
        footprint, case = Footprint(problem, config), f"{problem_text(problem)} | {config}"
        assert binary.spill_bytes <= (STRAY_BYTES if footprint.registers <= MAX_REGISTERS else math.inf), case
        assert not binary.serialised or may_be_serialised(footprint), case


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_configs_are_right(machine, family):
    counts = ON_GPU.get(family, (12, 4)) if machine.on_gpu else (8, 2)
    assert_right(list(drawn("sm90", family, *counts, scale=5 if machine.on_gpu else 1)), machine)


@pytest.mark.parametrize("arch", OTHERS)
def test_sampled_configs_of_another_architecture_are_right(machine, stand_in, arch):
    stand_in(arch)
    cases, standing_in = [], driver.describe_device(0).arch
    for family in FAMILIES:
        weight = 3 if family in ("half", "convolution") else 1
        counts = (STANDING_IN[arch] * weight, 2, 4) if machine.on_gpu else (STANDING_IN[arch] * weight // 4, 1, 1)
        cases += drawn(standing_in, family, *counts)
    assert_right(cases or list(drawn(standing_in, "grouped", 2, 1)), machine)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_configs_build_with_no_spilled_sums_or_serialised_wgmma(family):
    assert_no_spills(list(drawn("sm90", family, 6, 1, seed=1)), "sm90")


@pytest.mark.parametrize("arch", OTHERS)
def test_sampled_and_default_configs_build_for_their_real_target_with_no_spills(arch):
    if arch == "sm70" and compiler.compiler_version() >= "NVRTC 13":
        pytest.skip("sm70 needs the cu12 extra")
    cases = [case for family in FAMILIES for case in drawn(arch, family, 1, 1, seed=1)]
    large = Gemm(m=4096, n=4096, k=4096, dtype="fp16")
    assert_no_spills([*cases, (large, [lookup(large, arch=arch).config])], arch)
