"""Seeded problems with awkward sizes, one generator for each family of kernels."""

from contextlib import suppress

from msgspec.structs import replace

from autotune.errors import InputError
from autotune.problems import Conv, ConvDgrad, ConvWgrad, Gemm, GroupedGemm
from autotune.search_spaces import space_for
from tests.random_trees import random_epilogue


def sizes(rng, scale, step=8):
    """Several tiles along each axis, none of them whole."""
    return {axis: step * rng.randint(1, reach * scale // step) for axis, reach in (("m", 400), ("n", 400), ("k", 700))}


def layouts(rng):
    return {"a_layout": rng.choice(("row", "col")), "b_layout": rng.choice(("row", "col"))}


def half(rng, scale):
    return Gemm(**sizes(rng, scale), **layouts(rng), dtype=rng.choice(("bf16", "fp16")))


def odd(rng, scale):
    fields = {"out_layout": rng.choice(("row", "row", "strided")), "batch": rng.choice((1, 1, 3))}
    problem = Gemm(
        **sizes(rng, scale, 1), **layouts(rng), **fields, out_dtype=rng.choice(("bf16", "fp16", "fp32", "e4m3"))
    )
    if problem.out_layout == "strided" and rng.random() < 0.5:  # its rows come in units of 16 bytes, as heads do
        return replace(problem, n=problem.n // 16 * 16 + 16, misaligned="")
    return problem


def long_k(rng, scale):
    return Gemm(m=rng.randint(1, 150), n=8 * rng.randint(1, 30 * scale), k=8 * rng.randint(200, 300 * scale))


def eight_bit(rng, scale):
    dtype, epilogue = rng.choice(("e4m3", "e5m2", "int8")), rng.choice(("", "scaled"))
    precision = rng.choice(("full", "full", "fast"))
    return Gemm(**sizes(rng, scale, 16), **layouts(rng), dtype=dtype, epilogue=epilogue, precision=precision)


def block_scaled(rng, scale):
    shape = sizes(rng, scale, 16) | ({"n": 512, "epilogue": "swiglu"} if rng.random() < 0.3 else {})
    if rng.random() < 0.4:
        return GroupedGemm(**shape, groups=3, dtype="e4m3", scaling="block")
    return Gemm(**shape, dtype="e4m3", scaling="block", batch=rng.choice((1, 2)))


def wide(rng, scale):
    shape = sizes(rng, scale, rng.choice((1, 4)))
    return Gemm(**shape | {"k": shape["k"] // 2 + 1}, **layouts(rng), dtype=rng.choice(("fp32", "tf32", "fp64")))


def grouped(rng, scale):
    shape, groups, ragged = sizes(rng, scale), rng.randint(1, 11), rng.choice(("m", "m", "k", "list"))
    total = shape["k" if ragged == "k" else "m"]
    cuts = sorted(rng.choice((0, rng.randint(0, total), rng.randint(0, total))) for _ in range(groups - 1))
    ends = [*cuts, rng.randint(max(cuts, default=1), total) if ragged == "m" else total]
    group_sizes = tuple(end - begin for begin, end in zip([0, *ends], ends, strict=False))
    epilogues = ["", "", "acc * s[m], sum(acc, m), max(acc, n)"]
    epilogues += ["relu(acc * scale[g] + bias[g, n]) + c[m, n]"] * (ragged != "list") + ["swiglu"] * (ragged != "k")
    fields = {"epilogue": rng.choice(epilogues), "dtype": rng.choice(("bf16", "bf16", "bf16", "fp32", "e4m3"))}
    if ragged == "list":
        fields["epilogue"] = fields["epilogue"].replace(", sum(acc, m)", "")
    return GroupedGemm(**shape, **layouts(rng), **fields, groups=groups, ragged=ragged, group_sizes=group_sizes)


def presets(rng, scale):
    epilogue = rng.choice(
        ("bias_gelu_tanh", "bias_residual", "swiglu", "linear_combination", "mxfp8", "gelu(acc + bias[n])")
    )
    return Gemm(**sizes(rng, scale, 16), **layouts(rng), epilogue=epilogue)


def trees(rng, scale):
    shape = sizes(rng, scale, rng.choice((2, 16)))
    shape["n"] = min(shape["n"], 128) if (topk := rng.random() < 0.3) else shape["n"]
    types = {"dtype": rng.choice(("bf16", "bf16", "fp16", "fp32", "fp64")), "out_dtype": rng.choice(("", "", "fp32"))}
    return Gemm(**shape | {"k": 96}, **types, epilogue=random_epilogue(rng, topk=topk), batch=rng.choice((1, 1, 2)))


def conv_fields(rng, scale=1):
    """Any geometry, with a taste for what TMA cannot read as it is."""
    rank = rng.choice((1, 2, 2, 2, 3))
    groups = rng.choice((1, 1, 1, 1, 2, 6, 24))
    widths = (1, 3, 8, 20, 64, 72, 128) if groups <= 2 else (1, 2, 4, 16)
    reach = {1: 300 * scale, 2: 16 * min(scale, 2), 3: 7}[rank]

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    fields = {"batch": rng.randint(1, 3), "groups": groups, "size": each(*range(1, reach + 1))}
    fields |= {"in_channels": groups * rng.choice(widths), "out_channels": groups * rng.choice(widths)}
    fields |= {"filter": each(1, 2, 3, 3, *[5] * (rank < 3)), "stride": each(1, 1, 1, 2, 2, 3, *[9] * (rank < 3))}
    fields |= {"dilation": each(1, 1, 1, 1, 2, 3), "padding": each(0, 1, 1, 2)}
    if rng.random() < 0.2:
        fields["padding_end"] = each(0, 1, 3, *[20] * (rng.random() < 0.3))
    return fields | {
        name: rng.choice(("channels_last",) * 3 + ("channels_first",)) for name in ("layout", "filter_layout")
    }


def conv_of(rng, fields):
    kind, dtypes = (
        rng.choice((Conv, ConvDgrad, ConvWgrad)),
        ("bf16",) * 6 + ("fp16", "tf32", "fp32", "fp64", "e4m3", "int8"),
    )
    epilogues = ["", "", "", "linear_combination", "swiglu", "mxfp8", "acc, max(acc, n), sum(acc)"]
    epilogues += ["relu(acc + bias[n] + c[m, n]) * s[m]", "acc, sum(acc, m), sum(acc * acc, m), max(acc)"]
    types = {"dtype": rng.choice(dtypes), "epilogue": rng.choice(epilogues)}
    return kind(**fields, **types, input_activation=rng.random() < 0.15)


def convolution(rng, scale):
    while True:
        with suppress(InputError):
            return conv_of(rng, conv_fields(rng, scale))


def halo(rng, scale):
    """Convolutions whose last axis has taps that share pixels: dense ones, stems and small groups."""
    while True:
        fields, (channels, groups) = conv_fields(rng, scale), rng.choice(((3, 1), (64, 1), (1, 96), (4, 40), (0, 0)))
        if groups:
            filters = channels * groups if groups > 1 else rng.choice((24, 64, 136))
            fields |= {"groups": groups, "in_channels": channels * groups, "out_channels": filters}
        with suppress(InputError):
            problem, space = conv_of(rng, fields), space_for("sm90")
            space.resolve(problem, space.reference_device, PINNED["halo"])
            return problem


def _allowing(pinned, draw):
    space = space_for("sm90")
    while True:
        with suppress(InputError):
            space.resolve(problem := draw(), space.reference_device, pinned)
            return problem


def skewed(rng, scale):
    """Misaligned lines, under every kind of epilogue."""
    epilogue = rng.choice(("", "", "bias_residual", "acc, sum(acc, m), max(acc, n)"))
    problem = replace(odd(rng, scale), epilogue=epilogue, operand_dtypes=(), out_dtype="bf16", misaligned="")
    return replace(problem, m=problem.m + 8, n=problem.n + 8, k=problem.k + 8, misaligned="a+b+out")


def short_k(rng, scale):
    """More tiles than SMs, so that a block meets the same b again, and then another."""

    def draw():
        problem = rng.choice((half, half, odd, eight_bit, presets, halo, halo, convolution))(rng, scale)
        return (
            replace(problem, m=3 * problem.m, k=problem.k % 192 + 16, misaligned="")
            if type(problem) is Gemm
            else problem
        )

    return _allowing(PINNED["short_k"], draw)


def split(rng, scale):
    return _allowing(PINNED["split"], lambda: rng.choice((long_k, odd, wide, convolution, halo))(rng, scale))


PINNED = {  # on sm90
    "halo": {"loader": "halo"},
    "skewed": {"realign": True},
    "short_k": {"resident_b": True},
    "split": {"scheduler": "stream_k", "decomposition": "split_k", "sum_pass": True},
}
FAMILIES = {
    each.__name__: each
    for each in (
        *(half, odd, long_k, eight_bit, block_scaled, wide, grouped, presets, trees, convolution, halo),
        *(skewed, short_k, split),
    )
}
