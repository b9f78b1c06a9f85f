"""The kernels' argument blocks, as kernels/params.cuh and kernels/passes declare them. Builds assert each offset."""

import ctypes
from ctypes import c_double, c_int32, c_int64, c_uint8, c_uint32, c_uint64
from functools import cache
from typing import Any, NamedTuple

from autotune.arithmetic import ceil_div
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
Divisor = struct("Divisor", ("value multiplier shift", c_uint32))
Fold = struct("Fold", ("strides", c_int64 * 4), ("extents", Divisor * 3))
Geometry = struct(
    "Geometry",
    ("outputs taps", Divisor * 3),
    ("strips", Divisor),
    ("strides dilations lower", c_int32 * 3),
    ("strip_count first_tap", c_int32),
    ("tap_steps", c_int32 * 3),
    ("group_channels group_rows", c_int32),
)
RealTerms = struct(
    "RealTerms",
    ("image filter", Pointer),
    ("image_strides", c_int64 * 4),
    ("filter_stride tap_stride", c_int64),
    ("taps folds", Divisor * 3),
    ("fold_channels image_sizes", c_int32 * 3),
    ("filters", Divisor),
    ("channels tap_count", c_int32),
)
Lines = struct("Lines", ("start", Pointer), ("stride stride_batch", c_int64), ("length count", c_uint32))
Image = struct(
    "Image",
    ("start scale bias", Pointer),
    ("strides", c_uint32 * 4),
    ("sizes", c_uint32 * 3),
    ("channels", c_uint32),
    ("affine_is_factor", c_int32),
)
Skew = struct("Skew", ("lead pitch longer_classes", c_int32))
Schedule = struct(
    "Schedule",
    ("offsets counters partial_sums", Pointer),
    ("tiles_m tiles_n k_tiles batches along_n along_batch swizzle split_tiles split_units", c_int32),
    ("l2_prefetch prefetches_a", c_int32),
)
FillParams = struct("FillParams", ("words", Pointer), ("count value", c_uint64))
Repack = struct(
    "Repack",
    ("from to", Pointer),
    ("stride_inner stride_outer stride_batch", c_int64),
    ("inner outer pitch blocks batch_blocks", c_uint32),
)
RepackParams = struct("RepackParams", ("jobs", Repack * 2))
WidenParams = struct(
    "WidenParams",
    ("values scales to", Pointer),
    ("strides scale_strides", c_int64 * 3),
    ("row_pieces rows", Divisor),
    ("length pieces", c_uint32),
)
ReduceParams = struct(
    "ReduceParams",
    ("slots results offsets", Pointer),
    ("stride stride_batch", c_int64),
    ("slot_count length groups width", c_uint32),
)
Digit = struct("Digit", ("stride packed_stride", c_int64), ("extent", Divisor), ("weight", c_int32))
RearrangeParams = struct(
    "RearrangeParams",
    ("array packed scale bias", Pointer),
    ("digits", Digit * 12),
    ("origins", c_int32 * 4),
    ("limits", c_uint32 * 4),
    ("pieces", c_uint32),
)


def divisor(value: int) -> Any:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, ceil_div(1 << shift, value), shift)


class ParamsShape(NamedTuple):
    """The array lengths in Params, and whether a Product has real_terms."""

    tensor_maps: int
    tensors: int
    folds: int
    products: int
    real_terms: bool

    @property
    def lengths(self) -> dict[str, int]:
        """By the kernel's names for them."""
        return {name.upper(): value for name, value in self._asdict().items() if not isinstance(value, bool)}


def params_shape(footprint: Footprint) -> ParamsShape:
    problem, tree = footprint.problem, footprint.tree
    tensors = len(tree.operands) + len(tree.outputs)
    folds = 2 * tensors if problem.out_layout == "strided" else 1
    maps = max(len(footprint.mapped_tensors) + footprint.config.realign, 1)
    shape = ParamsShape(maps, tensors, folds, 1, footprint.redoes_nan_sums)
    if problem.ragged_axis != "list":
        return shape
    # A list's tensor maps travel as arguments, which needs no copy to the device. Long blocks launch more slowly.
    most = (MAX_ARGUMENT_BYTES - 2 * TENSOR_MAP_ALIGNMENT) // ctypes.sizeof(product_type(shape))
    return shape._replace(products=min(4 if problem.listed <= 4 else 8 if problem.listed <= 8 else most, most))


@cache
def product_type(shape: ParamsShape) -> Any:
    return struct(
        "Product",
        ("map_a map_b", TensorMap),
        ("tensor_maps", TensorMap * shape.tensor_maps),
        ("tensors", Tensor * shape.tensors),
        ("scales_a scales_b", Tensor),
        ("folds", Fold * shape.folds),
        ("geometry", Geometry),
        ("skew", Skew),
        *[("real_terms", RealTerms)] * shape.real_terms,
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
