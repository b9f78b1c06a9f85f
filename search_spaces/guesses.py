"""What is probably fast on any architecture. Guesses only steer the search; rules.py says what may run."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.arithmetic import round_up
from autotune.device import Device
from autotune.footprint import Footprint
from autotune.problems import Gemm
from autotune.space import Choices
from autotune.tiling import MIN_K_TILES_PER_UNIT, expected_tiling

SPLITS = (2, 3, 4, 5, 6, 7, 8, 11, 14, 16, 22, 26, 33, 44, 66, 132)  # the larger ones fill 132 SMs
SWIZZLES = (1, 2, 4, 8, 16)
L2_PREFETCHES = (0, 2, 4, 8)
FEW_ROWS = 128  # up to here, the short list has a tile that fits


def looks_along_rows(problem: Gemm) -> bool:
    return any(node.op in ("topk_softmax", "block_max") for node in problem.tree.nodes)


def useful_tile_counts(counts: Sequence[int], sms: int) -> tuple[float, int]:
    """Of the counts that a problem's tile shapes give: the fewest blocks worth running, and the most tiles.

    Where a problem is too small to fill the GPU, it should at least come near what its smallest tile reaches.
    """
    return min(0.45 * sms, 0.3 * max(counts, default=0)), max(8 * sms, 4 * min(counts, default=0))


def k_sharings(
    problem: Gemm, tiles: int, k_tiles: int, sms: int, enough: float, few: bool, cluster_ks: Sequence[int]
) -> Iterator[dict[str, Any]]:
    if tiles >= enough or problem.ragged_axis:
        yield {}
    if problem.ragged_axis or not tiles:
        return
    for cluster_k in cluster_ks:
        if enough <= tiles * cluster_k <= 2 * sms and k_tiles >= 3 * cluster_k and not (few and cluster_k % 3 == 0):
            yield {"cluster_k": cluster_k}
    idle_share = 1 - tiles / round_up(tiles, sms)
    if idle_share < 0.08 or k_tiles < 2 * MIN_K_TILES_PER_UNIT or tiles * k_tiles < enough * MIN_K_TILES_PER_UNIT:
        return
    stream_k = {"scheduler": "stream_k", "decomposition": "hybrid"}
    yield stream_k | {"splits": 1}
    splits = max((splits for splits in SPLITS if (tiles % sms) * splits <= sms), default=1)
    if splits > 1:
        yield stream_k | {"splits": splits if tiles < sms else min(splits, 4)}


def variations(footprint: Footprint, device: Device, refit: Choices) -> Iterator[Choices]:
    """`refit` settles the stages after a change to the rest of shared memory."""
    config, tiling = footprint.config, expected_tiling(footprint)
    if tiling.total * footprint.cluster_size > device.usable_sms and min(tiling.tiles_m, tiling.tiles_n) > 1:
        for raster, breadth in (("along_m", tiling.tiles_n), ("along_n", tiling.tiles_m)):
            yield from ({"raster": raster, "swizzle": swizzle} for swizzle in SWIZZLES if swizzle < 2 * breadth)
    elif min(tiling.tiles_m, tiling.tiles_n) > 1:
        yield from ({"raster": raster, "swizzle": 1} for raster in ("along_m", "along_n"))
    yield {"raster": "along_batch", "swizzle": 1}
    yield from ({"stages": stages} for stages in {None, config.stages - 1, config.stages * 2 // 3, config.stages // 2})
    yield {"transpose_pass": not config.transpose_pass} if footprint.problem.element_bytes != 2 else {}
    if config.scheduler == "stream_k":
        yield from ({"splits": splits} for splits in (1, *SPLITS) if config.splits / 2 <= splits <= config.splits * 2)
    elif footprint.queued:
        yield from ({"fetch_ahead": depth, **refit} for depth in (1, 2, 4))
    elif tiling.total * footprint.cluster_size > 2 * device.usable_sms:
        yield {"scheduler": "dynamic_persistent", "fetch_ahead": None, "l2_prefetch": 0, **refit}
