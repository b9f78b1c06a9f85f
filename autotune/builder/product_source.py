"""The CUDA source of one kernel: its constants, then one part of each kind from kernels/."""

from autotune.builder import compiler, params
from autotune.builder.fusion_source import fusion_source
from autotune.config import Config
from autotune.footprint import LINE_CLASSES, QUEUE_SLOT_BYTES, UNIT_BYTES, Footprint
from autotune.problems import ImplicitGemm, Problem
from autotune.problems.correlation import STRIP_BYTES
from autotune.problems.halo import DIAGONAL_BLOCK
from autotune.search_spaces import space_for
from autotune.tiling import FAN_IN, SUM_LEVELS

_WGMMA_TYPES = {
    "bf16": "f32.bf16.bf16",
    "fp16": "f32.f16.f16",
    "fp32": "f32.tf32.tf32",
    "e4m3": "f32.e4m3.e4m3",
    "e5m2": "f32.e5m2.e5m2",
    "int8": "s32.s8.s8",
}


def build_product(problem: Problem, config: Config, arch: str) -> compiler.Binary:
    return compiler.build(product_source(problem, config, arch), space_for(arch).target)


def product_source(problem: Problem, config: Config, arch: str) -> str:
    """Holds no run-time axis, and no size but a resident b's K, so many problems and configs share a cubin."""
    footprint = Footprint(problem, config)
    shape = params.params_shape(footprint)
    parts = [
        f"schedulers/{config.scheduler}",
        "schedulers/block_feed" if footprint.multistage else "schedulers/feed",
        f"loaders/{_loader(footprint)}",
        *["loaders/real_terms"] * shape.real_terms,
        f"mainloops/{_mainloop(footprint, arch)}",
        "epilogues/operands",
        "epilogues/outputs",
        "epilogues/reductions",
    ]
    structs = (
        params.Tensor,
        params.Fold,
        params.Lines,
        params.Image,
        params.Geometry,
        params.Skew,
        params.RealTerms,
        params.Schedule,
        params.product_type(shape),
        params.params_type(shape),
    )
    return "\n".join(
        [
            prelude(footprint, arch),
            *["#define STRUCTURAL_ZEROS"] * shape.real_terms,
            _wgmma_macros(footprint) if config.mainloop == "wgmma" else "",
            *(f'#include "{part}.cuh"' for part in parts),
            f"using Feed = {'Block' if footprint.multistage else 'Queued' if footprint.queued else 'Direct'}Feed;",
            fusion_source(footprint),
            f'#include "{"multistage" if footprint.multistage else "product"}.cuh"',
            '#include "passes/add_parts.cuh"' * config.sum_pass,
            params.layout_assertions(*structs),
        ]
    )


def _loader(footprint: Footprint) -> str:
    if footprint.patches_side is None:
        return "tiled_gather" if footprint.gathers else "skewed_tma" if footprint.config.realign else "tiled_tma"
    if footprint.halo:
        return "halo_tma"
    return "im2col_gather" if footprint.multistage else "im2col_mixed" if footprint.gathers else "im2col_tma"


def _mainloop(footprint: Footprint, arch: str) -> str:
    if (name := footprint.config.mainloop) == "mma" and space_for(arch).hardware.capability < 75:
        return "mma_volta"
    if footprint.tensor_columns:
        return "tcgen05"
    if footprint.halo:
        return "wgmma_halo"
    return "wgmma_promoted" if name == "wgmma" and footprint.promoted else name.removesuffix("_scaled")


def prelude(footprint: Footprint, arch: str) -> str:
    """The types and constants that every part may use."""
    problem, config = footprint.problem, footprint.config
    layout = footprint.shared_layout(config.stages)
    constants: dict[str, int] = {
        **dict(zip(("TILE_M", "TILE_N", "TILE_K"), config.tile, strict=True)),
        **dict(zip(("CLUSTER_M", "CLUSTER_N", "CLUSTER_K"), (*config.cluster, config.cluster_k), strict=True)),
        **dict(zip(("A_K_MAJOR", "B_K_MAJOR"), footprint.k_major, strict=True)),
        **params.params_shape(footprint).lengths,
        **{region: layout[region] for region in layout if region not in ("PIPELINE", "END")},
        "STAGES": config.stages,
        "SWAP": config.swap,
        "GATED": footprint.tree.gated,
        "SEGMENT_M": footprint.segment_m,
        "SEGMENT_N": footprint.segment_n,
        "STAGE_SCALE_BYTES": footprint.stage_scale_bytes,
        "BLOCK_SCALED": problem.scaling == "block",
        "MICRO_SCALED": bool(problem.micro_scaling),
        "SCALES_TRANSPOSED": footprint.transposes_scales,
        "THREADS": footprint.threads,
        "CONSUMERS": footprint.consumers,
        "TEAM_N": footprint.team_n,
        "PAIR": footprint.pair,
        "TENSOR_COLUMNS": footprint.tensor_columns,
        "TEAM_K": config.warp_k,
        "GATHERS": footprint.gathers,
        "GATHERERS": footprint.gatherers,
        "THROUGH_REGISTERS": config.loader == "registers",
        "PARTIAL_UNITS": footprint.has_partial_units,
        "PROMOTED": footprint.promoted,
        "PINGPONG": config.schedule == "pingpong",
        "PRODUCER_REGISTERS": footprint.register_shares[0],
        "CONSUMER_REGISTERS": footprint.register_shares[1] * footprint.borrows_registers,
        "REALIGNS": config.realign,
        "LINE_CLASSES": LINE_CLASSES,
        "RESIDENT_K_TILES": footprint.resident_k_tiles,
        "SUM_PASS": config.sum_pass,
        "STREAM_K": config.scheduler == "stream_k",
        "FAN_IN": FAN_IN,
        "SUM_LEVELS": SUM_LEVELS,
        "QUEUED": footprint.queued,
        "FETCH_AHEAD": config.fetch_ahead,
        "QUEUE_SLOT_BYTES": QUEUE_SLOT_BYTES,
        "RAGGED_M": problem.ragged_axis == "m" and not config.swap,
        "RAGGED_N": problem.ragged_axis == "m" and config.swap,
        "RAGGED_K": problem.ragged_axis == "k",
        "CHUNK_N": footprint.chunk_n,
        "SLICE_N": footprint.slice_n,
        "TMA_EPILOGUE": config.epilogue_schedule == "tma",
        "STAGED_EPILOGUE": config.epilogue_schedule != "direct",
        "EPILOGUE_STAGES": config.epilogue_stages,
        "STRIDED_OUT": problem.out_layout == "strided",
        "ALIGNED_OUT": not problem.is_misaligned("out"),
        "APPROXIMATE": problem.allows_approximation,
        "A_BYTES": footprint.a_bytes,
        "A_LOADED_BYTES": footprint.a_loaded_bytes,
        "PIPELINE_BYTES": layout["RESIDENT"],
        "EPILOGUE_BYTES": footprint.epilogue_offsets[1],
        "OPERAND_BARRIER_COUNT": footprint.operand_barriers,
    }
    if isinstance(problem, ImplicitGemm):
        constants |= {"CONV_RANK": problem.rank, "PATCHES_ARE_A": footprint.patches_side == 0}
        constants |= {
            "ACTIVATES": footprint.activates,
            "ROUNDS_PATCHES": config.mainloop == "wgmma" and problem.dtype == "fp32",
        }
    if halo := footprint.halo:
        constants |= {
            "TAPS": halo.taps,
            "TAP_STEP": halo.tap_step,
            "TAP_UNITS": halo.tap_bytes // UNIT_BYTES if footprint.k_major[0] else STRIP_BYTES // UNIT_BYTES,
            "PIXEL_STEP": halo.pixel_step,
            "ROW_GAP": halo.row_gap,
            "RUN_BYTES": footprint.run_lines * STRIP_BYTES,
            "DIAGONAL": halo.diagonal,
        }
    types = {"Factor": problem.dtype, "Sum": problem.sum_dtype, "Compute": problem.compute_dtype}
    return declarations(arch, types | ({"Result": problem.out_dtype} if config.sum_pass else {}), constants)


def declarations(arch: str, types: dict[str, str], constants: dict[str, int]) -> str:
    """ARCH is the space's, not the compiler's target, so a GPU that stands in for another runs the very same code."""
    constants = {"ARCH": space_for(arch).hardware.capability, **constants}
    lines = ['#include "types.cuh"', *(f"using {name} = {kind};" for name, kind in types.items())]
    lines += [f"constexpr {type(value).__name__} {name} = {int(value)};" for name, value in constants.items()]
    return "\n".join(lines)


def _wgmma_macros(footprint: Footprint) -> str:
    """Inline assembly cannot loop over its operands, so the register list is spelt out here."""
    problem, halo = footprint.problem, footprint.halo
    columns = DIAGONAL_BLOCK if halo and halo.diagonal else footprint.config.tile[1]
    count, integer = columns // 2, problem.dtype == "int8"
    registers = ", ".join(f"%{i}" for i in range(count))
    a = f"{{{', '.join(f'%{count + 2 + i}' for i in range(4))}}}" if halo else f"%{count + 2}"
    scales = [] if integer else ["1", "1"]
    in_shared_memory = footprint.k_major[1:] if halo else footprint.k_major
    transposes = [str(int(not k_major)) for k_major in in_shared_memory] if problem.element_bytes == 2 else []
    arguments = ", ".join([f"{{{registers}}}", a, f"%{count}", "accumulate", *scales, *transposes])
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 // problem.element_bytes}.{_WGMMA_TYPES[problem.dtype]}"
    sums = ", ".join(f'"+{"r" if integer else "f"}"(sums[{i}])' for i in range(count))
    return (
        f'#define WGMMA_INSTRUCTION "{{ .reg .pred accumulate; setp.ne.b32 accumulate, %{count + 1}, 0; '
        f'{name} {arguments}; }}"\n#define WGMMA_SUMS(sums) {sums}\n#define WGMMA_N {columns}'
    )
