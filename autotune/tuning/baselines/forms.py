"""Recognises the epilogues that libraries have calls for, whatever their operands are named."""

from collections import Counter
from itertools import permutations, product
from typing import Any, NamedTuple

from autotune.fusion import parse
from autotune.fusion.tree import Tree
from autotune.problems import Gemm

_ROLE_INDICES = {"a_scale": "m", "b_scale": "n", "bias": "n", "residual": "mn", "alpha": "", "beta": ""}
_ACTIVATIONS = ("", "relu", "gelu", "gelu_tanh", "silu")


class Form(NamedTuple):
    """activation(acc * a_scale * b_scale + bias) + residual, activation(gate) * up, or alpha * acc + beta * residual.

    An absent part is "".
    """

    activation: str = ""
    gated: bool = False
    a_scale: str = ""
    b_scale: str = ""
    bias: str = ""
    residual: str = ""
    alpha: str = ""
    beta: str = ""

    @property
    def text(self) -> str:
        if self.gated and self.activation:
            return f"{self.activation}(gate) * up"
        if self.alpha and self.beta and self.residual:
            return f"{self.alpha} * acc + {self.beta} * {self.residual}[m, n]"
        scales = f" * {self.a_scale}[m] * {self.b_scale}[n]" if self.a_scale and self.b_scale else ""
        bias = f" + {self.bias}[n]" if self.bias else ""
        residual = f" + {self.residual}[m, n]" if self.residual else ""
        return f"{self.activation}(acc{scales}{bias}){residual}"


def recognise(problem: Gemm) -> Form | None:
    if not problem.epilogue:
        return Form()
    tree = problem.tree
    if len(tree.outputs) > 1 or not tree.outputs[0].is_matrix:
        return None
    structure = _structure(tree)
    for roles, activation in product(permutations(_ROLE_INDICES, len(tree.operands)), _ACTIVATIONS):
        if [_ROLE_INDICES[role] for role in roles] == [operand.index for operand in tree.operands]:
            names = {role: operand.name for role, operand in zip(roles, tree.operands, strict=True)}
            form = Form(activation, tree.gated, **names)
            if _structure(parse(form.text)) == structure:
                return form
    return None


def _structure(tree: Tree) -> object:
    """Equal for trees that differ only in the order of their sums and products."""
    keys: list[tuple[str, Any]] = []
    for op, args, value in tree.nodes:
        if op in ("add", "mul"):
            terms: Counter[object] = Counter()
            for key in (keys[position] for position in args):
                terms.update(dict(key[1]) if key[0] == op else {key: 1})
            keys.append((op, frozenset(terms.items())))
        else:
            label = tree.operands[int(value or 0)].name if op == "operand" else value
            keys.append((op, frozenset(enumerate([label, *(keys[position] for position in args)]))))
    return keys[tree.outputs[0].node]


def operand_dtype(problem: Gemm, name: str) -> str:
    return problem.operand_dtypes[[operand.name for operand in problem.tree.operands].index(name)]
