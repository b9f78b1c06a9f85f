"""The sm90 space: its `auto` choices, its refusals and its listing, and the commands that show them."""

import json
import random
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import msgspec
import pytest
from msgspec.structs import asdict, replace

from autotune import Config, Conv, Gemm, GroupedGemm, RefusedError
from autotune.builder.cost import estimate_us
from autotune.footprint import Footprint
from autotune.report.measurements import read_measurements
from autotune.search_spaces import space_for
from autotune.tiling import expected_tiling, split_of
from tests.command import status_of
from tests.random_problems import FAMILIES

SPACE = space_for("sm90")
DEVICE, SHARED_BYTES, WITH_C = SPACE.reference_device, 232_448, "acc + c[m, n]"
PROBLEM = "gemm m=4096 n=4096 k=4096"


def gemm(**fields):
    return Gemm(**{"m": 4096, "n": 4096, "k": 4096} | fields)


def resolve(problem=None, **choices):
    return SPACE.resolve(problem or gemm(), DEVICE, choices)


@pytest.mark.parametrize(
    ("fields", "tile", "schedule", "epilogue_tile", "epilogue_bytes", "stages"),
    [
        ({}, (128, 256, 64), "cooperative", (128, 32), 16_384, 4),
        ({}, (128, 208, 64), "cooperative", (128, 16), 8_192, 5),
        ({}, (192, 40, 64), "pingpong", (64, 8), 4_096, 7),
        ({"dtype": "fp16"}, (64, 256, 64), "pingpong", (64, 32), 16_384, 5),
        ({"epilogue": WITH_C}, (128, 256, 64), "cooperative", (128, 32), 81_920, 3),
        ({"dtype": "tf32", "epilogue": WITH_C}, (128, 128, 32), "cooperative", (128, 32), 98_304, 4),
        ({"dtype": "e4m3", "out_dtype": "e4m3"}, (64, 128, 128), "pingpong", (64, 64), 16_384, 8),
        ({"dtype": "e4m3", "out_dtype": "e4m3"}, (64, 96, 128), "pingpong", (64, 32), 8_192, 10),
    ],
)
def test_auto_choices_for_a_tile(fields, tile, schedule, epilogue_tile, epilogue_bytes, stages):
    """Each of two warpgroups has two buffers of 64 rows for the output, and all of its part of c."""
    config = resolve(gemm(**fields), tile=tile)
    assert (config.schedule, config.epilogue_tile, config.stages) == (schedule, epilogue_tile, stages)
    assert (config.scheduler, config.epilogue_schedule) == ("static_persistent", "tma")
    assert 2 * Footprint(gemm(**fields), config).epilogue_offsets[1] == epilogue_bytes


@pytest.mark.parametrize(("carveout", "stages"), [(0, 7), (2944, 7), (2945, 6), (2950, 6), (33_792, 6), (166_784, 2)])
def test_a_carve_out_is_rounded_up_to_128_bytes(carveout, stages):
    """Seven stages of 32,768 bytes and their barriers leave 2,960."""
    assert resolve(tile=(128, 128, 64), epilogue_schedule="direct", carveout=carveout).stages == stages


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_stages_are_all_that_fit_beside_the_carve_out(family):
    rng = random.Random(family)
    for _ in range(10):
        problem = FAMILIES[family](rng, 1)
        config = SPACE.sample(problem, DEVICE, rng)
        choices = {axis: value for axis, value in asdict(config).items() if axis != "stages"}
        carveout = rng.randint(0, (SHARED_BYTES - Footprint(problem, config).shared_bytes) // 128 * 128)
        fullest = resolve(problem, **choices, carveout=carveout)
        used, more = (Footprint(problem, replace(fullest, stages=fullest.stages + i)).shared_bytes for i in (0, 1))
        assert used + carveout <= SHARED_BYTES < more + carveout + 128
        assert replace(fullest, stages=config.stages) == config


@pytest.mark.parametrize(
    ("fields", "choices", "axis", "value"),
    [
        ({"n": 50257}, {}, "epilogue_schedule", "staged"),
        ({"epilogue": "sum(acc, m)"}, {}, "epilogue_schedule", "direct"),
        ({}, {"tile": (128, 128, 64), "stages": 7}, "epilogue_schedule", "direct"),
        ({}, {"tile": (64, 64, 64), "cluster_k": 2}, "schedule", "single"),
        ({"dtype": "fp32"}, {}, "mainloop", "simt"),
        ({"dtype": "tf32"}, {}, "mainloop", "wgmma"),
        ({"dtype": "fp64"}, {"tile": (128, 64, 16)}, "mainloop", "dmma"),
        ({"dtype": "int8", "b_layout": "row"}, {}, "transpose_pass", True),
        ({"m": 512}, {}, "raster", "along_m"),
        ({}, {}, "raster", "along_n"),
        *(({"m": 128 * tiles}, {}, "swizzle", width) for tiles, width in ((1, 1), (2, 2), (3, 4), (5, 4), (6, 8))),
        ({"m": 48000, "n": 1024}, {}, "swizzle", 1),
        ({"m": 48000, "n": 1024}, {"raster": "along_m"}, "swizzle", 8),
        ({"m": 1024, "n": 1024}, {}, "swizzle", 8),
        ({"m": 16, "n": 1024, "k": 1024}, {}, "l2_prefetch", 8),
        ({"m": 16, "n": 1024, "k": 1024}, {"scheduler": "dynamic_persistent"}, "l2_prefetch", 0),
        ({"m": 16}, {}, "l2_prefetch", 0),
    ],
)
def test_other_auto_choices(fields, choices, axis, value):
    assert getattr(resolve(gemm(**fields), **choices), axis) == value


@pytest.mark.parametrize(
    ("side", "k", "choices", "decomposition", "split"),
    [
        (1536, 4096, {}, "hybrid", (144, 132)),
        (2560, 4096, {}, "hybrid", (136, 132)),
        (2048, 4096, {}, "data_parallel", (0, 0)),
        (2048, 4096, {"decomposition": "hybrid"}, "hybrid", (256, 132)),
        (512, 4096, {}, "split_k", (16, 128)),
        (1536, 512, {}, "data_parallel", (0, 0)),
    ],
)
def test_stream_k_splits_as_cutlass_does(side, k, choices, decomposition, split):
    problem = gemm(m=side, n=side, k=k)
    config = resolve(problem, tile=(128, 128, 64), scheduler="stream_k", **choices)
    assert config.decomposition == decomposition
    assert split_of(config, expected_tiling(Footprint(problem, config)), DEVICE.sms) == split


CONV = Conv(batch=8, in_channels=64, out_channels=64, size=(28, 28), filter=3)
REFUSALS = [
    ("mainloop", gemm(dtype="fp32"), {"mainloop": "wgmma"}, "true fp32"),
    ("loader", gemm(), {"loader": "cp_async"}, "only a convolution's patches"),
    (
        "loader",
        Conv(batch=1, in_channels=64, out_channels=8, size=99, filter=3, stride=9),
        {"loader": "tma"},
        "strides",
    ),
    ("warp_tile", gemm(), {"warp_k": 2}, "warp_k=2 needs the multistage"),
    ("tile_shape", gemm(), {"tile": (96, 128, 64)}, "multiple of 64.*it is 96"),
    ("tile_shape", gemm(dtype="int8"), {"tile": (64, 40, 128)}, "multiple of 16.*it is 40"),
    ("tile_shape", gemm(), {"tile": (64, 64, 32)}, "32 bf16 are 64"),
    ("schedule", gemm(), {"tile": (192, 64, 64), "schedule": "cooperative"}, "multiple of 128; it is 192"),
    ("factor_layout", gemm(b_layout="row"), {"tile": (64, 24, 64)}, "32 bytes; tile N is 24"),
    ("halo", CONV, {"tile": (128, 64, 128)}, "must be 192.*it is 128"),
    ("patches", CONV, {"tile": (128, 64, 128), "loader": "tma"}, "64 channels, not 128"),
    ("cluster", gemm(), {"cluster": (2, 2), "cluster_k": 4}, "at most 8 blocks; this is 2x2 times 4"),
    ("cluster", gemm(), {"tile": (64, 24, 64), "cluster": (2, 1)}, "2 blocks would share 24"),
    ("scheduler", gemm(), {"scheduler": "dynamic_persistent", "fetch_ahead": 33}, "at most 32"),
    ("realign", gemm(), {"realign": True}, "factor a.*no misaligned lines"),
    ("realign", gemm(k=4097), {"realign": True, "tile": (256, 128, 64)}, "at most 128 rows.*not 256x128x64"),
    ("realign", gemm(m=7, k=4097), {"realign": True}, "8 lines"),
    ("resident_b", gemm(k=256), {"resident_b": True, "scheduler": "stream_k"}, "all of K"),
    ("sum_pass", gemm(epilogue="relu(acc)"), {"sum_pass": True, "scheduler": "stream_k", "splits": 2}, "no epilogue"),
    ("epilogue_tile", gemm(), {"epilogue_tile": (128, 48)}, "divides 128; it is 48"),
    ("row_steps", gemm(epilogue="topk_softmax(acc, 2)"), {}, "all 4096 columns.*not 128"),
    ("epilogue_schedule", gemm(n=50257), {"epilogue_schedule": "tma"}, "16-byte"),
    ("unused_axis", gemm(), {"splits": 4}, "splits=4 needs stream_k"),
    ("registers", gemm(), {"tile": (256, 256, 64)}, r"about \d+ registers; it can have 232"),
    ("shared_memory", gemm(), {"tile": (128, 256, 64), "stages": 5}, "need 245840 B.*has 232448 B"),
    ("shared_memory", gemm(), {"stages": 9, "epilogue_stages": 3}, "9 stages of 32768 B, with 24576 B"),
    ("shared_memory", gemm(), {"resident_b": True}, "with 1048576 B for the rest"),
    ("shared_memory", gemm(), {"carveout": 200_000}, "200000 B carved out.*2 stages of 32768 B"),
]


@pytest.mark.parametrize(("rule", "problem", "choices", "reason"), REFUSALS)
def test_a_refusal_gives_its_rule_and_numbers(rule, problem, choices, reason):
    with pytest.raises(RefusedError, match=f"'{rule}': .*{reason}"):
        resolve(problem, **choices)


def test_a_small_convolution_that_must_gather_has_untuned_candidates():
    problem = Conv(batch=1, in_channels=64, out_channels=64, size=(140, 140), filter=14, stride=14)
    assert any(config.cluster_k > 1 for config in SPACE.candidates(problem, DEVICE, few=True))


def test_four_blocks_share_a_side_only_where_one_wave_holds_them():
    problem = gemm(m=1022, n=768, k=3072)
    footprints = [Footprint(problem, config) for config in SPACE.candidates(problem, DEVICE) if 4 in config.cluster]
    assert {each.config.cluster for each in footprints} == {(4, 1), (1, 4)}
    assert all(expected_tiling(each).total <= SPACE.resident_clusters(each, DEVICE) for each in footprints)


def test_the_cost_model_picks_well_among_its_recorded_favourites():
    def regret(record):
        picked = min(record.trials, key=lambda trial: estimate_us(record.problem, trial.config, record.device))
        return picked.time_us / min(trial.time_us for trial in record.trials)

    records = read_measurements(Path(__file__).parents[1] / "results" / "model-favourites.json.gz")
    assert len(records) > 100 and geometric_mean(map(regret, records)) < 1.05


def test_every_rule_has_an_example():
    assert {rule for rule, *_ in REFUSALS} == {rule.__name__ for rule in SPACE.rules}


@pytest.mark.parametrize(
    ("problem", "pinned", "vary"),
    [
        (gemm(), {"tile": (128, 128, 64)}, ()),
        (gemm(n=50257, b_layout="row"), {"tile": (128, 48, 64), "swap": False}, ()),
        (gemm(epilogue=WITH_C), {"tile": (256, 160, 64), "swap": True}, ()),
        (gemm(dtype="fp32"), {"tile": (64, 64, 32), "schedule": "single", "swap": False}, ()),
        (gemm(), {"tile": (128, 64, 64), "decomposition": "split_k", "swap": False}, ()),
        (gemm(), {"tile": (64, 64, 64), "fetch_ahead": 4, "stages": 3}, ("epilogue_schedule", "stages")),
        (gemm(epilogue="swiglu"), {"tile": (128, 256, 64), "stages": 4, "cluster_k": 1}, ("epilogue_tile",)),
        (GroupedGemm(m=999, n=512, k=512, groups=8), {"tile": (192, 128, 64)}, ()),
    ],
)
def test_the_listing_is_exactly_what_resolves(problem, pinned, vary):
    names = {"mainloop", "swap", "schedule", "tile", "scheduler", "cluster_k", "cluster", "stages", *vary} - {*pinned}
    combinations, legal = list(product(*(SPACE.axes(problem)[name] for name in names))), []
    for values in combinations:
        with suppress(RefusedError):
            legal.append(resolve(problem, **pinned, **dict(zip(names, values, strict=True))))
    listed = list(SPACE.legal_configs(problem, DEVICE, pinned, rejected := Counter(), vary))
    assert legal and sorted(listed) == sorted(set(legal))
    assert len(listed) + rejected.total() == len(combinations)


@pytest.mark.parametrize("family", FAMILIES)
def test_what_the_tuner_is_offered_is_legal(family):
    rng = random.Random(family)
    problem = FAMILIES[family](rng, 5)
    candidates = SPACE.candidates(problem, DEVICE)
    offered = candidates + SPACE.varied(problem, DEVICE, rng.choice(candidates))
    assert len(offered) > len(candidates)
    assert not any(SPACE.refusal(problem, config) for config in offered)


@pytest.fixture
def run(capsys):
    def run(command, *arguments, problem=PROBLEM):
        status = status_of(command, problem, "--arch", "sm90", *arguments)
        out, err = capsys.readouterr()
        return status, " ".join(out.split()), err

    return run


def test_space_counts_and_lists_the_same_configs(run):
    pins = "--set", "tile=192x128x64", "--set", "swap=false", "--vary", "raster"
    status, out, _ = run("space", *pins, "--json")
    listing, text = json.loads(out), run("space", *pins)[1]
    configs = msgspec.convert(listing["configs"], list[Config])
    assert (status, set(listing)) == (0, {"configs", "rejected"})
    assert {(each.tile, each.raster) for each in configs} == {((192, 128, 64), way) for way in ("along_m", "along_n")}
    assert text.startswith(f"{len(configs):,} legal configs")
    assert "schedule" in listing["rejected"]
    assert all(f"{rule} {count:,}" in text for rule, count in listing["rejected"].items())


def test_a_listing_leaves_a_carve_out_free(run):
    out = run("space", "--set", "tile=128x128x64", "--set", "carveout=100000", "--json")[1]
    assert {config["stages"] for config in json.loads(out)["configs"]} == {2, 3}


def test_explain_resolves_and_compiles(run):
    choices = "--tile 128x256x64 --cluster 2x1 --stages auto --carveout 30000 --scheduler persistent --set swizzle=2"
    status, out, _ = run("explain", *choices.split(), "--compile", "--json")
    facts = json.loads(out)
    assert status == 0
    assert msgspec.convert(facts["config"], Config) == resolve(tile=(128, 256, 64), cluster=(2, 1), stages=3, swizzle=2)
    assert facts["shared_bytes"] == 3 * (49_152 + 16) + 16_384
    assert (facts["registers"] > 128, facts["spill_bytes"], facts["serialised_wgmma"]) == (True, 0, False)


def test_explain_shows_a_trees_operands_outputs_and_types(run):
    problem = f"{PROBLEM} epilogue='z = s * acc + bias[n]; e4m3(z), gelu(z), sum(z, m)'"
    facts = json.loads(run("explain", "--json", problem=problem)[1])
    assert sorted(tuple(each.values()) for each in facts["operands"]) == [("bias", "bf16", "n"), ("s", "fp32", "")]
    outputs = [tuple(each.values()) for each in facts["outputs"]]
    assert outputs == [("e4m3", "m, n"), ("bf16", "m, n"), ("fp32", "n", "sum")]
    text = run("explain", problem=problem)[1]
    assert "name=bias dtype=bf16 [n]" in text
    assert "dtype=fp32 [n] reduce=sum" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("explain --tile 128x256x64 --stages 5", "refused by rule 'shared_memory'"),
        ("explain --scheduler clc", "no 'clc' scheduler"),
        ("explain --tile 128x256", "'128x256' is no value for tile"),
        ("explain --stages 0", "'0' is no value for stages"),
        ("explain --carveout -1", "number of bytes"),
        ("explain --set stages", "AXIS=VALUE"),
        ("space --set colour=red", "no axis 'colour'"),
        ("space --vary colour", "no axis 'colour'"),
        ("space --arch sm10", "sm10"),
    ],
)
def test_bad_choices_exit_2_with_one_message(run, arguments, cause):
    status, out, err = run(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
