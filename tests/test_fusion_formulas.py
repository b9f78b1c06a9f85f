"""The manual's tables, evaluated by the reference and compared with formulas written independently."""

import re
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from autotune.errors import InputError
from autotune.fusion import PRESETS, language, parse
from autotune.fusion.reference import evaluate

MANUAL = (Path(__file__).parents[1] / "docs" / "epilogues.md").read_text(encoding="utf-8")
M, N = 6, 80
rng = np.random.default_rng(0)
v = SimpleNamespace(
    **{name: rng.uniform(0.5, 2) for name in ("alpha", "beta", "sa", "sb", "sc", "sd", "s_aux", "norm", "low", "new")},
    **{name: rng.normal(size=N) for name in ("bias", "alphas", "betas", "v", "b_scale")},
    **{name: 3 * rng.normal(size=(M, N)) for name in ("acc", "c", "aux", "residual")},
    a_scale=rng.normal(size=(M, 1)),
    mask=rng.integers(2, size=(M, N)).astype(float),
)
v.old, v.aux[0, 0] = v.acc[2, 3], 0.0
L = v.alpha * v.acc + v.beta * v.c
Z = v.sa * v.sb * v.alpha * v.acc + v.sc * v.beta * v.c + v.bias


def table(heading):
    """The first two cells of the rows under a heading."""
    section = MANUAL.split(f"# {heading}\n")[1].split("\n#")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:3]] for line in section.splitlines() if line[:1] == "|"]
    return dict(rows[2:])


def run(text, values=v):
    tree = parse(text)
    return evaluate(tree, values.acc, [getattr(values, operand.name) for operand in tree.operands], np)


def relu(x):
    return x * (x > 0)


def gelu_tanh_slope(x):
    x = x + 1e-20j  # a complex step differentiates to full precision
    return (0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))).imag / 1e-20


def top2_softmax(x):
    weights = np.exp(x) * (x >= np.sort(x)[:, -2:-1])
    return weights / weights.sum(axis=1, keepdims=True)


def block_scaled(z, norm=v.norm):
    peaks = np.stack([abs(z[:, start : start + 32]).max(axis=1) for start in range(0, N, 32)], axis=1)
    scales = 2 ** np.ceil(np.log2(peaks * norm / float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).max)))
    return [z * norm / scales.repeat(32, axis=1)[:, :N], peaks * norm / 448]


CUTLASS = {
    "ScaledAcc": [v.alpha * v.acc],
    "LinearCombination, LinearCombinationGroupedWgrad": [L],
    "LinCombEltAct": [relu(L)],
    "LinCombTopKSoftmaxCol": [top2_softmax(L)],
    "LinCombPerColBias": [L + v.bias],
    "LinCombPerColBiasEltAct": [relu(L + v.bias)],
    "LinCombPerColBiasEltActAux": [relu(L + v.bias), L + v.bias],
    "PerColLinCombPerColBiasEltAct": [relu(v.alphas * v.acc + v.betas * v.c + v.bias)],
    "PerColResAddPerColBiasEltAct": [relu(v.alphas * v.acc + v.bias) + v.betas * v.c],
    "ScaledLinCombPerColBiasEltAct": [v.sd * relu(Z)],
    "ScaledLinCombPerColBiasEltActAmaxAux": [v.sd * relu(Z), v.s_aux * Z, Z.max(), abs(Z).max()],
    "LinCombDeEltAct": [L * gelu_tanh_slope(v.aux)],
    "LinCombDeEltActDePerRowBias": [L * gelu_tanh_slope(v.aux), (L * gelu_tanh_slope(v.aux)).sum(axis=1)],
    "LinCombBlockScaleFactor": block_scaled(L),
    "LinCombEltActBlockScaleFactor": block_scaled(relu(L)),
    "LinCombPerColBiasBlockScaleFactor": block_scaled(L + v.bias),
    "LinCombPerColBiasEltActBlockScaleFactor": block_scaled(relu(L + v.bias)),
    "Broadcast epilogue": [relu(L + v.v), L + v.v],
    "Broadcast epilogue, residual form": [relu((v.acc + v.bias) / (1 + np.exp(-v.acc - v.bias)) + v.residual)],
    "Reduction epilogue": [L, L.sum(axis=0)],
    "ReLU mask store": [relu(L), 1.0 * (L > 0)],
    "dReLU": [L * v.mask],
    "dReLU_Z": [L * (v.aux >= 0)],
    "Scale, and the scaled activations": [v.sd * L * np.clip(L + 3, 0, 6) / 6],
    "LowerBound": [np.clip(L, v.low, None)],
    "ElementwiseFilter": [v.acc + (v.new - v.old) * (v.acc == v.old)],
}


def assert_same(results, expected):
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, value, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CUTLASS | table("CUTLASS's fusions"))
def test_cutlass_fusions(name):
    text = table("CUTLASS's fusions")[name]
    assert_same(run(f"L = alpha * acc + beta * c[m, n]; {text}"), CUTLASS[name])


@pytest.mark.parametrize("name", [name for name in CUTLASS if "PerCol" in name and "BlockScale" not in name])
def test_per_row_forms_are_the_transposes(name):
    text = table("CUTLASS's fusions")[name].replace("[n]", "[m]")
    transposed = SimpleNamespace(**{key: np.atleast_2d(value).T for key, value in vars(v).items()})
    assert_same([result.T for result in run(f"L = alpha * acc + beta * c[m, n]; {text}", transposed)], CUTLASS[name])


def test_halves_scales_and_powers():
    gate, up = np.hsplit(v.acc, 2)
    assert_same(run("swiglu"), [gate / (1 + np.exp(-gate)) * up])
    assert_same(run("scaled"), [v.acc * np.outer(v.a_scale, v.b_scale)])
    assert_same(run("mxfp8"), block_scaled(v.acc, norm=1))
    assert_same(
        run("rsqrt(abs(acc)), log(abs(acc)), -cos(acc)"), [abs(v.acc) ** -0.5, np.log(abs(v.acc)), -np.cos(v.acc)]
    )
    for power in language.POWERS:
        assert_same(run(f"acc ** {power}"), [v.acc**power])


def test_activations_and_derivatives_match_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    same_name = ("relu", "relu6", "leaky_relu", "tanh", "sigmoid", "silu", "hardsigmoid", "hardswish", "gelu")
    activations = {name: ("", getattr(functional, name)) for name in same_name} | {
        "gelu_tanh": ("", lambda x: functional.gelu(x, approximate="tanh")),
        "clamp": (", -1.1, 2.1", lambda x: x.clamp(-1.1, 2.1)),
        "threshold_relu": (", 0.5, 4.1", lambda x: functional.threshold(x, 0.5, 0).clamp(max=4.1)),
        "snake": (", 1.5", lambda x: x + torch.sin(1.5 * x) ** 2 / 1.5),
    }
    assert set(activations) == {call.split("(")[0] for call in table("Activations")}
    for name, (more, function) in activations.items():
        x = torch.tensor(v.aux, requires_grad=True)
        y = function(x)
        y.backward(torch.tensor(v.acc))
        value, gradient = run(f"{name}(aux[m, n]{more}), d{name}(acc, aux[m, n]{more})")
        np.testing.assert_allclose(value, y.detach().numpy(), atol=1e-12, err_msg=name)
        np.testing.assert_allclose(gradient, x.grad.numpy(), atol=1e-12, err_msg=name)


def test_nan_passes_through_clamps():
    results = run("relu(acc), clamp(acc, 0, 1), max(acc)", SimpleNamespace(acc=np.array([[np.nan]])))
    assert all(np.isnan(result).all() for result in results)


def test_the_manual_is_complete_and_true():
    assert table("Presets") == PRESETS
    limits = [getattr(language, f"MAX_{name}") for name in ("CHARACTERS", "DEPTH", "NODES", "OPERANDS", "OUTPUTS")]
    assert list(map(int, table("Limits").values())) == limits
    assert {*language.CALLABLE_NAMES, *language.CALL_KEYWORDS} <= set(re.findall(r"`(\w+)[`(]", MANUAL))
    assert [len(parse(text).outputs) for text in re.findall(r'epilogue="(.*?)"', MANUAL)] == [1, 1, 3]
    with pytest.raises(InputError) as refusal:
        parse("gleu(acc + bias[n])")
    assert str(refusal.value) in MANUAL
