"""An epilogue as a canonical tree. Activations are already expanded into these primitives."""

from typing import Literal, NamedTuple

# Primitive -> number of arguments. Comparisons give 1 or 0; minimum and maximum propagate NaN.
ELEMENTWISE = {
    **dict.fromkeys(("neg", "abs", "exp", "log", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "minimum", "maximum", "lt", "le", "eq", "ne"), 2),
    "where": 3,
}
REDUCED_AXES = {"m": (-2,), "n": (-1,), "mn": (-2, -1)}  # of an array [..., m, n], by Output.over

Index = Literal["", "m", "n", "mn", "g", "gn"]


class Node(NamedTuple):
    """One step. Besides the elementwise primitives, `op` is one of:

    acc, gate, up   the sum, or its left or right half
    constant        `value`
    operand         `operands[value]`
    cast            rounded to the type named `value`: to nearest even, but e8m0 upwards; 8-bit types and int32
                    saturate, integers take NaN as 0, and bool is `!= 0`
    block_max       the largest of each `value` adjacent columns, given to each of them
    topk_softmax    softmax over each row's `value` largest, the lowest column first among equals; the rest are 0
    """

    op: str
    args: tuple[int, ...] = ()  # positions of earlier nodes
    value: int | float | str | None = None


class Operand(NamedTuple):
    name: str
    index: Index  # type: ignore[assignment]  # hides tuple.index, which nothing needs
    # Scalar operands that multiply every use of this [m, n] operand. If one is zero, it is not read and counts as 0.
    guards: tuple[int, ...] = ()


class Output(NamedTuple):
    node: int
    dtype: str | None = None  # from an outermost cast, which is then no node; otherwise the problem's out_dtype
    reduce: Literal["sum", "max"] | None = None
    over: Literal["", "m", "n", "mn"] = ""  # the axes that `reduce` removes
    block: int = 1  # above 1, the value is one for each `block` columns, and is stored as [m, ceil(n / block)]

    @property
    def is_matrix(self) -> bool:
        return self.reduce is None and self.block == 1


class Tree(NamedTuple):
    text: str  # canonical: equal trees have equal text, which parses to the same tree; "" is the bare sum
    nodes: tuple[Node, ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]
    gated: bool = False  # whether a node is gate or up

    @property
    def full_tensors(self) -> list[bool]:
        """Which of the operands, and then of the outputs, are [m, n]."""
        return [operand.index == "mn" for operand in self.operands] + [output.is_matrix for output in self.outputs]

    def argument_of(self, function: "Tree", position: int) -> int | None:
        """The node x such that the one at `position` is `function`, a tree over `acc` alone, applied to x."""
        arguments = set()

        def matches(step: int, position: int) -> bool:
            wanted, node = function.nodes[step], self.nodes[position]
            if wanted.op == "acc":
                arguments.add(position)
                return True
            return (wanted.op, wanted.value) == (node.op, node.value) and all(map(matches, wanted.args, node.args))

        return arguments.pop() if matches(function.outputs[0].node, position) and len(arguments) == 1 else None


PLAIN = Tree("", (Node("acc"),), (), (Output(0),))
