"""A convolution that is a plain matrix product on its arrays as they lie."""

from collections.abc import Sequence

from autotune.problems import Conv, ConvDgrad, ConvWgrad, Gemm
from autotune.runtime.conv_tensors import Array, Placed, filters_by_taps, pixels_by_channels
from autotune.runtime.describe_epilogue import with_unit_axes_packed
from autotune.runtime.description import Arguments, Matrix, Product
from autotune.runtime.operands import View


def pointwise_product(problem: Conv, first: Array, second: Array, tensors: Sequence[Placed]) -> Product:
    gemm = problem.gemm

    def matrix(slot: int, view: View | Matrix, *, is_filter: bool = False) -> Matrix:
        if isinstance(view, Matrix):
            return view
        if is_filter:
            return filters_by_taps(slot, view, view.shape[0])
        return pixels_by_channels(slot, view, problem.axes, view.shape[1])

    def packed(factor: Matrix, rows: int, k_major: bool) -> Matrix:
        if k_major:
            return with_unit_axes_packed(factor, rows, gemm.k)
        return with_unit_axes_packed(factor.transposed, gemm.k, rows).transposed

    if isinstance(problem, ConvWgrad):
        a, b = matrix(*second).transposed, matrix(*first).transposed
    elif isinstance(problem, ConvDgrad):
        a, b = matrix(*second), matrix(*first, is_filter=True).transposed
    else:
        a, b = matrix(*first), matrix(*second, is_filter=True)
    a, b = packed(a, gemm.m, gemm.a_layout == "row"), packed(b, gemm.n, gemm.b_layout == "col")
    matrices = tuple(matrix(*each, is_filter=isinstance(problem, ConvWgrad)) for each in tensors)
    return Product(gemm.m, gemm.out_columns, gemm.k, 1, a, b, matrices)


def has_factors_of(gemm: Gemm, product: Product, arguments: Arguments) -> bool:
    """Whether both lie as `gemm`'s kernel takes them."""
    for name, factor, k_major, rows in (
        ("a", product.a, gemm.a_layout == "row", gemm.m),
        ("b", product.b, gemm.b_layout == "col", gemm.n),
    ):
        lines, length = (factor, gemm.k) if k_major else (factor.transposed, rows)
        readable = lines.tma_addressable(arguments.array(factor.slot, name).pointer, length)
        if factor.folds or not (readable or gemm.is_misaligned(name)):
            return False
    return True
