"""matmul, on matrices only, and grouped_matmul."""

import torch
from torch import Tensor

from autotune.fusion import parse
from autotune.fusion.tree import Output
from autotune.runtime.describe_epilogue import Extents, result_shape
from autotune.runtime.describe_matmul import BLOCK_SCALES, describe_grouped, describe_matmul
from autotune.torch.call import Call, Operation, Step, Values


def extents_of(call: Call, values: Values) -> Extents:
    a, b = values[:2]
    m, n = a.shape[-2], b.shape[-1] // (1 + parse(call.epilogue).gated)
    if call.operation == "matmul":
        return Extents(tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])), m, n)
    groups = values[2].shape[0]
    return Extents((), m, n, groups) if b.dim() == 3 else Extents((groups,), m, n)


def _result(call: Call, values: Values, output: Output) -> tuple[tuple[int, ...], bool]:
    return result_shape(output, extents_of(call, values)), False


def _is_column_major(matrix: Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 and matrix.stride(-1) == matrix.shape[-2])


def _gradient(call: Call, values: Values, dy: Tensor, position: int) -> Step:
    a, b, *offsets = values
    if offsets and b.dim() == 2:  # ragged K, whose gradients have ragged rows
        return Step(call, (a.mT, dy, *offsets)) if position else Step(call, (b, dy.mT, *offsets), transposed=True)
    if position and b.dim() == 2 and a.dim() > 2:  # one long sum, not a product for each batch
        a, dy = a.flatten(0, -2), dy.flatten(0, -2)
    left, right = (a.mT, dy) if position else (dy, b.mT)
    # The transpose of a product with ragged rows has ragged columns, which no kernel takes.
    if _is_column_major(values[position]) and (position or not offsets):
        return Step(call, (right.mT, left.mT, *offsets), transposed=True)
    return Step(call, (left, right, *offsets))


def _library(call: Call, values: Values) -> Tensor:
    if call.operation == "grouped_matmul":
        return torch._grouped_mm(*values)
    return torch.addmm(values[2], *values[:2]) if call.epilogue else torch.mm(*values)


PRODUCTS = {
    "matmul": Operation(describe_matmul, ("a", "b"), BLOCK_SCALES, _result, _gradient, _library),
    "grouped_matmul": Operation(describe_grouped, ("a", "b", "offsets"), BLOCK_SCALES, _result, _gradient, _library),
}
