"""Hopper: its hardware facts, its axes and its `auto` choices."""

from collections.abc import Iterator, Mapping, Sequence
from math import gcd
from typing import Any, ClassVar

from msgspec.structs import replace

from autotune.arithmetic import round_up
from autotune.config import Config
from autotune.device import Device
from autotune.footprint import BAND, REGISTERS_AT_LAUNCH, Footprint, k_major_factors
from autotune.problems import Gemm, Problem
from autotune.space import Choices, Space
from autotune.tiling import MIN_K_TILES_PER_UNIT, Tiling, expected_tiling, split_of

from . import sm90_guesses as guesses
from . import sm90_rules as rules

SHARED_BYTES_PER_SM = 233_472  # of which each block's system share is 1024
REGISTERS_PER_SM = 65_536
# A cluster lies within one GPC, so clusters of each size reach only this many of an H100's 132 SMs.
SMS_REACHED = {3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}


class Hopper(Space):
    arch, target = "sm90", "sm_90a"
    reference_device = Device(
        name="NVIDIA H100 80GB HBM3", arch="sm90", sms=132, clock_mhz=1980, memory_gb_per_s=3352, l2_bytes=50 << 20
    )
    rules = rules.RULES
    schedulers: ClassVar[Mapping[str, str]] = {
        "persistent": "static_persistent",
        **{name: name for name in ("static_persistent", "dynamic_persistent", "stream_k", "group")},
    }

    def axes(self, problem: Problem) -> Mapping[str, Sequence[Any]]:
        problem = problem.gemm
        tile_ks = [size // problem.element_bytes for size in (128, 256)]
        best = _auto_mainloop(problem)
        return {
            "tile": [(m, n, k) for m in (64, 128, 192, 256, 512) for n in guesses.TILE_NS for k in tile_ks],
            "cluster": [(1, 1), (2, 1), (1, 2), (2, 2)],
            "stages": range(2, 26),
            "schedule": ["single", "cooperative", "pingpong"],
            "scheduler": ["group"] if problem.ragged_axis else ["static_persistent", "dynamic_persistent", "stream_k"],
            "mainloop": list(dict.fromkeys([best, "dmma", "simt"])) if problem.element_bytes > 2 else [best],
            "epilogue_tile": [(m, n) for m in (64, 128) for n in sorted({*guesses.TILE_NS, *range(8, 129, 8)})],
            "epilogue_schedule": ["tma", "staged", "direct"],
            "epilogue_stages": [1, 2, 3, 4],
            "swap": [False, True],
            "cluster_k": [1, *guesses.CLUSTER_KS],
            "transpose_pass": [False, True],
            "raster": ["along_m", "along_n"],
            "swizzle": guesses.SWIZZLES,
            "decomposition": ["data_parallel", "split_k", "hybrid"],
            "splits": [1, *guesses.SPLITS],
            "fetch_ahead": [1, 2, 4],
            "l2_prefetch": guesses.L2_PREFETCHES,
            "dependent_launch": [True, False],
        }

    def completions(self, problem: Gemm, device: Device, choices: Choices) -> Iterator[Config]:
        fields = {axis: value for axis, value in choices.items() if axis != "carveout"}
        tile_m, tile_n, _ = fields.setdefault("tile", (128, 128, 128 // problem.element_bytes))
        alone = "single" if fields.get("cluster_k", 1) > 1 else "pingpong"
        schedule = fields.setdefault("schedule", alone if tile_m % (2 * BAND) else "cooperative")
        scheduler = fields["scheduler"] = self.select_scheduler(problem, fields.get("scheduler", "auto"))
        mainloop = fields.setdefault("mainloop", _auto_mainloop(problem))
        needs_k_major = mainloop == "wgmma" and problem.element_bytes != 2
        fields.setdefault("transpose_pass", needs_k_major and not all(k_major_factors(problem, False)))
        fields.setdefault("fetch_ahead", 2 if scheduler in ("dynamic_persistent", "group") else 1)
        out_tile_n = max(tile_n >> (problem.tree.gated and not fields.get("swap")), 1)
        epilogue_rows = 2 * BAND if schedule == "cooperative" else BAND
        fields.setdefault("epilogue_tile", (epilogue_rows, _auto_epilogue_columns(problem, out_tile_n)))
        fields.setdefault("stages", 2)
        draft = Footprint(problem, Config(**fields))
        tiling = expected_tiling(draft)
        fields.setdefault("raster", "along_m" if tiling.tiles_n > tiling.tiles_m else "along_n")
        fields.setdefault("swizzle", _auto_swizzle(tiling))
        if scheduler == "stream_k":
            fields |= _auto_decomposition(
                draft.config, tiling, max(device.usable_sms // draft.cluster_size, 1), choices
            )
        for name in [choices["epilogue_schedule"]] if "epilogue_schedule" in choices else ["tma", "staged", "direct"]:
            fields["epilogue_schedule"] = name
            config = Config(**fields)
            if "stages" not in choices:
                free_bytes = rules.SHARED_BYTES - round_up(choices.get("carveout", 0), 128)
                stages = Footprint(problem, config).stages_within(free_bytes)
                config = replace(config, stages=max(stages, 1 if "carveout" in choices else 2))
            yield config

    def promising(self, problem: Gemm, device: Device, few: bool) -> Iterator[Choices]:
        best = _auto_mainloop(problem)
        yield from guesses.promising(problem, device, few, best)
        if best == "simt" and problem.dtype == "fp32" and not few:
            yield from guesses.promising(problem, device, few, "dmma")

    def suits_related_devices(self, problem: Problem, config: Config) -> bool:
        """The H800 and the H20 have a small fraction of the H100's fp64 rate."""
        return config.mainloop != "dmma" or problem.dtype == "fp64"

    def variations(self, problem: Gemm, device: Device, config: Config) -> Iterator[Choices]:
        return guesses.variations(problem, device, config)

    def stage_counts(self, footprint: Footprint) -> range:
        return rules.stage_counts(footprint)

    def resident_clusters(self, footprint: Footprint, device: Device) -> int:
        registers = REGISTERS_AT_LAUNCH if footprint.borrows_registers else footprint.registers
        blocks = min(
            SHARED_BYTES_PER_SM // (footprint.shared_bytes + 1024),
            REGISTERS_PER_SM // (registers * round_up(footprint.threads, 128)),
        )
        size, blocks = footprint.cluster_size, 1 if device.reserved_sms else max(blocks, 1)
        return max(device.usable_sms * blocks * SMS_REACHED.get(size, 132) // 132 // size, 1)

    def flops_per_clock(self, problem: Gemm, mainloop: str | None = None) -> int:
        mainloop = mainloop or _auto_mainloop(problem)
        if mainloop == "simt":
            return 128 if problem.sum_dtype != "fp32" else 256
        return 256 if mainloop == "dmma" else 8192 // problem.element_bytes


def _auto_mainloop(problem: Gemm) -> str:
    if problem.dtype == "fp64":
        return "dmma"
    true_fp32 = problem.dtype == "fp32" and problem.precision != "tf32"
    return "simt" if true_fp32 or (problem.element_bytes != 2 and not all(k_major_factors(problem, True))) else "wgmma"


def _auto_epilogue_columns(problem: Gemm, out_tile_n: int) -> int:
    nodes = problem.tree.nodes
    if any(node.op == "topk_softmax" for node in nodes):
        return out_tile_n
    blocks = [int(node.value or 0) for node in nodes if node.op == "block_max"]
    return gcd(max([64 if max(problem.matrix_element_bytes, default=2) == 1 else 32, *blocks]), out_tile_n)


def _auto_swizzle(tiling: Tiling) -> int:
    fewest = min(tiling.tiles_m, tiling.tiles_n)
    return 8 if fewest >= 6 else 4 if fewest >= 3 else 2 if fewest == 2 else 1


def _auto_decomposition(config: Config, tiling: Tiling, wave: int, choices: Choices) -> dict[str, Any]:
    """CUTLASS's heuristic: split only where the last wave is under half full and K is long."""
    if "decomposition" in choices:
        return {"splits": choices.get("splits", 2 if config.decomposition == "split_k" else 1)}
    if "splits" in choices:
        return {"decomposition": "split_k" if config.splits > 1 else "hybrid"}
    tail = tiling.total % wave
    if not tail or 2 * tail >= wave or tiling.k_tiles <= MIN_K_TILES_PER_UNIT:
        return {}
    tiles, units = split_of(replace(config, decomposition="hybrid"), tiling, wave)
    if units > tiles and units % tiles == 0 and units // tiles in guesses.SPLITS:
        return {"decomposition": "split_k", "splits": units // tiles}
    return {"decomposition": "hybrid"}


SPACE = Hopper()
