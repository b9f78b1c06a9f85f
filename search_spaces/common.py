"""The axes and `auto` choices that every architecture has."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import gcd, prod
from typing import Any, ClassVar

from msgspec.structs import replace

from autotune.arithmetic import round_up
from autotune.config import Config
from autotune.device import Device
from autotune.footprint import BAND, REGISTERS_AT_LAUNCH, WARPGROUP, WARPS, Footprint, k_major_factors, summed_by
from autotune.hardware import REGISTERS_PER_SM
from autotune.problems import Gemm, ImplicitGemm, Problem
from autotune.space import Choices, Rule, Space
from autotune.tensor_memory import TCGEN05_BLOCKS
from autotune.tiling import MIN_K_TILES_PER_UNIT, Tiling, expected_tiling, sms_reached, split_of, typical_sizes

from . import rules
from .guesses import FEW_ROWS, L2_PREFETCHES, SPLITS, SWIZZLES

MOST_PREFETCHED_BYTES = 6 << 20  # about what memory delivers between two kernels; more would only delay the loads
SHORT_WALK = 8  # blocks


class CommonSpace(Space):
    rules: ClassVar[Sequence[Rule]] = rules.RULES
    schedulers: ClassVar[Mapping[str, str]] = {
        "persistent": "static_persistent",
        **{name: name for name in ("static_persistent", "dynamic_persistent", "stream_k", "group")},
    }
    epilogue_schedules: ClassVar[Sequence[str]]  # `auto` takes the first that is legal

    @abstractmethod
    def own_axes(self, problem: Gemm) -> dict[str, Sequence[Any]]: ...

    @abstractmethod
    def shapes(self, problem: Gemm, fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The fields with a tile, schedule, loader and perhaps a warp tile: at auto, then second choices."""

    def axes(self, problem: Problem) -> Mapping[str, Sequence[Any]]:
        problem = problem.gemm.widened
        best = self.auto_mainloop(problem)
        others = [name for name in ("dmma", "simt") if problem.element_bytes > 2 and self.hardware.rate(name, problem)]
        axes: dict[str, Sequence[Any]] = {
            "scheduler": ["group"] if problem.ragged_axis else ["static_persistent", "dynamic_persistent", "stream_k"],
            "mainloop": list(dict.fromkeys([best, *others])),
            "epilogue_schedule": self.epilogue_schedules,
            "swap": [False, True],
            "transpose_pass": [False, True],
            "raster": ["along_m", "along_n", "along_batch"],
            "swizzle": SWIZZLES,
            "decomposition": ["data_parallel", "split_k", "hybrid"],
            "splits": [1, *SPLITS],
            **self.own_axes(problem),
        }
        return {name: axes[name] for name in Config.__struct_fields__ if name in axes}

    def auto_mainloop(self, problem: Gemm) -> str:
        wgmma_reads = problem.element_bytes == 2 or all(k_major_factors(problem, True))
        names = [*["wgmma"] * wgmma_reads, "mma", *["dmma"] * (problem.dtype == "fp64")]
        return next((name for name in names if self.hardware.rate(name, problem)), "simt")

    def auto_loader(self, problem: Gemm, mainloop: str) -> str:
        if self.hardware.has_tma and not (isinstance(problem, ImplicitGemm) and problem.needs_gather):
            return "tma"
        rounds = mainloop == "wgmma" and problem.dtype == "fp32"
        return "registers" if self.hardware.capability < 80 or rounds else "cp_async"

    def completions(self, problem: Gemm, device: Device, choices: Choices) -> Iterator[Config]:
        given = {axis: value for axis, value in choices.items() if axis != "carveout"}
        given["scheduler"] = self.select_scheduler(problem, given.get("scheduler", "auto"))
        mainloop = given.setdefault("mainloop", self.auto_mainloop(problem))
        given.setdefault("loader", self.auto_loader(problem, mainloop))
        given.setdefault("dependent_launch", self.hardware.has_tma)
        # ldmatrix and wgmma transpose only 16-bit elements, and tcgen05 8-bit ones too.
        transposed_sizes = (1, 2) if mainloop in TCGEN05_BLOCKS and not problem.micro_scaling else (2,)
        wants_k_major = mainloop not in ("simt", "dmma") and problem.element_bytes not in transposed_sizes
        given.setdefault(
            "transpose_pass", wants_k_major and k_major_factors(problem, False) != k_major_factors(problem, True)
        )
        for fields in self.shapes(problem, given):
            yield from self._completed(problem, device, choices, fields)

    def _completed(self, problem: Gemm, device: Device, choices: Choices, fields: dict[str, Any]) -> Iterator[Config]:
        shaped = Footprint(problem, Config(**{"stages": 2, "epilogue_tile": (BAND, 8), **fields}))
        fields.setdefault("fetch_ahead", 2 if shaped.queued else 1)
        # Threads that copy a chunk out take 128 bytes of a row at once.
        widest = 64 if shaped.multistage and max(problem.matrix_element_bytes, default=4) <= 2 else 32
        columns = _auto_epilogue_columns(problem, max(shaped.out_columns, 1), widest)
        fields.setdefault("epilogue_tile", (BAND * shaped.team_m, columns))
        fields.setdefault("stages", 2)
        tiling = expected_tiling(shaped)
        if shaped.config.resident_b:  # then a cluster's tiles lie in one column
            few_columns = 1 < problem.batch <= device.usable_sms // max(4 * tiling.tiles_n, 1)
            fields = {"raster": "along_batch" if few_columns else "along_n", "swizzle": 1, **fields}
        if shaped.halo and shaped.halo.diagonal:  # a tile reads only its own 128 bytes of each pixel
            fields.setdefault("l2_promotion", 128)
        fields.setdefault("raster", "along_m" if tiling.tiles_n > tiling.tiles_m else "along_n")
        fields.setdefault("swizzle", _auto_swizzle(shaped.config, tiling, fields["raster"], device))
        if not (shaped.queued or shaped.gathers) and problem.bytes_moved <= MOST_PREFETCHED_BYTES:
            fields.setdefault("l2_prefetch", L2_PREFETCHES[-1] * (min(typical_sizes(problem)[:2]) <= FEW_ROWS))
        if fields["scheduler"] == "stream_k":
            wave = max(device.usable_sms // shaped.cluster_size, 1)
            fields |= _auto_decomposition(shaped.config, tiling, wave, choices)
        for name in [choices["epilogue_schedule"]] if "epilogue_schedule" in choices else self.epilogue_schedules:
            buffers = 1 if name == "staged" and shaped.multistage else 2
            config = Config(**{"epilogue_stages": buffers, **fields, "epilogue_schedule": name})
            if "stages" not in choices:
                free_bytes = self.hardware.shared_bytes - round_up(choices.get("carveout", 0), 128)
                footprint = Footprint(problem, config)
                stages = min(footprint.stages_within(free_bytes), rules.most_stages(footprint))
                config = replace(config, stages=max(stages, 1 if "carveout" in choices else 2))
            yield config

    def suits_related_devices(self, problem: Problem, config: Config) -> bool:
        """Models of one architecture, such as the H100 and the H20, differ widely in their fp64 rate."""
        return config.mainloop != "dmma" or problem.dtype == "fp64"

    def resident_clusters(self, footprint: Footprint, device: Device) -> int:
        hardware, threads = self.hardware, round_up(footprint.threads, WARPGROUP)
        registers = REGISTERS_AT_LAUNCH if footprint.borrows_registers else footprint.registers
        system = hardware.system_shared_bytes
        blocks = min(
            (hardware.shared_bytes + system) // (footprint.shared_bytes + system),
            REGISTERS_PER_SM // (registers * threads),
            hardware.threads_per_sm // threads,
        )
        size, blocks = footprint.cluster_size, 1 if device.reserved_sms else max(blocks, 1)
        return max(sms_reached(device.usable_sms * blocks, size) // size, 1)

    def flops_per_clock(self, problem: Gemm, mainloop: str | None = None) -> int:
        problem = summed_by(problem, mainloop)
        return self.hardware.rate(mainloop or self.auto_mainloop(problem), problem)


def warp_tiles(tile: Sequence[int], warpgroups: int) -> list[tuple[int, int]]:
    """The ways to share a tile among so many warpgroups. Squarer ones read less shared memory, so they come first."""
    splits = [along_m for along_m in (1, 2, 4) if warpgroups % along_m == 0]
    shapes = [(max(tile[0] // WARPS // along_m, 1), max(tile[1] * along_m // warpgroups, 1)) for along_m in splits]
    return sorted(shapes, key=sum)


def _auto_epilogue_columns(problem: Gemm, out_columns: int, widest: int) -> int:
    nodes = problem.tree.nodes
    if any(node.op == "topk_softmax" for node in nodes):
        return out_columns
    blocks = [int(node.value or 0) for node in nodes if node.op == "block_max"]
    return gcd(max([64 if max(problem.matrix_element_bytes, default=2) == 1 else widest, *blocks]), out_columns)


def _auto_swizzle(config: Config, tiling: Tiling, raster: str, device: Device) -> int:
    """A wave covers a short walk anyway, and would only cut a band in two, so that its lines are read twice."""
    walk = tiling.tiles_m * config.cluster[0] if raster == "along_m" else tiling.tiles_n * config.cluster[1]
    if walk <= SHORT_WALK and tiling.total * prod(config.cluster) > 3 * device.usable_sms:
        return 1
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
    if units > tiles and units % tiles == 0 and units // tiles in SPLITS:
        return {"decomposition": "split_k", "splits": units // tiles}
    return {"decomposition": "hybrid"}
