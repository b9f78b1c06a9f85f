"""The kernels' argument blocks, as kernels/params.cuh and kernels/passes declare them. Builds assert each offset."""

import ctypes
from ctypes import c_double, c_int32, c_int64, c_uint8, c_uint32, c_uint64
from functools import cache
from typing import Any, NamedTuple

from autotune.footprint import Footprint

MAX_ARGUMENT_BYTES = 32764
TENSOR_MAP_ALIGNMENT = 64
Pointer = c_uint64
TensorMap = c_uint8 * 128


def struct(name: str, *groups: tuple[str, Any], alignment: int = 1) -> Any:
    """A C struct from groups of (space-separated names, type), padded to a multiple of `alignment`."""
    fields = [(field, kind) for names, kind in groups for field in names.split()]
    bare = type(name, (ctypes.Structure,), {"_fields_": fields})
    if padding := -ctypes.sizeof(bare) % alignment:
        return type(name, (ctypes.Structure,), {"_fields_": [*fields, ("_padding", c_uint8 * padding)]})
    return bare


Tensor = struct("Tensor", ("pointer", Pointer), ("stride_m stride_n stride_batch", c_int64), ("value", c_double))
Fold = struct("Fold", ("strides", c_int64 * 4), ("extents multipliers shifts", c_uint32 * 3))
Schedule = struct(
    "Schedule",
    ("offsets counters partial_sums", Pointer),
    ("tiles_m tiles_n k_tiles batches along_n swizzle split_tiles split_units l2_prefetch", c_int32),
)
FillParams = struct("FillParams", ("words", Pointer), ("count value", c_uint64))
Repack = struct(
    "Repack",
    ("from to", Pointer),
    ("stride_inner stride_outer stride_batch", c_int64),
    ("inner outer pitch blocks batch_blocks", c_uint32),
)
RepackParams = struct("RepackParams", ("jobs", Repack * 2))
ReduceParams = struct(
    "ReduceParams", ("slots results", Pointer), ("stride stride_batch", c_int64), ("slot_count length width", c_uint32)
)


class ParamsShape(NamedTuple):
    """The array lengths in Params."""

    tensor_maps: int
    tensors: int
    folds: int
    products: int


def params_shape(footprint: Footprint) -> ParamsShape:
    problem, tree = footprint.problem, footprint.tree
    folds = 2 * len(tree.outputs) if problem.out_layout == "strided" else 1
    shape = ParamsShape(max(len(footprint.mapped_tensors), 1), len(tree.operands) + len(tree.outputs), folds, 1)
    if problem.ragged_axis != "list":
        return shape
    # A list's tensor maps travel as arguments, which needs no copy to the device. Long blocks launch more slowly.
    most = (MAX_ARGUMENT_BYTES - 2 * TENSOR_MAP_ALIGNMENT) // ctypes.sizeof(product_type(shape))
    return shape._replace(products=min(8, most) if getattr(problem, "groups", 0) <= 8 else most)


@cache
def product_type(shape: ParamsShape) -> Any:
    return struct(
        "Product",
        ("map_a map_b", TensorMap),
        ("tensor_maps", TensorMap * shape.tensor_maps),
        ("tensors", Tensor * shape.tensors),
        ("scales_a scales_b", Tensor),
        ("folds", Fold * shape.folds),
        ("m n k a_is_batched b_is_batched", c_int32),
        alignment=TENSOR_MAP_ALIGNMENT,
    )


@cache
def params_type(shape: ParamsShape) -> Any:
    products = product_type(shape) * shape.products
    return struct("Params", ("products", products), ("schedule", Schedule), alignment=TENSOR_MAP_ALIGNMENT)


def layout_assertions(*structs: Any) -> str:
    lines = []
    for kind in structs:
        checks = [f"sizeof({kind.__name__}) == {ctypes.sizeof(kind)}"]
        checks += [
            f"OFFSET_OF({kind.__name__}, {name}) == {getattr(kind, name).offset}"
            for name, _ in kind._fields_
            if name != "_padding"
        ]
        lines.append(f"static_assert({' && '.join(checks)});")
    return "\n".join(lines)
