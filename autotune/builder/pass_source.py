"""The CUDA source of the small kernels that run before or after a product."""

from collections.abc import Sequence
from math import gcd

from autotune.builder import params
from autotune.builder.fusion_source import REDUCERS
from autotune.builder.product_source import declarations
from autotune.dtypes import DTYPES, compute_dtype
from autotune.problems.micro_scaling import MicroScaling


def fill_source(arch: str) -> str:
    return "\n".join(
        [declarations(arch, {}, {}), '#include "passes/fill.cuh"', params.layout_assertions(params.FillParams)]
    )


def repack_source(arch: str, element_bytes: int) -> str:
    prelude = declarations(arch, {"Element": f"u{8 * element_bytes}"}, {})
    return "\n".join([prelude, '#include "passes/repack.cuh"', params.layout_assertions(params.Repack)])


def widen_source(arch: str, dtype: str, scaling: MicroScaling) -> str:
    types, constants = {"Element": dtype, "Scale": scaling.scale_dtype}, {"SCALED_ELEMENTS": scaling.scaled_bytes}
    return "\n".join(
        [
            declarations(arch, types, constants),
            '#include "passes/widen.cuh"',
            params.layout_assertions(params.WidenParams),
        ]
    )


def rearrange_source(
    arch: str,
    dtype: str,
    affine_dtype: str,
    inner_extents: Sequence[int],
    checks: Sequence[int],
    line: int,
    unpack: bool,
) -> str:
    """`checks` has each digit's, the inner digits first. An `affine_dtype` turns the activation on."""
    types = {"Element": dtype, "Affine": affine_dtype or dtype, "Compute": compute_dtype(dtype)}
    counts = {"INNER": len(inner_extents), "OUTER": len(checks) - len(inner_extents)}
    sizes = {"LINE": line, "PIECE": rearranged_piece(dtype, line), "UNPACK": unpack, "ACTIVATE": bool(affine_dtype)}
    tables = [_table("extent_of", inner_extents), _table("check_of", checks)]
    assertions = params.layout_assertions(params.Digit, params.RearrangeParams)
    return "\n".join(
        [declarations(arch, types, counts | sizes), *tables, '#include "passes/rearrange.cuh"', assertions]
    )


def _table(name: str, values: Sequence[int]) -> str:
    cases = "".join(f"digit == {digit} ? {value} : " for digit, value in enumerate(values))
    return f"constexpr int {name}(int digit) {{ return {cases}1; }}"


def rearranged_piece(dtype: str, line: int) -> int:
    """The elements that one thread moves."""
    return gcd(line, 16 // DTYPES[dtype].size)


def reduce_source(arch: str, reduce: str, slot_dtype: str, result_dtype: str) -> str:
    return "\n".join(
        [
            declarations(arch, {"Compute": slot_dtype, "Result": result_dtype}, {"APPROXIMATE": False}),
            '#include "epilogues/scalar_math.cuh"',
            f"using Reduce = {REDUCERS[reduce]};",
            '#include "passes/reduce.cuh"',
            params.layout_assertions(params.ReduceParams),
        ]
    )
