"""Checks the arguments of matmul and grouped_matmul, and describes them as products."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.dtypes import FP4_PAIR, values_per_element
from autotune.errors import InputError
from autotune.fusion import parse
from autotune.fusion.tree import Output, Tree
from autotune.problems import Gemm, GroupedGemm
from autotune.runtime.describe_epilogue import (
    Extents,
    Strided,
    axes_to_drop,
    axes_to_restore,
    factor_views,
    operand_strides,
    out_class,
    output_strides,
    output_views,
    result_shape,
    type_fields,
    with_unit_axes_packed,
    with_unit_axes_settled,
)
from autotune.runtime.description import Arguments, Description, Matrix, Options, Product, merged
from autotune.runtime.operands import View

BLOCK_SCALES = ("a's block scales", "b's block scales")


def describe_matmul(arguments: Arguments, options: Options) -> Description:
    """The inputs are a and b, then perhaps their block scales. Shapes follow numpy.matmul."""
    a, b = factor_views(arguments, scaled=len(arguments.inputs) > 2)
    if not (a.shape and b.shape):
        raise InputError(f"a and b need at least one axis; their shapes are {a.shape} and {b.shape}")
    dropped = ("m" if len(a.shape) == 1 else "") + ("n" if len(b.shape) == 1 else "")
    a, b = a.with_axis(0) if "m" in dropped else a, b.with_axis(1) if "n" in dropped else b
    pairs = list(itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        raise InputError(f"the batch axes of a, {a.shape[:-2]}, and of b, {b.shape[:-2]}, do not broadcast")
    batch = tuple(right if left == 1 else left for left, right in pairs)
    call = _Call(arguments, options, a, b, Extents(batch, a.shape[-2], b.shape[-1]), arguments.inputs[2:], dropped)
    products = call.batched_products()
    first = products[0]
    sizes: dict[str, Any] = {"m": first.m, "n": b.shape[-1], "k": call.logical_k, "batch": first.batch}
    return Description(Gemm(**sizes, **call.fields(products)), products, call.results)


def describe_grouped(arguments: Arguments, options: Options) -> Description:
    """The inputs are a, b and the offsets, then perhaps the block scales."""
    a, b = factor_views(arguments, scaled=len(arguments.inputs) > 3)
    offsets = arguments.array(arguments.inputs[2], "offsets")
    if offsets.dtype != "int32" or len(offsets.shape) != 1 or (offsets.shape[0] > 1 and offsets.strides != (1,)):
        raise InputError(f"offsets must be a contiguous int32 vector, not {offsets.dtype} of shape {offsets.shape}")
    groups, ragged = offsets.shape[0], {(2, 3): "m", (2, 2): "k"}.get((len(a.shape), len(b.shape)))
    if ragged is None:
        raise InputError(
            f"with offsets, a is [m, k] and b is [groups, k, n] or [k, n]; they are {a.shape} and {b.shape}"
        )
    if ragged == "m" and b.shape[0] != groups:
        raise InputError(f"b has {b.shape[0]} groups, but there are {groups} offsets")
    m, n = a.shape[0], b.shape[-1]
    extents = Extents((), m, n, groups) if ragged == "m" else Extents((groups,), m, n)
    call = _Call(arguments, options, a, b, extents, arguments.inputs[3:])
    products = [call.product(m, groups, [each.strides[0] for each in call.arrays])]
    problem = GroupedGemm(m=m, n=n, k=call.logical_k, groups=groups, ragged=ragged, **call.fields(products))
    return Description(problem, products, call.results, offsets=arguments.inputs[2])


def describe_list(arguments: Arguments, options: Options) -> Description:
    """The inputs are each problem's a and b in turn. An operand's slot is the first of one for each problem."""
    groups, tree = len(arguments.inputs) // 2, parse(options.epilogue)
    outputs, calls, products, results = len(tree.outputs), [], [], list[View]()
    if arguments.outs and len(arguments.outs) != groups * outputs:
        raise InputError(f"out must hold {groups * outputs} arrays, not {len(arguments.outs)}")
    for group in range(groups):
        own = Arguments(
            [*arguments.views, *results],
            arguments.inputs[2 * group : 2 * group + 2],
            {name: slot + group for name, slot in arguments.operands.items()},
            arguments.outs[group * outputs : (group + 1) * outputs],
        )
        a, b = factor_views(own)
        if (len(a.shape), len(b.shape)) != (2, 2):
            raise InputError(f"problem {group} must be two matrices, not shapes {a.shape} and {b.shape}")
        calls.append(call := _Call(own, options, a, b, Extents((), a.shape[0], b.shape[1]), ()))
        if call.types != calls[0].types:
            raise InputError(f"problem {group} has other element types than problem 0")
        products.append(call.product(a.shape[0], 1, ()))
        results += call.results
    m, n, k = sum(each.m for each in products), max(each.n for each in products), max(each.k for each in products)
    fields = calls[-1].fields(products)
    return Description(
        GroupedGemm(m=m, n=n << tree.gated, k=k, groups=groups, ragged="list", **fields), products, results
    )


def _scaling(dtype: str, scale_dtype: str) -> str:
    return "nvfp4" if dtype == FP4_PAIR else "mxfp8" if scale_dtype == "e8m0" else "block"


class _Call:
    """Every array of one call with strides over the same axes: a, b, their scales, the operands, the outputs."""

    def __init__(
        self,
        arguments: Arguments,
        options: Options,
        a: View,
        b: View,
        extents: Extents,
        scales: Sequence[int],
        dropped: str = "",
    ) -> None:
        if a.shape[-1] != b.shape[-2]:
            raise InputError(
                f"cannot multiply {a.shape} by {b.shape}: a has k = {a.shape[-1]} and b has k = {b.shape[-2]}"
            )
        self.arguments, self.k, self.scale_count = arguments, a.shape[-1], len(scales)
        self.tree: Tree = parse(options.epilogue)
        self.types: dict[str, Any] = type_fields(arguments, options, self.tree, a.dtype)
        self.types["scaling"] = (
            _scaling(a.dtype, arguments.array(scales[0], BLOCK_SCALES[0]).dtype) if scales else "none"
        )
        self.logical_k = self.k * values_per_element(a.dtype)
        typed = self._typed(extents)
        self.extents = extents._replace(n=typed.out_columns)
        self.arrays = [*self._factor_strides(a, b, scales, extents, typed), *self._operand_strides(dropped)]
        allocated = [
            View.packed(self._result_shape(output, dropped), typed.output_dtype(output), a.device)
            for output in self.tree.outputs
        ]
        self.results = [] if arguments.outs else allocated
        self.arrays += self._output_strides(typed, allocated, dropped)

    def _typed(self, extents: Extents) -> Gemm:
        """The problem before its layouts are known, for its checks and its derived types."""
        fields: dict[str, Any] = {"m": extents.m, "n": extents.n, "k": self.logical_k, **self.types}
        has_groups = extents.groups is not None or extents.batch
        if has_groups and any("g" in operand.index for operand in self.tree.operands):
            return GroupedGemm(**fields, groups=1)
        return Gemm(**fields)

    def _factor_strides(
        self, a: View, b: View, scale_slots: Sequence[int], extents: Extents, typed: Gemm
    ) -> list[Strided]:
        batch, m, n, groups = extents
        dtype, k_blocks, n_blocks = typed.scales
        batch = batch if groups is None else (groups,)
        named = [("a", a, (m, self.k)), ("b", b, (self.k, n))]
        for slot, name, shape in zip(scale_slots, BLOCK_SCALES, ((m, k_blocks), (k_blocks, n_blocks)), strict=False):
            view = self.arguments.array(slot, name)
            if view.dtype != dtype or view.shape[-2:] != shape:
                raise InputError(f"{name} must be {dtype} of shape {shape}, not {view.dtype} of shape {view.shape}")
            named.append((name, view, shape))
        arrays = []
        for position, (slot, (name, view, shape)) in enumerate(
            zip([*self.arguments.inputs[:2], *scale_slots], named, strict=True)
        ):
            *outer, first, second = view.broadcast_strides((*batch, *shape), name)
            arrays.append(
                Strided(slot, view.dtype, [*outer, second, first] if position % 2 else [*outer, first, second])
            )
        return arrays

    def _operand_strides(self, dropped: str) -> Iterator[Strided]:
        for operand in self.tree.operands:
            given = self.arguments.views[slot := self.arguments.operands[operand.name]]
            if given and operand.index == "mn":
                for axis in axes_to_restore(given.shape, self.extents, dropped):
                    given = given.with_axis(axis)
            yield operand_strides(operand, slot, given, self.extents)

    def _result_shape(self, output: Output, dropped: str) -> list[int]:
        missing = axes_to_drop(output, self.extents, dropped)
        return [size for axis, size in enumerate(result_shape(output, self.extents)) if axis not in missing]

    def _output_strides(self, typed: Gemm, allocated: Sequence[View], dropped: str) -> Iterator[Strided]:
        given = output_views(self.arguments, typed, allocated)
        for output, wanted, (slot, view) in zip(self.tree.outputs, allocated, given, strict=True):
            for axis in axes_to_drop(output, self.extents, dropped) if view.shape == wanted.shape else ():
                view = view.with_axis(axis)
            yield output_strides(output, slot, view, self.extents)

    def batched_products(self) -> list[Product]:
        """The longest batch axis goes to the kernel, and each index of the others is a launch."""
        batch, m, _, _ = self.extents
        axes = merged([(size, [each.strides[i] for each in self.arrays]) for i, size in enumerate(batch)])
        if axes and (row_strides := self._row_strides_if_batch_joins(*axes[-1])):
            m *= axes.pop()[0]
            self.arrays = [
                each._replace(strides=[stride, each.strides[-1]])
                for each, stride in zip(self.arrays, row_strides, strict=True)
            ]
        *others, (longest, strides) = sorted(axes, key=lambda axis: axis[0] or 2**63) or [(1, [0] * len(self.arrays))]
        products = []
        for index in itertools.product(*(range(size if longest else 1) for size, _ in others)):
            offsets = [
                sum(i * axis[1][each] for i, axis in zip(index, others, strict=True))
                for each in range(len(self.arrays))
            ]
            products.append(self.product(m, longest, strides, offsets))
        return products

    def _row_strides_if_batch_joins(self, size: int, batch_strides: Sequence[int]) -> list[int] | None:
        """Activations of shape [batch, rows, k] times one weight are one tall product, if their rows lie evenly."""
        if any("m" in output.over for output in self.tree.outputs) or any(each.folds for each in self.arrays):
            return None
        m, strides = self.extents.m, []
        for position, (each, batch_stride) in enumerate(zip(self.arrays, batch_strides, strict=True)):
            of_b = position % 2 and position < 2 + self.scale_count
            strides.append(batch_stride if m == 1 and not of_b else each.strides[-2])
            if batch_stride != (0 if of_b else m * strides[-1]):
                return None
        return strides

    def product(self, m: int, batch: int, batch_strides: Sequence[int], offsets: Sequence[int] = ()) -> Product:
        matrices = []
        for i, (slot, dtype, (*_, stride_m, stride_n), folds) in enumerate(self.arrays):
            matrix = Matrix(slot, dtype, stride_m, stride_n, batch_strides[i] if batch > 1 else 0, folds=folds)
            offset = offsets[i] if offsets else 0
            matrices.append(matrix._replace(offset=offset * matrix.element_bytes) if offset else matrix)
        (a, b), scales, tensors = matrices[:2], matrices[2 : 2 + self.scale_count], matrices[2 + self.scale_count :]
        n = self.extents.n
        a, b = with_unit_axes_packed(a, m, self.k), with_unit_axes_packed(b, n << self.tree.gated, self.k)
        product = Product(m, n, self.k, batch, a, b, tuple(tensors), tuple(scales))
        return with_unit_axes_settled(self.arguments.with_skews(product), self.tree)

    def fields(self, products: Sequence[Product]) -> dict[str, Any]:
        views, first = self.arguments.views, products[0]
        out_layout, odd_out = out_class(self.tree, products, views)
        misaligned, k_major = {"out"} if odd_out else set(), {}
        for name in "ab":
            factor: Matrix = getattr(first, name)
            k_major[name] = factor.stride_n == 1 or (
                factor.stride_m != 1 and abs(factor.stride_n) <= abs(factor.stride_m)
            )
            for product in products:
                factor, rows = getattr(product, name), product.m if name == "a" else product.n << self.tree.gated
                pointer = self.arguments.array(factor.slot, name).pointer
                if not (factor if k_major[name] else factor.transposed).tma_addressable(
                    pointer, product.k if k_major[name] else rows
                ):
                    misaligned.add(name)
        return self.types | {
            "a_layout": "row" if k_major["a"] else "col",
            "b_layout": "col" if k_major["b"] else "row",
            "out_layout": out_layout,
            "misaligned": "+".join(misaligned) or "none",
        }
