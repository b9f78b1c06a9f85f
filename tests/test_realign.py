"""A factor whose lines start anywhere, read in place by a kernel that realigns it."""

import random

import ml_dtypes
import numpy as np
import pytest

import autotune
from autotune.runtime import driver
from autotune.runtime.dispatch import CALLS
from autotune.runtime.lookup import unload
from autotune.runtime.planner import plan_for
from autotune.search_spaces import space_for
from autotune.tuning.verification import Verifier
from tests.random_views import Scatter, exact
from tests.table_helpers import use

BF16, M, N, K = np.dtype(ml_dtypes.bfloat16), 141, 72, 131


@pytest.fixture
def launches(machine):
    """Checks a product whose `a` lies among NaNs, with these strides, and gives its number of launches."""

    def check(a_layout, lead, strides):
        scatter, batch = Scatter(machine, random.Random(0)), (2,) * (len(strides) - 2)
        scatter.awkwardness = 0
        scatter.buffers.append(np.full(1 << 17, 0xFF, np.uint8))
        a = np.ndarray((*batch, M, K), BF16, scatter.buffers[0], 2 * lead, [2 * each for each in strides])
        a[...] = np.random.default_rng(lead).integers(-4, 5, a.shape)
        b = scatter.input((*batch, K, N), BF16)
        fields = {"a_layout": a_layout, "b_layout": "row", "misaligned": "a", "out_dtype": "fp32"}
        use(autotune.Gemm(m=M, n=N, k=K, batch=len(batch) + 1, **fields), {"realign": True, "tile": (128, 64, 64)})
        scatter.check([exact(a) @ exact(b)], autotune.matmul, a, b, out_dtype="fp32")
        (call,) = CALLS.values()
        assert call.choice.config.realign
        return len(call.plan.launches)

    yield check
    unload()


@pytest.mark.parametrize(("lead", "pitch"), [(0, 141), (1, 144), (3, 143), (4, 146), (7, 148)])
@pytest.mark.parametrize("a_layout", ["row", "col"])
def test_skewed_lines_need_no_copy(launches, a_layout, lead, pitch):
    assert launches(a_layout, lead, (pitch, 1) if a_layout == "row" else (1, pitch)) == 1


@pytest.mark.parametrize(("strides", "count"), [((20000, 133, 1), 1), ((20001, 133, 1), 2), ((267, 2), 2)])
def test_gaps_and_unevenly_skewed_batches_are_copied_first(launches, strides, count):
    assert launches("row", 5, strides) == count


def test_a_pointwise_convolution_needs_no_copy_either(emulated):
    problem = autotune.ConvDgrad(batch=2, in_channels=64, out_channels=67, size=(9, 9), filter=1)
    verifier, space, gpu = Verifier(problem, np), space_for("sm90"), driver.gpu_at(0)
    copying, realigning = (
        plan_for(verifier.description, space.resolve(problem, gpu.device, {"realign": each}), gpu)
        for each in (False, True)
    )
    verifier.check_plan(realigning, 0)
    assert len(realigning.launches) == len(copying.launches) - 1
