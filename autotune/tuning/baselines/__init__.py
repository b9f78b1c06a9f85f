"""The ways in which libraries compute a problem. A winner is compared with the fastest of them."""

from collections.abc import Sequence
from functools import partial

from autotune.problems import Conv, Gemm, GroupedGemm, Problem
from autotune.tuning.baselines.arguments import Arguments, Route, RouteFactory
from autotune.tuning.baselines.forms import Form, operand_dtype, recognise

__all__ = ["Arguments", "Route", "RouteFactory", "library_routes"]

_CUBLASLT_OUT_DTYPES = {
    "bf16": ("bf16", "fp32"),
    "fp16": ("fp16", "fp32"),
    "fp32": ("fp32",),
    "fp64": ("fp64",),
    "e4m3": ("bf16", "fp16", "fp32"),
    "int8": ("int32",),
}


def library_routes(problem: Problem, *, compiled: bool) -> dict[str, RouteFactory]:
    """The routes that apply, by name. `compiled` adds those through torch.compile, which take seconds to build."""
    if not problem.flops or (isinstance(problem, GroupedGemm) and problem.ragged == "list"):
        return {}
    if problem.gemm.micro_scaling:
        return {}
    if isinstance(problem, Conv):
        return {"cudnn": partial(_cudnn, problem)}
    form = recognise(problem)
    routes: dict[str, RouteFactory] = {"eager": partial(_pytorch, problem, "eager", False)}
    if form and _cublaslt_applies(problem, form):
        routes["cublaslt"] = partial(_cublaslt, problem, form)
    one_matrix = problem.op == "gemm" and problem.batch == 1 and problem.scaling == "none"
    wide = one_matrix and problem.element_bytes > 1
    bias_only = bool(form and form.bias and not form.a_scale and not form.residual)
    same_types = {problem.out_dtype, *problem.operand_dtypes} == {problem.dtype}
    if form and wide and bias_only and same_types and form.activation in ("relu", "gelu_tanh"):
        routes["fused"] = partial(_pytorch, problem, "fused", False)
    if not compiled:
        return routes
    if form and form.a_scale and one_matrix and problem.dtype == "e4m3":
        routes["two_pass"] = partial(_pytorch, problem, "scaled_afterwards", True)
    elif problem.misaligned != "none" or (problem.epilogue and "fused" not in routes):
        routes["compiled"] = partial(_pytorch, problem, "eager", True)
    if wide and problem.misaligned != "none":
        routes["two_pass"] = partial(_pytorch, problem, "padded", True)
    return routes


def _cublaslt_applies(problem: Gemm, form: Form) -> bool:
    if problem.op != "gemm" or problem.scaling != "none" or problem.out_layout != "row":
        return False
    as_linear_layer = (problem.a_layout, problem.b_layout, problem.misaligned) == ("row", "col", "none")
    if problem.element_bytes == 1 and not as_linear_layer:
        return False
    # It adds its matrix before the activation, not after, and has no epilogue on integer sums.
    if form.gated or form.activation not in (("",) if form.residual else ("", "relu", "gelu_tanh")):
        return False
    if (problem.dtype == "int8" and problem.epilogue) or (
        form.a_scale and (problem.dtype, problem.batch) != ("e4m3", 1)
    ):
        return False
    wanted = {
        form.a_scale: "fp32",
        form.b_scale: "fp32",
        form.bias: problem.out_dtype,
        form.residual: problem.out_dtype,
    }
    return problem.out_dtype in _CUBLASLT_OUT_DTYPES.get(problem.dtype, ()) and all(
        operand_dtype(problem, name) == dtype for name, dtype in wanted.items() if name
    )


# Each library is imported only by its factory, so that an absent one costs only its own routes.
def _cudnn(problem: Conv, sets: Sequence[Arguments]) -> Route:
    from autotune.tuning.baselines.cudnn import cudnn_route

    return cudnn_route(problem, sets)


def _pytorch(problem: Gemm, formula: str, compiled: bool, sets: Sequence[Arguments]) -> Route:
    from autotune.tuning.baselines.pytorch import pytorch_route

    return pytorch_route(problem, formula, compiled, sets)


def _cublaslt(problem: Gemm, form: Form, sets: Sequence[Arguments]) -> Route:
    from autotune.tuning.baselines.cublaslt import cublaslt_route

    return cublaslt_route(problem, form, sets)
