"""The CUDA source of the small kernels that run before or after a product."""

from autotune.builder import params
from autotune.builder.fusion_source import REDUCERS
from autotune.builder.product_source import declarations


def fill_source() -> str:
    return "\n".join([declarations({}, {}), '#include "passes/fill.cuh"', params.layout_assertions(params.FillParams)])


def repack_source(element_bytes: int) -> str:
    prelude = declarations({"Element": f"u{8 * element_bytes}"}, {})
    return "\n".join([prelude, '#include "passes/repack.cuh"', params.layout_assertions(params.Repack)])


def reduce_source(reduce: str, compute_dtype: str, result_dtype: str) -> str:
    return "\n".join(
        [
            declarations({"Compute": compute_dtype, "Result": result_dtype}, {"APPROXIMATE": False}),
            '#include "epilogues/scalar_math.cuh"',
            f"using Reduce = {REDUCERS[reduce]};",
            '#include "passes/reduce.cuh"',
            params.layout_assertions(params.ReduceParams),
        ]
    )
