"""A fusion tree as the C++ struct Fusion. Names and numbers are ours: nothing that the user typed is pasted."""

import math
import struct

from autotune.footprint import BARRIER_BYTES, Footprint
from autotune.fusion import parse
from autotune.fusion.tree import ELEMENTWISE, Node, Output

REDUCERS = {"sum": "Add", "max": "Maximum"}
_HALVES = {"acc": 0, "gate": 0, "up": 1}


def fusion_source(footprint: Footprint) -> str:
    tree = footprint.tree
    operands, outputs = range(len(tree.operands)), range(len(tree.outputs))
    members = [f"{_operand_type(footprint, i)} operand{i};" for i in operands]
    members += [f"{_output_type(footprint, i)} output{i};" for i in outputs]
    # Scalars come first, since they tell whether a matrix is read at all.
    fetches = [f"operand{i}.fetch(place);" for i in operands if tree.operands[i].index != "mn"]
    fetches += [
        f"operand{i}.fetch(place, {' && '.join(f'operand{guard}.value != 0' for guard in operand.guards) or 'true'});"
        for i, operand in enumerate(tree.operands)
        if operand.index == "mn"
    ]
    steps = [f"const auto step{i} = {_shortcut(footprint, i) or _step(node)};" for i, node in enumerate(tree.nodes)]
    steps += [f"output{i}.write(place, step{output.node});" for i, output in enumerate(tree.outputs)]
    methods = {
        "fetch(const Place& place)": fetches,
        "stage(const Place& place)": [f"operand{i}.stage(place);" for i in operands],
        "apply(const Place& place, const Sums& sums)": steps,
        "flush(const Place& place)": [f"output{i}.flush(place);" for i in outputs],
    }
    stages_operands = any(i in footprint.epilogue_offsets[0] for i in operands)
    lines = [f"static constexpr bool STAGES_OPERANDS = {int(stages_operands)};", *members]
    for signature, body in methods.items():
        lines += [f"INLINE void {signature} {{", *(f"  {line}" for line in body), "}"]
    return "struct Fusion {\n" + "".join(f"  {line}\n" for line in lines) + "};"


def _operand_type(footprint: Footprint, position: int) -> str:
    index, dtype = footprint.tree.operands[position].index, footprint.problem.operand_dtypes[position]
    offset = footprint.epilogue_offsets[0].get(position)
    if index in ("", "g"):
        return f"ScalarOperand<{dtype}, {position}>"
    if index != "mn":
        return f"VectorOperand<{dtype}, {position}, {int((index == 'm') != footprint.config.swap)}, {offset}>"
    if position not in footprint.mapped_tensors:
        return f"DirectMatrixOperand<{dtype}, {position}>"
    earlier = sum(other < position for other in footprint.mapped_tensors)
    barrier = f"OPERAND_BARRIERS + {earlier * footprint.consumers * BARRIER_BYTES}"
    return f"TmaMatrixOperand<{dtype}, {position}, {footprint.mapped_tensors.index(position)}, {offset}, {barrier}>"


def _output_type(footprint: Footprint, number: int) -> str:
    output, position = footprint.tree.outputs[number], len(footprint.tree.operands) + number
    dtype, mapped = footprint.problem.output_dtype(output), footprint.mapped_tensors
    if output.reduce:
        over_m, over_n = reduced_axes(output, footprint.config.swap)
        return f"ReducedOutput<{REDUCERS[output.reduce]}, {position}, {int(over_m)}, {int(over_n)}>"
    if output.block > 1:
        return f"BlockOutput<{dtype}, {position}, {output.block}>"
    if footprint.config.epilogue_schedule == "direct":
        return f"DirectOutput<{dtype}, {position}>"
    offset = footprint.epilogue_offsets[0][position]
    return f"StagedOutput<{dtype}, {position}, {mapped.index(position) if mapped else 0}, {offset}>"


def reduced_axes(output: Output, swap: bool) -> tuple[bool, bool]:
    """Whether the output is reduced over the kernel's M and N."""
    return ("n" in output.over, "m" in output.over) if swap else ("m" in output.over, "n" in output.over)


def _shortcut(footprint: Footprint, position: int) -> str:
    """The compiler drops the steps that it leaves unused."""
    allowed = footprint.problem.allows_approximation
    if not allowed or (argument := footprint.tree.argument_of(parse("gelu(acc)"), position)) is None:
        return ""
    return f"each([&](int i) {{ return op::approximate_gelu(step{argument}.at[i]); }})"


def _step(node: Node) -> str:
    if node.op in _HALVES:
        return f"slice_of<{_HALVES[node.op]}>(sums, place)"
    if node.op == "operand":
        return f"operand{int(node.value or 0)}.read(place)"
    if node.op == "constant":
        return f"each([](int) {{ return {_constant(float(str(node.value)))}; }})"
    elements = ", ".join(f"step{argument}.at[i]" for argument in node.args)
    if node.op in ELEMENTWISE or node.op == "cast":
        function = f"cast<{node.value}>" if node.op == "cast" else node.op
        return f"each([&](int i) {{ return op::{function}({elements}); }})"
    function = {"block_max": "spread_over_blocks<Maximum, ", "topk_softmax": "topk_softmax<"}[node.op]
    return f"{function}{int(node.value or 0)}>(place, each([&](int i) {{ return {elements}; }}))"


def _constant(value: float) -> str:
    if math.isfinite(value):
        return f"Compute({value.hex()})"
    return f"Compute(__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]}u))"
