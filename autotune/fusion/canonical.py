"""Formula -> its one spelling: a single line, in which only the steps that are used twice have names."""

import ast
import itertools
import math
from collections import Counter
from typing import Any

from autotune.fusion.graph import Formula
from autotune.fusion.language import ARITHMETIC, COMPARISONS
from autotune.fusion.tree import Node


def canonical_text(formula: Formula) -> str:
    uses = Counter(itertools.chain(formula.outputs, *(node.args for node in formula.nodes.values())))
    step_names = (f"t{number}" for number in itertools.count(1) if f"t{number}" not in formula.indexes)
    steps: list[str] = []
    written: dict[int, ast.expr] = {}
    for position, node in formula.nodes.items():
        written[position] = _expression(formula, node, [written[arg] for arg in node.args])
        if node.args and uses[position] > 1:
            name = next(step_names)
            steps.append(f"{name} = {ast.unparse(written[position])}")
            written[position] = ast.Name(name)
    return "; ".join([*steps, ", ".join(ast.unparse(written[output]) for output in formula.outputs)])


def _expression(formula: Formula, node: Node, args: list[ast.expr]) -> ast.expr:
    value: Any = node.value
    match node.op:
        case "constant":
            return _number(value)
        case "operand":
            index = formula.indexes[value]
            return ast.Name(f"{value}[{', '.join(index)}]" if index else value)
        case "neg":
            return ast.UnaryOp(ast.USub(), args[0])
        case "pow":
            return ast.BinOp(args[0], ast.Pow(), _number(value))
        case op if op in ARITHMETIC:
            return ast.BinOp(args[0], ARITHMETIC[op](), args[1])
        case op if op in COMPARISONS:
            return ast.Compare(args[0], [COMPARISONS[op]()], args[1:])
        case "cast":
            return ast.Call(ast.Name(value), args, [])
    count_or_axis = [] if value in (None, "mn") else [ast.Name(str(value))]
    return ast.Call(ast.Name(node.op), [*args, *count_or_axis], []) if args else ast.Name(node.op)


def _number(value: float) -> ast.expr:
    magnitude = ast.Name(repr(math.fabs(value)).removesuffix(".0"))
    return ast.UnaryOp(ast.USub(), magnitude) if value < 0 else magnitude
