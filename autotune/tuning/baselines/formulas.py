"""A problem as a careful PyTorch user would write it."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.dtypes import FP8_DTYPES
from autotune.errors import InputError
from autotune.fusion.torch_walk import Value, cast, torch_dtype, walk
from autotune.problems import Gemm, GroupedGemm
from autotune.runtime.operands import View
from autotune.tuning.baselines.arguments import Arguments
from autotune.tuning.baselines.forms import recognise

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Tensors(NamedTuple):
    a: Tensor
    b: Tensor
    operands: dict[str, Value]  # shaped to broadcast against the output, except by group over ragged rows
    scales: tuple[Tensor, Tensor]  # for an fp8 product: its block scales, or ones
    offsets: Tensor | None
    group_of_row: Tensor | None


def prepare_tensors(problem: Gemm, arguments: Arguments, wrap: Callable[[View], Tensor]) -> Tensors:
    """All the work that is left out of the library's time."""
    a, b = wrap(arguments.a), wrap(arguments.b)
    offsets = group_of_row = None
    if isinstance(problem, GroupedGemm) and arguments.offsets:
        offsets = wrap(arguments.offsets)
        _check_groups(problem, offsets.tolist())
        if problem.ragged == "m":
            rows = torch.arange(problem.m, device=a.device, dtype=offsets.dtype)
            group_of_row = torch.searchsorted(offsets, rows, right=True).clamp(max=problem.groups - 1)
    stacked = problem.batch > 1 or (offsets is not None and group_of_row is None)  # the output has three axes
    new_axes = {"m": (-1,), "g": (-1, -1) if stacked else (-1,), "gn": (-2,) if stacked else ()}
    operands: dict[str, Value] = {}
    for name, index, _ in problem.tree.operands:
        value = arguments.operands[name]
        operands[name] = (
            reduce(torch.unsqueeze, new_axes.get(index, ()), wrap(value)) if isinstance(value, View) else value
        )
    scales = (torch.ones((), device=a.device),) * 2
    if arguments.block_scales:
        # cuBLAS wants a's scales column-major, and b's with each column padded to 16 bytes.
        a_scales, b_scales = map(wrap, arguments.block_scales)
        k_blocks = b_scales.shape[-2]
        scales = a_scales.mT.contiguous().mT, F.pad(b_scales.mT, (0, -k_blocks % 4)).contiguous()[..., :k_blocks].mT
    return Tensors(a, b, operands, scales, offsets, group_of_row)


def _check_groups(problem: GroupedGemm, ends: list[int]) -> None:
    """PyTorch would meet the first by reading the offsets back, and the second with an assert that ends the context."""
    if problem.dtype != "bf16":
        raise InputError(f"PyTorch has no grouped product of {problem.dtype} that a graph can capture")
    layouts = problem.a_layout, problem.b_layout
    splits_rows = layouts != ("col", "row") if problem.ragged == "k" else problem.a_layout == "col"
    if splits_rows and any(end % 8 for end in ends[:-1]):
        raise InputError("in these layouts, PyTorch needs group sizes that are multiples of 8")


class Formulas:
    """Each public method is a route. It reads only plain attributes, so that torch.compile can trace it."""

    def __init__(self, problem: Gemm) -> None:
        self.form, self.tree = recognise(problem), problem.tree
        self.out_dtypes = [problem.output_dtype(output) for output in self.tree.outputs]
        self.is_fp8, self.is_int8 = problem.dtype in FP8_DTYPES, problem.dtype == "int8"
        self.fast = problem.precision == "fast"
        self.one_matrix = problem.op == "gemm" and problem.batch == 1 and problem.scaling == "none"
        if self.is_fp8:
            self.product_dtype = torch_dtype(problem.out_dtype if problem.out_dtype in ("fp16", "fp32") else "bf16")
        else:
            widens = problem.element_bytes == 2 and problem.out_dtype == "fp32"
            self.product_dtype = torch_dtype("fp32" if widens else problem.dtype)

    def eager(self, t: Tensors) -> tuple[Tensor, ...]:
        if not self.form or not self.one_matrix:
            return self._finish(self._product(t), t)
        alpha, beta, added = (t.operands.get(name) for name in (self.form.alpha, self.form.beta, self.form.residual))
        if isinstance(alpha, float) and isinstance(beta, float) and self._is_addend(added, t):
            return (cast(torch.addmm(added, t.a, t.b, alpha=alpha, beta=beta), self.out_dtypes[0]),)
        a_scale, b_scale, bias = (
            t.operands.get(name) for name in (self.form.a_scale, self.form.b_scale, self.form.bias)
        )
        if self.is_fp8 and isinstance(a_scale, Tensor) and isinstance(b_scale, Tensor):
            scaled = self._product(t._replace(scales=(a_scale.float(), b_scale.float()[None])))
            return self._activate(scaled if bias is None else scaled + bias, t)
        if a_scale is None and self._is_addend(bias, t):
            return self._activate(torch.addmm(bias, t.a, t.b), t)
        return self._finish(self._product(t), t)

    def fused(self, t: Tensors) -> tuple[Tensor, ...]:
        assert self.form
        return (torch._addmm_activation(t.operands[self.form.bias], t.a, t.b, use_gelu=self.form.activation != "relu"),)

    def scaled_afterwards(self, t: Tensors) -> tuple[Tensor, ...]:
        """At small M, the fp8 kernels with one scale a tensor win by more than a second pass costs."""
        return self._finish(self._product(t), t)

    def padded(self, t: Tensors) -> tuple[Tensor, ...]:
        """Pad every size to a multiple of 8, multiply, and cut the result back."""
        product = self._product(t._replace(a=_pad(t.a), b=_pad(t.b)))[: t.a.shape[0], : t.b.shape[1]]
        return tuple(output.contiguous() for output in self._finish(product, t))

    def _is_addend(self, x: Value | None, t: Tensors) -> bool:
        """Whether addmm takes it."""
        return isinstance(x, Tensor) and x.dtype == t.a.dtype == self.product_dtype and not self.is_int8

    def _product(self, t: Tensors) -> Tensor:
        if t.offsets is not None:
            return torch._grouped_mm(t.a, t.b, t.offsets)
        if not self.is_fp8 and not self.is_int8:
            multiply = torch.mm if t.a.dim() == 2 else torch.bmm
            return multiply(t.a, t.b) if t.a.dtype == self.product_dtype else multiply(t.a, t.b, self.product_dtype)
        if t.a.dim() == 2:
            return self._narrow_product(t.a, t.b, *t.scales)
        items = [[x[item] if x.dim() == 3 else x for x in (t.a, t.b, *t.scales)] for item in range(len(t.a))]
        return torch.stack([self._narrow_product(*item) for item in items])

    def _narrow_product(self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
        a, b = a.contiguous(), b.T.contiguous().T  # the 8-bit kernels take no other layout
        if self.is_fp8:
            return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=self.product_dtype, use_fast_accum=self.fast)
        rows = len(a)  # _int_mm wants more than 16
        return torch._int_mm(a, b) if rows > 16 else torch._int_mm(F.pad(a, (0, 0, 0, 32 - rows)), b)[:rows]

    def _finish(self, product: Tensor, t: Tensors) -> tuple[Tensor, ...]:
        """The whole epilogue."""
        if self.form is None or self.form.alpha:
            gathered = t.group_of_row is not None
            operands = [
                torch.index_select(t.operands[name], 0, t.group_of_row)
                if gathered and "g" in index
                else t.operands[name]
                for name, index, _ in self.tree.operands
            ]
            return walk(self.tree, product, operands, self.out_dtypes)
        if self.form.a_scale:
            product = product * t.operands[self.form.a_scale] * t.operands[self.form.b_scale]
        return self._activate(product + t.operands[self.form.bias] if self.form.bias else product, t)

    def _activate(self, x: Tensor, t: Tensors) -> tuple[Tensor, ...]:
        """The part of a recognised epilogue that follows the bias."""
        assert self.form
        activation = _ACTIVATIONS[self.form.activation]
        if self.form.activation and not x.is_floating_point():
            x = x.float()
        if self.form.gated:
            gate, up = x.chunk(2, dim=-1)
            x = activation(gate) * up
        else:
            x = activation(x) + t.operands[self.form.residual] if self.form.residual else activation(x)
        return (cast(x, self.out_dtypes[0]),)


def _pad(matrix: Tensor) -> Tensor:
    if matrix.stride(1) != 1 and matrix.stride(0) == 1:
        return _pad(matrix.T).T
    rows, columns = matrix.shape
    return F.pad(matrix, (0, -columns % 8, 0, -rows % 8)) if rows % 8 or columns % 8 else matrix
