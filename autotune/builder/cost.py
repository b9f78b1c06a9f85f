"""The cost model: a config's time from the bytes it moves and the sums it does. It ranks, and is labelled if shown."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from autotune.arithmetic import ceil_div
from autotune.config import Config
from autotune.device import Device, real_arch
from autotune.errors import RefusedError
from autotune.footprint import (
    BAND,
    LINE_CLASSES,
    UNIT_BYTES,
    WARPGROUP,
    WARPS,
    Footprint,
    footprint_of,
    repacked_factors,
    strip_bytes,
)
from autotune.problems import Problem
from autotune.problems.halo import DIAGONAL_BLOCK
from autotune.search_spaces import space_for, space_of
from autotune.space import Choices
from autotune.tiling import FAN_IN, Tiling, expected_tiling, sms_reached, split_of, typical_sizes, used_wave

# An H100 sustains 800 TFLOP/s in bf16, under its power limit, and copies 3.0 TB/s: these shares of its nominal peaks.
SUSTAINED_TENSOR_SHARE = 0.747
SUSTAINED_MEMORY_SHARE = 0.895


class Weights(NamedTuple):
    """Fitted to H100 trials by benchmarks/fit_cost_model.py. Clocks are an SM's."""

    clock_share: float = 0.955
    launch_us: float = 2.0
    plain_launch_us: float = 0.326  # more, without dependent launch
    pass_us: float = 2.7
    cluster_us: float = 0.144
    ingest_bytes_per_clock: float = 114.0
    l2_bytes_per_clock: float = 70.2  # for each SM
    latency_clocks: float = 1380.0
    least_k_tile_clocks: float = 142.0  # its barriers and the wait for its MMAs
    box_clocks: float = 39.8
    shared_write_share: float = 0.0638
    lone_warpgroup: float = 1.07
    simt: float = 1.31
    promotion: float = 1.23
    chunk_clocks: float = 214.0
    store_bytes_per_clock: float = 87.8
    manual_store: float = 6.89
    step_clocks: float = 0.464
    cluster_sum_clocks: float = 187.0
    unit_sum_clocks: float = 1900.0
    partial_bytes_per_clock: float = 43.2
    peer_bytes_per_clock: float = 13.3  # of partial sums within a cluster
    split_l2: float = 1.6  # times the load on L2 where K is split, since a line's readers all miss at once
    crowded_us: float = 0.179  # where a block takes over half of the shared memory
    memory_share: float = 0.991
    overlap: float = 3.72  # the norm in which limits that act at once are combined
    waves_overlap: float = 2.64
    line_clocks: float = 1.15  # for TMA to move one strip's row, however narrow
    overhang_clocks: float = 1.14  # and to fill one that lies outside the tensor
    early_start_us: float = 0.689  # saved where the next kernel's blocks fit beside this one's
    uneven_units: float = 1.34  # units that start at different K share less in L2
    cluster_block_us: float = 0.12
    loaded_latency_clocks: float = 1350.0  # when nearly every load goes to memory
    reread_share: float = 0.0661  # of the memory traffic, where several clusters read each line of the larger factor
    edge_drift: float = 0.112  # where one of those has a partial tile, so that they fall out of step
    im2col_line_clocks: float = 3.53
    gather: float = 3.0  # times the clocks that a gathering warpgroup's instructions take
    halo: float = 1.21  # times its shared-memory reads, whose lines are not all in different banks
    realign_clocks: float = 3.25  # for each row of a K tile
    sum_pass: float = 5.23  # times the clocks that storing one part takes


WEIGHTS = Weights()
# Counted from the code, not fitted: a warp's instructions for one gathered unit, of a matrix and of patches.
UNIT_INSTRUCTIONS, PATCH_UNIT_INSTRUCTIONS = 4, 14
BLOCK_BARRIER_CLOCKS = 40  # a guess, for each K tile of the multistage kernel


def peak_flops_per_us(problem: Problem, device: Device) -> float:
    per_clock = space_for(real_arch(device.arch)).flops_per_clock(problem.gemm)
    return per_clock * device.sms * device.clock_mhz * (SUSTAINED_TENSOR_SHARE if per_clock > 256 else 1)


def peak_bytes_per_us(device: Device) -> float:
    return 1000 * device.memory_gb_per_s * SUSTAINED_MEMORY_SHARE


def floor_us(problem: Problem, device: Device) -> float:
    return max(problem.flops / peak_flops_per_us(problem, device), problem.bytes_moved / peak_bytes_per_us(device))


def estimate_us(problem: Problem, config: Config, device: Device, weights: Weights = WEIGHTS) -> float:
    space, footprint = space_of(device), footprint_of(problem, config)
    given, problem = problem.gemm, footprint.problem
    tiling, wave = expected_tiling(footprint), space.resident_clusters(footprint, device)
    split, wave = split_of(config, tiling, wave), used_wave(config, tiling, wave)
    k_tiles = ceil_div(tiling.k_tiles, config.cluster_k)
    # What the busiest cluster does.
    split_rounds, whole_rounds = ceil_div(split.units, wave), ceil_div(tiling.total - split.tiles, wave)
    steps = whole_rounds * k_tiles + (split_rounds * ceil_div(split.tiles * k_tiles, split.units) if split.units else 0)
    blocks = max(min(tiling.total - split.tiles + split.units, wave) * footprint.cluster_size, 1)
    sharing = ceil_div(blocks, sms_reached(device.usable_sms, footprint.cluster_size))

    flops_per_clock = space.flops_per_clock(problem, config.mainloop)
    mainloop = steps * _k_tile_clocks(footprint, flops_per_clock, sharing, blocks / device.sms, weights)
    rereads, drifts = _sharing_in_l2(footprint, tiling)
    mainloop *= 1 + drifts * weights.edge_drift
    epilogue, rounds = _epilogue_clocks(footprint, weights), max(whole_rounds + split_rounds, 1)
    if config.schedule == "pingpong" or sharing > 1 or footprint.tensor_columns:
        clocks = _combined(weights.overlap, mainloop, epilogue * (rounds - 1) * sharing / 2) + epilogue
    else:
        clocks = mainloop + epilogue * rounds
    if footprint.multistage:  # each tile fills its stages afresh, and its teams add their sums in them
        clocks += rounds * (weights.latency_clocks / 2 + 2 * (config.warp_k - 1) * footprint.partial_sum_bytes / 128)
    if config.cluster_k > 1:
        clocks += rounds * (weights.cluster_sum_clocks + footprint.partial_sum_bytes / weights.peer_bytes_per_clock)
    if split.units:
        partial = footprint.partial_sum_bytes / weights.partial_bytes_per_clock
        uneven = split.units % split.tiles != 0
        clocks += uneven * (weights.uneven_units - 1) * mainloop * split.tiles / tiling.total
        parts = ceil_div(split.units, split.tiles) + uneven
        clocks += (uneven + weights.sum_pass * config.sum_pass) * partial
        while parts > 1 and not config.sum_pass:
            clocks += weights.unit_sum_clocks + partial * (1 + min(parts, FAN_IN))
            parts = ceil_div(parts, FAN_IN)

    memory_us = (
        problem.bytes_moved / peak_bytes_per_us(device) * (weights.memory_share + rereads * weights.reread_share)
    )
    busy_us = _combined(weights.waves_overlap, clocks / (device.clock_mhz * weights.clock_share), memory_us)
    repacked = repacked_factors(problem, config)
    passes = any(repacked) + bool(split.units or config.scheduler == "dynamic_persistent")
    copied = (
        (repacked[0] * problem.m + repacked[1] * problem.n) * problem.stored_k * problem.batch * problem.element_bytes
    )
    if given.micro_scaling:  # a pass aligns the scales, or one for each factor widens it
        passes += 1 if problem.micro_scaling else 2
        copied += 0 if problem.micro_scaling else problem.bytes_moved
    launch_us = weights.launch_us + passes * weights.pass_us + (footprint.cluster_size > 1) * weights.cluster_us
    launch_us += footprint.cluster_size * weights.cluster_block_us
    launch_us += (2 * footprint.shared_bytes > space.hardware.shared_bytes) * weights.crowded_us
    if config.dependent_launch and 2 * blocks <= wave * footprint.cluster_size:
        launch_us -= weights.early_start_us
    return (
        busy_us
        + launch_us
        + (not config.dependent_launch) * weights.plain_launch_us
        + 2 * copied / peak_bytes_per_us(device)
    )


def _sharing_in_l2(footprint: Footprint, tiling: Tiling) -> tuple[bool, bool]:
    """Whether several clusters read the larger factor's lines, and whether one of them overhangs the smaller factor."""
    (m, n, _, _), config = typical_sizes(footprint.problem), footprint.config
    rows, columns = footprint.oriented(m, n)
    size, readers, step = min(
        (rows, tiling.tiles_m, footprint.out_tile_m * config.cluster[0]),
        (columns, tiling.tiles_n, footprint.out_tile_n * config.cluster[1]),
    )
    return readers > 1, readers > 1 and size % step != 0


def _k_tile_clocks(
    footprint: Footprint, flops_per_clock: int, sharing: int, blocks_per_sm: float, weights: Weights
) -> float:
    config, element_bytes = footprint.config, footprint.problem.element_bytes
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    line_bytes = tile_k * element_bytes
    summed_n = DIAGONAL_BLOCK if footprint.halo and footprint.halo.diagonal else tile_n  # by each 16 of K
    math = 2 * tile_m * summed_n * tile_k / flops_per_clock
    if footprint.tensor_columns:  # one SM's MMA of 64 rows uses half of the tensor cores
        math *= 2 if tile_m * footprint.pair == BAND else 1
    elif footprint.team * config.warp_k * sharing == 1:
        math *= weights.lone_warpgroup ** (1 if config.mainloop == "wgmma" and not footprint.promoted else 5)
    if config.mainloop == "simt":
        math *= weights.simt
    if footprint.promoted:
        math *= weights.promotion
    # Shared memory gives 128 bytes a clock. wgmma reads its 64 rows and all of the other factor; a warp that loads
    # its own operands reads that factor by itself.
    if footprint.tensor_columns:
        reads = footprint.stage_bytes
    elif config.mainloop == "wgmma":
        reads = tile_m // BAND * (BAND + summed_n) * line_bytes
    else:
        rows_read = footprint.team_n * tile_m + WARPS * footprint.team_m * tile_n
        reads = rows_read * line_bytes * (6 if config.mainloop == "simt" else 1)
    shared = (reads + (1 if footprint.gathers else weights.shared_write_share) * footprint.stage_bytes) / 128
    shared *= weights.halo if footprint.halo else 1
    ingest = footprint.stage_bytes / weights.ingest_bytes_per_clock
    a_bytes = footprint.a_bytes / cluster_n  # that this block loads
    b_bytes = 0 if config.resident_b else tile_n * line_bytes / cluster_m
    if footprint.gathers:
        copying = _gather_clocks(footprint) * (1 if footprint.multistage else weights.gather)
    else:
        copying = _tma_clocks(footprint, (a_bytes, b_bytes), weights)
    m, n, _, _ = typical_sizes(footprint.problem)
    latency = weights.loaded_latency_clocks if min(m, n) <= 256 else weights.latency_clocks
    l2 = (a_bytes + b_bytes) * blocks_per_sm / weights.l2_bytes_per_clock
    l2 *= weights.split_l2 if config.scheduler == "stream_k" else 1
    in_flight = 1 if config.loader == "registers" else config.stages - 1
    on_the_sm = (sharing * clocks for clocks in (math, shared, ingest, copying))
    turning = footprint.multistage * BLOCK_BARRIER_CLOCKS + config.realign * tile_m * weights.realign_clocks
    return _combined(weights.overlap, *on_the_sm, l2, latency / in_flight, weights.least_k_tile_clocks) + turning


def _tma_clocks(footprint: Footprint, loaded_bytes: tuple[float, float], weights: Weights) -> float:
    config, size, clocks = footprint.config, footprint.problem.element_bytes, 0.0
    line_bytes, (rows, columns) = config.tile[2] * size, footprint.oriented(*typical_sizes(footprint.problem)[:2])
    overhangs = footprint.out_tile_m - rows, footprint.out_tile_n - columns
    for side in range(1 if config.resident_b else 2):
        row_bytes = line_bytes if footprint.k_major[side] else config.tile[side] * size
        strip = 128 if footprint.k_major[side] else strip_bytes(row_bytes)
        clocks += row_bytes // strip * weights.box_clocks
        if footprint.patches_side is None:
            clocks += loaded_bytes[side] / strip * weights.line_clocks
            clocks += max(overhangs[side], 0) * line_bytes / 128 * weights.overhang_clocks
        else:
            each = weights.im2col_line_clocks if side == footprint.patches_side else weights.line_clocks
            clocks += loaded_bytes[side] / 128 * each
    return clocks + config.realign * LINE_CLASSES * weights.box_clocks


def _gather_clocks(footprint: Footprint) -> float:
    """Each of an SM's four schedulers issues one instruction a clock, for one warp of every warpgroup."""
    each = UNIT_INSTRUCTIONS if footprint.patches_side is None else PATCH_UNIT_INSTRUCTIONS
    each += 3 * UNIT_BYTES // footprint.problem.element_bytes * footprint.activates
    alone = 1 if footprint.multistage else 2  # a lone warp waits for its own results
    return alone * each * footprint.gathered_units * footprint.gatherers / WARPGROUP


def _epilogue_clocks(footprint: Footprint, weights: Weights) -> float:
    config = footprint.config
    elements = footprint.out_tile_m * footprint.out_tile_n / config.cluster_k
    stores = elements * sum(footprint.problem.matrix_element_bytes) / weights.store_bytes_per_clock
    steps = elements / 128 * (len(footprint.tree.nodes) - 1) * weights.step_clocks
    manual = 1 if config.epilogue_schedule == "tma" else weights.manual_store
    return footprint.chunks * weights.chunk_clocks / config.cluster_k + stores * manual + steps


def _combined(norm: float, *limits: float) -> float:
    return float(sum(limit**norm for limit in limits) ** (1 / norm))


@lru_cache(maxsize=4096)
def model_choice(problem: Problem, device: Device) -> Config:
    candidates = space_of(device).candidates(problem, device, few=True)
    return _fastest(problem, device, candidates) if candidates else best_with(problem, device, {})


def best_with(problem: Problem, device: Device, choices: Choices) -> Config:
    """The choices resolved, with the model's tile if they name none. If no tile will do, the last one's refusal."""
    space, legal = space_of(device), []
    if "tile" in choices:
        return space.resolve(problem, device, choices)
    axes = space.axes(problem)
    tiles = sorted(axes["tile"], key=lambda tile: (-tile[0], tile[1], -tile[2]))
    for tile, schedule in product(tiles, [{}, *[{"schedule": "single"}] * ("single" in axes["schedule"])]):
        try:
            legal.append(space.resolve(problem, device, {**schedule, **choices, "tile": tile}))
        except RefusedError as error:
            refusal = error
    if not legal:
        raise refusal
    return _fastest(problem, device, legal)


def _fastest(problem: Problem, device: Device, configs: Sequence[Config]) -> Config:
    return min(configs, key=lambda config: (estimate_us(problem, config, device), config))
