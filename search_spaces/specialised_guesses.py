"""What is probably fast where warps specialise."""

from collections.abc import Iterator
from math import gcd
from typing import Any

from autotune.arithmetic import ceil_div, round_up
from autotune.config import Config
from autotune.device import Device
from autotune.footprint import BAND, Footprint
from autotune.hardware import Hardware
from autotune.problems import Gemm, GroupedGemm, ImplicitGemm
from autotune.space import Choices
from autotune.tiling import expected_tiling, sms_reached, typical_sizes

from . import guesses
from .guesses import FEW_ROWS, L2_PREFETCHES

TILE_NS = (*range(8, 64, 8), *range(64, 257, 16))
COMMON_TILE_NS = (8, 16, 32, 64, 128, 192, 256)
FEW_TILE_NS = tuple(sorted((*COMMON_TILE_NS, 48, 96, 160, 224)))  # for untuned calls, which should share kernels
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
CLUSTER_KS = (2, 3, 4, 6, 8)
MOST_RESIDENT_BYTES = 160 << 10
LOADERS = ("tma", "cp_async", "registers")
_MOST_SUMS = {
    "wgmma": 256 * 192,
    "tcgen05": 128 * 256,
    "tcgen05_2sm": 128 * 256,
    "tcgen05_scaled": 128 * 128,
    "mma_scaled": 128 * 128,
    "mma": 256 * 128,
    "simt": 256 * 128,
    "dmma": 128 * 128,
}  # that a block's registers hold
SHAPES = {"single": (64, 128), "cooperative": (128, 256, 512), "pingpong": (64, 128, 192, 256)}


def half_an_sm(hardware: Hardware) -> int:
    """As a carve-out it lets a second block in, be it the next kernel's."""
    return hardware.shared_bytes // 2 + hardware.system_shared_bytes


def promising(problem: Gemm, device: Device, hardware: Hardware, few: bool, mainloop: str) -> Iterator[Choices]:
    m, n, k, count = typical_sizes(problem)
    sms, tile_k = device.usable_sms, 128 // problem.element_bytes
    k_tiles = ceil_div(k, tile_k)
    shapes = list(_tile_shapes(problem, max(m, 1), max(n, 1), sms, few, mainloop))
    counts = [count * tiles_m * tiles_n for *_, tiles_m, tiles_n in shapes]
    (enough, most), cluster_ks = guesses.useful_tile_counts(counts, sms), CLUSTER_KS * (hardware.largest_cluster > 1)
    for swap, schedule, (tile_m, tile_n), tiles_m, tiles_n in shapes:
        tiles = tiles_m * tiles_n * count
        if (schedule == "pingpong" and tiles <= sms) or tiles > most:
            continue
        shape = {"mainloop": mainloop, "swap": swap, "schedule": schedule, "tile": (tile_m, tile_n, tile_k)}
        if problem.scaling == "block" and m > 256:  # a row's scales, read one by one, would compete with wgmma
            shape["transpose_pass"] = True
        if problem.is_misaligned("b") and problem.a_layout == problem.b_layout == "row" and n < BAND and not swap:
            shape["transpose_pass"] = True  # it is copied anyway, and a narrow tile then loads in whole lines
        small_stage = (tile_m + tile_n) * 128 <= 28 * 1024 and schedule != "pingpong"
        for sharing in guesses.k_sharings(problem, tiles, k_tiles, sms, enough, few, cluster_ks):
            clusters = [(1, 1)] + [(2, 1)] * (tiles_m > 1 and tile_n >= 64)
            clusters += [(1, 2)] * (tiles_n > 1 and not (few and m <= FEW_ROWS))
            if not (few or problem.ragged_axis or sharing.get("splits") == 1):
                room = sms_reached(sms, 4) // (count * sharing.get("cluster_k", 1) * sharing.get("splits", 1))
                clusters += _clusters_of_four((tile_m, tile_n), tiles_m, tiles_n, room)
            for cluster in clusters[: hardware.largest_cluster]:
                choices = shape | sharing | {"cluster": cluster}
                if tile_m * tile_n >= 128 * 256:  # the narrower auto epilogue tile may leave room for one more stage
                    yield from with_savings(problem, dict(choices), tiles, device, few)
                if "wgmma" in hardware.rates:  # elsewhere it follows the warp tile
                    choices |= _epilogue(problem, swap, schedule, tile_m, tile_n, sharing.get("cluster_k", 1))
                yield from with_savings(problem, choices, tiles, device, few)
                if isinstance(problem, ImplicitGemm) and cluster == (1, 1) and not few:
                    yield from (choices | {"loader": loader} for loader in LOADERS[1:])
                if small_stage and cluster == (1, 1):
                    yield choices | {"carveout": half_an_sm(hardware)}
                if tile_m + tile_n <= 2 * BAND and cluster == (1, 1):  # their barriers take longer than their sums
                    yield choices | {"carveout": half_an_sm(hardware), "tile": (tile_m, tile_n, 2 * tile_k)}


def _clusters_of_four(tile: tuple[int, int], tiles_m: int, tiles_n: int, room: int) -> Iterator[tuple[int, int]]:
    """One wave of small tiles waits for L2, less so if four blocks share the longer side. `room` is in blocks."""
    if 2 * tile[1] >= 3 * tile[0] and tiles_m > 2 and round_up(tiles_m, 4) * tiles_n <= room:
        yield 4, 1
    if 2 * tile[0] >= 3 * tile[1] and tiles_n > 2 and round_up(tiles_n, 4) * tiles_m <= room:
        yield 1, 4


def with_savings(problem: Gemm, choices: Choices, tiles: int, device: Device, few: bool) -> list[Choices]:
    """The choices, and the same with a pass, a wait or repeated loads spared, where the problem has them."""
    forms = [choices]
    if choices.get("scheduler") == "stream_k" and not problem.epilogue:
        forms.append({**choices, "sum_pass": True})
    halo = choices.get("loader") == "halo"
    if few and not halo:  # the others depend on a product's sizes, and untuned calls should share kernels
        return forms
    if problem.is_misaligned("ab"[choices.get("swap", False)]) and choices["tile"][0] <= 2 * BAND:
        forms += [{**each, "realign": True} for each in forms]
    depth = 0 if halo else problem.k * problem.element_bytes
    if 2 * tiles > 3 * device.usable_sms and depth * choices["tile"][1] <= MOST_RESIDENT_BYTES:
        forms.append({**choices, "resident_b": True})
    return forms


def _tile_shapes(
    problem: Gemm, m: int, n: int, sms: int, few: bool, mainloop: str
) -> Iterator[tuple[bool, str, tuple[int, int], int, int]]:
    """(swap, schedule, tile M and N, tiles along M, tiles along N) for the tiles that are not mostly padding."""
    gated, ragged = problem.tree.gated, isinstance(problem, GroupedGemm) and problem.ragged != "k"
    whole_rows = guesses.looks_along_rows(problem)
    # Swapping suits few rows, and lets a convolution with few filters use the widest MMA.
    swaps = m <= 512 or (n <= 128 and (isinstance(problem, ImplicitGemm) or problem.is_misaligned("b")))
    # It also cuts M in steps of 16, not 64, which may fill the last of a few waves.
    few_waves = not (few or ragged) and m * n * problem.batch <= 4 * sms * 128 * 256
    for swap in (False, True) if (swaps or few_waves) and not whole_rows else (False,):
        rows, columns = (n << gated, m + ragged * (m // 2 + 8)) if swap else (m, n << gated)
        widest = next(
            (
                size
                for size in COMMON_TILE_NS
                if size >= max(columns, 16 if swap else 64 if isinstance(problem, ImplicitGemm) else 32)
            ),
            256,
        )
        tile_ns = [size for size in (FEW_TILE_NS if few else TILE_NS) if size <= max(widest, 256 * whole_rows)]
        if few and swap and FEW_ROWS < m <= 512:  # padding would cost much, so share the rows out evenly
            tile_ns = sorted({round_up(ceil_div(columns, parts), 16) for parts in (1, 2, 3, 4)} & set(TILE_NS))
        if swap and not swaps:
            tile_ns = [size for size in tile_ns if size > BAND and size % BAND]
        for schedule, tile_ms in SHAPES.items():
            for tile_m in tile_ms:
                if tile_m > max(
                    round_up(rows, 128) * 2 if rows > 256 else round_up(rows, BAND), 128 * (gated and swap)
                ):
                    continue
                if tile_m == 512 and mainloop == "wgmma" and columns > 96:
                    continue
                for tile_n in tile_ns:
                    if tile_m * tile_n > _MOST_SUMS[mainloop]:
                        break
                    if tile_n >= min(32, columns) or tile_n == tile_ns[-1] or (swap and ragged):
                        tiles_n = ceil_div(m if swap else columns, tile_n)
                        yield swap, schedule, (tile_m, tile_n), ceil_div(rows, tile_m), tiles_n


def _epilogue(problem: Gemm, swap: bool, schedule: str, tile_m: int, tile_n: int, cluster_k: int) -> dict[str, Any]:
    """128-byte rows make the fewest barriers and stores, but blocks that split K should finish as many chunks each."""
    if guesses.looks_along_rows(problem):
        return {}
    rows = 2 * BAND if schedule == "cooperative" else BAND
    gated, narrow = (
        problem.tree.gated,
        max(problem.matrix_element_bytes, default=4) <= 2 and len(problem.tree.outputs) == 1,
    )
    bands, out_tile_n = tile_m // BAND >> (gated and swap), tile_n >> (gated and not swap)
    if problem.is_misaligned("out") and problem.out_layout == "row" and narrow and not swap and cluster_k == 1:
        # Each staged row ends in two partial sectors, so the wider the better.
        columns = out_tile_n if out_tile_n <= 192 else out_tile_n // 2
        return {"epilogue_tile": (rows, columns), "epilogue_stages": 1, "epilogue_schedule": "staged"}
    widths = [columns for columns in (64, 32, 16, 8)[not narrow :] if out_tile_n % columns == 0]
    if not widths:
        return {}
    columns = min(widths, key=lambda each: ceil_div(bands * out_tile_n // each, cluster_k) * (each + 8))
    return {"epilogue_tile": (rows, columns)}


def variations(problem: Gemm, device: Device, hardware: Hardware, config: Config) -> Iterator[Choices]:
    footprint = Footprint(problem, config)
    tiling = expected_tiling(footprint)
    tile_m, tile_n, tile_k = config.tile
    refit = {"stages": None if footprint.shared_bytes > hardware.shared_bytes // 2 else config.stages}
    yield from guesses.variations(footprint, device, refit)
    if not (many := tiling.total * footprint.cluster_size > 2 * device.usable_sms):
        yield from ({"l2_prefetch": depth} for depth in L2_PREFETCHES)
    yield from ({"l2_promotion": size} for size in (128, 256))
    yield {"sum_pass": not config.sum_pass}
    yield {"resident_b": not config.resident_b, "stages": None, "raster": None, "swizzle": None}
    yield {"dependent_launch": not config.dependent_launch}
    yield {"stages": None, "carveout": half_an_sm(hardware)}
    other_k = 2 * tile_k if tile_k * problem.element_bytes == 128 else tile_k // 2
    yield {"tile": (tile_m, tile_n, other_k), "stages": refit["stages"] and config.stages * tile_k // other_k}
    yield from ({"epilogue_schedule": name, "epilogue_stages": 2} | refit for name in ("tma", "staged", "direct"))
    for columns in {gcd(footprint.out_columns, widest) for widest in (32, 64, 128)}:
        yield {
            "epilogue_tile": (config.epilogue_tile[0], columns),
            "epilogue_stages": min(config.epilogue_stages, 2),
        } | refit
    yield from ({"epilogue_stages": stages} | refit for stages in (1, 2, 3, 4) if stages <= footprint.chunks)
    yield from ({"cluster": cluster} for cluster in CLUSTERS[: 4 if many else None])
    if isinstance(problem, ImplicitGemm):
        for loader in LOADERS:
            yield {"loader": loader, "fetch_ahead": None, "l2_prefetch": 0} | refit
    if config.warp_tile:
        rows, columns = config.warp_tile
        for other in ((2 * rows, columns // 2), (rows // 2, 2 * columns)):
            yield {"warp_tile": other, "epilogue_tile": None} | refit
