"""Checks the arguments of a convolution, and chooses the products that compute it."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from autotune.errors import InputError
from autotune.fusion import parse
from autotune.problems import TMA_ALIGNMENT, Conv, ConvDgrad, ConvWgrad
from autotune.problems.conv import LAYOUTS
from autotune.runtime.conv_arrays import ConvArrays, filter_lines
from autotune.runtime.conv_pointwise import has_factors_of, pointwise_product
from autotune.runtime.conv_products import phase_products, weight_gradient_product
from autotune.runtime.conv_tensors import Placed, allocated_view, over_result_axes, placed_operand
from autotune.runtime.describe_epilogue import (
    factor_views,
    out_class,
    output_views,
    type_fields,
    with_unit_axes_settled,
)
from autotune.runtime.description import Arguments, Description, Matrix, Options, Product
from autotune.runtime.operands import View

NAMES = {Conv: ("x", "w"), ConvDgrad: ("w", "dy"), ConvWgrad: ("x", "dy")}
ACTIVATION = ("input_scale", "input_bias")


def describe_conv(arguments: Arguments, options: Options, kind: type[Conv], shape: Any, *geometry: Any) -> Description:
    """The inputs are the direction's two arrays, then perhaps x's scale and bias. `shape` is that of the third."""
    first, second = factor_views(arguments, NAMES[kind])
    problem = _problem(arguments, options, kind, first, second, shape, geometry)
    image = second if kind is ConvDgrad else first
    allocated = [allocated_view(problem, output, image) for output in problem.tree.outputs]
    tensors = [placed_operand(problem, arguments, position) for position in range(len(problem.tree.operands))]
    for output, wanted, (slot, view) in zip(
        problem.tree.outputs, allocated, output_views(arguments, problem, allocated), strict=True
    ):
        if view.shape != wanted.shape:
            raise InputError(f"out has shape {view.shape}, but the result has shape {wanted.shape}")
        tensors.append((slot, over_result_axes(view, output, len(problem.size))))
    filter_ = first if kind is ConvDgrad else second
    # A filter whose channels do not fill whole units is copied in any layout, and keeps the key of a packed one.
    odd_channels = filter_.shape[1] * filter_.element_bytes % TMA_ALIGNMENT and filter_.strides[1] == 1
    if kind is not ConvWgrad and not (odd_channels or filter_lines(0, filter_)):
        problem = replace(problem, filter_layout=LAYOUTS[1])
    # A result that is not as the channels-last kernel needs it goes to the one that takes any strides.
    given, affine = arguments.problem, [arguments.views[slot] for slot in arguments.inputs[2:]]
    for laid_out in [given] if isinstance(given, Conv) else [replace(problem, layout=each) for each in LAYOUTS]:
        arrays = ConvArrays(all(view and view.pointer % TMA_ALIGNMENT == 0 for view in affine))
        products = _products(laid_out, arrays, arguments, (first, second), tensors)
        if _suit_their_kernel(laid_out, products, arguments):
            break
    results = [] if arguments.outs else allocated
    return Description(laid_out, products, results, None, arrays.workspace.size, arrays.before, arrays.after)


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


def _activation(problem: Conv, arguments: Arguments) -> list[Matrix]:
    """x's scale and bias, if it has them."""
    vectors = []
    for slot, name in zip(arguments.inputs[2:], ACTIVATION, strict=False):
        view, channels = arguments.array(slot, name), problem.in_channels
        if view.shape != (channels,) or (channels > 1 and view.strides != (1,)):
            raise InputError(f"{name} must be a contiguous vector of {channels}, not of shape {view.shape}")
        vectors.append(Matrix(slot, view.dtype))
    if len({each.dtype for each in vectors}) > 1:
        raise InputError("input_scale and input_bias must have the same type")
    return vectors


def _products(
    problem: Conv, arrays: ConvArrays, arguments: Arguments, factors: tuple[View, View], tensors: Sequence[Placed]
) -> list[Product]:
    (first, second), activation = zip(arguments.inputs, factors, strict=False), _activation(problem, arguments)
    if problem.is_pointwise:
        products = [arguments.with_skews(pointwise_product(problem, first, second, tensors))]
    elif isinstance(problem, ConvWgrad):
        products = [weight_gradient_product(problem, arrays, first, second, activation, tensors)]
    else:
        image, filter_ = (second, first) if isinstance(problem, ConvDgrad) else (first, second)
        products = phase_products(problem, arrays, image, filter_, activation, tensors)
    return [with_unit_axes_settled(product, problem.tree) for product in products]


def _suit_their_kernel(problem: Conv, products: Sequence[Product], arguments: Arguments) -> bool:
    gemm, (layout, misaligned) = problem.gemm, out_class(problem.tree, products, arguments.views)
    if problem.is_pointwise and not has_factors_of(gemm, products[0], arguments):
        return False
    return gemm.out_layout in (layout, "strided") and misaligned <= gemm.is_misaligned("out")
