"""Any epilogue, as one PyTorch operation a step: for gradients, and as a baseline. Nothing else here imports torch."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from autotune.dtypes import DTYPES
from autotune.fusion.tree import REDUCED_AXES, Node, Output, Tree

Value: TypeAlias = Tensor | float  # a number stays on the host, where a kernel takes it as an argument

_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")}
_OPERATORS["div"] = operator.truediv


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name].array_name)


def cast(x: Tensor, name: str) -> Tensor:
    """PyTorch's own conversions truncate to integers and do not saturate."""
    dtype = torch_dtype(name)
    if x.dtype == dtype:
        return x
    if name in ("int8", "int32"):
        limits = torch.iinfo(dtype)
        x = (x if name == "int8" else x.double()).round().clamp(limits.min, limits.max)
    elif name == "e8m0":
        x = x.float().log2().ceil().clamp(-127, 127).exp2()
    elif name in ("e4m3", "e5m2"):
        x = x.clamp(-DTYPES[name].largest, DTYPES[name].largest)
    return x.to(dtype)


def walk(
    tree: Tree, product: Tensor, operands: Sequence[Value], out_dtypes: Sequence[str], live_rows: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Steps keep the product's type unless an operand is wider, which is the cheapest that eager code can do."""
    product = product if product.is_floating_point() else product.float()
    halves = product.chunk(2, dim=-1)
    sums = {"acc": product, "gate": halves[0], "up": halves[-1]}
    like = halves[0] if tree.gated else product
    values: list[Value] = []
    for node in tree.nodes:
        if node.op in sums:
            value = sums[node.op]
        elif node.op == "constant":
            value = float(node.value or 0)
        elif node.op == "operand":
            value = operands[int(node.value or 0)]
        else:
            value = _step(node, [values[position] for position in node.args], like)
        narrow = isinstance(value, Tensor) and (value.element_size() == 1 or not value.is_floating_point())
        values.append(value.to(like.dtype) if narrow else value)
    return tuple(
        cast(_output(output, _tensor(values[output.node], like).expand_as(like), live_rows), name)
        for output, name in zip(tree.outputs, out_dtypes, strict=True)
    )


def _step(node: Node, args: list[Value], like: Tensor) -> Tensor:
    if node.op in _OPERATORS and any(isinstance(x, Tensor) for x in args):
        return _OPERATORS[node.op](*args)
    if node.op == "maximum" and isinstance(args[0], Tensor) and isinstance(args[1], float) and not args[1]:
        return args[0].relu()  # whose gradient at 0 is 0, where maximum's is a half
    first, *others = (_tensor(x, like) for x in args)
    if node.op == "cast":
        return cast(first, str(node.value))
    if node.op == "where":
        return torch.where(first != 0, *others)
    if node.op == "block_max":
        x, block = first.expand_as(like), int(node.value or 1)
        blocks = F.pad(x, (0, -x.shape[-1] % block), value=-torch.inf).unflatten(-1, (-1, block))
        return blocks.amax(-1, keepdim=True).expand_as(blocks).flatten(-2)[..., : x.shape[-1]]
    if node.op == "topk_softmax":
        x = first.expand_as(like)
        largest, columns = x.topk(min(int(node.value or 1), x.shape[-1]))
        return torch.zeros_like(x).scatter(-1, columns, largest.softmax(-1))
    return getattr(torch, node.op)(first, *others)


def _tensor(value: Value, like: Tensor) -> Tensor:
    """A fill, because a graph cannot capture a copy from pageable memory."""
    return value if isinstance(value, Tensor) else like.new_full((), value)


def _output(output: Output, x: Tensor, live_rows: Tensor | None) -> Tensor:
    if live_rows is not None:  # the others lie past a grouped product's last offset
        x = x.where(live_rows, -torch.inf if output.reduce == "max" and "m" in output.over else 0)
    if output.reduce == "sum":
        return x.sum(REDUCED_AXES[output.over], dtype=torch.promote_types(x.dtype, torch.float32))
    if output.reduce == "max":
        return x.amax(REDUCED_AXES[output.over])
    return x[..., :: output.block].contiguous()
