"""What cannot run. Each rule returns its reason, and may rely on the rules before it."""

from autotune.config import Config, axis_text
from autotune.footprint import BAND, LINE_CLASSES, MAX_BOX, WARPS, Footprint, k_major_factors, strip_bytes
from autotune.hardware import Hardware
from autotune.problems import SCALE_BLOCK, TMA_ALIGNMENT, Gemm, ImplicitGemm
from autotune.registers import gather_registers, scale_copy_registers

MAX_RING_SLOTS = 32  # one lane initialises each slot's barriers
MAX_COPY_STAGES = 8  # every tile fills them anew
MMA_STEP_BYTES = 32
MAX_IM2COL_LINES = 1024


def mainloop(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if config.mainloop not in hardware.rates:
        return f"{hardware.device.arch} has no {config.mainloop} mainloop; it has {', '.join(hardware.rates)}"
    if not hardware.rate(config.mainloop, problem):
        kind = "tf32" if problem.precision == "tf32" else "true " * (problem.dtype == "fp32") + problem.dtype
        return f"{config.mainloop} cannot sum {kind} on {hardware.device.arch}"
    if config.mainloop == "simt" and problem.scaling == "block" and hardware.has_tma:
        return "simt applies block scales only before sm90"
    return None


def loader(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    arch = hardware.device.arch
    if footprint.multistage == hardware.has_tma:
        return f"{arch} has {'no' if hardware.has_tma else 'only the'} multistage schedule; this is {config.schedule}"
    if hardware.capability < {"tma": 90, "halo": 90, "cp_async": 80, "registers": 0}[config.loader]:
        return f"{arch} has no {config.loader}"
    if config.dependent_launch and not hardware.has_tma:
        return f"{arch} has no dependent launch"
    if not footprint.gathers:
        beyond = isinstance(problem, ImplicitGemm) and problem.needs_gather
        return "TMA cannot read these strides, padding or dilation" if beyond else None
    if hardware.has_tma and not isinstance(problem, ImplicitGemm):
        return f"{arch} gathers only a convolution's patches"
    rounds = config.mainloop == "wgmma" and problem.dtype == "fp32"
    if rounds and config.loader == "cp_async":
        return "wgmma would truncate to tf32, and cp_async cannot round on the way"
    if config.loader == "registers" and hardware.capability >= 80 and not (rounds or footprint.activates):
        return "there is nothing to do to the factors in registers, so cp_async serves"
    return None


def tile_shape(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    tile_m, tile_n, tile_k = config.tile
    if tile_m % BAND or (tile_m > MAX_BOX and tile_m != 2 * MAX_BOX):
        return f"tile M must be a multiple of {BAND} up to {MAX_BOX}, or {2 * MAX_BOX}; it is {tile_m}"
    step = 16 if footprint.gated_n or (problem.dtype == "int8" and tile_n > 24 and not config.warp_tile) else 8
    if tile_n % step or tile_n > MAX_BOX:
        return f"tile N must be a multiple of {step} up to {MAX_BOX}; it is {tile_n}"
    sizes = (64, 128, 256) if footprint.multistage and config.mainloop != "dmma" else (128, 256)
    if (size := tile_k * problem.element_bytes) not in sizes and config.loader != "halo":
        return f"tile K must be {' or '.join(map(str, sizes))} bytes; {tile_k} {problem.dtype} are {size}"
    if problem.scaling == "block" and tile_k % SCALE_BLOCK:
        return f"tile K must be whole blocks of {SCALE_BLOCK} scaled elements; it is {tile_k}"
    return None


def warp_tile(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if config.warp_k > 1 and not (footprint.multistage and config.mainloop == "mma"):
        return f"warp_k={config.warp_k} needs the multistage schedule and the mma mainloop"
    if "wgmma" in hardware.rates:
        return f"on {hardware.device.arch} the schedule settles the warp tile" if config.warp_tile else None
    if not config.warp_tile:
        return f"{hardware.device.arch} needs a warp tile"
    (rows, columns), (tile_m, tile_n, tile_k) = config.warp_tile, config.tile
    if rows % (BAND // WARPS) or tile_m % (WARPS * rows):
        return f"its M must be a multiple of {BAND // WARPS}, and {WARPS} of them must divide {tile_m}; it is {rows}"
    step = 16 if footprint.gated_n or (config.mainloop == "mma" and hardware.capability < 75) else 8
    if columns % step or tile_n % columns:
        return f"its N must be a multiple of {step} that divides {tile_n}; it is {columns}"
    counts = {"multistage": (1, 2, 4), "cooperative": (2,)}.get(config.schedule, (1,))
    if (warpgroups := footprint.team * config.warp_k) not in counts:
        wanted = " or ".join(str(WARPS * count) for count in counts)
        return f"the {config.schedule} schedule has {wanted} warps on a tile; this makes {WARPS * warpgroups}"
    if tile_k * problem.element_bytes % (MMA_STEP_BYTES * config.warp_k):
        return f"each of {config.warp_k} parts of tile K must be a multiple of {MMA_STEP_BYTES} bytes"
    return None


def schedule(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if footprint.out_tile_m % (BAND * footprint.team_m):
        step = BAND * footprint.team_m << footprint.gated_m
        return f"the {config.schedule} schedule needs a tile M that is a multiple of {step}; it is {config.tile[0]}"
    return None


def factor_layout(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if config.mainloop == "wgmma" and problem.element_bytes != 2 and not all(footprint.k_major):
        return f"wgmma reads {problem.dtype} only with K contiguous"
    if footprint.tensor_columns and problem.element_bytes == 4 and not all(footprint.k_major):
        return f"{config.mainloop} reads tf32 only with K contiguous"
    narrowest = 32 if footprint.by_descriptor else TMA_ALIGNMENT
    if not footprint.k_major[1] and strip_bytes(footprint.segment_n * problem.element_bytes) < narrowest:
        return f"a factor with N contiguous loads in strips of {narrowest} bytes; tile N is {config.tile[1]}"
    if footprint.multistage and footprint.gated_n and footprint.segment_n & (footprint.segment_n - 1):
        return f"gate and up are gathered in runs that are a power of two, not {footprint.segment_n}"
    if problem.scaling == "block" and not config.swap and SCALE_BLOCK % footprint.segment_n:
        return f"a tile must lie within one block of {SCALE_BLOCK} weights; tile N is {config.tile[1]}"
    return None


def patches(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if not isinstance(problem, ImplicitGemm):
        return None
    strip = 128 // problem.element_bytes
    if config.tile[2] > strip and not footprint.halo:
        return f"a K tile of a convolution is at most one strip of {strip} channels, not {config.tile[2]}"
    if problem.patches == "b" and not config.swap and config.tile[1] % strip:
        return f"a weight gradient's tile N is whole strips of {strip} channels; it is {config.tile[1]}"
    return None


def halo(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if config.loader != "halo":
        return None
    (tile_m, tile_n, tile_k), shape = config.tile, footprint.halo
    if not shape or config.mainloop != "wgmma":
        return "the halo loader needs wgmma, and a 16-bit convolution whose taps along the last axis it can share"
    if footprint.patches_side or config.cluster[1] > 1:
        return "the patches go through registers, so they lie along the kernel's M, and no two blocks share them"
    row_of_taps = shape.taps * BAND
    if config.swap and (tile_m % row_of_taps or tile_k % BAND or tile_k > MAX_BOX):
        return f"tile M must be a multiple of {row_of_taps}, and tile K one of {BAND} up to {MAX_BOX}"
    if not config.swap and tile_k != row_of_taps:
        return f"tile K must be {row_of_taps}, a strip at each tap of the last axis; it is {tile_k}"
    if shape.diagonal and tile_n != BAND:
        return f"small groups are summed in tiles of {BAND} filters, not {tile_n}"
    if footprint.run_lines > MAX_IM2COL_LINES:
        return f"TMA loads at most {MAX_IM2COL_LINES} lines at once; this tile reads {footprint.run_lines}"
    return None


def realign(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if not config.realign:
        return None
    if not problem.is_misaligned(factor := "ab"[config.swap]) or isinstance(problem, ImplicitGemm):
        return f"factor {factor}, which lies along the kernel's M, has no misaligned lines to realign"
    if config.mainloop != "wgmma" or problem.element_bytes != 2 or config.transpose_pass or problem.tree.gated:
        return "it needs wgmma and 16-bit factors, with no transpose pass and no gate"
    if config.tile[0] > 2 * BAND or config.tile[2] != BAND:
        return f"two warps hold a tile of at most {2 * BAND} rows and {BAND} of K, not {axis_text(config.tile)}"
    if footprint.queued or config.cluster_k > 1:
        return "the warps that realign follow only static_persistent and stream_k, with no cluster along K"
    if min(footprint.oriented(problem.m, problem.n)[0], problem.k) < LINE_CLASSES or not problem.batch:
        return f"a row of its tensor map is {LINE_CLASSES} lines, and the factor has fewer"
    return None


def resident_b(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if not config.resident_b:
        return None
    if config.mainloop != "wgmma" or footprint.gathers or footprint.patches_side or problem.scaling != "none":
        return "only a b that comes by tiled TMA, for wgmma and without block scales, can stay in shared memory"
    if config.scheduler not in ("static_persistent", "dynamic_persistent") or config.cluster_k > 1:
        return "every tile must sum all of K: it needs static_persistent or dynamic_persistent, and cluster_k=1"
    return None


def sum_pass(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if not config.sum_pass:
        return None
    if config.decomposition == "data_parallel":
        return "only stream_k's split_k and hybrid decompositions leave parts for a pass to add"
    if problem.epilogue or problem.dtype == "int8" or footprint.redoes_nan_sums:
        return "the pass only adds floats and stores them, so it takes no epilogue and no padded filter"
    if footprint.multistage or footprint.tensor_columns:
        return f"{config.schedule} with {config.mainloop} adds its parts by itself"
    return None


def cluster(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if footprint.cluster_size > hardware.largest_cluster == 1:
        return f"{hardware.device.arch} takes no clusters"
    if footprint.cluster_size > hardware.largest_cluster or any(side & (side - 1) for side in config.cluster):
        return (
            f"a cluster has power-of-two sides and at most {hardware.largest_cluster} blocks; this is "
            f"{axis_text(config.cluster)} times {config.cluster_k} along K"
        )
    segments = footprint.segment_m, footprint.segment_n
    for segment, k_major, sharers in zip(segments, footprint.k_major, footprint.sharers, strict=True):
        if (lines := segment if k_major else config.tile[2]) % (8 * sharers):
            return f"each block multicasts whole groups of 8 lines, but {sharers} blocks would share {lines}"
    if config.cluster_k > 1 and (config.schedule == "pingpong" or config.scheduler != "static_persistent"):
        return f"cluster_k={config.cluster_k} adds in the idle stages: it needs static_persistent, and no ping-pong"
    return None


def scheduler(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if (config.scheduler == "group") != bool(problem.ragged_axis):
        return f"grouped products and strided data gradients, and only they, use 'group'; this is {config.scheduler}"
    if footprint.cancels_clusters and hardware.capability < 100:
        return f"{hardware.device.arch} has no cluster launch control"
    asks = config.scheduler == "dynamic_persistent" or footprint.cancels_clusters
    if asks and footprint.gathers and not footprint.multistage:
        return f"a warpgroup that gathers has no warp to spare for {config.scheduler}"
    if config.decomposition == "split_k" and config.splits < 2:
        return "split_k needs at least 2 splits"
    if max(config.fetch_ahead, config.l2_prefetch) > MAX_RING_SLOTS:
        return f"fetch_ahead and l2_prefetch are at most {MAX_RING_SLOTS}"
    return None


def epilogue_tile(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    rows, columns = config.epilogue_tile
    if rows != BAND * footprint.team_m:
        return f"the {config.schedule} schedule stores {BAND * footprint.team_m} rows at a time, not {rows}"
    if columns % 8 or footprint.out_columns % columns:
        return f"its N must be a multiple of 8 that divides {footprint.out_columns}; it is {columns}"
    return None


def row_steps(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    steps = {node.op for node in footprint.tree.nodes} & {"block_max", "topk_softmax"}
    if steps and config.swap:
        return f"{min(steps)} looks along a row, which swap would spread over warps"
    if footprint.chunk_n % footprint.widest_block:
        return f"blocks of {footprint.widest_block} must divide the epilogue tile's N, {footprint.chunk_n}"
    if "topk_softmax" in steps and not problem.out_columns <= footprint.chunk_n == footprint.out_tile_n:
        return f"topk_softmax needs all {problem.out_columns} columns in one epilogue tile, not {footprint.chunk_n}"
    return None


def epilogue_schedule(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    if config.epilogue_schedule == "direct":
        return None
    if not any(output.is_matrix for output in footprint.tree.outputs):
        return "there is no [m, n] output to stage"
    if config.epilogue_schedule == "tma" and not hardware.has_tma:
        return f"{hardware.device.arch} has no TMA"
    if config.epilogue_schedule == "tma" and (problem.is_misaligned("out") or problem.out_layout != "row"):
        return f"TMA stores only rows that start and end on {TMA_ALIGNMENT}-byte boundaries"
    columns = footprint.chunk_n
    if not config.swap and columns * min(problem.matrix_element_bytes) % TMA_ALIGNMENT:
        return f"a staged row is a multiple of {TMA_ALIGNMENT} bytes; {columns} columns are not"
    if config.epilogue_schedule == "tma" and config.epilogue_stages < 2:
        return "one buffer is filled while TMA stores another, so at least 2 epilogue stages are needed"
    return None


def unused_axis(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    """An axis that changes nothing stays at its default, so that one kernel has one config."""
    if config.scheduler != "stream_k" and config.decomposition != "data_parallel":
        return f"a decomposition needs the stream_k scheduler, not {config.scheduler}"
    if config.decomposition == "data_parallel" and config.splits > 1:
        return f"splits={config.splits} needs stream_k with the split_k or hybrid decomposition"
    if config.l2_prefetch and (footprint.queued or footprint.gathers):
        return f"{config.scheduler} with {config.loader} has no use for l2_prefetch"
    if config.l2_promotion != 256 and footprint.multistage:
        return "l2_promotion is of no use without TMA"
    if config.raster == "along_batch" and (problem.batch < 2 or problem.ragged_axis):
        return "along_batch needs a batch, or a convolution's groups"
    if config.fetch_ahead > 1 and not footprint.queued:
        return f"{config.scheduler} with {config.loader} has no use for fetch_ahead"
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


def registers(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    loader_limit, limit = footprint.register_limits
    if footprint.gathers and not footprint.multistage and (need := gather_registers(footprint) + 8) > loader_limit:
        return f"a gathering thread needs about {need} registers; it can have {loader_limit}"
    if (need := scale_copy_registers(footprint)) > loader_limit:
        return f"a thread that copies block scales needs about {need} registers; it can have {loader_limit}"
    # A step that needs whole rows leaves no smaller tile to turn to, so there the smallest may spill.
    smallest = footprint.consumers * footprint.bands == 1 and footprint.slice_n == footprint.out_tile_n
    if footprint.registers > limit and not smallest:
        return f"a consumer thread needs about {footprint.registers} registers; it can have {limit}"
    return None


def most_stages(footprint: Footprint) -> int:
    if not footprint.multistage:
        return MAX_RING_SLOTS
    return 2 if footprint.config.loader == "registers" else MAX_COPY_STAGES


def stage_counts(footprint: Footprint, hardware: Hardware) -> range:
    most = min(footprint.stages_within(hardware.shared_bytes), most_stages(footprint))
    return range(footprint.fewest_stages, most + 1)


def shared_memory(problem: Gemm, config: Config, footprint: Footprint, hardware: Hardware) -> str | None:
    counts = stage_counts(footprint, hardware)
    if config.stages < counts.start:
        return f"this config needs at least {counts.start} stages of {footprint.stage_bytes} B, not {config.stages}"
    if config.stages > most_stages(footprint):
        return f"{config.loader} fills at most {most_stages(footprint)} stages, not {config.stages}"
    if config.stages not in counts:
        return (
            f"{config.stages} stages of {footprint.stage_bytes} B, with {footprint.carveout_bytes} B for the rest, "
            f"need {footprint.shared_bytes} B of shared memory; {hardware.device.arch} has {hardware.shared_bytes} B"
        )
    return None


RULES = (
    *(mainloop, loader, tile_shape, warp_tile, schedule, factor_layout, halo, patches, cluster, scheduler, realign),
    *(resident_b, sum_pass, epilogue_tile, row_steps, epilogue_schedule, unused_axis, registers, shared_memory),
)
