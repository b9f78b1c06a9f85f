# ruff: noqa: F401, F811
"""Recording and accelerating. Every time in a table here is made up."""

import copy
import importlib
import pickle
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

import autotune
from autotune import Gemm, GroupedGemm, Table
from autotune.builder import cost
from autotune.runtime import driver
from autotune.search_spaces import space_for
from autotune.workloads import read_workloads
from tests.table_helpers import entry
from tests.torch_machines import assert_near, cpu, cuda, device, launched, torch

nn = torch.nn
ours = importlib.import_module("autotune.torch")


def winner(problem, **fields):
    gpu = driver.describe_device(0)
    return entry(problem, **{"config": cost.model_choice(problem, gpu), "device": gpu} | fields)


def load(*entries):
    autotune.load(Table(entries=entries))


def step(model, x):
    model.zero_grad()
    (y := model(x)).float().square().sum().backward()
    return [y, *(each.grad for each in model.parameters())]


def mlp(device):
    model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16, bias=False))
    return model.to(device, torch.bfloat16), torch.randn(2, 12, 32, device=device).bfloat16()


def recorded(path, function, *args):
    with ours.record(path / "shapes.csv") as recording:
        function(*args)
    assert {row.problem: row.count for row in read_workloads([path / "shapes.csv"])} == recording.problems
    return recording.problems


FIRST = Gemm(m=24, n=48, k=32, epilogue="bias")
SECOND = Gemm(m=24, n=16, k=48)
GRADIENTS = [
    Gemm(m=24, n=48, k=16, b_layout="row"),
    Gemm(m=16, n=48, k=24, a_layout="col", b_layout="row"),
    Gemm(m=48, n=32, k=24, a_layout="col", b_layout="row"),
]


def test_records_both_directions_and_accelerates_exactly_those(device, tmp_path, launched):
    model, x = mlp(device)
    problems, wanted = recorded(tmp_path, step, model, x), step(model, x)
    assert problems == Counter([FIRST, SECOND, *GRADIENTS])
    load(*map(winner, problems))
    state = model.state_dict()
    assert ours.accelerate(model).routed == ours.accelerate(model).routed == {"0": "Linear", "2": "Linear"}
    assert {k: v.data_ptr() for k, v in model.state_dict().items()} == {k: v.data_ptr() for k, v in state.items()}
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launched.clear()
        for got, theirs in zip(step(each, x), wanted, strict=True):
            assert_near(got, theirs)
        assert Counter(launched) == problems


def test_recording_follows_inference_mode_autocast_and_tf32(tmp_path, request):
    model, x = mlp("cpu")
    assert recorded(tmp_path / "a", torch.inference_mode()(model), x) == Counter([FIRST, SECOND])
    model, x = model.float(), x.float()
    assert recorded(tmp_path / "b", torch.autocast("cpu")(model), x) == Counter([FIRST, SECOND])
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert {p.precision for p in recorded(tmp_path / "c", step, model.to("meta"), x.to("meta"))} == {"tf32"}


def test_recording_reads_other_products_and_lists_the_rest(tmp_path):
    a, fp8 = torch.empty(3, 32, 32, device="meta"), torch.empty(32, 32, device="meta", dtype=torch.float8_e4m3fn)
    with pytest.warns(UserWarning, match="1 x aten.addbmm"), ours.record(tmp_path / "shapes.csv") as recording:
        torch.baddbmm(a, a, a, alpha=2)
        torch._scaled_mm(fp8, fp8.T, a.new_empty(32, 1), a.new_empty(1, 32), out_dtype=torch.bfloat16)
        torch.addbmm(a[0], a, a)
        a.cfloat() @ a.cfloat()
    sizes = {"m": 32, "n": 32, "k": 32}
    assert list(recording.problems) == [
        Gemm(**sizes, batch=3, dtype="fp32", b_layout="row", epilogue="linear_combination"),
        Gemm(**sizes, dtype="e4m3", epilogue="scaled"),
    ]
    assert "complex64" in str(recording.skipped)


@pytest.mark.parametrize(
    "fields",
    [
        {"library_us": 11.2},  # within noise
        {"time_without_dependent_launch_us": 12.5},
        {"spread_us": 2.0},
        {"library_us": None},
        {"replayed": True},
        {"device": replace(space_for("sm90").reference_device, name="another")},
    ],
)
def test_only_a_clear_win_on_this_device_is_ours(cpu, launched, fields):
    model, x = mlp(cpu)
    load(winner(FIRST, **fields), winner(FIRST.resized(m=512)), winner(GRADIENTS[2]))
    report = ours.accelerate(model)
    assert list(report.left) == ["2"] and "left 2: no loaded entry" in str(report)
    step(model, x)
    assert launched == [GRADIENTS[2]]
    assert not ours.decisions()[FIRST].ours


def test_a_range_needs_near_wins_on_both_sides(cpu, launched):
    layer = nn.Linear(32, 48).bfloat16().requires_grad_(False)
    load(*(winner(FIRST.resized(m=m), library_us=5.0 if m == 4 else 20.0) for m in (4, 8, 16, 128)))
    ours.accelerate(layer)
    for m in (2, 4, 6, 8, 12, 16, 40, 128, 130):
        layer(torch.ones(m, 32).bfloat16())
    assert [problem.m for problem in launched] == [8, 12, 16, 128]


def test_a_layer_with_its_own_forward_is_left_and_odd_inputs_work(cpu):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    load(winner(FIRST))
    assert ours.accelerate(Doubled(32, 48)).left == {"": "it has a forward of its own"}
    stock, x = nn.Linear(32, 48).bfloat16(), torch.randn(2, 12, 32).bfloat16()
    ours.accelerate(layer := copy.deepcopy(stock))
    for each in (x[0, 0], x.transpose(0, 1), x[:0]):
        assert_near(layer(each), stock(each))
    assert_near(torch.vmap(layer)(x), stock(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x[..., :16])


@pytest.mark.parametrize("winners", [slice(None), slice(0, None, 2)])
def test_convolutions_are_decided_for_each_direction(device, tmp_path, launched, winners):
    layers = nn.Conv2d(8, 16, 3, padding="same"), nn.ReLU(inplace=True), nn.Conv2d(16, 24, 1), nn.Conv2d(24, 8, 2)
    model = nn.Sequential(*layers).to(device, torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6, device=device).bfloat16()
    problems, wanted = list(recorded(tmp_path, step, model, x)), step(model, x)
    assert len(problems) == 8
    load(*map(winner, problems[winners]))
    ours.accelerate(model)
    for got, theirs in zip(step(model, x), wanted, strict=True):
        assert_near(got, theirs, 0.05)
    assert Counter(launched) == Counter(problems[winners])


def test_a_transposed_convolution_is_recorded_as_a_data_gradient(tmp_path):
    layer, x = nn.ConvTranspose1d(8, 16, 3, stride=2, bias=False), torch.ones(2, 8, 5, requires_grad=True)
    found = {(p.op, p.size, p.in_channels) for p in recorded(tmp_path, step, layer, x)}
    assert found == {(op, (11,), 16) for op in ("conv_fprop", "conv_dgrad", "conv_wgrad")}


def test_an_accelerated_model_compiles_whole(device, launched):
    model, x = mlp(device)
    wanted = step(model, x)
    load(winner(FIRST), winner(GRADIENTS[0]))
    ours.accelerate(model)
    for got, theirs in zip(step(torch.compile(model, fullgraph=True, backend="aot_eager"), x), wanted, strict=True):
        assert_near(got, theirs)
    assert launched == [FIRST, GRADIENTS[0]]


@pytest.mark.parametrize("name", ["gpt2_training", "llama_decode", "moe_training", "resnet50_inference"])
def test_examples_at_toy_sizes(cpu, tmp_path, monkeypatch, launched, name):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    harness, (stock, x) = importlib.import_module("harness"), importlib.import_module(name).build(True)
    problems = recorded(tmp_path, harness.results, stock, x)
    load(*map(winner, problems))
    report = ours.accelerate(model := copy.deepcopy(stock))
    assert harness.difference(stock, model, x) < harness.TOLERANCE and not report.left
    # Rotary angles and an experts' router are products, but not layers.
    missed = problems - Counter(launched)
    assert not Counter(launched) - problems
    assert all(p.dtype == "fp32" or (name == "moe_training" and 8 in (p.m, p.n, p.k)) for p in missed)
    assert any(isinstance(p, GroupedGemm) for p in launched) == (name == "moe_training")
    if name == "moe_training":
        launched.clear()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert harness.difference(stock, compiled, x) < harness.TOLERANCE
        assert problems - Counter(launched) == missed
