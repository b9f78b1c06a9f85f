"""Matches a call's operands and outputs with its epilogue tree."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from autotune.arithmetic import ceil_div
from autotune.dtypes import FACTOR_DTYPES, FP4_PAIR, compute_dtype, dtype_name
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


def factor_views(arguments: Arguments, names: Sequence[str] = "ab", scaled: bool = False) -> tuple[View, View]:
    a, b = (arguments.array(slot, name) for slot, name in zip(arguments.inputs, names, strict=False))
    if a.dtype != b.dtype or a.dtype not in (*FACTOR_DTYPES, *[FP4_PAIR] * scaled):
        first, second = (each.dtype.replace(FP4_PAIR, "uint8 or float4_e2m1fn_x2") for each in (a, b))
        raise InputError(
            f"{names[0]} is {first} and {names[1]} is {second}; "
            f"both must be the same one of {', '.join(FACTOR_DTYPES)}, or NVFP4 with block_scales"
        )
    return a, b


def type_fields(arguments: Arguments, options: Options, tree: Tree, factor_dtype: str) -> dict[str, Any]:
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
    views = [arguments.views[arguments.operands[name]] for name in names]
    return {
        "dtype": factor_dtype,
        "out_dtype": out_dtype,
        "epilogue": tree.text,
        "operand_dtypes": tuple(view.dtype if view else compute_dtype(factor_dtype) for view in views),
        "precision": options.precision,
        "deterministic": bool(options.deterministic),
    }


def axes_to_restore(shape: tuple[int, ...], extents: Extents, dropped: str) -> list[int]:
    """A product with a vector takes an [m, n] operand in the shape of its result, which lacks the `dropped` axes."""
    batch, m, n, _ = extents
    result = (*batch, *(size for axis, size in (("m", m), ("n", n)) if axis not in dropped))
    fits = len(shape) == len(result) and shape == result  # tuples compare items first, which would pin traced sizes
    return [len(batch) + "mn".index(axis) for axis in dropped] if fits else []


def axes_to_drop(output: Output, extents: Extents, dropped: str) -> list[int]:
    """Where an output has the axes that a product with a vector lacks."""
    kept = [axis for axis in "mn" if axis not in output.over]
    return [len(extents.batch) + kept.index(axis) for axis in dropped if axis in kept]


def axes_to_add(index: str, shape: Sequence[int], extents: Extents) -> list[int]:
    """Vectors may come flat or, as PyTorch's scales do, with an axis of 1 for the other index."""
    rank, has_all_axes = len(shape), len(shape) >= len(extents.batch) + 2
    if index == "m" and not (rank >= 2 and shape[-2:] == (extents.m, 1) and (extents.m > 1 or has_all_axes)):
        return [rank]
    if index == "gn" or (index == "n" and not has_all_axes):
        return [max(rank - 1, 0)]
    return [rank, rank] if index == "g" else []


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
    for axis in axes_to_add(operand.index, view.shape, extents):
        view = view.with_axis(axis)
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
    strided = misaligned = False
    for product in products:
        for position, (matrix, is_full) in enumerate(zip(product.tensors, tree.full_tensors, strict=True)):
            strided |= matrix.folds is not None or (is_full and position >= len(tree.operands) and matrix.stride_n != 1)
            if is_full:
                view = views[matrix.slot] if 0 <= matrix.slot < len(views) else None
                misaligned |= not _comes_in_units(matrix, view.pointer if view else 0, product.n)
    return "strided" if strided else "row", misaligned


def _comes_in_units(matrix: Matrix, pointer: int, columns: int) -> bool:
    """Whether its rows are aligned runs of 16 bytes. A TMA store is clipped only to whole ones."""
    rows, (*slower, (run, _)) = (matrix.folds[0], matrix.folds[1] or [(1, 0)]) if matrix.folds else ((), [(columns, 0)])
    steps = [run, *(stride for _, stride in (*rows, *slower))]
    return matrix.tma_addressable(pointer, run) and all(
        step * matrix.element_bytes % TMA_ALIGNMENT == 0 for step in steps
    )


def with_unit_axes_settled(product: Product, tree: Tree) -> Product:
    tensors = zip(product.tensors, tree.full_tensors, strict=True)
    return product._replace(
        tensors=tuple(with_unit_axes_packed(each, product.m, product.n) if full else each for each, full in tensors)
    )
