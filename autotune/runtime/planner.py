"""A description and a config -> the launches that compute it."""

import math
from collections.abc import Sequence
from typing import Any

from autotune.arithmetic import ceil_div
from autotune.builder import compiler, params
from autotune.builder.fusion_source import reduced_axes
from autotune.builder.product_source import build_product
from autotune.config import Config
from autotune.footprint import BAND, UNIT_BYTES, WARPGROUP, Footprint, repacked_factors
from autotune.fusion.tree import Output
from autotune.runtime import driver
from autotune.runtime.description import (
    MAX_FOLDED_AXES,
    Axes,
    Description,
    Lines,
    Matrix,
    Product,
    Reduction,
    Workspace,
)
from autotune.runtime.factor_maps import loader_activation, set_factors, set_map
from autotune.runtime.launch import Launch, Plan
from autotune.runtime.passes import Passes
from autotune.tiling import SUM_LEVELS, Split, split_of, tile_counts, used_wave

WARP_ROWS = 16
MAX_GRID = 2**31 - 1
PARTS_PER_ADDER, MAX_ADDERS = 8, 8  # a thread has this many loads in flight; a block this many warpgroups


def plan_for(
    description: Description,
    config: Config,
    gpu: driver.Gpu,
    reserved_sms: int = 0,
    binary: compiler.Binary | None = None,
) -> Plan:
    problem = description.problem
    binary = binary or build_product(problem, config, gpu.device.arch)
    with gpu.current():
        planner = _Planner(description, config, gpu, reserved_sms, binary)
        capacity = planner.shape.products
        images = [product.patches.image for product in description.products if product.patches]
        spared = [own.spared for image in images if (own := loader_activation(image, planner.footprint))]
        for step in description.before:
            if step not in spared:
                planner.passes.run(step)
        for first in range(0, len(description.products), capacity):
            planner.add(description.products[first : first + capacity])
        for step in description.after:
            planner.passes.run(step)
    return planner.plan


class _Planner:
    def __init__(
        self, description: Description, config: Config, gpu: driver.Gpu, reserved_sms: int, binary: compiler.Binary
    ) -> None:
        self.footprint = footprint = Footprint(description.problem, config)
        self.description, self.problem, self.config = description, footprint.problem, config
        self.offsets = None if description.offsets is None else Matrix(description.offsets, "int32")
        self.shape = params.params_shape(footprint)
        self.plan = Plan(gpu, Workspace(description.workspace_bytes))
        self.passes = Passes(self.plan, config.dependent_launch)
        self.binary, self.function = binary, gpu.function(binary, "product", footprint.shared_bytes)
        self.wave = gpu.resident_clusters(
            self.function, footprint.threads, footprint.shared_bytes, footprint.cluster_size
        )
        if reserved_sms:  # blocks spread over the SMs before they share one
            self.wave = min(self.wave, (gpu.device.sms - reserved_sms) // footprint.cluster_size)
        elif footprint.cancels_clusters:  # a cluster for each tile
            self.wave = MAX_GRID // footprint.cluster_size
        self.wave = max(self.wave, 1)

    def add(self, products: Sequence[Product]) -> None:
        """One launch of the product kernel, with its passes."""
        products = [self._as_summed(product) for product in products]
        launch, reductions = Launch(params.params_type(self.shape)), []
        for block, product in zip(launch.params.products, products, strict=False):
            product = _swapped(product) if self.config.swap else product
            tensors = list(product.tensors)
            for position, output in enumerate(self.problem.tree.outputs, len(self.problem.tree.operands)):
                if output.reduce:
                    tensors[position], slots, results = self._reduction(output, product, tensors[position])
                    # With no columns there is no tile to clear the rows after the last group.
                    clears = self.problem.ragged_axis == "m" and output.over == "n" and not slots.outer
                    reductions.append(
                        Reduction(output.reduce, slots, results, self.offsets if clears else None, product.batch)
                    )
            block.m, block.n, block.k = product.m, product.n, product.k
            if product.m and product.n:
                set_factors(launch, block, product, self.footprint, self.passes)
                self._set_tensors(launch, block, product, tensors)
        if clusters := self._set_schedule(launch, products):
            footprint, size = self.footprint, self.footprint.cluster_size
            launch.function = self.function
            launch.config = driver.launch_config(
                clusters * size, footprint.threads, footprint.shared_bytes, size, self.config.dependent_launch
            )
            self.plan.launches.append(launch)
            if self.config.sum_pass and launch.params.schedule.split_units:
                self._add_parts(launch)
        for reduction in reductions:
            self.passes.run(reduction)

    def _add_parts(self, product: Launch) -> None:
        """The second kernel of the product's cubin, on the same arguments."""
        launch, schedule, footprint = Launch(type(product.params)), product.params.schedule, self.footprint
        launch.block[:], launch.pointers = product.block, product.pointers
        adders = min(ceil_div(schedule.split_units, schedule.split_tiles * PARTS_PER_ADDER), MAX_ADDERS)
        piece_bytes = WARPGROUP * UNIT_BYTES
        blocks = schedule.split_tiles * footprint.multicast * footprint.partial_sum_bytes // piece_bytes
        launch.function = self.plan.gpu.function(self.binary, "add_parts", MAX_ADDERS * piece_bytes)
        launch.config = driver.launch_config(
            blocks, adders * WARPGROUP, adders * piece_bytes, 1, self.config.dependent_launch
        )
        self.plan.launches.append(launch)

    def _as_summed(self, product: Product) -> Product:
        """With MXFP8's or NVFP4's scales applied by a pass, or else aligned for the kernel that applies them."""
        given = self.description.problem.gemm
        if not (scaling := given.micro_scaling):
            return product
        rows, k = (product.m, product.n << given.tree.gated), product.k * given.values_per_element
        if not self.problem.micro_scaling:
            a, b = (
                self.passes.widened(Lines(factor, count, product.k, product.batch), scales, scaling, k)
                for factor, scales, count in zip((product.a, product.b), product.scales, rows, strict=True)
            )
            return product._replace(k=k, a=a, b=b, scales=())
        if not (k and product.batch and all(rows)):  # nothing is read, but from an aligned address
            return product._replace(scales=(self.plan.workspace.reserve(4),) * 2)
        blocks = ceil_div(product.k, scaling.scaled_bytes)
        lines = [Lines(each, count, blocks, product.batch) for each, count in zip(product.scales, rows, strict=True)]
        return product._replace(scales=tuple(self.passes.repacked(lines)))

    def _set_tensors(self, launch: Launch, block: Any, product: Product, tensors: Sequence[Matrix]) -> None:
        for tensor, matrix in zip(block.tensors, tensors, strict=True):
            launch.set_tensor(tensor, matrix)
        for tensor_map, position in zip(block.tensor_maps, self.footprint.mapped_tensors, strict=False):
            matrix, chunk_n = tensors[position], self.footprint.chunk_n
            lines, inner, outer = Lines(matrix, product.m, product.n, product.batch), chunk_n, BAND
            if self.config.swap:
                lines, inner, outer = Lines(matrix.transposed, product.n, product.m, product.batch), BAND, chunk_n
            set_map(launch, tensor_map, lines, (inner, outer), self.config)
        if self.problem.out_layout == "strided":
            for number, matrix in enumerate(tensors):
                for axis, axes in enumerate(
                    matrix.folds or (((product.m, matrix.stride_m),), ((product.n, matrix.stride_n),))
                ):
                    _set_fold(block.folds[2 * number + axis], axes)

    def _reduction(self, output: Output, product: Product, result: Matrix) -> tuple[Matrix, Lines, Matrix]:
        """Where the kernel writes its slots, those as lines to combine, and where the results go."""
        over_m, over_n = reduced_axes(output, self.config.swap)
        ragged, dtype = self.problem.ragged_axis == "m", self.problem.compute_dtype
        spare_m, spare_n = (ragged * product.batch * (self.config.swap == side) for side in (False, True))
        rows = ceil_div(product.m, WARP_ROWS) + spare_m if over_m else product.m
        columns = ceil_div(product.n, self.footprint.chunk_n) + spare_n if over_n else product.n
        batches = 1 if ragged else product.batch
        if ragged and "m" in output.over:  # groups leave some slots unwritten
            slots = self.passes.filled(rows * columns, dtype, 0 if output.reduce == "sum" else -math.inf)
        else:
            slots = self.plan.workspace.reserve(batches * rows * columns, dtype)
        slots = slots._replace(stride_m=columns, stride_n=1, stride_batch=rows * columns * (batches > 1))
        if not over_m:
            return slots._replace(stride_m=1, stride_n=rows), Lines(slots, columns, rows, batches), result.transposed
        return slots, Lines(slots, *((rows * columns, 1) if over_n else (rows, columns)), batches), result

    def _set_schedule(self, launch: Launch, products: Sequence[Product]) -> int:
        """Returns the number of clusters to launch."""
        schedule, config, footprint, first = launch.params.schedule, self.config, self.footprint, products[0]
        tiling = tile_counts(footprint, first.m, first.n, first.k, first.batch)
        schedule.tiles_m, schedule.tiles_n, schedule.k_tiles = tiling[:3]
        schedule.batches = len(products) if self.problem.ragged_axis == "list" else first.batch
        schedule.along_n, schedule.along_batch = config.raster != "along_m", config.raster == "along_batch"
        schedule.swizzle, schedule.l2_prefetch = config.swizzle, config.l2_prefetch
        assert footprint.resident_k_tiles in (0, tiling.k_tiles)
        # The larger factor, unless a pass is still writing it.
        repacked = repacked_factors(self.problem, config)
        schedule.prefetches_a = (not repacked[0] and (repacked[1] or first.m > first.n)) != config.swap
        units = sum(tile_counts(footprint, each.m, each.n, each.k, each.batch).total for each in products)
        if self.offsets:
            launch.point(schedule, "offsets", self.offsets)
        if self.problem.ragged_axis == "m":  # each group may add a partly filled row of tiles
            units = tiling.tiles_m * tiling.tiles_n * min(first.batch + 1, first.m)
        if config.scheduler == "dynamic_persistent" and units:
            launch.point(schedule, "counters", self.passes.filled(1, "int32"))
        split = split_of(config, tiling, self.wave) if config.scheduler == "stream_k" and units else Split(0, 0)
        if split.units:
            schedule.split_tiles, schedule.split_units = split
            slots = (split.units + split.tiles) * footprint.multicast
            if not config.sum_pass:
                launch.point(schedule, "counters", self.passes.filled(slots * footprint.team * SUM_LEVELS, "int32"))
            launch.point(schedule, "partial_sums", self.plan.workspace.reserve(slots * footprint.partial_sum_bytes))
        return min(units - split.tiles + split.units, used_wave(config, tiling, self.wave))


def _swapped(product: Product) -> Product:
    tensors = tuple(matrix.transposed for matrix in product.tensors)
    return product._replace(
        m=product.n, n=product.m, a=product.b, b=product.a, tensors=tensors, scales=product.scales[::-1]
    )


def _set_fold(fold: Any, axes: Axes) -> None:
    """The slowest axis takes what is left of the index, so it comes last, and spare axes have length 1."""
    *faster, (_, slowest) = axes[::-1] or [(1, 0)]
    fold.strides[MAX_FOLDED_AXES - 1] = slowest
    for axis, (extent, stride) in enumerate([*faster, *[(1, 0)] * (MAX_FOLDED_AXES - 1 - len(faster))]):
        fold.strides[axis], fold.extents[axis] = stride, params.divisor(extent)
