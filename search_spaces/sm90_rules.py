"""What cannot run on Hopper. Each rule returns its reason, and may rely on the rules before it."""

from autotune.arithmetic import ceil_div
from autotune.config import Config, axis_text
from autotune.footprint import BAND, CONSUMER_REGISTERS, MAX_BOX, Footprint, k_major_factors, strip_bytes
from autotune.problems import SCALE_BLOCK, TMA_ALIGNMENT, Gemm, ImplicitGemm

SHARED_BYTES = 232_448  # for one block
MAX_REGISTERS = 255
MAX_CLUSTER = 8  # the portable limit
MAX_RING_SLOTS = 32  # one lane initialises each slot's barriers


def mainloop(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if config.mainloop == "dmma" and problem.dtype not in ("fp32", "fp64"):
        return f"dmma takes fp32 or fp64, not {problem.dtype}"
    if config.mainloop == "simt" and problem.scaling == "block":
        return "only wgmma applies block scales"
    if config.mainloop == "wgmma" and problem.dtype in ("fp32", "fp64") and problem.precision != "tf32":
        return f"wgmma cannot sum true {problem.dtype}"
    return None


def tile_shape(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    tile_m, tile_n, tile_k = config.tile
    if tile_m % BAND or (tile_m > MAX_BOX and tile_m != 2 * MAX_BOX):
        return f"tile M must be a multiple of {BAND} up to {MAX_BOX}, or {2 * MAX_BOX}; it is {tile_m}"
    step = 16 if footprint.gated_n or (problem.dtype == "int8" and tile_n > 24) else 8
    if tile_n % step or tile_n > MAX_BOX:
        return f"tile N must be a multiple of {step} up to {MAX_BOX}; it is {tile_n}"
    if tile_k * problem.element_bytes not in (128, 256):
        return f"tile K must be 128 or 256 bytes; {tile_k} {problem.dtype} are {tile_k * problem.element_bytes}"
    return None


def schedule(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if footprint.out_tile_m % (BAND * footprint.team):
        step = BAND * footprint.team << footprint.gated_m
        return f"the {config.schedule} schedule needs a tile M that is a multiple of {step}; it is {config.tile[0]}"
    return None


def factor_layout(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if config.mainloop == "wgmma" and problem.element_bytes != 2 and not all(footprint.k_major):
        return f"wgmma reads {problem.dtype} only with K contiguous"
    narrowest = 32 if config.mainloop == "wgmma" else TMA_ALIGNMENT
    if not footprint.k_major[1] and strip_bytes(footprint.segment_n * problem.element_bytes) < narrowest:
        return f"a factor with N contiguous loads in strips of {narrowest} bytes; tile N is {config.tile[1]}"
    if problem.scaling == "block" and not config.swap and SCALE_BLOCK % footprint.segment_n:
        return f"a tile must lie within one block of {SCALE_BLOCK} weights; tile N is {config.tile[1]}"
    return None


def patches(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if not isinstance(problem, ImplicitGemm):
        return None
    strip = 128 // problem.element_bytes
    if config.tile[2] != strip:
        return f"a K tile of a convolution is one strip of {strip} channels, not {config.tile[2]}"
    if problem.patches == "b" and not config.swap and config.tile[1] % strip:
        return f"a weight gradient's tile N is whole strips of {strip} channels; it is {config.tile[1]}"
    return None


def cluster(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if footprint.cluster_size > MAX_CLUSTER or any(side & (side - 1) for side in config.cluster):
        return (
            f"a cluster has power-of-two sides and at most {MAX_CLUSTER} blocks; this is "
            f"{axis_text(config.cluster)} times {config.cluster_k} along K"
        )
    segments = footprint.segment_m, footprint.segment_n
    for segment, k_major, sharers in zip(segments, footprint.k_major, config.cluster[::-1], strict=True):
        if (lines := segment if k_major else config.tile[2]) % (8 * sharers):
            return f"each block multicasts whole groups of 8 lines, but {sharers} blocks would share {lines}"
    if config.cluster_k > 1 and (config.schedule == "pingpong" or config.scheduler != "static_persistent"):
        return f"cluster_k={config.cluster_k} adds in the idle stages: it needs static_persistent, and no ping-pong"
    return None


def scheduler(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if (config.scheduler == "group") != bool(problem.ragged_axis):
        return f"grouped products and strided data gradients, and only they, use 'group'; this is {config.scheduler}"
    if config.decomposition == "split_k" and config.splits < 2:
        return "split_k needs at least 2 splits"
    if max(config.fetch_ahead, config.l2_prefetch) > MAX_RING_SLOTS:
        return f"fetch_ahead and l2_prefetch are at most {MAX_RING_SLOTS}"
    return None


def epilogue_tile(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    rows, columns = config.epilogue_tile
    if rows != BAND * footprint.team:
        return f"the {config.schedule} schedule stores {BAND * footprint.team} rows at a time, not {rows}"
    if columns % 8 or footprint.out_tile_n % columns:
        return f"its N must be a multiple of 8 that divides {footprint.out_tile_n}; it is {columns}"
    return None


def row_steps(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    steps = {node.op for node in footprint.tree.nodes} & {"block_max", "topk_softmax"}
    if steps and config.swap:
        return f"{min(steps)} looks along a row, which swap would spread over warps"
    if footprint.chunk_n % footprint.widest_block:
        return f"blocks of {footprint.widest_block} must divide the epilogue tile's N, {footprint.chunk_n}"
    if "topk_softmax" in steps and not problem.out_columns <= footprint.chunk_n == footprint.out_tile_n:
        return f"topk_softmax needs all {problem.out_columns} columns in one epilogue tile, not {footprint.chunk_n}"
    return None


def epilogue_schedule(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    if config.epilogue_schedule == "direct":
        return None
    if not any(output.is_matrix for output in footprint.tree.outputs):
        return "there is no [m, n] output to stage"
    if config.epilogue_schedule == "tma" and (problem.is_misaligned("out") or problem.out_layout != "row"):
        return f"TMA stores only rows that start and end on {TMA_ALIGNMENT}-byte boundaries"
    columns = footprint.chunk_n
    if not config.swap and columns * min(problem.matrix_element_bytes) % TMA_ALIGNMENT:
        return f"a staged row is a multiple of {TMA_ALIGNMENT} bytes; {columns} columns are not"
    if config.epilogue_schedule == "tma" and config.epilogue_stages < 2:
        return "one buffer is filled while TMA stores another, so at least 2 epilogue stages are needed"
    return None


def unused_axis(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    """An axis that changes nothing stays at its default, so that one kernel has one config."""
    if config.scheduler != "stream_k" and config.decomposition != "data_parallel":
        return f"a decomposition needs the stream_k scheduler, not {config.scheduler}"
    if config.decomposition == "data_parallel" and config.splits > 1:
        return f"splits={config.splits} needs stream_k with the split_k or hybrid decomposition"
    if config.l2_prefetch if footprint.queued else config.fetch_ahead > 1:
        return f"{config.scheduler} has no use for {'l2_prefetch' if footprint.queued else 'fetch_ahead'}"
    if config.epilogue_stages not in {"direct": (2,), "staged": (1, 2)}.get(
        config.epilogue_schedule, (config.epilogue_stages,)
    ):
        return (
            f"epilogue_stages={config.epilogue_stages} is of no use to the {config.epilogue_schedule} epilogue schedule"
        )
    if (
        config.transpose_pass
        and not footprint.transposes_scales
        and k_major_factors(problem, False) == k_major_factors(problem, True)
    ):
        return "there is no factor for transpose_pass to transpose"
    return None


def registers(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    limit = MAX_REGISTERS if footprint.consumers == 1 else CONSUMER_REGISTERS
    # A step that needs whole rows leaves no smaller tile to turn to, so there the smallest may spill.
    smallest = footprint.consumers * footprint.bands == 1 and footprint.slice_n == footprint.out_tile_n
    if footprint.registers > limit and not smallest:
        return f"a consumer thread needs about {footprint.registers} registers; it can have {limit}"
    return None


def stage_counts(footprint: Footprint) -> range:
    """A stage is released only once the next is in use, and a cluster adds its partial sums in the stages."""
    fewest = max(2, ceil_div(footprint.partial_sum_bytes, footprint.stage_bytes) * (footprint.config.cluster_k > 1))
    return range(fewest, min(footprint.stages_within(SHARED_BYTES), MAX_RING_SLOTS) + 1)


def shared_memory(problem: Gemm, config: Config, footprint: Footprint) -> str | None:
    counts = stage_counts(footprint)
    if config.stages < counts.start:
        return f"this config needs at least {counts.start} stages of {footprint.stage_bytes} B, not {config.stages}"
    if config.stages not in counts:
        return (
            f"{config.stages} stages of {footprint.stage_bytes} B, with {footprint.carveout_bytes} B for the rest, "
            f"need {footprint.shared_bytes} B of shared memory; sm90 has {SHARED_BYTES} B"
        )
    return None


RULES = (
    *(mainloop, tile_shape, schedule, factor_layout, patches, cluster, scheduler),
    *(epilogue_tile, row_steps, epilogue_schedule, unused_axis, registers, shared_memory),
)
