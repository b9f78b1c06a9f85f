"""How many registers a config's threads need. The tests hold these estimates against ptxas."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotune.dtypes import DTYPES, FP8_DTYPES
from autotune.problems import TMA_ALIGNMENT, ImplicitGemm

if TYPE_CHECKING:
    from autotune.footprint import Footprint


def gather_registers(footprint: Footprint) -> int:
    problem, units = footprint.problem, footprint.gathered_units
    held = units * (5 if footprint.config.loader == "registers" else 1)
    patches = 8 + 4 * problem.rank if isinstance(problem, ImplicitGemm) else 0
    affine = 2 * TMA_ALIGNMENT // problem.element_bytes * DTYPES[problem.compute_dtype].size // 4
    return 8 + held + patches + footprint.activates * (affine + 8) + 8 * (problem.scaling == "block")


def scale_copy_registers(footprint: Footprint) -> int:
    """The loader's warp keeps an address for each 32 rows of activations."""
    rows = footprint.config.tile[footprint.config.swap]
    return 16 + 2 * (rows // 32) if footprint.problem.scaling == "block" else 0


def _mainloop_registers(footprint: Footprint) -> int:
    problem, config, columns = footprint.problem, footprint.config, footprint.columns
    scales = (4 + (columns // 4 if config.swap else 0)) * (problem.scaling == "block")
    if footprint.halo:
        return 3 * 16 + footprint.bands + 16 * config.swap  # three batches of fragments, and their addresses
    if footprint.tensor_columns:
        return 24 + scales if footprint.promoted else 0
    if config.mainloop == "wgmma":
        return columns // 2 + scales if footprint.promoted else 0
    if config.mainloop in ("simt", "dmma"):  # a few values of two rows in each band
        return footprint.bands * (16 if config.mainloop == "dmma" else 8) + 24 + footprint.multistage * columns // 4
    fragments = 4 * footprint.bands + columns // 4 + bool(problem.micro_scaling) * (footprint.bands + columns // 8)
    converted = problem.dtype in FP8_DTYPES or (problem.element_bytes == 1 and not all(footprint.k_major))
    parts = footprint.promoted * footprint.bands * columns // 2
    return 2 * fragments + parts + scales + converted * (4 * footprint.bands + 8) + (0 if footprint.multistage else 8)


def consumer_registers(footprint: Footprint) -> int:
    """The sums are exact; the rest is an estimate."""
    problem, config = footprint.problem, footprint.config
    words = DTYPES[problem.sum_dtype].size // 4
    sums = footprint.bands * footprint.columns // 2 * (2 if config.mainloop == "dmma" else words)
    mainloop = _mainloop_registers(footprint) + footprint.multistage * gather_registers(footprint)
    operands = sum(2 if operand.index else 1 for operand in footprint.tree.operands) * words
    epilogue = (footprint.slice_n - 16) * words + min(len(footprint.tree.nodes) - 1, 8) * words
    addresses = {"tma": 0, "staged": 8, "direct": 8}[config.epilogue_schedule] + 24 * (problem.out_layout != "row")
    schedule = {"static_persistent": 0, "stream_k": 16}.get(config.scheduler, 8)
    redoing = 16 * footprint.redoes_nan_sums
    return sums + operands + max(mainloop, epilogue + addresses + schedule) + redoing + 32
