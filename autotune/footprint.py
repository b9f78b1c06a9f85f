"""What a config occupies: threads, registers and shared memory. The kernel is given these figures and asserts them."""

from functools import cached_property, lru_cache
from math import gcd
from typing import TypeVar

from autotune.arithmetic import ceil_div, round_up
from autotune.config import SCALED_MAINLOOPS, Config
from autotune.dtypes import DTYPES, FP4_PAIR, FP8_DTYPES
from autotune.hardware import MAX_REGISTERS, REGISTERS_PER_SM
from autotune.problems import SCALE_BLOCK, TMA_ALIGNMENT, Gemm, ImplicitGemm, Problem
from autotune.problems.correlation import STRIP_BYTES
from autotune.registers import consumer_registers
from autotune.tensor_memory import ACCUMULATORS, TCGEN05_BLOCKS, allocated_columns, least_shared_bytes

T = TypeVar("T")

WARPGROUP = 128  # threads
BAND = 64  # rows of one warpgroup MMA
SWIZZLE_PERIOD = 1024  # bytes; what TMA or wgmma reads starts at a multiple of it
MAX_BOX = 256  # elements along one side of a TMA box
BARRIER_BYTES = 8
QUEUE_SLOT_BYTES = 64
UNIT_BYTES = TMA_ALIGNMENT  # also what a thread gathers at once
WARPS = 4  # of a warpgroup
REGISTERS_AT_LAUNCH = 168  # with two consumers, one of an SM's four register files holds three warps
# By loader: what its warpgroup keeps, and what two consumers then have.
REGISTER_SHARES = {"tma": (40, 232), "halo": (40, 232), "cp_async": (56, 224), "registers": (136, 184)}
REALIGNING_SHARES = (104, 200)
LINE_CLASSES = 8  # 16-bit lines that are this many apart start equally far past a 16-byte boundary


def k_major_factors(problem: Gemm, transpose_pass: bool) -> tuple[bool, bool]:
    """Whether the kernel reads a and b with K contiguous. Where that is not their layout, a pass transposes them.

    A TMA box must start on a 16-byte boundary, so an axis on which tiles start anywhere cannot be the contiguous one.
    """
    if isinstance(problem, ImplicitGemm):
        return problem.a_layout == "row", problem.b_layout == "col"
    if problem.ragged_axis == "k":
        return False, False
    odd_half = problem.tree.gated and problem.out_columns * problem.element_bytes % TMA_ALIGNMENT != 0
    return (
        transpose_pass or problem.a_layout == "row" or problem.ragged_axis == "m",
        transpose_pass or problem.b_layout == "col" or odd_half,
    )


def repacked_factors(problem: Gemm, config: Config) -> tuple[bool, bool]:
    """Whether a and b are copied to a workspace first."""
    a_k_major, b_k_major = k_major_factors(problem, config.transpose_pass)
    realigned = "ab"[config.swap] * config.realign
    return (
        (problem.is_misaligned("a") and realigned != "a") or a_k_major != (problem.a_layout == "row"),
        (problem.is_misaligned("b") and realigned != "b") or b_k_major != (problem.b_layout == "col"),
    )


def summed_by(problem: Problem, mainloop: str | None) -> Gemm:
    """The product that this mainloop is given."""
    return problem.gemm if mainloop in SCALED_MAINLOOPS else problem.gemm.widened


def strip_bytes(contiguous_bytes: int) -> int:
    """The widest swizzle that divides a contiguous extent."""
    return min(contiguous_bytes & -contiguous_bytes, 128)


class Footprint:
    """M and N are the kernel's own, as in Config."""

    def __init__(self, problem: Problem, config: Config) -> None:
        problem = summed_by(problem, config.mainloop)
        self.problem, self.config, self.tree = problem, config, problem.tree
        tile_m, tile_n, tile_k = config.tile
        gated = self.tree.gated
        self.gated_m, self.gated_n = gated and config.swap, gated and not config.swap
        self.out_tile_m, self.out_tile_n = tile_m >> self.gated_m, tile_n >> self.gated_n
        self.multistage, self.gathers = config.schedule == "multistage", config.loader in ("cp_async", "registers")
        self.halo = problem.halo if isinstance(problem, ImplicitGemm) and config.loader == "halo" else None
        # The warpgroups that share a tile. A warp has a quarter of each of its warpgroup's bands.
        self.team_m, self.team_n = 2 if config.schedule == "cooperative" else 1, 1
        if config.warp_tile:
            self.team_m = max(tile_m // (WARPS * config.warp_tile[0]), 1)
            self.team_n = max(tile_n // config.warp_tile[1], 1)
        self.team = self.team_m * self.team_n
        self.consumers = 2 if config.schedule == "pingpong" else self.team * config.warp_k
        self.bands, self.columns = tile_m // BAND // self.team_m, tile_n // self.team_n
        self.out_rows, self.out_columns = self.out_tile_m // self.team_m, self.out_tile_n // self.team_n
        # MXFP8's or NVFP4's: words of four, for each row of a stage. They take 8 columns each in tensor memory.
        scale_words = tile_k // (4 * problem.micro_scaling.scaled_bytes) if problem.micro_scaling else 0
        self.tensor_columns = (
            allocated_columns(self.columns + 8 * scale_words) if config.mainloop in TCGEN05_BLOCKS else 0
        )
        self.by_descriptor = config.mainloop == "wgmma" or bool(self.tensor_columns)  # the MMA reads the stages itself
        self.pair = TCGEN05_BLOCKS.get(config.mainloop, 1)
        self.stage_n = tile_n // self.pair
        self.sharers = config.cluster[1], max(config.cluster[0] // self.pair, 1)  # of a's tile, and of b's
        self.segment_m = BAND if self.gated_m else min(tile_m, MAX_BOX)
        self.segment_n = self.out_columns if self.gated_n or problem.scaling == "block" else self.stage_n
        self.chunk_n = config.epilogue_tile[1]
        self.chunks = self.out_rows // BAND * (self.out_columns // self.chunk_n)
        self.multicast = config.cluster[0] * config.cluster[1]
        self.cluster_size = self.multicast * config.cluster_k
        self.a_bytes = tile_m * tile_k * problem.element_bytes
        if self.halo:  # a weight gradient's tile has a run for each row of taps
            runs, pixels = (tile_m // BAND // self.halo.taps, tile_k) if config.swap else (1, tile_m)
            self.run_lines = self.halo.run_lines(pixels)
            self.a_bytes = runs * self.run_lines * STRIP_BYTES
        self.a_loaded_bytes, self.b_bytes = self.a_bytes, self.stage_n * tile_k * problem.element_bytes
        if config.realign:  # each line comes with one unit more
            self.a_loaded_bytes += UNIT_BYTES * (tile_m if self.k_major[0] else tile_k)
            self.a_bytes = round_up(self.a_loaded_bytes, SWIZZLE_PERIOD)
        self.resident_k_tiles = self.k_tiles(problem.stored_k) if config.resident_b else 0
        self.stage_bytes = self.a_bytes + (0 if config.resident_b else self.b_bytes)
        # A float for each row of both factors, in each block of K.
        self.stage_scale_bytes = 4 * (tile_m + tile_n) * tile_k // SCALE_BLOCK * (problem.scaling == "block")
        self.stage_scale_bytes += 4 * scale_words * (round_up(tile_m, 128) + round_up(tile_n, 128))
        self.transposes_scales = problem.scaling == "block" and config.transpose_pass
        self.stage_barrier_bytes = 0 if self.multistage else 2 * BARRIER_BYTES
        self.bytes_per_stage = self.stage_bytes + self.stage_scale_bytes + self.stage_barrier_bytes
        self.bytes_per_stage += config.realign * BARRIER_BYTES
        self.cancels_clusters = config.scheduler == "cluster_launch_control"
        self.queued = config.scheduler not in ("static_persistent", "stream_k") and not self.gathers
        self.promoted = (
            config.mainloop not in ("simt", "dmma")
            and problem.dtype in (*FP8_DTYPES, FP4_PAIR)
            and problem.precision == "full"
        )
        # Which of the kernel's factors is the patches of an image.
        self.patches_side = int((problem.patches == "b") != config.swap) if isinstance(problem, ImplicitGemm) else None
        self.activates = isinstance(problem, ImplicitGemm) and problem.activates and config.loader == "registers"
        self.redoes_nan_sums = (
            isinstance(problem, ImplicitGemm) and problem.structural_zeros and problem.dtype != "int8"
        )

    def oriented(self, first: T, second: T) -> tuple[T, T]:
        """What goes with the problem's M and N, in the order of the kernel's."""
        return (second, first) if self.config.swap else (first, second)

    def k_tiles(self, k: int) -> int:
        """Every block of a cluster gets one, even if that is all zeros."""
        if self.halo and self.halo.diagonal:  # a tile sums only its own strip of channels
            k //= self.halo.strips
        return max(ceil_div(k, self.config.tile[2]), self.config.cluster_k)

    @cached_property
    def k_major(self) -> tuple[bool, bool]:
        return self.oriented(*k_major_factors(self.problem, self.config.transpose_pass))

    @property
    def has_partial_units(self) -> bool:
        """Whether K may end inside the 16 bytes that a thread gathers."""
        problem = self.problem
        if isinstance(problem, ImplicitGemm):
            return self.gathers and problem.odd_channels
        return self.gathers and bool(problem.listed or problem.k * problem.element_bytes % UNIT_BYTES)

    @cached_property
    def slice_n(self) -> int:
        """Columns computed at once: few, to spare registers, unless a step looks along the row."""
        if any(node.op == "topk_softmax" for node in self.tree.nodes):
            return self.chunk_n
        # A slice ends in a store that no load may pass, so a short one leaves a special function's latency exposed.
        slow = any(node.op in ("exp", "tanh", "sigmoid", "erf") for node in self.tree.nodes)
        roomy = self.config.mainloop == "wgmma" and self.bands * self.columns <= 256 and len(self.tree.nodes) <= 16
        return max(gcd(self.chunk_n, 32 if slow and roomy else 16), 8, self.widest_block)

    @property
    def widest_block(self) -> int:
        return max((int(node.value or 0) for node in self.tree.nodes if node.op == "block_max"), default=1)

    @property
    def partial_sum_bytes(self) -> int:
        return self.config.tile[0] * self.config.tile[1] * DTYPES[self.problem.sum_dtype].size

    @property
    def gatherers(self) -> int:
        return WARPGROUP * (self.consumers if self.multistage else 1)

    @property
    def gathered_units(self) -> int:
        """By one thread, for each K tile. Where warps specialise, only patches are gathered."""
        *sides, tile_k = self.config.tile
        rows = sides if self.multistage else [sides[self.patches_side or 0]]
        return sum(ceil_div(each * tile_k * self.problem.element_bytes, UNIT_BYTES * self.gatherers) for each in rows)

    @cached_property
    def registers(self) -> int:
        return consumer_registers(self)

    @property
    def borrows_registers(self) -> bool:
        return self.consumers == 2 and not self.multistage and self.registers > REGISTERS_AT_LAUNCH - 40

    @property
    def register_shares(self) -> tuple[int, int]:
        return REALIGNING_SHARES if self.config.realign else REGISTER_SHARES[self.config.loader]

    @property
    def register_limits(self) -> tuple[int, int]:
        """Of a thread that only loads, and of a consumer."""
        if self.borrows_registers:
            return self.register_shares
        return (min(REGISTERS_PER_SM // round_up(self.threads, WARPGROUP) // 8 * 8, MAX_REGISTERS),) * 2

    @property
    def threads(self) -> int:
        """setmaxnreg acts on whole warpgroups; without it TMA, the scheduler and tcgen05 need a warp each."""
        whole = self.borrows_registers or self.gathers or self.config.realign
        loading = WARPGROUP if whole else 32 * (1 + self.queued + bool(self.tensor_columns))
        return WARPGROUP * self.consumers + (0 if self.multistage else loading)

    @property
    def fewest_stages(self) -> int:
        """A stage is released only once the next is in use, and partial sums are added in the stages."""
        parts = (self.config.cluster_k > 1) + self.config.warp_k - 1
        return max(2, ceil_div(parts * self.partial_sum_bytes, self.stage_bytes))

    @property
    def epilogue_bytes(self) -> int:
        return self.consumers // self.config.warp_k * self.epilogue_offsets[1]

    @cached_property
    def epilogue_offsets(self) -> tuple[dict[int, int], int]:
        """Where each tensor (operands, then outputs) lies in a warpgroup's epilogue space, and that space's size."""
        problem, config, operands = self.problem, self.config, self.tree.operands

        def panel_bytes(dtype: str) -> int:
            return round_up(BAND * self.chunk_n * DTYPES[dtype].size, SWIZZLE_PERIOD)

        panels, vectors = {}, {}
        for position, output in enumerate(self.tree.outputs, len(operands)):
            if output.is_matrix and config.epilogue_schedule != "direct":
                panels[position] = config.epilogue_stages * panel_bytes(problem.output_dtype(output))
        for position, (operand, dtype) in enumerate(zip(operands, problem.operand_dtypes, strict=True)):
            if operand.index == "mn" and config.epilogue_schedule == "tma":
                panels[position] = self.chunks * panel_bytes(dtype)
            elif operand.index in ("m", "n", "gn"):
                length = self.out_rows if (operand.index == "m") != config.swap else self.out_columns
                vectors[position] = length * DTYPES[problem.compute_dtype].size
        offsets, end = {}, 0
        for position, size in (panels | vectors).items():
            offsets[position], end = end, end + size
        return offsets, round_up(end, SWIZZLE_PERIOD if panels else 16)

    @property
    def mapped_tensors(self) -> list[int]:
        """The epilogue's tensors that go through TMA."""
        if self.config.epilogue_schedule != "tma":
            return []
        return [position for position, is_full in enumerate(self.tree.full_tensors) if is_full][::-1]

    @property
    def operand_barriers(self) -> int:
        return self.consumers * sum(position < len(self.tree.operands) for position in self.mapped_tensors)

    @property
    def _listed_pixels(self) -> int:
        """Gatherers go through a tile's rows in whole rounds."""
        if not self.gathers or (side := self.patches_side) is None or not self.k_major[side]:
            return 0
        line_units = self.config.tile[2] * self.problem.element_bytes // UNIT_BYTES
        return round_up(self.config.tile[side], max(self.gatherers // max(line_units, 1), 1))

    def shared_layout(self, stages: int) -> dict[str, int]:
        """Where each region starts, and END."""
        queue_slots = self.config.fetch_ahead if self.queued else 0
        sizes = {
            "PIPELINE": stages * self.stage_bytes,
            "RESIDENT": self.resident_k_tiles * self.b_bytes,
            "EPILOGUE": self.epilogue_bytes,
            "SCALES": stages * self.stage_scale_bytes,
            "PIXEL_LIST": self._listed_pixels * UNIT_BYTES,
            "QUEUE": (2 if self.multistage else queue_slots) * QUEUE_SLOT_BYTES,
            "CANCEL_REPLY": self.cancels_clusters * (UNIT_BYTES + BARRIER_BYTES),
            "ACCUMULATOR_BARRIERS": bool(self.tensor_columns) * 2 * ACCUMULATORS * BARRIER_BYTES,
            "TENSOR_ADDRESS": bool(self.tensor_columns) * 8,
            "PIPELINE_BARRIERS": stages * self.stage_barrier_bytes,
            "REALIGNED_BARRIERS": stages * self.config.realign * BARRIER_BYTES,
            "QUEUE_BARRIERS": 2 * queue_slots * BARRIER_BYTES,
            "OPERAND_BARRIERS": self.operand_barriers * BARRIER_BYTES,
            "END": 0,
        }
        starts, end = {}, 0
        for region, size in sizes.items():
            starts[region], end = end, end + size
        return starts

    @cached_property
    def carveout_bytes(self) -> int:
        """All shared memory but the stages and their barriers."""
        return self.shared_layout(0)["END"]

    @property
    def shared_bytes(self) -> int:
        used = self.carveout_bytes + self.config.stages * self.bytes_per_stage
        return max(used, least_shared_bytes(self.tensor_columns))

    def stages_within(self, shared_bytes: int) -> int:
        return (shared_bytes - self.carveout_bytes) // self.bytes_per_stage


# A candidate is checked and then estimated, and its registers and layout are worked out for both.
footprint_of = lru_cache(maxsize=4096)(Footprint)
