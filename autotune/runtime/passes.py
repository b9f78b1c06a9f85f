"""Plans the small kernels around a product: filling, repacking and reducing."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from autotune.arithmetic import ceil_div, round_up
from autotune.builder import compiler, params, pass_source
from autotune.dtypes import DTYPES
from autotune.runtime import driver
from autotune.runtime.description import Matrix
from autotune.runtime.launch import Launch, Plan
from autotune.search_spaces import space_for

# As in kernels/passes.
THREADS, REDUCE_THREADS = 256, 1024
REALIGN_BLOCK_BYTES, SQUARE = THREADS * 4 * 16, 64
LINE_ALIGNMENT = 128  # bytes; then no box of a repacked factor straddles cache lines


class Lines(NamedTuple):
    """A stack of matrices whose n is to be the contiguous axis."""

    matrix: Matrix
    outer: int
    inner: int
    batches: int


class Passes:
    def __init__(self, plan: Plan, dependent: bool) -> None:
        self.plan, self.dependent = plan, dependent

    def add(self, launch: Launch, source: str, name: str, blocks: int, threads: int, shared_bytes: int = 0) -> None:
        if blocks:
            gpu = self.plan.gpu
            launch.function = gpu.function(
                compiler.build(source, space_for(gpu.device.arch).target), name, shared_bytes
            )
            launch.config = driver.launch_config(blocks, threads, shared_bytes, 1, self.dependent)
            self.plan.launches.append(launch)

    def filled(self, count: int, dtype: str, value: float = 0) -> Matrix:
        """A workspace of `count` elements, each reset to `value` on every call."""
        size = DTYPES[dtype].size
        matrix, launch = self.plan.reserve(round_up(count * size, 8), dtype), Launch(params.FillParams)
        launch.point(launch.params, "words", matrix)
        launch.params.count = ceil_div(count * size, 8)
        launch.params.value = int.from_bytes(struct.pack("d" if size == 8 else "f", value) * (8 // size), "little")
        self.add(launch, pass_source.fill_source(), "fill", ceil_div(launch.params.count, THREADS), THREADS)
        return matrix

    def repacked(self, sources: Sequence[Lines]) -> list[Matrix]:
        """Aligned copies of one or two factors, made in one launch."""
        launch, copies, size = Launch(params.RepackParams), [], sources[0].matrix.element_bytes
        for job, (matrix, outer, inner, batches) in zip(launch.params.jobs, sources, strict=False):
            batches = batches if matrix.stride_batch else 1
            pitch = round_up(inner, (LINE_ALIGNMENT if inner * size > 4 * LINE_ALIGNMENT else 16) // size)
            copy = self.plan.reserve(batches * outer * pitch * size, matrix.dtype)
            copies.append(copy._replace(stride_m=pitch, stride_n=1, stride_batch=outer * pitch * (batches > 1)))
            launch.point(job, "from", matrix)
            launch.point(job, "to", copy)
            job.stride_inner, job.stride_outer, job.stride_batch = matrix.stride_n, matrix.stride_m, matrix.stride_batch
            job.inner, job.outer, job.pitch = inner, outer, pitch
            squares = ceil_div(inner, SQUARE) * ceil_div(outer, SQUARE)
            job.batch_blocks = ceil_div(outer * pitch * size, REALIGN_BLOCK_BYTES) if matrix.stride_n == 1 else squares
            job.blocks = batches * job.batch_blocks
        blocks, shared_bytes = sum(job.blocks for job in launch.params.jobs), SQUARE * (SQUARE * size + max(size, 4))
        self.add(launch, pass_source.repack_source(size), "repack", blocks, THREADS, shared_bytes)
        return copies

    def reduce(self, operation: str, slots: Lines, results: Matrix) -> None:
        """Combines the lines of each matrix. `results` steps along them by its stride_n."""
        launch = Launch(params.ReduceParams)
        block = launch.params
        launch.point(block, "slots", slots.matrix)
        launch.point(block, "results", results)
        block.stride, block.stride_batch = results.stride_n, results.stride_batch
        block.slot_count, block.length = slots.outer, slots.inner
        # Narrow blocks give a long reduction more threads; 8 results still fill a sector.
        block.width = min(
            8 if slots.outer > 256 else 32 if slots.outer > 8 else 256, 1 << (slots.inner - 1).bit_length()
        )
        source = pass_source.reduce_source(operation, slots.matrix.dtype, results.dtype)
        blocks = slots.batches * ceil_div(slots.inner, block.width)
        self.add(launch, source, "reduce", blocks, REDUCE_THREADS, REDUCE_THREADS * slots.matrix.element_bytes)
