"""Seeded random epilogues that stay finite and of moderate size when the sum and the operands are N(0, 1)."""

OPERANDS = ("alpha", "beta", "row[m]", "row2[m]", "bias[n]", "gain[n]", "skip[m, n]", "aux[m, n]")
CONSTANTS = ("0.5", "2", "-1.25", "0.1", "3")
# {x} depends on the sum; {y} and {z} need not. Growth, poles and domains are fenced in.
# Offsets of 0.3 keep common values off discontinuities, where the bounds would allow either side.
FORMS = (
    *("{x} + {y}", "{y} - {x}", "{x} * {y}", "{x} * alpha + {y}", "{x} + beta * c[m, n]", "-{x}", "abs({x})"),
    *("{x} / (1 + abs({y}))", "tanh({x}) ** 3", "(1 + abs({x})) ** -2", "exp(minimum({x}, 2))", "log(1 + abs({x}))"),
    *("sqrt(abs({x}) + 0.25)", "maximum({x}, {y})", "minimum({x}, {y})", "clamp({x}, -1, 1.5)", "snake({x}, 1.5)"),
    *(
        "where({x} < {y} - 0.3, {z}, {x})",
        "where({y} >= 0, {x}, {z})",
        "{x} * ({y} > 0.25)",
        "{x} + ({x} <= {y} + 0.3)",
    ),
    *("{x} + (int8({x}) == 1)", "{x} * (int32({y}) != 0)", "{x} + bool(relu({y}))", "e8m0(abs({x}) + 0.3)"),
    *(f"{name}({{x}})" for name in ("tanh", "sigmoid", "erf", "sin", "cos", "bf16", "fp16", "fp32", "e4m3", "e5m2")),
    *(f"{name}({{x}})" for name in ("relu", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh")),
    *(f"d{name}({{x}}, {{y}})" for name in ("relu", "silu", "sigmoid", "tanh", "gelu", "gelu_tanh")),
)
OUTPUT_DTYPES = ("bf16", "fp16", "fp32", "e4m3", "e5m2", "int8")
BLOCKS = (8, 16, 32, 64, 128)


def random_epilogue(rng, *, topk=True):
    """The first output is an [m, n] one of the call's type. Pass topk=False where n may exceed 256."""
    if rng.random() < 0.25:
        steps = [f"s0 = {rng.choice(('silu(gate) * up', 'gate - up', 'gelu_tanh(gate + bias[n]) * up'))}"]
    else:
        steps = ["s0 = acc"]

    def any_step():
        return f"s{rng.randrange(len(steps))}"

    def any_value():
        return rng.choice((any_step(), rng.choice(OPERANDS), rng.choice(OPERANDS), f"({rng.choice(CONSTANTS)})"))

    for number in range(1, rng.randint(2, 6)):
        form, chance = rng.choice(FORMS), rng.random()
        if chance < 0.05:
            form = f"{{x}} - block_max({{x}}, {rng.choice(BLOCKS)})"
        elif chance < 0.09 and topk:
            form = f"topk_softmax({{x}}, {rng.randint(1, 8)})"
        steps.append(f"s{number} = " + form.format(x=f"s{number - 1}", y=any_value(), z=any_value()))

    outputs = [f"identity(s{len(steps) - 1})"]  # so that a last cast stays a step
    for _ in range(rng.choice((0, 0, 1, 1, 2, 3))):
        reduction = f"{rng.choice(('sum', 'max'))}({any_step()}{rng.choice((', m', ', n', ''))})"
        block_max = f"block_max(abs({any_step()}), {rng.choice(BLOCKS)})"
        matrices = (any_step(), f"{rng.choice(OUTPUT_DTYPES)}({any_step()})", f"bool({any_step()} > 0)")
        others = (reduction, reduction, reduction, f"bf16({reduction})", block_max, f"e8m0({block_max} / 448)")
        outputs.append(rng.choice(matrices + others))
    return "; ".join([*steps, ", ".join(outputs)])
