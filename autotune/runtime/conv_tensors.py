"""The tensors of a convolution's epilogue, as views over the result's axes and as the matrices that those make."""

from collections.abc import Sequence

from autotune.arithmetic import ceil_div
from autotune.fusion.tree import Output
from autotune.problems import Conv
from autotune.problems.correlation import Axis
from autotune.runtime.describe_epilogue import Extents, operand_strides
from autotune.runtime.description import Arguments, Matrix, merged_axes
from autotune.runtime.operands import View

Array = tuple[int, View]  # with its slot
Placed = tuple[int, View | Matrix]  # an epilogue tensor's slot, and its view over the result's axes unless a scalar


def allocated_view(problem: Conv, output: Output, image: View) -> View:
    """In the layout of the image that the call was given."""
    outer, channels, *sizes = problem.result_shape
    dtype, shape = problem.output_dtype(output), (outer, ceil_div(channels, output.block), *sizes)
    if output.reduce:
        return View.packed({"m": shape[1:2], "n": (outer, *sizes), "mn": ()}[output.over], dtype, image.device)
    return (View.channels_last if image.strides[1] == 1 else View.packed)(shape, dtype, image.device)


def over_result_axes(view: View, output: Output, rank: int) -> View:
    for axis in {"": (), "m": (0, *range(2, rank + 2)), "n": (1,), "mn": range(rank + 2)}[output.over]:
        view = view.with_axis(axis)
    return view._replace(
        strides=tuple(0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True))
    )


def image_axes_to_add(index: str, axes: int, rank: int) -> Sequence[int]:
    """An operand by channel may come flat, and one by pixel without the channels' axis."""
    if index == "n" and axes == 1:
        return range(1, rank + 1)
    return (1,) if index == "m" and axes == rank + 1 else ()


def placed_operand(problem: Conv, arguments: Arguments, position: int) -> Placed:
    operand, shape = problem.tree.operands[position], problem.result_shape
    slot = arguments.operands[operand.name]
    view = arguments.views[slot]
    if view is None or not operand.index:
        return slot, Matrix(slot, operand_strides(operand, slot, view, Extents((), 1, 1)).dtype)
    for axis in image_axes_to_add(operand.index, len(view.shape), len(problem.size)):
        view = view.with_axis(axis)
    wanted = [size if ("n" if axis == 1 else "m") in operand.index else 1 for axis, size in enumerate(shape)]
    strides = view.broadcast_strides(wanted, f"{operand.name}[{', '.join(operand.index)}]")
    return slot, view._replace(shape=shape, strides=tuple(strides))


def _matrix(slot: int, view: View, rows: Sequence[tuple[int, int]], columns: Sequence[tuple[int, int]]) -> Matrix:
    """From the (extent, stride) axes that make up its rows and its columns."""
    m, n = merged_axes(rows), merged_axes(columns)
    return Matrix(
        slot, view.dtype, m[-1][1] if m else 0, n[-1][1] if n else 0, folds=(m, n) if max(len(m), len(n)) > 1 else None
    )


def pixels_by_channels(slot: int, view: View, axes: Sequence[Axis], channels: int) -> Matrix:
    """The pixels that these axes compute, by the first `channels`."""
    steps = list(zip(axes, view.strides[2:], strict=True))
    rows = [(view.shape[0], view.strides[0]), *((axis.outputs, axis.output_step * stride) for axis, stride in steps)]
    offset = sum(axis.first_output * stride for axis, stride in steps) * view.element_bytes
    return _matrix(slot, view, rows, [(channels, view.strides[1])])._replace(offset=offset)


def filters_by_taps(slot: int, view: View, filters: int) -> Matrix:
    columns = [*zip(view.shape[2:], view.strides[2:], strict=True), (view.shape[1], view.strides[1])]
    return _matrix(slot, view, [(filters, view.strides[0])], columns)


def shifted(matrix: Matrix, elements: int) -> Matrix:
    return matrix._replace(offset=matrix.offset + elements * matrix.element_bytes) if elements else matrix
