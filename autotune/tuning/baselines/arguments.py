"""What a library route is given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from autotune.runtime.operands import View


class Arguments(NamedTuple):
    """One set of buffers, in logical shapes: a[m, k] and b[k, n], after a batch axis if there is a batch."""

    a: View
    b: View
    out: View  # the first output; a route may return its own arrays instead
    operands: dict[str, View | float]
    offsets: View | None = None  # int32, where each group ends
    block_scales: tuple[View, View] | None = None  # fp32, [m, k / 128] and [k / 128, n / 128]


# Enqueues one product on a raw CUDA stream, and returns its outputs. After one call a set, a graph can capture it.
# The route owns its workspace, so it must outlive the graph.
Route = Callable[[Arguments, int], object]
# Takes every set that the route will see. Raises if the library is absent or refuses the problem.
RouteFactory = Callable[[Sequence[Arguments]], Route]
