"""The public calls, where autograd, autocast or a tracer is at work.

Dynamo puts the functions marked allow_in_graph into its graph unread. AOTAutograd then runs them on fake tensors.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autotune.dtypes import dtype_name
from autotune.errors import InputError
from autotune.fusion import parse
from autotune.runtime.arrays import class_name
from autotune.runtime.calls import by_problem
from autotune.runtime.conv_calls import conv_request
from autotune.runtime.describe_epilogue import axes_to_drop, axes_to_restore
from autotune.runtime.dispatch import dispatch
from autotune.runtime.requests import SEQUENCES, grouped_request, scale_pair
from autotune.torch.autograd import apply, is_traced, needs_gradient
from autotune.torch.call import Call, Values
from autotune.torch.convolutions import KINDS
from autotune.torch.operations import form_of
from autotune.torch.products import extents_of

Options = tuple[Any, str, str, bool]  # out_dtype, epilogue, precision, deterministic
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast(tensor: Any) -> Any:
    """As torch.matmul casts a factor."""
    if not (isinstance(tensor, Tensor) and torch._C._is_any_autocast_enabled() and tensor.dtype in _AUTOCAST_TYPES):
        return tensor
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    if tensor.is_leaf and tensor.requires_grad:  # autocast casts einsum's input, and keeps the cast of a weight
        tensor = torch.einsum("...->...", tensor)
    return tensor.to(torch.get_autocast_dtype(device))


def run(call: Call, inputs: Values, options: Options, operands: dict[str, Any], out: Any) -> Sequence[Tensor]:
    outs = () if out is None else tuple(out) if type(out) in SEQUENCES else (out,)
    out_dtype, epilogue, precision, deterministic = options
    tree = parse(epilogue)
    places = {operand.name: place for place, operand in enumerate(tree.operands)}
    names = tuple(sorted(operands, key=lambda name: places.get(name, len(places))))
    if not outs:  # with out, PyTorch does not cast either
        inputs = (autocast(inputs[0]), autocast(inputs[1]), *inputs[2:])
    values = (*inputs, *(_as_value(name, operands[name]) for name in names))
    everything = (*values, *outs)
    if forward_ad._current_level >= 0 and any(
        isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in everything
    ):
        raise InputError("a tensor has a forward-mode tangent, but only reverse-mode gradients are supported")
    if outs and needs_gradient(everything):
        raise InputError("a tensor needs a gradient, which a call with out= cannot give; drop out, or use no_grad()")
    if out_dtype is None:
        out_dtype = next((y.dtype for y, o in zip(outs, tree.outputs, strict=False) if not (o.dtype or o.reduce)), None)
    out_dtype = None if out_dtype is None else dtype_name(out_dtype)
    call = Call(call.operation, tree.text, names, out_dtype, precision, bool(deterministic), call.geometry, call.shape)
    if not (needs_gradient(values) or is_traced(values[0])):
        return dispatch(form_of(call, len(values), len(outs)), everything, outs)
    results = _with_matrices(call, values) if call.operation == "matmul" else apply(call, values)
    if outs and len(outs) != len(results):
        raise InputError(f"the epilogue has {len(results)} outputs, but out has {len(outs)}")
    return [_copied(result, given) for result, given in zip(results, outs, strict=False)] or results


def _copied(result: Tensor, out: Tensor) -> Tensor:
    """A tracer's ops write to no argument. `out` may be a permuted view of higher rank."""
    fits = out.shape == result.shape or (out.dim() > result.dim() and out.numel() == result.numel())
    if not fits or out.dtype != result.dtype:
        raise InputError(
            f"out is {out.dtype} {tuple(out.shape)}, but the result is {result.dtype} {tuple(result.shape)}"
        )
    return out.copy_(result.reshape(out.shape))


def _as_value(name: str, operand: Any) -> Any:
    if isinstance(operand, Tensor):
        return operand
    if not isinstance(operand, Real | torch.SymFloat | torch.SymInt):
        raise InputError(f"{name} is a {class_name(operand)}, among PyTorch arrays")
    return float(operand)


def _with_matrices(call: Call, values: Values) -> Sequence[Tensor]:
    """A vector becomes a matrix, and its axis is then dropped from the results."""
    a, b, *others = values
    if not (a.dim() and b.dim()):
        raise InputError(f"a and b need at least one axis; their shapes are {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dim() > 1 and b.dim() > 1:
        return apply(call, values)
    dropped, tree = "m" * (a.dim() == 1) + "n" * (b.dim() == 1), parse(call.epilogue)
    factors = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    extents, full = extents_of(call, factors), [operand.name for operand in tree.operands if operand.index == "mn"]
    for place, name in enumerate(call.operands, len(others) - len(call.operands)):
        if name in full and isinstance(others[place], Tensor):
            for axis in axes_to_restore(tuple(others[place].shape), extents, dropped):
                others[place] = others[place].unsqueeze(axis)
    results = apply(call, (*factors, *others))
    return [y.squeeze(axes_to_drop(output, extents, dropped)) for y, output in zip(results, tree.outputs, strict=True)]


def _checked(**inputs: Any) -> tuple[Tensor, ...]:
    for name, each in inputs.items():
        if not isinstance(each, Tensor):
            raise InputError(f"{name} is a {class_name(each)}, among PyTorch arrays")
    return tuple(inputs.values())


def _one_or_tuple(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def matmul(a: Any, b: Any, options: Options, block_scales: Any, operands: dict[str, Any], out: Any) -> Any:
    inputs = (*_checked(a=a, b=b), *scale_pair(block_scales))
    return _one_or_tuple(run(Call("matmul"), inputs, options, operands, out))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def grouped_matmul(
    a: Any, b: Any, offsets: Any, options: Options, block_scales: Any, operands: dict[str, Any], out: Any
) -> Any:
    _, arrays, _ = grouped_request(a, b, offsets, options, block_scales, operands, out)  # for its checks
    if type(a) not in SEQUENCES:
        inputs = (*_checked(a=a, b=b, offsets=offsets), *scale_pair(block_scales))
        return _one_or_tuple(run(Call("grouped_matmul"), inputs, options, operands, out))
    if not (needs_gradient(arrays) or is_traced(a[0])):
        a, b = (a, b) if out else ([autocast(each) for each in side] for side in (a, b))
        return by_problem(dispatch(*grouped_request(a, b, None, options, None, operands, out)), len(a))
    results = []
    for i, pair in enumerate(zip(a, b, strict=True)):
        own = {name: each[i] if type(each) in SEQUENCES else each for name, each in operands.items()}
        results.append(matmul(*pair, options, None, own, out[i] if out else None))
    return results


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def conv(
    operation: str,
    shape: Any,
    inputs: Any,
    geometry: Any,
    activation: Any,
    options: Options,
    operands: dict[str, Any],
    out: Any,
) -> Any:
    form, arrays, _ = conv_request(KINDS[operation], shape, tuple(inputs), geometry, activation, options, operands, out)
    (_, shape, *geometry), inputs = form[2], _checked(**dict(zip(form[3], arrays, strict=False)))
    if len(inputs) > 2 and needs_gradient(arrays):  # the backward pass needs the activated x
        x, other = autocast(inputs[0]), inputs[1]
        scale, bias = (each.reshape(-1, *[1] * (x.dim() - 2)) for each in inputs[2:])
        inputs = (x.to(torch.promote_types(x.dtype, torch.float32)) * scale + bias).relu().to(x.dtype), other
    return _one_or_tuple(run(Call(operation, geometry=tuple(geometry), shape=shape), inputs, options, operands, out))
