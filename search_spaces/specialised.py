"""From sm90: one warp or warpgroup loads while others sum."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from autotune.config import Config
from autotune.device import Device
from autotune.footprint import BAND, WARPS
from autotune.problems import Gemm, ImplicitGemm
from autotune.space import Choices

from . import halo_guesses
from . import specialised_guesses as guesses
from .common import CommonSpace, warp_tiles
from .guesses import L2_PREFETCHES
from .rules import MAX_RING_SLOTS

TILE_MS = (64, 128, 192, 256, 512)


class Specialised(CommonSpace):
    epilogue_schedules = ("tma", "staged", "direct")

    def own_axes(self, problem: Gemm) -> dict[str, Sequence[Any]]:
        tile_ks, clusters = [size // problem.element_bytes for size in (128, 256)], self.hardware.largest_cluster > 1
        axes: dict[str, Sequence[Any]] = {
            "tile": [(m, n, k) for m in TILE_MS for n in guesses.TILE_NS for k in tile_ks],
            "cluster": guesses.CLUSTERS if clusters else [(1, 1)],
            "stages": range(2, MAX_RING_SLOTS + 1),
            "schedule": ["single", "cooperative", "pingpong"],
            "epilogue_tile": [(m, n) for m in (64, 128) for n in sorted({*guesses.TILE_NS, *range(8, 129, 8)})],
            "epilogue_stages": [1, 2, 3, 4],
            "cluster_k": [1, *guesses.CLUSTER_KS * clusters],
            "fetch_ahead": [1, 2, 4],
            "l2_prefetch": L2_PREFETCHES,
            "l2_promotion": [128, 256],
            "dependent_launch": [True, False],
            "sum_pass": [False, True],
        }
        if "wgmma" in self.hardware.rates:
            axes |= {"realign": [False, True], "resident_b": [False, True]}
        if isinstance(problem, ImplicitGemm):
            axes["loader"] = guesses.LOADERS
            if depths := self._halo_depths(problem):
                axes["loader"] = (*guesses.LOADERS, "halo")
                axes["tile"] = sorted({*axes["tile"], *product(TILE_MS, guesses.TILE_NS, depths)})
        if "wgmma" not in self.hardware.rates:
            columns = sorted({*guesses.TILE_NS, *range(8, 129, 8)})
            axes["warp_tile"] = [(m // WARPS, n) for m in TILE_MS for n in columns]
        return axes

    def _halo_depths(self, problem: Gemm) -> Sequence[int]:
        return halo_guesses.tile_ks(problem) if "wgmma" in self.hardware.rates else ()

    def completions(self, problem: Gemm, device: Device, choices: Choices) -> Iterator[Config]:
        """Only the halo loader takes a K tile of more than one strip, and its patches settle `swap`."""
        if depths := self._halo_depths(problem):
            deep = "tile" in choices and choices["tile"][2] > BAND
            if choices.get("loader", "halo" if deep else "") == "halo":
                swap = problem.a_layout == "col"
                rows = halo_guesses.row_of_taps(problem) if swap else 2 * BAND
                choices = {"loader": "halo", "swap": swap, "tile": (rows, BAND, depths[0]), **choices}
        return super().completions(problem, device, choices)

    def shapes(self, problem: Gemm, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        tile = fields.setdefault("tile", (128, 128, 128 // problem.element_bytes))
        alone = "single" if fields.get("cluster_k", 1) > 1 else "pingpong"
        schedule = fields.setdefault("schedule", alone if tile[0] % (2 * BAND) else "cooperative")
        if "wgmma" in self.hardware.rates or "warp_tile" in fields:
            yield fields
        else:
            yield from (fields | {"warp_tile": each} for each in warp_tiles(tile, 1 + (schedule == "cooperative")))

    def promising(self, problem: Gemm, device: Device, few: bool) -> Iterator[Choices]:
        best, hardware = self.auto_mainloop(problem), self.hardware
        yield from guesses.promising(problem, device, hardware, few, best)
        if self._halo_depths(problem):
            yield from halo_guesses.promising(problem, device, hardware, few)
        rivals_simt = hardware.rate("dmma", problem) >= hardware.rate("simt", problem)
        if best == "simt" and rivals_simt and not few:
            yield from guesses.promising(problem, device, hardware, few, "dmma")

    def variations(self, problem: Gemm, device: Device, config: Config) -> Iterator[Choices]:
        return guesses.variations(problem, device, self.hardware, config)
