"""Checks the arguments of a convolution, and describes it as products over the patches of an image."""

from collections.abc import Sequence
from math import prod
from typing import Any

from msgspec.structs import replace

from autotune.arithmetic import ceil_div
from autotune.errors import InputError
from autotune.fusion import parse
from autotune.fusion.tree import Output
from autotune.problems import TMA_ALIGNMENT, Conv, ConvDgrad, ConvWgrad
from autotune.problems.conv import LAYOUTS
from autotune.problems.correlation import Axis, Correlation
from autotune.runtime.conv_arrays import ConvArrays, filter_lines
from autotune.runtime.describe_epilogue import (
    Extents,
    factor_views,
    operand_strides,
    out_class,
    output_views,
    type_fields,
    with_unit_axes_packed,
    with_unit_axes_settled,
)
from autotune.runtime.description import (
    Arguments,
    Description,
    Image,
    Lines,
    Matrix,
    Options,
    Patches,
    Product,
    Reduction,
    merged,
)
from autotune.runtime.operands import View

NAMES = {Conv: ("x", "w"), ConvDgrad: ("w", "dy"), ConvWgrad: ("x", "dy")}
Placed = tuple[
    int, View | Matrix
]  # an epilogue tensor's slot, and its view over the result's axes unless it is a scalar


def describe_conv(arguments: Arguments, options: Options, kind: type[Conv], shape: Any, *geometry: Any) -> Description:
    """The inputs are the direction's two arrays, then perhaps x's scale and bias. `shape` is that of the third."""
    first, second = factor_views(arguments, NAMES[kind])
    problem = _problem(arguments, options, kind, first, second, shape, geometry)
    image = second if kind is ConvDgrad else first
    allocated = [_allocated(problem, output, image) for output in problem.tree.outputs]
    tensors = [_operand(problem, arguments, position) for position in range(len(problem.tree.operands))]
    for output, wanted, (slot, view) in zip(
        problem.tree.outputs, allocated, output_views(arguments, problem, allocated), strict=True
    ):
        if view.shape != wanted.shape:
            raise InputError(f"out has shape {view.shape}, but the result has shape {wanted.shape}")
        tensors.append((slot, _over_result_axes(view, output, len(problem.size))))
    filter_ = first if kind is ConvDgrad else second
    # A filter whose channels do not fill whole units is copied in any layout, and keeps the key of a packed one.
    odd_channels = filter_.shape[1] * filter_.element_bytes % TMA_ALIGNMENT and filter_.strides[1] == 1
    if kind is not ConvWgrad and not (odd_channels or filter_lines(0, filter_)):
        problem = replace(problem, filter_layout=LAYOUTS[1])
    # A result that is not as the channels-last kernel needs it goes to the one that takes any strides.
    for laid_out in (
        [arguments.problem]
        if isinstance(arguments.problem, Conv)
        else [replace(problem, layout=each) for each in LAYOUTS]
    ):
        call = _Call(laid_out, arguments, first, second, tensors)
        if call.suits_its_kernel():
            break
    arrays = call.arrays
    results = [] if arguments.outs else allocated
    return Description(call.problem, call.products, results, None, arrays.workspace.size, arrays.before, arrays.after)


def _problem(
    arguments: Arguments,
    options: Options,
    kind: type[Conv],
    first: View,
    second: View,
    shape: Any,
    geometry: Sequence[Any],
) -> Conv:
    stride, padding, dilation, groups = geometry
    x, w = {Conv: (first.shape, second.shape), ConvDgrad: (shape, first.shape), ConvWgrad: (first.shape, shape)}[kind]
    if not 3 <= len(x) == len(w) <= 5:
        raise InputError(f"x must be [batch, channels, 1 to 3 sizes], and w have as many axes; they are {x} and {w}")
    if padding in ("same", "valid"):
        dilations = (dilation * 3 if isinstance(dilation, tuple) else (dilation,) * 3)[: len(w) - 2]
        spans = [(taps - 1) * step * (padding == "same") for taps, step in zip(w[2:], dilations, strict=True)]
        if padding == "same" and set(stride if isinstance(stride, tuple) else (stride,)) != {1}:
            raise InputError(f"padding='same' needs a stride of 1, not {stride}")
        padding = tuple((span // 2, span - span // 2) for span in spans)
    pairs = [
        each if isinstance(each, tuple) and len(each) == 2 else (each, each)
        for each in (padding if isinstance(padding, tuple) else (padding,))
    ]
    fields: dict[str, Any] = type_fields(arguments, options, parse(options.epilogue), first.dtype)
    fields |= {
        "batch": x[0],
        "in_channels": x[1],
        "out_channels": w[0],
        "size": x[2:],
        "filter": w[2:],
        "groups": groups,
    }
    fields |= {"padding": tuple(pair[0] for pair in pairs), "padding_end": tuple(pair[1] for pair in pairs)}
    problem = kind(**fields, stride=stride, dilation=dilation, input_activation=len(arguments.inputs) > 2)
    if w[1] * problem.groups != x[1]:
        raise InputError(f"x has {x[1]} channels, but w takes {w[1]} in each of {groups} groups")
    if kind is not Conv and second.shape != problem.shapes[2]:
        raise InputError(f"dy has shape {second.shape}, but this convolution gives {problem.shapes[2]}")
    return problem


def _allocated(problem: Conv, output: Output, image: View) -> View:
    """In the layout of the image that the call was given."""
    outer, channels, *sizes = problem.result_shape
    dtype, shape = problem.output_dtype(output), (outer, ceil_div(channels, output.block), *sizes)
    if output.reduce:
        return View.packed({"m": shape[1:2], "n": (outer, *sizes), "mn": ()}[output.over], dtype, image.device)
    if image.strides[1] != 1:
        return View.packed(shape, dtype, image.device)
    return View.packed((outer, *sizes, shape[1]), dtype, image.device).permuted(
        [0, len(sizes) + 1, *range(1, len(sizes) + 1)]
    )


def _over_result_axes(view: View, output: Output, rank: int) -> View:
    for axis in {"": (), "m": (0, *range(2, rank + 2)), "n": (1,), "mn": range(rank + 2)}[output.over]:
        view = view.with_axis(axis)
    return view._replace(
        strides=tuple(0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True))
    )


def _operand(problem: Conv, arguments: Arguments, position: int) -> Placed:
    operand, shape = problem.tree.operands[position], problem.result_shape
    slot = arguments.operands[operand.name]
    view = arguments.views[slot]
    if view is None or not operand.index:
        return slot, Matrix(slot, operand_strides(operand, slot, view, Extents((), 1, 1)).dtype)
    if operand.index == "n" and len(view.shape) == 1:
        view = view._replace(shape=(*view.shape, *[1] * len(shape[2:])), strides=(*view.strides, *[0] * len(shape[2:])))
    elif operand.index == "m" and len(view.shape) == len(shape) - 1:
        view = view.with_axis(1)
    wanted = [size if ("n" if axis == 1 else "m") in operand.index else 1 for axis, size in enumerate(shape)]
    strides = view.broadcast_strides(wanted, f"{operand.name}[{', '.join(operand.index)}]")
    return slot, view._replace(shape=shape, strides=tuple(strides))


def _matrix(slot: int, view: View, rows: Sequence[tuple[int, int]], columns: Sequence[tuple[int, int]]) -> Matrix:
    """From the (extent, stride) axes that make up its rows and its columns."""
    m, n = (
        tuple((size, stride) for size, (stride,) in merged([(size, [step]) for size, step in axes]))
        for axes in (rows, columns)
    )
    return Matrix(
        slot, view.dtype, m[-1][1] if m else 0, n[-1][1] if n else 0, folds=(m, n) if max(len(m), len(n)) > 1 else None
    )


def _pixels_by_channels(slot: int, view: View, axes: Sequence[Axis], channels: int) -> Matrix:
    """The pixels that these axes compute, by the first `channels`."""
    steps = list(zip(axes, view.strides[2:], strict=True))
    rows = [(view.shape[0], view.strides[0]), *((axis.outputs, axis.output_step * stride) for axis, stride in steps)]
    offset = sum(axis.first_output * stride for axis, stride in steps) * view.element_bytes
    return _matrix(slot, view, rows, [(channels, view.strides[1])])._replace(offset=offset)


def _filters_by_taps(slot: int, view: View, filters: int) -> Matrix:
    columns = [*zip(view.shape[2:], view.strides[2:], strict=True), (view.shape[1], view.strides[1])]
    return _matrix(slot, view, [(filters, view.strides[0])], columns)


def _shifted(matrix: Matrix, elements: int) -> Matrix:
    return matrix._replace(offset=matrix.offset + elements * matrix.element_bytes) if elements else matrix


class _Call:
    def __init__(
        self, problem: Conv, arguments: Arguments, first: View, second: View, tensors: Sequence[Placed]
    ) -> None:
        self.problem, self.arguments, self.tensors, self.arrays = problem, arguments, tensors, ConvArrays()
        self.activation = [
            self._by_channel(slot, name)
            for slot, name in zip(arguments.inputs[2:], ("input_scale", "input_bias"), strict=False)
        ]
        if len({each.dtype for each in self.activation}) > 1:
            raise InputError("input_scale and input_bias must have the same type")
        inputs = list(zip(arguments.inputs, (first, second), strict=False))
        if problem.is_pointwise:
            self.products = [self._pointwise(*inputs)]
        elif isinstance(problem, ConvWgrad):
            self.products = [self._weight_gradient(problem, *inputs)]
        else:
            self.products = self._phases(*(inputs[::-1] if isinstance(problem, ConvDgrad) else inputs))
        self.products = [with_unit_axes_settled(product, problem.tree) for product in self.products]

    def _by_channel(self, slot: int, name: str) -> Matrix:
        view = self.arguments.array(slot, name)
        if view.shape != (self.problem.in_channels,) or (view.shape[0] > 1 and view.strides != (1,)):
            raise InputError(
                f"{name} must be a contiguous vector of {self.problem.in_channels}, not of shape {view.shape}"
            )
        return Matrix(slot, view.dtype)

    def suits_its_kernel(self) -> bool:
        gemm, views = self.problem.gemm, self.arguments.views
        layout, misaligned = out_class(self.problem.tree, self.products, views)
        if self.problem.is_pointwise:
            (product,) = self.products
            for name, factor, k_major, rows in (
                ("a", product.a, gemm.a_layout == "row", gemm.m),
                ("b", product.b, gemm.b_layout == "col", gemm.n),
            ):
                pointer = self.arguments.array(factor.slot, name).pointer
                readable = (factor if k_major else factor.transposed).tma_addressable(
                    pointer, gemm.k if k_major else rows
                )
                if factor.folds or not (readable or gemm.is_misaligned(name)):
                    return False
        return gemm.out_layout in (layout, "strided") and misaligned <= gemm.is_misaligned("out")

    def _pointwise(self, first: tuple[int, View], second: tuple[int, View]) -> Product:
        problem, gemm, axes = self.problem, self.problem.gemm, self.problem.axes

        def matrix(slot: int, view: View | Matrix, is_filter: bool) -> Matrix:
            if isinstance(view, Matrix):
                return view
            return (
                _filters_by_taps(slot, view, view.shape[0])
                if is_filter
                else _pixels_by_channels(slot, view, axes, view.shape[1])
            )

        if isinstance(problem, ConvWgrad):
            a, b = matrix(*second, False).transposed, matrix(*first, False).transposed
        elif isinstance(problem, ConvDgrad):
            a, b = matrix(*second, False), matrix(*first, True).transposed
        else:
            a, b = matrix(*first, False), matrix(*second, True)
        a = (
            with_unit_axes_packed(a, gemm.m, gemm.k)
            if gemm.a_layout == "row"
            else with_unit_axes_packed(a.transposed, gemm.k, gemm.m).transposed
        )
        b = (
            with_unit_axes_packed(b, gemm.n, gemm.k)
            if gemm.b_layout == "col"
            else with_unit_axes_packed(b.transposed, gemm.k, gemm.n).transposed
        )
        tensors = tuple(matrix(*each, isinstance(problem, ConvWgrad)) for each in self.tensors)
        return Product(gemm.m, gemm.out_columns, gemm.k, 1, a, b, tensors)

    def _no_patches(self, dtype: str) -> Patches:
        """For a sum with no terms: all loads lie outside these maps."""
        start, rank = self.arrays.workspace.reserve(16, dtype), len(self.problem.size)
        return Patches(
            Image(start, (1,) * (rank + 2), (16,) * (rank + 1)),
            [Axis(1, 1, 1)] * rank,
            0,
            Lines(start._replace(stride_m=16), 1, 1, 1),
        )

    def _phases(self, image: tuple[int, View], filter_: tuple[int, View]) -> list[Product]:
        problem, correlations, products = self.problem, self.problem.correlations(), []
        groups, columns = correlations[0].groups, problem.gemm.out_columns
        in_place = filter_lines(*filter_) if problem.reads_filter_in_place(correlations) else None
        plain_image = None
        partials = self._partial_results(len(correlations), groups, columns)
        for phase, correlation in enumerate(correlations):
            if correlation.is_empty or not problem.batch:
                patches = self._no_patches(problem.dtype)
            else:
                if correlation.reshaped:
                    stored = self.arrays.image(*image, correlation, self.activation)
                else:
                    stored = plain_image = plain_image or self.arrays.image(*image, correlation, self.activation)
                patches = self._filter_patches(stored, correlation, in_place, filter_)
            # Phases are a list of products, and a list has no batch, so then each group is a product too.
            listed = len(correlations) > 1
            for group in range(groups if listed else 1):
                tensors = []
                for position, (slot, view) in enumerate(self.tensors):
                    if position in partials:
                        matrix, step = partials[position][phase]
                    elif isinstance(view, Matrix):
                        matrix, step = view, 0
                    else:
                        matrix, step = (
                            _pixels_by_channels(slot, view, correlation.axes, columns),
                            columns * view.strides[1],
                        )
                    tensors.append(
                        _shifted(matrix, group * step) if listed else matrix._replace(stride_batch=step * (groups > 1))
                    )
                own = _one_group(patches, group) if listed else patches
                sizes = problem.batch * correlation.pixels, columns, correlation.depth, 1 if listed else groups
                products.append(Product(*sizes, own.image.start, own.other.matrix, tuple(tensors), patches=own))
        return products

    def _filter_patches(
        self, image: Image, correlation: Correlation, in_place: Lines | None, filter_: tuple[int, View]
    ) -> Patches:
        patches = Patches(image, correlation.mapped, correlation.strips, in_place or Lines(image.start, 0, 0, 0))
        patches = patches._replace(group_channels=correlation.line, group_rows=correlation.joined * correlation.filters)
        patches = patches._replace(correlation=correlation)
        if in_place:
            places = [prod(self.problem.filter[axis + 1 :]) for axis in range(len(correlation.axes))]
            steps = [axis.tap_step * place for axis, place in zip(correlation.axes, places, strict=True)]
            first = sum(axis.first_tap * place for axis, place in zip(correlation.axes, places, strict=True))
            return patches._replace(
                first_tap=first, tap_steps=steps, group_rows=self.problem.out_channels // self.problem.groups
            )
        packed = self.arrays.packed_filter(*filter_, correlation, transposed=isinstance(self.problem, ConvDgrad))
        taps = [axis.taps for axis in correlation.mapped]
        by_tap = packed._replace(stride_batch=correlation.strips * correlation.strip)
        lines = Lines(by_tap, correlation.groups * patches.group_rows, correlation.tap_channels, prod(taps))
        return patches._replace(other=lines, tap_steps=[prod(taps[axis + 1 :]) for axis in range(len(taps))])

    def _partial_results(self, phases: int, groups: int, columns: int) -> dict[int, list[tuple[Matrix, int]]]:
        """Reductions that span phases or groups get a result for each, and one more pass. Also the step by group."""
        partials, problem = {}, self.problem
        for position, output in enumerate(problem.tree.outputs, len(problem.tree.operands)):
            slot, view = self.tensors[position]
            if output.reduce and isinstance(view, View) and (phases > 1 or (output.over == "mn" and groups > 1)):
                step = columns if output.over == "m" else 1
                start = self.arrays.workspace.reserve(phases * groups * step, problem.compute_dtype)._replace(
                    stride_n=1
                )
                partials[position] = [(_shifted(start, phase * groups * step), step) for phase in range(phases)]
                lines = (
                    Lines(start, phases, groups * step, 1)
                    if output.over == "m"
                    else Lines(start, phases * groups, 1, 1)
                )
                self.arrays.after.append(
                    Reduction(output.reduce, lines, Matrix(slot, view.dtype, stride_n=view.strides[1]))
                )
            elif (
                output.over == "n" and isinstance(view, View) and _pixels_by_channels(slot, view, problem.axes, 1).folds
            ):
                raise InputError("the out of a reduction over channels must be contiguous")
        return partials

    def _weight_gradient(self, problem: ConvWgrad, x: tuple[int, View], dy: tuple[int, View]) -> Product:
        (correlation,), gemm = problem.correlations(), problem.gemm
        patches = self._no_patches(problem.dtype)
        if gemm.k:
            rows = self.arrays.pixel_lines(*dy)._replace(stride_batch=gemm.m * (gemm.batch > 1))
            image = self.arrays.image(*x, correlation, self.activation)
            patches = Patches(
                image, correlation.mapped, correlation.strips, Lines(rows, gemm.k, gemm.m, gemm.batch), correlation.line
            )
        tensors = []
        for position, (slot, view) in enumerate(self.tensors):
            if isinstance(view, Matrix):
                tensors.append(view)
            elif problem.writes_filter_in_place(correlation):
                tensors.append(
                    _filters_by_taps(slot, view, gemm.m)._replace(
                        stride_batch=gemm.m * view.strides[0] * (gemm.batch > 1)
                    )
                )
            else:
                tensors.append(
                    self.arrays.packed_filter(slot, view, correlation, unpack=position >= len(problem.tree.operands))
                )
        return Product(
            gemm.m,
            gemm.n,
            gemm.k,
            gemm.batch,
            patches.other.matrix,
            patches.image.start,
            tuple(tensors),
            patches=patches,
        )


def _one_group(patches: Patches, group: int) -> Patches:
    image, lines = patches.image, patches.other
    image = image._replace(start=_shifted(image.start, group * patches.group_channels))
    image = image._replace(extents=(image.extents[0] - group * patches.group_channels, *image.extents[1:]))
    rows = group * patches.group_rows
    lines = lines._replace(matrix=_shifted(lines.matrix, rows * lines.matrix.stride_m), outer=lines.outer - rows)
    return patches._replace(image=image, other=lines, group_channels=0, group_rows=0)
