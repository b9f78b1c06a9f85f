"""Describes a kernel's factors to its loader, and its outputs to TMA."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

from autotune.arithmetic import ceil_div
from autotune.builder import params
from autotune.config import Config
from autotune.errors import InputError
from autotune.footprint import LINE_CLASSES, UNIT_BYTES, Footprint, repacked_factors, strip_bytes
from autotune.problems import SCALE_BLOCK
from autotune.problems.correlation import STRIP_BYTES
from autotune.problems.halo import Halo
from autotune.runtime import driver
from autotune.runtime.description import Image, Lines, Matrix, Patches, Product, Unactivated
from autotune.runtime.launch import Launch
from autotune.runtime.passes import Passes


def set_map(
    launch: Launch, tensor_map: Any, lines: Lines, box: tuple[int, int], config: Config, element_type: str = ""
) -> None:
    """For boxes that fill `outer` lines of `inner` elements, strip by strip."""
    (inner, outer), size = box, lines.matrix.element_bytes
    strip = strip_bytes(inner * size)
    _encode_map(launch, tensor_map, lines, (strip // size, outer, 1), strip, config, element_type)


def _encode_map(
    launch: Launch,
    tensor_map: Any,
    lines: Lines,
    box: Sequence[int],
    swizzle: int,
    config: Config,
    element_type: str = "",
) -> None:
    matrix, size = lines.matrix, lines.matrix.element_bytes
    extents = lines.inner, lines.outer, max(lines.batches, 1) if matrix.stride_batch else 1
    strides = matrix.stride_m * size, (matrix.stride_batch or matrix.stride_m) * size
    element_type = element_type or f"UINT{8 * size}"
    handle = driver.encode_tiled_map(
        ctypes.addressof(tensor_map), element_type, extents, strides, box, swizzle, config.l2_promotion
    )
    launch.maps.append((handle, matrix.slot, matrix.offset))


def set_factors(launch: Launch, block: Any, product: Product, footprint: Footprint, passes: Passes) -> None:
    """`product` is already swapped, if the config swaps."""
    problem, config = footprint.problem, footprint.config
    size, tensor_maps = problem.element_bytes, (block.map_a, block.map_b)
    # wgmma and tcgen05 would truncate fp32 to tf32; TMA rounds it.
    element_type = "TFLOAT32" if footprint.by_descriptor and size == 4 else f"UINT{8 * size}"
    depth = config.tile[2] // (footprint.halo.taps if footprint.halo and not config.swap else 1)  # of one load
    boxes = []  # (inner, outer) of what one block loads
    for k_major, segment, sharers in zip(
        footprint.k_major, (footprint.segment_m, footprint.segment_n), footprint.sharers, strict=True
    ):
        boxes.append((depth, segment // sharers) if k_major else (segment, depth // sharers))

    def set_lines(side: int, lines: Lines) -> None:
        if config.realign and side == 0:
            _set_skewed_lines(launch, block, lines, footprint)
        elif footprint.multistage:
            _set_gathered_lines(launch, params.Lines.from_buffer(tensor_maps[side]), lines)
        else:
            set_map(launch, tensor_maps[side], lines, boxes[side], config, element_type)

    if product.patches and (side := footprint.patches_side) is not None:
        if footprint.gathers:
            _set_gathered_image(launch, params.Image.from_buffer(tensor_maps[side]), product.patches.image, footprint)
        elif halo := footprint.halo:
            _set_patches(
                launch, block.map_a, _as_rows(product.patches, halo), footprint.run_lines, config, element_type
            )
        else:
            _set_patches(launch, tensor_maps[side], product.patches, boxes[side][1], config, element_type)
        _set_geometry(block.geometry, product.patches)
        set_lines(1 - side, product.patches.other)
        if footprint.redoes_nan_sums:
            _set_real_terms(launch, block.real_terms, product.patches)
        return
    factors = _readable_factors(product, footprint, passes)
    block.a_is_batched, block.b_is_batched = (lines.matrix.stride_batch != 0 for lines in factors)
    for side, lines in enumerate(factors):
        if problem.ragged_axis == "k":  # the third axis steps along K too
            lines = lines._replace(
                matrix=lines.matrix._replace(stride_batch=lines.matrix.stride_m), batches=lines.outer
            )
        set_lines(side, lines)
    for side, (tensor, scales) in enumerate(zip((block.scales_a, block.scales_b), product.scales, strict=False)):
        if footprint.transposes_scales and side == config.swap:  # the activations'
            scales = _with_rows_contiguous(scales, (product.m, product.n)[side], product, passes)
        launch.set_tensor(tensor, scales)


def _with_rows_contiguous(scales: Matrix, rows: int, product: Product, passes: Passes) -> Matrix:
    if not (product.k and product.batch):  # nothing is read, but from an aligned address
        return passes.plan.workspace.reserve(4, scales.dtype)
    lines = Lines(scales.transposed, ceil_div(product.k, SCALE_BLOCK), rows, product.batch)
    return passes.repacked([lines])[0].transposed


def _readable_factors(product: Product, footprint: Footprint, passes: Passes) -> list[Lines]:
    if not (product.k and product.batch):  # only what lies outside the map is read, but it needs an address
        return [Lines(passes.plan.workspace.reserve(16, product.a.dtype)._replace(stride_m=16), 1, 1, 1)] * 2
    rows, factors = (product.m << footprint.gated_m, product.n << footprint.gated_n), []
    for matrix, count, k_major in zip((product.a, product.b), rows, footprint.k_major, strict=True):
        lines = (matrix, count, product.k) if k_major else (matrix.transposed, product.k, count)
        factors.append(Lines(*lines, product.batch))
    config = footprint.config
    repacked = list(footprint.oriented(*repacked_factors(footprint.problem, config)))
    repacked[0] |= config.realign and not _only_skewed(factors[0])
    sides = [side for side in (0, 1) if repacked[side]]
    for side, copy in zip(sides, passes.repacked([factors[side] for side in sides]), strict=True):
        factors[side] = factors[side]._replace(matrix=copy)
    return factors


def _only_skewed(lines: Lines) -> bool:
    """A misaligned factor may also have gaps in its lines, or batches that are skewed in different ways."""
    joined = lines.matrix._replace(offset=0, stride_m=LINE_CLASSES * lines.matrix.stride_m)
    has_coordinates = joined.pointer_skew is not None and joined.stride_m < 2**30
    return has_coordinates and joined.tma_addressable(0, LINE_CLASSES * lines.inner)


def _set_skewed_lines(launch: Launch, block: Any, lines: Lines, footprint: Footprint) -> None:
    """See kernels/loaders/skewed_tma.cuh. Neither map reaches past the factor's last line."""
    matrix, size = lines.matrix, lines.matrix.element_bytes
    lead_bytes = ((matrix.pointer_skew or 0) + matrix.offset) % UNIT_BYTES
    lead, pitch, (rows, longer) = lead_bytes // size, matrix.stride_m, divmod(lines.outer, LINE_CLASSES)
    block.skew = params.Skew(lead, pitch, longer)
    tile_m, _, tile_k = footprint.config.tile
    inner, outer = (tile_k, tile_m) if footprint.k_major[0] else (tile_m, tile_k)
    box = inner + UNIT_BYTES // size, outer // LINE_CLASSES, 1
    aligned = matrix._replace(offset=matrix.offset - lead_bytes, stride_m=LINE_CLASSES * pitch)
    all_classes = LINE_CLASSES, rows
    for tensor_map, (classes, count) in zip(
        (block.map_a, block.tensor_maps[-1]), (all_classes, (longer, rows + 1) if longer else all_classes), strict=True
    ):
        joined = Lines(aligned, count, lead + (classes - 1) * pitch + lines.inner, lines.batches)
        _encode_map(launch, tensor_map, joined, box, 0, footprint.config)


def loader_activation(image: Image, footprint: Footprint) -> Unactivated | None:
    """If this kernel applies it. It reads whole units of the scale and the bias, in one of two types."""
    own, problem = image.unactivated, footprint.problem
    if not (own and footprint.activates and own.activation[0].dtype in (problem.dtype, problem.compute_dtype)):
        return None
    return own if own.aligned else None


def _set_gathered_lines(launch: Launch, block: Any, lines: Lines) -> None:
    matrix, size = lines.matrix, lines.matrix.element_bytes
    launch.point(block, "start", matrix)
    block.stride, block.stride_batch = matrix.stride_m * size, matrix.stride_batch * size
    block.length, block.count = lines.inner, lines.outer


def _set_gathered_image(launch: Launch, block: Any, image: Image, footprint: Footprint) -> None:
    if own := loader_activation(image, footprint):
        image, block.affine_is_factor = own.image, own.activation[0].dtype == footprint.problem.dtype
        for field, vector in zip(("scale", "bias"), own.activation, strict=True):
            launch.point(block, field, vector)
    start, (channels, *extents), strides, _ = image
    units = [stride * start.element_bytes // UNIT_BYTES for stride in strides]
    reach = sum((extent - 1) * stride for extent, stride in zip(extents, units, strict=True))
    if reach + ceil_div(channels * start.element_bytes, UNIT_BYTES) > 2**32:
        raise InputError("a gathered image can span at most 64 GiB; split the batch")
    launch.point(block, "start", start)
    block.channels, block.sizes[: len(extents) - 1], block.strides[: len(units)] = channels, extents[:-1], units


def _as_rows(patches: Patches, halo: Halo) -> Patches:
    """With every line of a padded row as an output, at one tap."""
    image, row = patches.image, halo.row_axis(patches.axes[-1])
    if halo.windowed:  # its lines no longer overlap
        strip = STRIP_BYTES // image.start.element_bytes
        image = image._replace(extents=(strip, row.size, *image.extents[2:]), strides=(strip, *image.strides[1:]))
    return patches._replace(image=image, axes=[*patches.axes[:-1], row])


def _set_patches(
    launch: Launch, tensor_map: Any, patches: Patches, pixels: int, config: Config, element_type: str
) -> None:
    (start, extents, strides, _), axes = patches.image, patches.axes[::-1]
    handle = driver.encode_im2col_map(
        ctypes.addressof(tensor_map),
        element_type,
        extents,
        [stride * start.element_bytes for stride in strides],
        [(axis.lower, axis.upper, axis.stride) for axis in axes],
        (128 // start.element_bytes, pixels),
        config.l2_promotion,
    )
    launch.maps.append((handle, start.slot, start.offset))


def _set_geometry(geometry: Any, patches: Patches) -> None:
    for i, axis in enumerate(patches.axes[::-1]):
        geometry.outputs[i], geometry.taps[i] = params.divisor(axis.outputs), params.divisor(axis.taps)
        geometry.strides[i], geometry.dilations[i], geometry.lower[i] = axis.stride, axis.dilation, axis.lower
    for i, step in enumerate(patches.tap_steps[::-1]):
        geometry.tap_steps[i] = step
    geometry.strips = params.divisor(max(patches.strips, 1))
    geometry.strip_count, geometry.first_tap = (
        patches.strips * prod(axis.taps for axis in patches.axes),
        patches.first_tap,
    )
    geometry.group_channels, geometry.group_rows = patches.group_channels, patches.group_rows


def _set_real_terms(launch: Launch, terms: Any, patches: Patches) -> None:
    image, filter_, correlation = patches.image, patches.other.matrix, patches.correlation
    if not correlation:  # a sum with no terms
        return
    launch.point(terms, "image", image.start)
    launch.point(terms, "filter", filter_)
    terms.image_strides[: len(image.strides)] = image.strides
    terms.filter_stride, terms.tap_stride = filter_.stride_m, filter_.stride_batch
    for i, (axis, (folds, channels)) in enumerate(zip(correlation.axes[::-1], correlation.folding[::-1], strict=True)):
        terms.taps[i], terms.folds[i] = params.divisor(axis.taps), params.divisor(folds)
        terms.fold_channels[i], terms.image_sizes[i] = channels, image.extents[1 + i]
    terms.filters, terms.channels = params.divisor(correlation.filters), correlation.channels
    terms.tap_count = prod(axis.taps for axis in correlation.axes)
