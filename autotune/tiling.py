"""How a config cuts a problem into tiles, and how stream-K shares them out."""

from math import isqrt
from typing import NamedTuple

from autotune.arithmetic import ceil_div
from autotune.config import Config
from autotune.footprint import Footprint
from autotune.problems import Gemm, GroupedGemm

MIN_K_TILES_PER_UNIT = 8  # fewer do not repay writing and re-reading a partial tile
FAN_IN, SUM_LEVELS = 6, 4  # of the tree in which a tile's parts are added
# A cluster lies within one GPC, so clusters of each size reach only this many of an H100's 132 SMs.
SMS_REACHED = {3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}


class Tiling(NamedTuple):
    """In whole clusters, along the kernel's M and N. For a grouped product: of a typical group."""

    tiles_m: int
    tiles_n: int
    k_tiles: int
    total: int


class Split(NamedTuple):
    tiles: int  # how many tiles are shared
    units: int  # among how many units of work


def sms_reached(sms: int, cluster_size: int) -> int:
    return max(sms * SMS_REACHED.get(cluster_size, 132) // 132, 1)


def tile_counts(footprint: Footprint, m: int, n: int, k: int, batch: int) -> Tiling:
    """`n` counts the output's columns."""
    config = footprint.config
    rows, columns = footprint.oriented(m, n)
    tiles_m = ceil_div(rows, footprint.out_tile_m * config.cluster[0])
    tiles_n = ceil_div(columns, footprint.out_tile_n * config.cluster[1])
    return Tiling(tiles_m, tiles_n, footprint.k_tiles(k), tiles_m * tiles_n * batch)


def typical_sizes(problem: Gemm) -> tuple[int, int, int, int]:
    """M, the output's N, K and the number of such products."""
    if not isinstance(problem, GroupedGemm):
        return problem.m, problem.out_columns, problem.stored_k, problem.batch
    if problem.ragged == "k":
        return problem.m, problem.out_columns, problem.mean_group_size, problem.groups
    return problem.mean_group_size, problem.out_columns, problem.stored_k, problem.active_groups


def expected_tiling(footprint: Footprint) -> Tiling:
    m, n, k, count = typical_sizes(footprint.problem)
    tiling = tile_counts(footprint, m, n, k, count)
    if not isinstance(footprint.problem, GroupedGemm) or footprint.problem.ragged == "k":
        return tiling
    # Tokens that pick their group independently make sizes that scatter by about their square root.
    sizes = [max(m + deviation * isqrt(m) // 2, 1) for deviation in (-3, -1, 1, 3)]
    return tiling._replace(total=ceil_div(sum(tile_counts(footprint, size, n, k, count).total for size in sizes), 4))


def used_wave(config: Config, tiling: Tiling, wave: int) -> int:
    """Of the clusters that could run at once. In whole rows of tiles, each keeps to one column, and so to one b."""
    if not (config.resident_b and config.scheduler == "static_persistent" and tiling.total > wave):
        return wave
    row = tiling.total // tiling.tiles_m if config.raster == "along_batch" else tiling.tiles_n
    return wave // row * row or wave


def split_of(config: Config, tiling: Tiling, wave: int) -> Split:
    """`wave` is the number of clusters that run at once."""
    tiles, k_tiles = tiling.total, tiling.k_tiles
    if config.decomposition == "split_k":
        # Past a few waves a split gains nothing, and its workspace would grow without bound.
        splits = min(config.splits, k_tiles, FAN_IN**SUM_LEVELS, 4 * wave // max(tiles, 1))
        return Split(tiles, tiles * splits) if splits > 1 and tiles * k_tiles < 2**31 else Split(0, 0)
    tail = tiles % wave
    if config.decomposition == "data_parallel" or not tail or 2 * wave * k_tiles >= 2**31:
        return Split(0, 0)
    # Either the last, partial wave is cut into `splits`, or it is evened out together with one full wave.
    shared = tail if config.splits > 1 or tiles < wave else tail + wave
    most = shared * config.splits if config.splits > 1 else wave
    units = min(wave, most, FAN_IN**SUM_LEVELS, shared * k_tiles // MIN_K_TILES_PER_UNIT)
    return Split(shared, units) if units > shared or (units == wave and shared > wave) else Split(0, 0)
