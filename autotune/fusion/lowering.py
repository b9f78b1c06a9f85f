"""Formula -> tree: expands functions to primitives, folds constants, and finds guards and per-block outputs."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from autotune.errors import InputError
from autotune.fusion.graph import Formula, Graph
from autotune.fusion.language import FUNCTIONS, MAX_NODES, REDUCTIONS, SUM_NAMES
from autotune.fusion.reader import read_function
from autotune.fusion.tree import Node, Operand, Output, Tree

_FOLDS: dict[str, Callable[..., float]] = {
    **{op: getattr(math, op) for op in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **{op: getattr(operator, op) for op in ("neg", "abs", "add", "sub", "mul", "lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "minimum": min,
    "maximum": max,
}
_MIRRORED = {"gt": "lt", "ge": "le"}
_function_body = cache(read_function)


def lower(formula: Formula, text: str) -> Tree:
    graph = Graph()
    leaves = {name: graph.add(Node("operand", value=number)) for number, name in enumerate(formula.indexes)}
    expanded = _expand(formula, leaves, graph)
    outputs = [_output(formula, position, expanded) for position in formula.outputs]

    live = graph.needed_by(output.node for output in outputs)
    if len(live) > MAX_NODES:
        raise InputError(f"the epilogue expands to {len(live)} nodes; the limit is {MAX_NODES}")
    renumbered = {old: new for new, old in enumerate(live)}
    nodes = tuple(node._replace(args=tuple(renumbered[arg] for arg in node.args)) for node in live.values())
    outputs = [output._replace(node=renumbered[output.node]) for output in outputs]

    positions = [renumbered[leaf] for leaf in leaves.values()]
    scalars = {positions[number]: number for number, index in enumerate(formula.indexes.values()) if not index}
    guards, blocks = _guards(nodes, outputs, scalars), _blocks(nodes, scalars)
    operands = tuple(
        Operand(name, index, tuple(sorted(guards[position])) if index == "mn" else ())
        for position, (name, index) in zip(positions, formula.indexes.items(), strict=True)
    )
    outputs = [output if output.reduce else output._replace(block=blocks[output.node] or 1) for output in outputs]
    return Tree(text, nodes, operands, tuple(outputs), any(node.op in ("gate", "up") for node in nodes))


def _expand(formula: Formula, operands: Mapping[str, int], graph: Graph) -> dict[int, int]:
    """Adds the formula's primitives to `graph`, and gives the position there of each of its nodes."""
    expanded: dict[int, int] = {}
    for position, (op, written_args, value) in formula.nodes.items():
        args = tuple(expanded[arg] for arg in written_args)
        if op == "operand":
            result = operands[str(value)]
        elif op == "pow":
            assert isinstance(value, int)
            result = _power(graph, args[0], value)
        elif op in _MIRRORED:
            result = _fold(graph, Node(_MIRRORED[op], args[::-1]))
        elif op in FUNCTIONS and FUNCTIONS[op].body:
            body = _function_body(op)
            result = _expand(body, dict(zip(FUNCTIONS[op].parameters, args, strict=True)), graph)[body.outputs[0]]
        else:
            result = _fold(graph, Node(op, args, value))
        expanded[position] = result
    return expanded


def _fold(graph: Graph, node: Node) -> int:
    args = [graph.nodes[arg] for arg in node.args]
    if node.op in _FOLDS and all(arg.op == "constant" for arg in args):
        with suppress(ArithmeticError, ValueError):  # such as 1 / 0, which is left to the kernel's IEEE arithmetic
            value = _FOLDS[node.op](*(arg.value for arg in args))
            if not math.isnan(value):
                return graph.constant(value)
    return graph.add(node)


def _power(graph: Graph, base: int, power: int) -> int:
    if power < 0:
        return _fold(graph, Node("div", (graph.constant(1), _power(graph, base, -power))))
    if power == 1:
        return base
    first = power - 1 if power % 2 else power // 2
    return _fold(graph, Node("mul", (_power(graph, base, first), _power(graph, base, power - first))))


def _output(formula: Formula, position: int, expanded: Mapping[int, int]) -> Output:
    """Peels off the outermost cast and the reduction, which belong to the store."""
    fields: dict[str, Any] = {}
    if (node := formula.nodes[position]).op == "cast":
        fields["dtype"], position = node.value, node.args[0]
    if (node := formula.nodes[position]).op in REDUCTIONS:
        fields["reduce"], fields["over"], position = node.op, node.value, node.args[0]
    return Output(expanded[position], **fields)


def _guards(nodes: Sequence[Node], outputs: Sequence[Output], scalars: Mapping[int, int]) -> dict[int, set[int]]:
    """For each node, the scalar operands that multiply every use of it. `scalars` maps their nodes to them."""
    factors: list[set[int]] = []  # the scalars of which each node is a multiple
    for position, node in enumerate(nodes):
        inherited = (factors[node.args[slot]] for slot in _factor_slots(node))
        factors.append({scalars[position]} if position in scalars else set().union(*inherited))
    guards: dict[int, set[int]] = {output.node: set() for output in outputs}
    for position, node in reversed(list(enumerate(nodes))):
        for slot, arg in enumerate(node.args):
            partner = factors[node.args[1 - slot]] if node.op == "mul" else set()
            this_use = guards[position] | partner if slot in _factor_slots(node) else set()
            guards[arg] = guards.get(arg, this_use) & this_use
    return guards


def _factor_slots(node: Node) -> tuple[int, ...]:
    """The arguments of which this node is a multiple."""
    return {"mul": (0, 1), "div": (0,), "neg": (0,)}.get(node.op, ())


def _blocks(nodes: Sequence[Node], scalars: Mapping[int, int]) -> list[int]:
    """For each node, how many adjacent columns share a value through block_max; 0 for scalars and constants."""
    blocks: list[int] = []
    for position, node in enumerate(nodes):
        if node.op == "block_max":
            assert isinstance(node.value, int)
            blocks.append(node.value)
        elif node.op in (*SUM_NAMES, "operand", "topk_softmax"):
            blocks.append(0 if position in scalars else 1)
        else:
            widths = {blocks[arg] for arg in node.args} - {0}
            blocks.append(1 if len(widths) > 1 else max(widths, default=0))
    return blocks
