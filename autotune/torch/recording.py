"""Records the products that any PyTorch code runs, as they reach PyTorch's own kernels."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.dtypes import dtype_name
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.fusion import parse
from autotune.problems import Problem
from autotune.runtime import calls
from autotune.torch import routing
from autotune.torch.call import Call, Values
from autotune.torch.convolutions import in_format_of
from autotune.torch.functional import stock_call
from autotune.torch.operations import OPERATIONS

Calls = list[tuple[Call, Values]]
# Inference mode skips the layer of the dispatcher at which these become the products below.
_COMPOSITES = {
    *("linear", "matmul", "linalg_matmul", "einsum", "tensordot", "inner", "bilinear", "linalg_multi_dot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
_UNREAD = {  # products that we list, but do not describe
    *("addbmm", "addmv", "_trilinear", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2", "conv_tbc"),
    *("_weight_int8pack_mm", "_weight_int4pack_mm", "_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd", "_sparse_addmm", "_cslt_sparse_mm"),
    *("cudnn_convolution", "cudnn_convolution_relu", "cudnn_convolution_add_relu", "_convolution"),
}


@dataclass
class Recording:
    """Complete once the block has ended."""

    problems: Counter[Problem] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)  # what we cannot run, with the reason


def _mm(a: Tensor, b: Tensor, out_dtype: Any = None) -> Calls:
    return [(stock_call("matmul", a)._replace(out_dtype=out_dtype and dtype_name(out_dtype)), (a, b))]


def _addmm(c: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Calls:
    ((call, _),) = _mm(a, b, out_dtype)
    if (alpha, beta) != (1, 1):
        number = c.new_empty((), dtype=torch.promote_types(a.dtype, torch.float32), device="meta")
        names = ("alpha", "beta", "c")
        return [(call._replace(epilogue="linear_combination", operands=names), (a, b, number, number, c))]
    name = "bias" if c.dim() == 1 else "residual"
    return [(call._replace(epilogue=name, operands=(name,)), (a, b, c))]


def _addmm_activation(*args: Any, use_gelu: bool = False, **scalars: Any) -> Calls:
    ((call, values),) = _addmm(*args, **scalars)
    return [(call._replace(epilogue=f"{'gelu_tanh' if use_gelu else 'relu'}({parse(call.epilogue).text})"), values)]


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Calls:
    call = Call("matmul", out_dtype=dtype_name(out_dtype or a.dtype), precision="fast" if use_fast_accum else "full")
    if a_scale.numel() == b_scale.numel() == 1:
        call = call._replace(epilogue="acc * a_scale * b_scale", operands=("a_scale", "b_scale"))
    elif (a_scale.numel(), b_scale.numel()) == (a.shape[0], b.shape[1]):
        call = call._replace(epilogue="acc * a_scale[m] * b_scale[n]", operands=("a_scale", "b_scale"))
    if bias is None:
        return [(call, (a, b, a_scale, b_scale))]
    call = call._replace(epilogue=f"{call.epilogue or 'acc'} + bias[n]", operands=(*call.operands, "bias"))
    return [(call, (a, b, a_scale, b_scale, bias))]


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Calls:
    if offs is None:
        return _mm(a, b, out_dtype)
    return [(stock_call("grouped_matmul", a)._replace(out_dtype=out_dtype and dtype_name(out_dtype)), (a, b, offs))]


def _convolution(
    x: Tensor, w: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int
) -> Calls:
    rank = x.dim() - 2
    stride, padding, dilation, extra = (
        ((*each,) * rank)[:rank] or (0,) * rank for each in (stride, padding, dilation, extra)
    )
    call = stock_call("conv", x, bias is not None, (stride, padding, dilation, groups))
    inputs = in_format_of(x, x, w), w
    if transposed:
        axes = zip(x.shape[2:], w.shape[2:], stride, padding, dilation, extra, strict=True)
        sizes = [(size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1 for size, taps, step, pad, gap, more in axes]
        call, inputs = call._replace(operation="conv_dgrad", shape=(len(x), w.shape[1] * groups, *sizes)), inputs[::-1]
    return [(call, inputs if bias is None else (*inputs, bias))]


def _convolution_backward(dy: Tensor, x: Tensor, w: Tensor, _: Any, *rest: Any) -> Calls:
    *geometry, wanted = rest
    ((call, inputs),) = _convolution(x, w, None, *geometry)
    positions = [position ^ (call.operation != "conv") for position in (0, 1) if wanted[position]]
    return [OPERATIONS[call.operation].gradient(call, inputs, dy, position)[:2] for position in positions]


_READERS: dict[str, Callable[..., Calls]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), _mm),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_"), _addmm),
    "_addmm_activation": _addmm_activation,
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}


class _Watcher(TorchDispatchMode):  # type: ignore[misc]
    """Autograd hands it to the threads of a backward pass, which is why it locks."""

    def __init__(self) -> None:
        super().__init__()
        self.lock, self.on_gpu, self.elsewhere = threading.Lock(), Recording(), Recording()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__ if function.namespace == "aten" else "", kwargs or {}
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if name in _COMPOSITES and function.has_kernel_for_dispatch_key(composite):
            with self:
                return function._op_dk(composite, *args, **kwargs)
        result = function(*args, **kwargs)
        if name in _READERS or name in _UNREAD:
            self._add(name, args, {key: value for key, value in kwargs.items() if key != "out"})
        return result

    def _add(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = [each for each in args if isinstance(each, Tensor)]
        recording = self.elsewhere if routing.gpu_of(tensors[0]) is None else self.on_gpu
        try:
            if name in _UNREAD:
                raise InputError("no call of ours stands for it")
            if any(type(x) not in routing.PLAIN_TENSORS or x.is_nested or x.layout != torch.strided for x in tensors):
                raise InputError("it has sparse or nested tensors, or a subclass")
            problems = [routing.problem_of(*call) for call in _READERS[name](*args, **kwargs)]
        except InputError as error:
            with self.lock:
                recording.skipped[f"aten.{name}: {error}"] += 1
        else:
            with self.lock:
                recording.problems.update(problems)


@contextmanager
def record(path: PathLike) -> Iterator[Recording]:
    """Add the products of the block and of its backward passes to a workload file. What we cannot run gives a warning.

    A model may be recorded on the CPU or the meta device: products there count if the block ran none on a GPU.
    """
    watcher, recording = _Watcher(), Recording()
    with calls.record(path) as recorder:
        try:
            with watcher:
                yield recording
        finally:
            gpu, elsewhere = watcher.on_gpu, watcher.elsewhere
            kept = gpu if gpu.problems or gpu.skipped else elsewhere
            recording.problems, recording.skipped = kept.problems, kept.skipped
            if kept is gpu and (count := elsewhere.problems.total() + elsewhere.skipped.total()):
                recording.skipped["products that did not run on a GPU"] = count
            for problem in recording.problems.elements():
                recorder.add(problem)
    if recording.skipped:
        lines = "".join(f"\n  {count} x {reason}" for reason, count in recording.skipped.items())
        warnings.warn(f"left out of {path}:{lines}", stacklevel=3)
