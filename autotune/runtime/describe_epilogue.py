"""Matches a call's operands and outputs with its epilogue tree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.arithmetic import ceil_div
from autotune.dtypes import dtype_name
from autotune.errors import InputError
from autotune.fusion.tree import Operand, Output, Tree
from autotune.problems import TMA_ALIGNMENT, Problem
from autotune.runtime.description import HOST_NUMBER, Arguments, Axes, Matrix, Options, Product, folded_axes
from autotune.runtime.operands import View


class Strided(NamedTuple):
    """An array with a stride for each batch axis, then for m and n."""

    slot: int
    dtype: str
    strides: Sequence[int]
    folds: tuple[Axes, Axes] | None = None


class Extents(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    groups: int | None = None  # with ragged rows, where the outputs have no axis for them


def type_fields(arguments: Arguments, options: Options, tree: Tree, factor_dtype: str) -> dict[str, object]:
    """The fields of a problem that do not depend on shapes."""
    names = [operand.name for operand in tree.operands]
    if missing := [name for name in names if name not in arguments.operands]:
        raise InputError(f"the epilogue uses {missing[0]}; pass it as {missing[0]}=...")
    if unused := [name for name in arguments.operands if name not in names]:
        raise InputError(f"{unused[0]} is neither an argument of this call nor an operand of its epilogue")
    if arguments.outs and len(arguments.outs) != len(tree.outputs):
        raise InputError(f"the epilogue has {len(tree.outputs)} outputs, but out has {len(arguments.outs)}")
    out_dtype = "" if options.out_dtype is None else dtype_name(options.out_dtype)
    for output, slot in zip(tree.outputs, arguments.outs, strict=False):
        if not (out_dtype or output.dtype or output.reduce):
            out_dtype = arguments.array(slot, "out").dtype
    number_dtype = "fp64" if factor_dtype == "fp64" else "fp32"
    views = [arguments.views[arguments.operands[name]] for name in names]
    return {
        "dtype": factor_dtype,
        "out_dtype": out_dtype,
        "epilogue": tree.text,
        "operand_dtypes": tuple(view.dtype if view else number_dtype for view in views),
        "precision": options.precision,
        "deterministic": bool(options.deterministic),
    }


def operand_strides(operand: Operand, slot: int, view: View | None, extents: Extents) -> Strided:
    batch, m, n, groups = extents
    name, axes = f"{operand.name}[{', '.join(operand.index)}]".removesuffix("[]"), len(batch) + (groups is not None)
    if view is None:
        if operand.index:
            raise InputError(f"{name} must be an array; write it without an index to pass a number")
        return Strided(slot, HOST_NUMBER, [0] * (axes + 2))
    if not operand.index:
        if any(size != 1 for size in view.shape):
            raise InputError(f"{name} has no index, so it is one number, but its shape is {view.shape}")
        return Strided(slot, view.dtype, [0] * (axes + 2))
    # Vectors may come flat or, as PyTorch's scales do, with an axis of 1 for the other index.
    rank, full_rank = len(view.shape), len(batch) + 2
    if operand.index == "m" and not (rank >= 2 and view.shape[-2:] == (m, 1) and (m > 1 or rank >= full_rank)):
        view = view.with_axis(rank)
    elif operand.index == "gn" or (operand.index == "n" and rank < full_rank):
        view = view.with_axis(max(rank - 1, 0))
    elif operand.index == "g":
        view = view.with_axis(rank).with_axis(rank)
    by_group = groups is not None and "g" in operand.index
    shape = (
        *((groups or 0,) if by_group else batch),
        m if "m" in operand.index else 1,
        n if "n" in operand.index else 1,
    )
    try:
        strides = view.broadcast_strides(shape, name)
    except InputError:
        wanted = [{"m": m, "n": n, "g": (*batch, groups)[0]}[axis] for axis in operand.index]
        raise InputError(f"{name} must have shape {tuple(wanted)}, or broadcast to it") from None
    return Strided(slot, view.dtype, [0] * (axes + 2 - len(strides)) + strides)


def result_shape(output: Output, extents: Extents) -> tuple[int, ...]:
    sizes = {"m": extents.m, "n": ceil_div(extents.n, output.block)}
    return (*extents.batch, *(size for axis, size in sizes.items() if axis not in output.over))


def output_strides(output: Output, slot: int, view: View, extents: Extents) -> Strided:
    shape, batch_rank = result_shape(output, extents), len(extents.batch)
    batch_strides = [*view.strides[:batch_rank], *([0] * (extents.groups is not None))]
    if view.overlaps_itself:
        raise InputError(f"out has strides {view.strides}, with which its elements overlap")
    if view.shape == shape:
        rest = iter(view.strides[batch_rank:])
        return Strided(slot, view.dtype, [*batch_strides, *(0 if axis in output.over else next(rest) for axis in "mn")])
    folds = folded_axes(view.shape[batch_rank:], view.strides[batch_rank:], extents.m, extents.n)
    if not (output.is_matrix and folds and view.shape[:batch_rank] == extents.batch):
        raise InputError(f"out has shape {view.shape}, but the result has shape {shape}")
    strides = [*batch_strides, *(axes[-1][1] if axes else 0 for axes in folds)]
    return Strided(slot, view.dtype, strides, folds if max(map(len, folds)) > 1 else None)


def output_views(arguments: Arguments, problem: Problem, allocated: Sequence[View]) -> Iterator[tuple[int, View]]:
    """(slot, view) for each output: the caller's, checked for its type, or else the one to be allocated."""
    for number, output in enumerate(problem.tree.outputs):
        if not arguments.outs:
            yield len(arguments.views) + number, allocated[number]
        elif (view := arguments.array(arguments.outs[number], "out")).dtype == problem.output_dtype(output):
            yield arguments.outs[number], view
        else:
            raise InputError(f"out is {view.dtype}, but the result is {problem.output_dtype(output)}")


def with_unit_axes_packed(matrix: Matrix, rows: int, columns: int) -> Matrix:
    """The stride of an axis of length 1 means nothing, so give it the one of a packed array."""
    stride_n = 1 if columns == 1 else matrix.stride_n
    return matrix._replace(stride_m=columns if rows == 1 else matrix.stride_m, stride_n=stride_n)


def out_class(tree: Tree, products: Sequence[Product], views: Sequence[View | None]) -> tuple[str, bool]:
    """The problem's out_layout, and whether "out" is misaligned."""
    kinds = [*(operand.index == "mn" for operand in tree.operands), *(output.is_matrix for output in tree.outputs)]
    strided = misaligned = False
    for product in products:
        for position, matrix in enumerate(product.tensors):
            if kinds[position]:
                view = views[matrix.slot] if matrix.slot < len(views) else None
                strided |= position >= len(tree.operands) and (matrix.folds is not None or matrix.stride_n != 1)
                # A TMA store is clipped only to whole 16-byte units.
                whole_units = product.n * matrix.element_bytes % TMA_ALIGNMENT == 0
                misaligned |= not (whole_units and matrix.tma_addressable(view.pointer if view else 0, product.n))
    return "strided" if strided else "row", misaligned or strided
