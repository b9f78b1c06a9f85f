"""Seeded calls on awkward views and sizes, against NumPy and PyTorch. AUTOTUNE_TEST_SEEDS runs more of them."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import autotune
from tests.random_problems import conv_fields
from tests.random_views import Scatter, exact

BF16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)
FUSED = "z = acc * row[m] + column[n] + c[m, n]; z, sum(z, m), max(z, n), sum(z)"
each_seed = pytest.mark.parametrize("seed", range(int(os.environ.get("AUTOTUNE_TEST_SEEDS", "6"))))


def size(rng):
    return rng.choice((0, 1, 1, 2, 7, 8, 8, 16, 16, 24, 33, 72))


def fused(acc, row, column, c):
    z = acc * exact(row)[..., None] + exact(column)[..., None, :] + exact(c)
    return [z, z.sum(-2), z.max(-1, initial=-np.inf), z.sum((-2, -1))]


def given_outs(scatter, expected, order=None):
    if scatter.rng.random() < 0.3:
        return None
    first, *reductions = expected
    return [scatter.out(first.shape, BF16, order), *(scatter.out(np.shape(each), FP32) for each in reductions)]


def operands_for(scatter, shape):
    *batch, m, n = shape

    def some():
        return [scatter.rng.choice((extent, extent, 1)) for extent in batch] * (scatter.rng.random() < 0.7)

    shapes = {"row": (*some(), m), "column": (*some(), n), "c": (*some(), m, n)}
    if len(batch) > 1:  # a shorter shape could be read in two ways
        shapes["column"] = (*batch, n)
    return {name: scatter.input(each, BF16) for name, each in shapes.items()}


@each_seed
def test_batched_products(machine, seed):
    scatter = Scatter(machine, rng := random.Random(seed))
    m, n, k = size(rng), size(rng), size(rng)
    batch = [rng.choice((0, 1, 2, 2, 2, 3, 3, 3)) for _ in range(rng.choice((0, 0, 1, 1, 2, 3)))]
    a, b = (
        scatter.input([rng.choice((1, each, each)) for each in batch[rng.choice((0, 0, 1, 3)) :]] + matrix, BF16)
        for matrix in ([m, k], [k, n])
    )
    expected, keywords = [exact(a) @ exact(b)], {}
    if rng.random() < 0.5:
        keywords = operands_for(scatter, expected[0].shape)
        expected, keywords = fused(expected[0], **keywords), keywords | {"epilogue": FUSED}
    out = given_outs(scatter, expected)
    scatter.check(expected, autotune.matmul, a, b, out=out, **keywords)


@each_seed
def test_grouped_products(machine, seed):
    scatter = Scatter(machine, rng := random.Random(seed))
    m, n, k, groups, ragged_k = size(rng), size(rng), size(rng), rng.choice((0, 1, 2, 5)), seed % 2
    ends = sorted(rng.randint(0, k if ragged_k else m) for _ in range(groups))
    parts = list(map(slice, [0, *ends], ends))
    a, b = scatter.input((m, k), BF16), scatter.input((k, n) if ragged_k else (groups, k, n), BF16)
    acc = np.zeros((groups, m, n) if ragged_k else (m, n))
    for group, part in enumerate(parts):
        if ragged_k:
            acc[group] = exact(a[:, part]) @ exact(b[part])
        else:
            acc[part] = exact(a[part]) @ exact(b[group])
    expected, keywords = [acc], {}
    if rng.random() < 0.5:
        keywords = operands_for(scatter, acc.shape)
        expected, keywords = fused(acc, **keywords), keywords | {"epilogue": FUSED}
        if not ragged_k:
            z, _, maxima, _ = expected
            blank = slice(max(ends, default=0) if n else m, None)  # with no columns, every maximum is of nothing
            z[blank] = maxima[blank] = 0
            expected = [z, z.sum(0), maxima, z.sum()]
    out, offsets = given_outs(scatter, expected), machine.put(np.int32(ends))
    scatter.check(expected, autotune.grouped_matmul, a, b, offsets, out=out, **keywords)


@each_seed
def test_lists_of_products(machine, seed):
    scatter = Scatter(machine, rng := random.Random(seed))
    sizes = [(size(rng), size(rng), size(rng)) for _ in range(rng.randint(1, 4))]
    a, b = [scatter.input((m, k), BF16) for m, _, k in sizes], [scatter.input((k, n), BF16) for _, n, k in sizes]
    out = [[scatter.out((m, n), BF16), scatter.out((n,), FP32)] for m, n, _ in sizes]
    sums = [exact(left) @ exact(right) for left, right in zip(a, b, strict=True)]

    def flattened(a, b, out):
        return sum(autotune.grouped_matmul(a, b, out=out, epilogue="acc, sum(acc, m)"), ())

    scatter.check([each for acc in sums for each in (acc, acc.sum(0))], flattened, a, b, out)


@each_seed
def test_convolutions(machine, seed):
    torch = pytest.importorskip("torch")
    scatter = Scatter(machine, rng := random.Random(seed))
    while True:
        fields = conv_fields(rng) | {"padding_end": (), "batch": rng.choice((0, 1, 1, 2, 2, 2))}
        if rng.random() < 0.25:
            fields |= {"filter": 1, "stride": 1, "padding": 0}
        try:
            problem = autotune.Conv(**fields)
            break
        except autotune.InputError:
            continue
    geometry = {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups")}
    rank = len(problem.size)
    order = rng.choice(([0, *range(2, rank + 2), 1], [0, *range(2, rank + 2), 1], None))
    x, w, dy = (scatter.input(shape, BF16, order) for shape in problem.shapes)
    leaves = [torch.tensor(exact(each).copy(), requires_grad=True) for each in (x, w)]
    y = getattr(torch.nn.functional, f"conv{rank}d")(*leaves, **geometry)
    dx, dw = torch.autograd.grad(y, leaves, torch.tensor(exact(dy).copy()))
    operation, arguments, acc = [
        (autotune.conv, (x, w), y.detach().numpy()),
        (autotune.conv_dgrad, (x.shape, w, dy), dx.numpy()),
        (autotune.conv_wgrad, (x, w.shape, dy), dw.numpy()),
    ][seed % 3]
    expected, keywords = [acc], {}
    if rng.random() < 0.5:
        keywords = {"epilogue": "acc + c[m, n]", "c": scatter.input(acc.shape, BF16, order)}
        expected = [acc + exact(keywords["c"])]
        if operation is not autotune.conv_wgrad:
            keywords |= {"epilogue": "acc + c[m, n] + bias[n], sum(acc, m), sum(acc)"}
            keywords |= {"bias": scatter.input(acc.shape[1:2], BF16)}
            biased = expected[0] + exact(keywords["bias"]).reshape(-1, *[1] * rank)
            expected = [biased, acc.sum((0, *range(2, rank + 2))), acc.sum()]
    out = given_outs(scatter, expected, order)
    scatter.check(expected, operation, *arguments, **geometry, out=out, **keywords)
