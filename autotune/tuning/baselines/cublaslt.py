"""cuBLASLt on raw pointers, with the fastest of its heuristic's algorithms.

The library is column-major, so it is asked for out^T = b^T @ a^T: its A is our b, and its bias runs along our n.
"""

import math
import statistics
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import cupy
import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublas
from nvmath.bindings import cublasLt as lt

from autotune.dtypes import DTYPES
from autotune.errors import GpuError, InputError
from autotune.problems import Gemm
from autotune.runtime.operands import View
from autotune.tuning.baselines.arguments import Arguments, Route
from autotune.tuning.baselines.forms import Form

ALGORITHMS = 16
WORKSPACE_BYTES = 256 << 20  # the most that an algorithm may ask for
REPLAY_US = 1000  # each timed graph runs about this long, or holds every set

_TYPES = {
    "bf16": CudaDataType.CUDA_R_16BF,
    "fp16": CudaDataType.CUDA_R_16F,
    "fp32": CudaDataType.CUDA_R_32F,
    "fp64": CudaDataType.CUDA_R_64F,
    "e4m3": CudaDataType.CUDA_R_8F_E4M3,
    "int8": CudaDataType.CUDA_R_8I,
    "int32": CudaDataType.CUDA_R_32I,
}
_COMPUTE_TYPES = {
    "fp32": cublas.ComputeType.COMPUTE_32F,
    "tf32": cublas.ComputeType.COMPUTE_32F_FAST_TF32,
    "fp64": cublas.ComputeType.COMPUTE_64F,
    "int32": cublas.ComputeType.COMPUTE_32I,
}
_EPILOGUES = {  # without a bias, and with one
    "": (lt.Epilogue.DEFAULT, lt.Epilogue.BIAS),
    "relu": (lt.Epilogue.RELU, lt.Epilogue.RELU_BIAS),
    "gelu_tanh": (lt.Epilogue.GELU, lt.Epilogue.GELU_BIAS),
}
_ATTRIBUTES = {
    "matmul_desc": lt.MatmulDescAttribute,
    "matrix_layout": lt.MatrixLayoutAttribute,
    "matmul_preference": lt.MatmulPreferenceAttribute,
}


def cublaslt_route(problem: Gemm, form: Form, sets: Sequence[Arguments]) -> Route:
    with cupy.cuda.Device(sets[0].a.device) as device:
        plan = _Plan(problem, form, sets)
        device.synchronize()  # another stream may still be filling the inputs
        return _fastest([partial(plan.run, index) for index in range(len(plan.algorithms))], sets)


class _Descriptor:
    """One of the library's opaque objects. Attributes go by the names of its enums."""

    def __init__(self, kind: str, *arguments: int) -> None:
        self.kind = kind
        self.pointer: int = getattr(lt, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(lt, f"{kind}_destroy"), self.pointer)

    def set(self, **values: int) -> None:
        for name, value in values.items():
            attribute = _ATTRIBUTES[self.kind][name.upper()]
            buffer = np.array([value], getattr(lt, f"get_{self.kind}_attribute_dtype")(attribute))
            getattr(lt, f"{self.kind}_set_attribute")(self.pointer, attribute, buffer.ctypes.data, buffer.nbytes)


class _Plan:
    """The descriptors of one problem, and the algorithms that the heuristic offers for them."""

    def __init__(self, problem: Gemm, form: Form, sets: Sequence[Arguments]) -> None:
        self.form, self.handle = form, _handle(sets[0].a.device)
        compute_type = _COMPUTE_TYPES["tf32" if problem.precision == "tf32" else problem.sum_dtype]
        self.operation = _Descriptor("matmul_desc", compute_type, _TYPES[problem.sum_dtype])
        self.operation.set(
            transa=cublas.Operation.N if problem.b_layout == "row" else cublas.Operation.T,
            transb=cublas.Operation.N if problem.a_layout == "row" else cublas.Operation.T,
            epilogue=_EPILOGUES[form.activation][bool(form.bias)],
        )
        if problem.precision == "fast":
            self.operation.set(fast_accum=1)
        if form.a_scale:
            vector = lt.MatmulMatrixScale.OUTER_VEC_32F
            self.operation.set(a_scale_mode=vector, b_scale_mode=vector)
        self._point_at_vectors(sets[0])  # the heuristic looks at their alignment
        self.scalars = np.array([1, bool(form.residual)], DTYPES[problem.sum_dtype].array_name)  # alpha and beta
        orders = (problem.b_layout, problem.a_layout, "row", "row")
        self.layouts = [_layout(*pair, problem.batch) for pair in zip(self._matrices(sets[0]), orders, strict=True)]
        self.algorithms = self._ask_heuristic(sets)
        self.workspace_bytes = int(self.algorithms["workspace_size"].max(initial=256))
        self.workspace = cupy.cuda.alloc(self.workspace_bytes)

    def run(self, index: int, arguments: Arguments, stream: int) -> View:
        self._point_at_vectors(arguments)
        a, b, c, d = ((x.pointer, y.pointer) for x, y in zip(self._matrices(arguments), self.layouts, strict=True))
        if self.form.alpha:
            self.scalars[:] = [_number(arguments, name) for name in (self.form.alpha, self.form.beta)]
        alpha, beta = self.scalars.ctypes.data, self.scalars[1:].ctypes.data
        algorithm = self.algorithms[index:].ctypes.data  # the first member of each result
        workspace = self.workspace.ptr, self.workspace_bytes
        lt.matmul(self.handle, self.operation.pointer, alpha, *a, *b, beta, *c, *d, algorithm, *workspace, stream)
        return arguments.out

    def _matrices(self, arguments: Arguments) -> tuple[View, View, View, View]:
        """The library's A, B, C and D."""
        added = _operand(arguments, self.form.residual) if self.form.residual else arguments.out
        return arguments.b, arguments.a, added, arguments.out

    def _point_at_vectors(self, arguments: Arguments) -> None:
        form = self.form
        names = {"bias_pointer": form.bias, "a_scale_pointer": form.b_scale, "b_scale_pointer": form.a_scale}
        self.operation.set(**{key: _operand(arguments, name).pointer for key, name in names.items() if name})

    def _ask_heuristic(self, sets: Sequence[Arguments]) -> np.ndarray:
        preference = _Descriptor("matmul_preference")
        preference.set(max_workspace_bytes=WORKSPACE_BYTES)
        for letter, views in zip("abcd", zip(*map(self._matrices, sets), strict=True), strict=True):
            preference.set(**{f"min_alignment_{letter}_bytes": math.gcd(256, *(view.pointer for view in views))})
        results, found = np.zeros(ALGORITHMS, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        descriptors = (descriptor.pointer for descriptor in (self.operation, *self.layouts, preference))
        lt.matmul_algo_get_heuristic(self.handle, *descriptors, ALGORITHMS, results.ctypes.data, found.ctypes.data)
        return results[: found[0]]


@cache
def _handle(device: int) -> int:
    """A handle belongs to the device that is current when it is made."""
    return int(lt.create())


def _operand(arguments: Arguments, name: str) -> View:
    view = arguments.operands[name]
    assert isinstance(view, View)
    return view


def _number(arguments: Arguments, name: str) -> float:
    number = arguments.operands[name]
    if isinstance(number, View):
        raise InputError(f"the cuBLASLt route takes {name} as a number, not as an array")
    return number


def _layout(view: View, order: str, batch: int) -> _Descriptor:
    inner, outer = (-1, -2) if order == "row" else (-2, -1)
    pitch = max(view.strides[outer], view.shape[inner])  # the stride of an axis of size 1 may be anything
    layout = _Descriptor("matrix_layout", _TYPES[view.dtype], view.shape[inner], view.shape[outer], pitch)
    if batch > 1:
        layout.set(batch_count=batch, strided_batch_offset=view.strides[0] if len(view.shape) == 3 else 0)
    return layout


def _fastest(routes: Sequence[Route], sets: Sequence[Arguments]) -> Route:
    """Two replays of each route's graph, then five of the best four."""
    stream = cupy.cuda.Stream(non_blocking=True)
    working = []
    for route in routes:
        with suppress(lt.cuBLASLtError):  # the heuristic also offers algorithms that only work in place
            route(sets[0], stream.ptr)
            working.append(route)
    if not working:
        raise GpuError("cuBLASLt has no algorithm for this problem")
    (once_us,) = _replay_us([_capture(working[0], sets, 1, stream)], stream)
    calls = min(math.ceil(REPLAY_US / max(once_us, 1)), max(len(sets), 16))
    graphs = {route: _capture(route, sets, calls, stream) for route in working}
    for rounds, summary, kept in ((2, min, 4), (5, statistics.median, 1)):
        times = _replay_us([graphs[route] for route in working] * rounds, stream)
        scores = {route: summary(times[index :: len(working)]) for index, route in enumerate(working)}
        working = sorted(working, key=scores.__getitem__)[:kept]
    return working[0]


def _capture(route: Route, sets: Sequence[Arguments], calls: int, stream: Any) -> Any:
    stream.begin_capture()
    try:
        for arguments in islice(cycle(sets), calls):
            route(arguments, stream.ptr)
    finally:
        graph = stream.end_capture()
    graph.upload(stream)
    return graph


def _replay_us(graphs: Sequence[Any], stream: Any) -> list[float]:
    """Everything is queued before the first wait, so that the GPU does not idle between graphs."""
    events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in graphs]
    for graph, (start, end) in zip(graphs, events, strict=True):
        start.record(stream)
        graph.launch(stream)
        end.record(stream)
    stream.synchronize()
    return [1000 * cupy.cuda.get_elapsed_time(start, end) for start, end in events]
