"""Configs drawn at random from the space build, and pass the tuner's own check."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.builder import compiler
from autotune.builder.product_source import product_source
from autotune.errors import AutotuneError
from autotune.runtime import driver
from autotune.runtime.planner import plan_for
from autotune.search_spaces import space_for
from autotune.tuning.verification import Verifier
from autotune.workloads import problem_text
from tests.random_problems import FAMILIES

SPACE = space_for("sm90")
# Problems, and configs for each. On a GPU that is 520 configs of 16-bit products and 480 of the other families.
ON_GPU = {"convolution": (48, 2), "half": (20, 22), "long_k": (4, 20), "trees": (24, 2), "grouped": (24, 4)}
STRAY_BYTES = 16  # ptxas may park a counter or two in a kernel with registers to spare, and each version parks others


def drawn(family, problems, configs, scale=1, seed=0):
    rng = random.Random(f"{family} {seed}")
    for _ in range(problems):
        problem = FAMILIES[family](rng, scale)
        yield problem, [SPACE.sample(problem, SPACE.reference_device, rng) for _ in range(configs)]


def built(cases):
    sources = [product_source(problem, config) for problem, configs in cases for config in configs]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda source: compiler.build(source, SPACE.target), sources))


def failures(cases, xp):
    for problem, configs in cases:
        verifier = Verifier(problem, xp)
        for config in configs:
            try:
                verifier.check_plan(plan_for(verifier.description, config, driver.gpu_at(0)), 0)
            except AutotuneError as error:
                yield f"{problem_text(problem)} | {config} {config.epilogue_tile}: {error}"


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_configs_are_right(machine, family):
    counts = ON_GPU.get(family, (12, 4)) if machine.on_gpu else (8, 2)
    cases = list(drawn(family, *counts, scale=5 if machine.on_gpu else 1))
    built(cases)
    if wrong := list(failures(cases, machine.xp)):
        pytest.fail("\n".join(wrong))


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_configs_build_with_no_spilled_sums_or_serialised_wgmma(family):
    cases = list(drawn(family, 6, 1, seed=1))
    for (problem, (config,)), binary in zip(cases, built(cases), strict=True):
        assert binary.spill_bytes <= STRAY_BYTES and not binary.serialised, f"{problem_text(problem)} | {config}"
