"""The tuner's reference: a tree evaluated on float64 arrays of the module `xp`, which is NumPy or CuPy.

`acc` is [..., m, n] at full width. `operands` follow tree.operands, and are floats or arrays that broadcast against
[..., m, out_columns]. An output is [..., m, out_columns], less the axes that it reduces, or [..., m, blocks].
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from autotune.fusion.exact import Array, Exact, round_to
from autotune.fusion.intervals import Intervals, Range
from autotune.fusion.language import SUM_NAMES
from autotune.fusion.tree import PLAIN, Tree

__all__ = ["Range", "bounds", "evaluate", "outside", "round_to"]


@numpy.errstate(all="ignore")
def evaluate(tree: Tree, acc: Array, operands: Sequence[Array], xp: Any) -> list[Array]:
    """Each output before it is rounded to its type. It may be a view of an input."""
    return _walk(tree, _exact(tree, acc, xp), lambda name: _part(acc, name), operands)


@numpy.errstate(all="ignore")
def bounds(
    tree: Tree,
    acc: Array,
    acc_error: Array,
    operands: Sequence[Array],
    out_dtypes: Sequence[str],
    step_error: float,
    function_error: float,
    xp: Any,
    *,
    longest_sum: int | None = None,
) -> list[Range]:
    """For each output, the (low, high) between which a correct kernel's stored values lie. Test them with `outside`.

    The kernel's sum is within `acc_error` of `acc`. Each of its arithmetic steps has a relative error of at most
    `step_error`, and each function or division of `function_error`, which sin, cos and log may also have absolutely.
    A reduction may add in any order; `longest_sum` narrows its bounds to orders in which no term passes through more
    additions than that, which matters for sums of millions of terms.
    """
    intervals = Intervals(_exact(tree, acc, xp), step_error, function_error, longest_sum)

    def sum_range(name: str) -> Range:
        part = _part(acc, name)
        if isinstance(acc_error, int | float) and not acc_error:
            return Range(part, part)
        error = _part(xp.broadcast_to(xp.asarray(acc_error), acc.shape), name)
        return Range(part - error, part + error)

    if tree == PLAIN:  # stored with no step between, so an int32 sum stays exact
        results = [sum_range("acc")]
    else:
        results = _walk(tree, intervals, lambda name: intervals.converted(sum_range(name)), operands)
    return [intervals.cast(result, dtype) for result, dtype in zip(results, out_dtypes, strict=True)]


def outside(stored: Array, low: Array, high: Array) -> Array:
    """Where stored values are wrong. Bounds are NaN where a correct kernel may give NaN, and then allow anything."""
    return ~((low <= stored) & (stored <= high)) & (low == low)


def _exact(tree: Tree, acc: Array, xp: Any) -> Exact:
    return Exact(_part(acc, "gate" if tree.gated else "acc").shape, xp)


def _part(acc: Array, name: str) -> Array:
    half = acc.shape[-1] // 2
    return acc if name == "acc" else acc[..., :half] if name == "gate" else acc[..., half:]


def _walk(
    tree: Tree, arithmetic: Exact | Intervals, read_sum: Callable[[str], Any], operands: Sequence[Array]
) -> list[Any]:
    last_use = {arg: position for position, node in enumerate(tree.nodes) for arg in node.args}
    kept = {output.node for output in tree.outputs}
    values: dict[int, Any] = {}
    for position, node in enumerate(tree.nodes):
        if node.op in SUM_NAMES:
            values[position] = read_sum(node.op)
        elif node.op == "constant":
            values[position] = arithmetic.leaf(node.value)
        elif node.op == "operand":
            assert isinstance(node.value, int)
            values[position] = arithmetic.leaf(_guarded(tree, node.value, operands, arithmetic.xp))
        else:
            values[position] = arithmetic.step(node, *(values[arg] for arg in node.args))
        for arg in set(node.args) - kept:
            if last_use[arg] == position:
                del values[arg]  # an array may take gigabytes
    return [arithmetic.finish(output, values[output.node]) for output in tree.outputs]


def _guarded(tree: Tree, number: int, operands: Sequence[Array], xp: Any) -> Array:
    values = xp.asarray(operands[number])
    for guard in tree.operands[number].guards:
        values = xp.where(xp.asarray(operands[guard]) == 0, 0.0, values)
    return values
