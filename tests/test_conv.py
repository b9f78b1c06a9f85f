"""The convolution calls against PyTorch in float64, and the geometry beneath them."""

import random
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import autotune
from autotune import Conv, ConvDgrad, InputError
from autotune.dtypes import DTYPES
from autotune.problems.correlation import Axis
from autotune.runtime.dispatch import described
from autotune.runtime.prepared import request_of
from autotune.search_spaces import space_for
from autotune.tuning.arena import Arena
from autotune.tuning.conv_inputs import ConvInputs
from autotune.workloads import read_workloads
from tests.random_problems import conv_fields
from tests.test_calls import exact, permuted, same, stored, whole


def on_device(library, host, channels_last=True):
    if not channels_last:
        return library.put(host)
    return permuted(library.put(np.moveaxis(host, 1, -1)), 0, host.ndim - 1, *range(1, host.ndim - 1))


def by_pytorch(x, w, padding, **geometry):
    """y, and a function from dy to dx and dw."""
    torch = pytest.importorskip("torch")
    x, w = (torch.from_numpy(exact(each)).requires_grad_() for each in (x, w))
    padded = torch.nn.functional.pad(x, [side for pair in padding[::-1] for side in pair])
    y = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(padded, w, **geometry)
    return y.detach().numpy(), lambda dy: [
        each.numpy() for each in torch.autograd.grad(y, (x, w), torch.from_numpy(exact(dy)), retain_graph=True)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_random_geometries_match_pytorch_in_all_directions(machine, seed):
    rng, problem = random.Random(seed), None
    while not problem:
        with suppress(InputError):
            problem = Conv(**conv_fields(rng))
    x, w, dy = (whole(*shape, seed=seed) for shape in problem.shapes)
    geometry = {"stride": problem.stride, "dilation": problem.dilation, "groups": problem.groups}
    geometry["padding"] = list(problem.padding_pairs)
    y, gradients = by_pytorch(x, w, **geometry)
    dx, dw = gradients(dy)
    last = problem.layout == "channels_last"
    x, dy, w = (
        on_device(machine, x, last),
        on_device(machine, dy, last),
        on_device(machine, w, problem.filter_layout == "channels_last"),
    )
    same(machine, autotune.conv(x, w, **geometry), stored(y))
    same(machine, autotune.conv_dgrad(x.shape, w, dy, **geometry), stored(dx))
    same(machine, autotune.conv_wgrad(x, w.shape, dy, **geometry), stored(dw))


def spoilt(array, rng):
    """With a few each of Inf, -Inf and NaN."""
    for value in (np.inf, -np.inf, np.nan):
        array.flat[rng.sample(range(array.size), min(2 + array.size // 4000, array.size))] = value
    return array


def check_non_finite_inputs(machine, problem, directions, rng):
    """The sums that read them must be as in PyTorch, and no others may be touched."""
    dtype = np.dtype(DTYPES[problem.dtype].array_name)
    x, w, dy = (whole(*shape, dtype=dtype) for shape in problem.shapes)
    keywords = {"stride": problem.stride, "dilation": problem.dilation, "groups": problem.groups}
    keywords["padding"] = list(problem.padding_pairs)
    y, gradients = by_pytorch(spoilt(x, rng), w, **keywords)
    spoilt_dy = spoilt(dy.copy(), rng)
    dx, dw = gradients(spoilt_dy)[0], gradients(dy)[1]
    x, w, dy, spoilt_dy = (on_device(machine, each) for each in (x, w, dy, spoilt_dy))
    keywords |= {"precision": problem.precision, "out_dtype": "fp32", "epilogue": problem.epilogue}
    if problem.epilogue:
        with np.errstate(invalid="ignore"):
            y = np.subtract(*np.split(y, 2, axis=1))
    if "y" in directions:
        same(machine, autotune.conv(x, w, **keywords), y)
    if "dx" in directions:
        same(machine, autotune.conv_dgrad(x.shape, w, spoilt_dy, **keywords), dx)
    if "dw" in directions:
        same(machine, autotune.conv_wgrad(x, w.shape, dy, **keywords), dw)


def route(in_channels, out_channels, **fields):
    sizes = {"batch": 2, "size": (9, 10), "filter": 3, "padding": 1}
    return Conv(**sizes | fields, in_channels=in_channels, out_channels=out_channels)


WITH_STRUCTURAL_ZEROS = {
    "depthwise": route(96, 96, groups=96),
    "joined and strided": route(96, 48, groups=24, stride=2),
    "groups that end inside a strip": route(144, 240, groups=2),
    "stem": route(3, 32, size=(20, 21), filter=7, stride=2, padding=3),
    "joined and folded": route(12, 12, groups=6, size=(30, 5), stride=(9, 1)),
}


@pytest.mark.parametrize("name", WITH_STRUCTURAL_ZEROS)
def test_non_finite_inputs_reach_only_the_sums_that_depend_on_them(machine, name):
    check_non_finite_inputs(machine, WITH_STRUCTURAL_ZEROS[name], ("y", "dx", "dw"), random.Random(0))


@pytest.mark.parametrize(
    ("name", "fields", "pinned"),
    [
        ("depthwise", {}, {"swap": True, "cluster_k": 3}),
        ("depthwise", {"dtype": "fp16"}, {"swap": False, "scheduler": "stream_k", "decomposition": "split_k"}),
        ("groups that end inside a strip", {"dtype": "fp32", "precision": "tf32"}, {"schedule": "pingpong"}),
        ("joined and strided", {"dtype": "e4m3"}, {"schedule": "cooperative"}),
        ("joined and folded", {"dtype": "fp64"}, {}),
        ("stem", {"epilogue": "gate - up"}, {"swap": True}),
        *((name, {}, {"loader": "halo"}) for name in ("depthwise", "groups that end inside a strip", "stem")),
        ("stem", {"epilogue": "gate - up", "dtype": "fp32"}, {"swap": False}),
    ],
)
def test_every_kind_of_kernel_confines_non_finite_inputs(machine, monkeypatch, name, fields, pinned):
    space, rng = space_for("sm90"), random.Random(0)

    def sampled(problem, device):
        assert problem.gemm.structural_zeros
        return SimpleNamespace(config=space.sample(problem, device, rng, pinned))

    monkeypatch.setattr("autotune.runtime.dispatch.lookup", sampled)
    monkeypatch.setattr("autotune.runtime.dispatch.CALLS", {})
    monkeypatch.setattr("autotune.runtime.dispatch.RECENT", {})
    check_non_finite_inputs(machine, replace(WITH_STRUCTURAL_ZEROS[name], **fields), ("y",), rng)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("taps", [1, 4])
def test_the_result_keeps_the_layout_and_padding_stays_zero_under_an_activation(library, channels_last, taps):
    x, w, scale, shift, bias = (
        whole(2, 16, 9, 10),
        whole(24, 16, taps, taps),
        whole(16),
        whole(16, seed=1) + 1,
        whole(24),
    )
    arrays = on_device(library, x, channels_last), on_device(library, w, channels_last)
    y, sums = autotune.conv(
        *arrays,
        padding="same",
        epilogue="z = acc + bias[n]; relu(z), sum(z, m)",
        **{name: library.put(each) for name, each in (("bias", bias), ("input_scale", scale), ("input_bias", shift))},
    )
    activated = (exact(x) * exact(scale)[:, None, None] + exact(shift)[:, None, None]).clip(0)
    z = by_pytorch(activated, w, [((taps - 1) // 2, taps // 2)] * 2)[0] + exact(bias)[:, None, None]
    same(library, y, stored(z.clip(0)))
    same(library, sums, z.sum((0, 2, 3)))
    strides = y.stride() if hasattr(y, "stride") else y.strides
    assert (strides[1] < strides[3]) == channels_last


def test_slices_and_an_empty_batch(library):
    x, w, out = whole(3, 24, 12, 12), whole(16, 8, 1, 1), whole(3, 24, 6, 5)
    whole_out = on_device(library, out)
    autotune.conv(on_device(library, x)[:, 8:16, ::2, 1:6], on_device(library, w), out=whole_out[:, 3:19])
    expected = exact(out)
    expected[:, 3:19] = stored(by_pytorch(x[:, 8:16, ::2, 1:6], w, [(0, 0)] * 2)[0])
    same(library, whole_out, expected)
    nothing, w = library.put(whole(0, 8, 5, 5)), library.put(whole(16, 8, 3, 3))
    assert tuple(autotune.conv(nothing, w).shape) == (0, 16, 3, 3)
    same(library, autotune.conv_wgrad(nothing, w.shape, library.put(whole(0, 16, 3, 3))), np.zeros(w.shape))


def test_impossible_geometry_names_the_argument(emulated):
    x, w = emulated.put(whole(1, 8, 5, 5)), emulated.put(whole(4, 8, 3, 3))
    for cause, keywords in {
        "stride must be a whole number from 1": {"stride": 0},
        "padding must be a whole number from 0": {"padding": -1},
        "dilation must be one number or 2": {"dilation": (1, 1, 1)},
        "dilation .* is larger than the input": {"dilation": 3},
        "groups=3 must divide": {"groups": 3},
        "x has 8 channels, but w takes 8 in each of 2": {"groups": 2},
        "padding='same' needs a stride of 1": {"padding": "same", "stride": 2},
        "go together": {"input_scale": x},
    }.items():
        with pytest.raises(InputError, match=cause):
            autotune.conv(x, w, **keywords)
    with pytest.raises(InputError, match=r"dy has shape .* gives \(1, 4, 3, 3\)"):
        autotune.conv_dgrad(x.shape, w, x)


def test_phases_hold_exactly_the_pairs_of_tap_and_pixel_that_the_convolution_has():
    for size, taps, stride, dilation, before in product((1, 5, 12), (1, 2, 5), (1, 2, 3, 4), (1, 2, 3), (0, 1, 7)):
        outputs = (size + before + 13 - (taps - 1) * dilation - 1) // stride + 1
        pairs = [(p * stride - before + r * dilation, r, p) for p in range(outputs) for r in range(taps)]
        found = [
            (
                each.first_output + i * each.output_step,
                each.first_tap + j * each.tap_step,
                each.lower + i + j * each.dilation,
            )
            for each in Axis(size, outputs, taps, stride, dilation, -before).gradient_phases()
            for i, j in product(range(each.outputs), range(each.taps))
        ]
        assert sorted(each for each in found if 0 <= each[2] < outputs) == sorted(
            each for each in pairs if 0 <= each[0] < size
        )


def test_a_call_on_packed_arrays_has_the_key_of_its_workload_row():
    for row in read_workloads(["conv"]):
        operation, args, keywords = ConvInputs(row.problem, Arena(np)).call(lambda view: view)
        form, views, _ = request_of(operation, *args, **keywords)
        assert described(form, views)[1].problem == row.problem


def test_a_pointwise_convolution_shares_the_winners_of_its_matrix_product():
    fields = {"batch": 2, "in_channels": 4096, "out_channels": 4096, "size": (8, 8), "filter": 1}
    choice = autotune.lookup(Conv(**fields), arch="sm90")
    assert choice == autotune.lookup(autotune.Gemm(m=128, n=4096, k=4096), arch="sm90") and choice.origin == "exact"
    assert ConvDgrad(**fields, stride=2).key == ConvDgrad(**fields, stride=2)
