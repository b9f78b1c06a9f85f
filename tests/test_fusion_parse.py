import random
import subprocess
import sys

import pytest

from autotune.errors import InputError
from autotune.fusion import PRESETS, language, parse
from autotune.fusion.tree import ELEMENTWISE, PLAIN, Node, Operand, Output
from tests.random_trees import random_epilogue

RANDOM_TEXTS = [random_epilogue(random.Random(seed)) for seed in range(400)]


@pytest.mark.parametrize("text", ["", " \n", "acc", "(+acc)", "x = acc  # the sum\nx", "dead = bias[n]; acc,"])
def test_the_bare_sum_is_plain(text):
    assert parse(text) is PLAIN


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_its_text(name):
    assert parse(name) == parse(PRESETS[name]) == parse(parse(name).text) != PLAIN


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("gelu( (acc)+bias[ n ] )+skip[(m,n)]", "gelu(acc + bias[n]) + skip[m, n]"),
        ("\n    z = acc + 1.0\r\n\tz = z * 2\n    relu(z), z\n", "t1 = (acc + 1) * 2; relu(t1), t1"),
        ("relu(acc + t1), acc + t1", "t2 = acc + t1; relu(t2), t2"),
        ("v = up * 2; u = gate + 1; u * u, v * v", "t1 = gate + 1; t2 = up * 2; t1 * t1, t2 * t2"),
        ("acc - (x - y) - -0.0", "acc - (x - y) - 0"),
        ("(-2) ** 2 * (acc > -1e999) * 1e22", "(-2) ** 2 * (acc > -inf) * 1e+22"),
        ("leaky_relu(acc)", "leaky_relu(acc, 0.01)"),
        ("out = sum(acc,m); bf16(out), max(acc)", "bf16(sum(acc, m)), max(acc)"),
    ],
)
def test_canonical_text(text, canonical):
    assert parse(text).text == canonical
    assert parse(canonical) == parse(text)


def test_random_trees_are_canonical_and_cover_the_language():
    seen = set()
    for tree in map(parse, RANDOM_TEXTS):
        assert parse(tree.text) == tree
        assert len(set(tree.nodes)) == len(tree.nodes)
        used = {arg for node in tree.nodes for arg in node.args} | {output.node for output in tree.outputs}
        assert used == set(range(len(tree.nodes)))
        for position, node in enumerate(tree.nodes):
            assert all(arg < position for arg in node.args)
            assert len(node.args) == ELEMENTWISE.get(node.op, len(node.args))
            assert node.op != "constant" or type(node.value) is float
        seen |= {node.op for node in tree.nodes}
    assert seen == {*ELEMENTWISE, "acc", "gate", "up", "constant", "operand", "cast", "block_max", "topk_softmax"}


def test_damaged_text_parses_or_is_refused():
    rng, outcomes = random.Random(0), set()
    for text in RANDOM_TEXTS * 3:
        spot = rng.randrange(len(text))
        damaged = text[:spot] + rng.choice([*"()[],;=*-<.:'\n\0é#0m ", "", "**"]) + text[spot + rng.randrange(3) :]
        try:
            tree = parse(damaged)
        except InputError as error:
            assert str(error).endswith("^")
            outcomes.add("refused")
        else:
            assert parse(tree.text) == tree
            outcomes.add("parsed")
    assert outcomes == {"refused", "parsed"}


def test_shared_steps_stay_small():
    tree = parse("x = acc;" + "x = x * x;" * 60 + "x")
    assert len(tree.nodes) == 61
    assert len(tree.text) < 1100


def test_constants_fold_unless_that_is_an_error():
    assert parse("acc * (sqrt(16) / 2 ** 3)").nodes == (Node("acc"), Node("constant", (), 0.5), Node("mul", (0, 1)))
    assert {"div", "sub"} <= {node.op for node in parse("acc + 1 / 0 + (inf - inf)").nodes}


def test_operands_come_in_written_order():
    operands = parse("drelu(acc * s[g], z[m, n]) + v[g, n] * r[m] > t").operands
    assert operands == tuple(map(Operand, "szvrt", ("g", "mn", "gn", "m", "")))


@pytest.mark.parametrize(
    ("text", "guards"),
    [
        ("alpha * acc + beta * c[m, n]", {"beta"}),
        ("acc + sc * beta * c[m, n]", {"sc", "beta"}),
        ("acc + sc * (c[m, n] * beta)", {"sc", "beta"}),
        ("acc + -(c[m, n] * v[n]) / s * -beta", {"beta"}),
        ("acc + sc * beta * c[m, n], beta * c[m, n]", {"beta"}),
        ("acc + beta * c[m, n], c[m, n]", set()),
        ("acc + beta * c[m, n] + c[m, n]", set()),
        ("alpha * (acc + c[m, n])", set()),
        ("acc + beta[n] * c[m, n]", set()),
        ("acc + beta / c[m, n]", set()),
        ("acc + beta * exp(c[m, n])", set()),
    ],
)
def test_guards(text, guards):
    operands = parse(text).operands
    assert {operands[guard].name for operand in operands for guard in operand.guards} == guards


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("e4m3(acc)", Output(0, "e4m3")),
        ("fp32(bf16(acc))", Output(1, "fp32")),
        ("fp16(sum(acc, m))", Output(0, "fp16", "sum", "m")),
        ("max(acc)", Output(0, None, "max", "mn")),
        ("e8m0(block_max(acc, 32) * s)", Output(3, "e8m0", block=32)),
        ("block_max(acc, 32) * s[n]", Output(3)),
        ("block_max(acc, 32) + block_max(acc, 16)", Output(3)),
        ("acc / block_max(acc, 32)", Output(2)),
        ("sum(block_max(acc, 8), n)", Output(1, None, "sum", "n")),
    ],
)
def test_outputs(text, output):
    assert parse(text).outputs == (output,)


@pytest.mark.parametrize(
    ("text", "reason", "spot"),
    [
        ("1 + gleu(acc)", "did you mean gelu", "gleu"),
        ("min(acc, 1)", "minimum", "min"),
        ("bias_gleu", "did you mean bias_gelu", "bias_gleu"),
        ("ac + 1", "did you mean acc", "ac + 1"),
        ("x = acc\n  x + v[k]", "line 2: an index is one of", "k"),
        ("acc + v[n, m]", "an index is one of", "n, m"),
        ("acc + v[n] + v", r"was v\[n\]", "v"),
        ("acc[m]", "takes no index", "acc[m]"),
        ("acc + up", "cannot be mixed", "up"),
        ("acc + b[n]", "argument of the call", "b[n]"),
        ("acc * n", "word of the language", "n"),
        ("acc * relu", "is a function", "relu"),
        ("acc = acc * 2; acc", "cannot name a step", "acc = acc * 2"),
        ("y = x + acc; x = 2; y", "already used as an operand", "x = 2"),
        ("x = acc", "must be the output", "x = acc"),
        ("acc; acc + 1", "must be a step", "acc"),
        ("acc - max(acc, n)", "only be an output", "max(acc, n)"),
        ("fp32(bf16(sum(acc)))", "only be an output", "bf16(sum(acc))"),
        ("max(acc, 0)", "maximum", "max(acc, 0)"),
        ("clamp(acc, 0)", r"clamp\(x, low, high\)", "clamp(acc, 0)"),
        ("clamp(acc, low=0)", "by position", "low=0"),
        ("acc ** 0.5", "a power must be", "0.5"),
        ("block_max(acc, 24)", "8, 16, 32", "24"),
        ("topk_softmax(acc, k)", "1, 2, 3", "k"),
        ("0 < acc < 1", "two values at a time", "0 < acc < 1"),
        ("acc if s else 0", "where", "acc if s else 0"),
        ("acc % 2", "the operators are", "acc % 2"),
        ("torch.relu(acc)", "bare names", "torch.relu(acc)"),
        ("acc + True", "not part of", "True"),
        ("acc + 1j", "not part of", "1j"),
        ("relu(*acc)", "not part of", "*acc"),
        ("import os; acc", "must be a step", "import os"),
        ("open('x')", "not allowed", "'"),
        ("acc * \N{GREEK SMALL LETTER ALPHA}", "not allowed", "?"),
        ("relu(acc", "never closed", "("),
    ],
)
def test_a_refusal_points_at_the_spot(text, reason, spot):
    with pytest.raises(InputError, match=reason) as refusal:
        parse(text)
    _, excerpt, carets = str(refusal.value).splitlines()
    assert excerpt[carets.index("^") : len(carets)] == spot


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "is text"),
        ("# nothing", "no output"),
        ("acc" + " " * language.MAX_CHARACTERS, "characters"),
        ("acc+" + "v" * (language.MAX_CHARACTERS - 4), "canonical form"),
        ("-" * 3900 + "acc", "too deeply"),
        ("1+" * 1900 + "acc", "too deeply"),
        ("(" * 1900 + "acc" + ")" * 1900, "nested"),
        ("x = acc;" + "x = x + 1;" * (language.MAX_DEPTH + 1) + "x", "too deeply"),
        ("gelu_tanh(" * 40 + "acc" + ")" * 40, "nodes"),
        ("acc" + "".join(f" + v{i}" for i in range(language.MAX_OPERANDS + 1)), "too many operands"),
        ("acc," * (language.MAX_OUTPUTS + 1), "too many outputs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_limits(text, reason):
    with pytest.raises(InputError, match=reason):
        parse(text)


def test_the_deepest_text_reads_back():
    tree = parse("minus_one = -1; x = acc;" + "x = x * minus_one;" * language.MAX_DEPTH + "x")
    assert parse(tree.text) == tree


def test_parsing_needs_no_array_library():
    code = "import sys, autotune.fusion as f; f.parse('swiglu'); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
