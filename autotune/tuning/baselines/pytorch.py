"""Runs a PyTorch formula on our buffers, without copying them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from autotune.dtypes import DTYPES
from autotune.fusion.torch_walk import torch_dtype
from autotune.problems import Gemm
from autotune.runtime.operands import View
from autotune.tuning.baselines.arguments import Arguments, Route
from autotune.tuning.baselines.formulas import Formulas, Tensors, prepare_tensors


def pytorch_route(problem: Gemm, formula: str, compiled: bool, sets: Sequence[Arguments]) -> Route:
    """The route for the method of Formulas named `formula`."""
    function = getattr(Formulas(problem), formula)
    if compiled:
        # Every problem recompiles the same code, which past these limits would be refused.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20
        function = torch.compile(function, dynamic=False, fullgraph=True)
    device = sets[0].a.device
    wrapped: dict[str, Tensors] = {}

    def route(arguments: Arguments, stream: int) -> object:
        with on_stream(stream, device), _tf32(problem):
            key = repr(arguments)
            if key not in wrapped:
                wrapped[key] = prepare_tensors(problem, arguments, as_tensor)
            return function(wrapped[key])

    torch.cuda.synchronize(device)
    route(sets[0], torch.cuda.current_stream(device).cuda_stream)  # a refusal must come before any capture
    torch.cuda.synchronize(device)
    return route


def as_tensor(view: View) -> torch.Tensor:
    """Through bytes, since the array interface has no name for bf16 or fp8."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    shape = (elements * DTYPES[view.dtype].size,)
    interface = {"shape": shape, "typestr": "|u1", "data": (view.pointer, False), "strides": None, "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{view.device}")
    return raw.view(torch_dtype(view.dtype)).as_strided(view.shape, view.strides)


def on_stream(stream: int, device: int) -> torch.cuda.StreamContext:
    is_current = torch.cuda.current_stream(device).cuda_stream == stream
    return torch.cuda.stream(None if is_current else torch.cuda.get_stream_from_external(stream, device))


@contextmanager
def _tf32(problem: Gemm) -> Iterator[None]:
    if problem.dtype != "fp32":
        yield
        return
    flags = torch.backends.cuda.matmul
    before, flags.allow_tf32 = flags.allow_tf32, problem.precision == "tf32"
    try:
        yield
    finally:
        flags.allow_tf32 = before
