"""The convolutions of real models, in all three directions, with the choice that an untuned call makes."""

import random
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import autotune
from autotune.builder import compiler
from autotune.builder.pool import CompilerPool
from autotune.builder.product_source import product_source
from autotune.runtime import driver
from autotune.runtime.bundling import _DescribedPasses, _sizeless_passes
from autotune.runtime.dispatch import described
from autotune.runtime.operands import View
from autotune.runtime.prepared import request_of
from autotune.search_spaces import space_for, space_of
from autotune.workloads import problem_text, read_workloads
from tests.test_calls import BF16
from tests.test_conv import by_pytorch, on_device

PROBLEMS = [row.problem for row in read_workloads([Path(__file__).parent / "data" / "real_convolutions.csv"])]
PARTS = 8


def geometry(problem):
    return {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}


def calls(x, w, dy):
    """Those that give y, dx and dw."""
    return [(autotune.conv, x, w), (autotune.conv_dgrad, x.shape, w, dy), (autotune.conv_wgrad, x, w.shape, dy)]


def descriptions(problem):
    for call in calls(*(View.channels_last(shape, problem.dtype, 0) for shape in problem.shapes)):
        form, views, _ = request_of(*call, **geometry(problem))
        yield described(form, views)[1]


def kernel_sources(problems, device):
    for description in (each for problem in problems for each in descriptions(problem)):
        config = autotune.lookup(description.problem, device=device).config
        yield product_source(description.problem, config, device.arch)
        yield from _DescribedPasses(description, device.arch).sources
        yield from _sizeless_passes(description.problem, device.arch)


def build_ahead(problems, device):
    target = space_of(device).target
    with CompilerPool() as pool:
        return list(pool.map(lambda source: compiler.build(source, target), set(kernel_sources(problems, device))))


def whole_numbers(torch, problem, device):
    """x, w and dy, channels last. No sum of their products reaches 2^24, so each is exact in any order."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.randint(-2, 3, (outer, *size, channels), generator=generator, device=device, dtype=torch.int8)
        .bfloat16()
        .movedim(-1, 1)
        for outer, channels, *size in problem.shapes
    ]


def tap_by_tap(torch, problem, x, w, dy):
    """y, dx and dw in float64. PyTorch's own float64 convolutions may be inexact, or hold a whole im2col matrix."""
    groups = problem.groups, -1
    padded = torch.nn.functional.pad(x.double(), [side for side in problem.padding[::-1] for _ in range(2)])
    x, w, dy = padded.unflatten(1, groups), w.double().unflatten(0, groups), dy.double().unflatten(1, groups)
    y, dx, dw = (torch.zeros_like(each) for each in (dy, x, w))
    for tap in product(*map(range, problem.filter)):
        axes = zip(tap, problem.dilation, problem.stride, problem.out_size, strict=True)
        window = (..., *(slice(j * step, j * step + count * stride, stride) for j, step, stride, count in axes))
        y += torch.einsum("ngc...,gkc->ngk...", x[window], w[..., *tap])
        dx[window] += torch.einsum("ngk...,gkc->ngc...", dy, w[..., *tap])
        dw[..., *tap] = torch.einsum("ngk...,ngc...->gkc", dy, x[window])
    inside = (..., *(slice(side, side + size) for side, size in zip(problem.padding, problem.size, strict=True)))
    return y.flatten(1, 2), dx[inside].flatten(1, 2), dw.flatten(0, 1)


def failures(torch, problems, device, put=lambda tensor: tensor, get=lambda result: result):
    for problem in problems:
        arrays = whole_numbers(torch, problem, device)
        for (call, *args), expected in zip(calls(*map(put, arrays)), tap_by_tap(torch, problem, *arrays), strict=True):
            if not torch.equal(get(call(*args, **geometry(problem))), expected.bfloat16()):
                yield f"{call.__name__} of {problem_text(problem)}"


def shrunk(problem):
    size = [min(size, taps + 4) for size, taps in zip(problem.size, problem.filter, strict=True)]
    groups = min(problem.groups, 8)
    channels = {
        name: min(getattr(problem, name) // problem.groups, 24) * groups for name in ("in_channels", "out_channels")
    }
    return replace(problem, size=tuple(size), groups=groups, **channels)


SMALL = list({(len(each.size), each.groups > 1, max(each.stride) > 1): shrunk(each) for each in PROBLEMS}.values())


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
def test_every_row_is_exact_in_all_directions(part):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    build_ahead(PROBLEMS[part::PARTS], driver.describe_device(0))
    wrong = list(failures(torch, PROBLEMS[part::PARTS], "cuda"))
    torch.cuda.empty_cache()  # the largest reference takes several GB
    assert not wrong, "\n".join(wrong)


def test_a_shrunken_row_of_each_kind_is_exact_on_the_emulator(emulated):
    torch = pytest.importorskip("torch")

    def put(tensor):
        return on_device(emulated, tensor.float().numpy().astype(BF16))

    def get(result):
        return torch.from_numpy(emulated.get(result)).bfloat16()

    assert not list(failures(torch, SMALL, "cpu", put, get))
    assert len(list(failures(torch, SMALL[:1], "cpu", put, lambda result: -get(result)))) == 3


def test_the_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    for problem in SMALL:
        arrays = whole_numbers(torch, problem, "cpu")
        x, w, dy = (each.double().numpy() for each in arrays)
        y, gradients = by_pytorch(x, w, **geometry(problem) | {"padding": [(side, side) for side in problem.padding]})
        for ours, theirs in zip(tap_by_tap(torch, problem, *arrays), (y, *gradients(dy)), strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs)


@pytest.mark.parametrize(("arch", "rows"), [("sm90", 40), ("sm75", 8), ("sm80", 8), ("sm120", 8)])
def test_rows_get_a_legal_config_in_all_directions(arch, rows):
    for problem in random.Random(arch).sample(PROBLEMS, rows):
        x, w, y = problem.shapes
        for description, shape in zip(descriptions(problem), (y, x, w), strict=True):
            config = autotune.lookup(description.problem, arch=arch).config
            assert space_for(arch).refusal(description.problem, config) is None
            assert [view.shape for view in description.results] == [shape]
