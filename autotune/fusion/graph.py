"""Steps that are stored once each, and an epilogue as it was written."""

from collections.abc import Iterable
from typing import NamedTuple

from autotune.fusion.tree import Index, Node


class Graph:
    """Nodes by position, arguments first. Adding an equal node again gives the first one's position."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def constant(self, value: float) -> int:
        return self.add(Node("constant", value=value + 0.0))  # -0.0 equals 0.0 as a key, so only 0.0 is kept

    def needed_by(self, roots: Iterable[int]) -> dict[int, Node]:
        """The live nodes, in an order that depends on the roots alone and not on how the steps were listed."""
        live: dict[int, Node] = {}
        pending = [(root, False) for root in roots][::-1]
        while pending:
            position, has_arguments = pending.pop()
            if has_arguments:
                live[position] = self.nodes[position]
            elif position not in live:
                pending += [(position, True), *((arg, False) for arg in reversed(self.nodes[position].args))]
        return live


class Formula(NamedTuple):
    """An epilogue before its functions are expanded.

    Besides the tree's, a node's `op` may be a function's name, `gt`, `ge`, `pow` (to the power `value`), or `sum` or
    `max` (over the axes `value`). An operand's `value` is its name.
    """

    nodes: dict[int, Node]  # by position, arguments first
    outputs: tuple[int, ...]
    indexes: dict[str, Index]  # of each operand, in order of first use
