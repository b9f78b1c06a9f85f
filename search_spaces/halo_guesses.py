"""What is probably fast with the halo loader."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd

from autotune.arithmetic import ceil_div, round_up
from autotune.device import Device
from autotune.footprint import BAND
from autotune.hardware import Hardware
from autotune.problems import Gemm, ImplicitGemm
from autotune.space import Choices

from . import guesses
from .specialised_guesses import CLUSTER_KS, SHAPES, half_an_sm, with_savings

MOST_FILTERS = 256  # with more, a line's MMAs outlast its load anyway


def row_of_taps(problem: Gemm) -> int:
    """In channels; 0 if the halo loader cannot serve."""
    return problem.halo.taps * BAND if isinstance(problem, ImplicitGemm) and problem.halo else 0


def tile_ks(problem: Gemm) -> Sequence[int]:
    """A weight gradient's K runs over pixels."""
    if not (channels := row_of_taps(problem)):
        return ()
    return (64, 128, 256) if problem.a_layout == "col" else (channels,)


def promising(problem: Gemm, device: Device, hardware: Hardware, few: bool) -> Iterator[Choices]:
    assert isinstance(problem, ImplicitGemm) and problem.halo
    swap, diagonal = problem.patches == "b", problem.halo.diagonal
    rows, filters = (problem.n, problem.m) if swap else (problem.m, problem.n)
    if filters > MOST_FILTERS and not diagonal:
        return
    tile_ns = {BAND} if diagonal else {min(round_up(filters, 16), widest) for widest in (32, 64, 128)}
    shapes = [(schedule, tile_m) for schedule, tile_ms in SHAPES.items() for tile_m in tile_ms]
    shapes += [("single", row_of_taps(problem))] * swap
    for (schedule, tile_m), tile_n, tile_k in product(shapes, sorted(tile_ns), tile_ks(problem)):
        tiles = ceil_div(rows, tile_m) * ceil_div(filters, tile_n) * problem.batch
        if tile_m > round_up(rows, 2 * BAND) or (schedule == "pingpong" and tiles <= device.usable_sms):
            continue
        shape = {"loader": "halo", "schedule": schedule, "tile": (tile_m, tile_n, tile_k)}
        if not guesses.looks_along_rows(problem) and not problem.tree.gated:
            shape["epilogue_tile"] = BAND << (schedule == "cooperative"), gcd(tile_n, 64)
        k_tiles, enough = ceil_div(problem.k, tile_k), device.usable_sms / 4
        for sharing in guesses.k_sharings(problem, tiles, k_tiles, device.usable_sms, enough, False, CLUSTER_KS):
            yield from with_savings(problem, shape | sharing, tiles, device, few)
            yield shape | sharing | {"carveout": half_an_sm(hardware)}
