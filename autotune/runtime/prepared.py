"""The cheapest launch: a call whose signature is compared with one that is known, instead of being looked up."""

import inspect
from collections.abc import Callable
from typing import Any

from autotune.errors import InputError
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime import calls, conv_calls
from autotune.runtime.describe_conv import NAMES
from autotune.runtime.describe_matmul import describe_matmul
from autotune.runtime.dispatch import Call, as_native, call_for
from autotune.runtime.requests import Request, grouped_request, request
from autotune.runtime.torch_state import torch_takes_over, without_gradients

_DIRECTIONS: dict[object, type[Conv]] = {
    conv_calls.conv: Conv,
    conv_calls.conv_dgrad: ConvDgrad,
    conv_calls.conv_wgrad: ConvWgrad,
}


def request_of(operation: Callable[..., Any], *args: Any, **keywords: Any) -> Request:
    """What `operation(*args, **keywords)` would dispatch."""
    if operation not in (calls.matmul, calls.grouped_matmul, *_DIRECTIONS):
        raise InputError(f"the operation must be one of autotune's products or convolutions, not {operation!r}")
    bound = inspect.signature(operation).bind(*args, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    options = given["out_dtype"], given["epilogue"], given["precision"], given["deterministic"]
    if kind := _DIRECTIONS.get(operation):
        shape, inputs = given.get("x_shape", given.get("w_shape", ())), tuple(given[name] for name in NAMES[kind])
        geometry = given["stride"], given["padding"], given["dilation"], given["groups"]
        activation = given.get("input_scale"), given.get("input_bias")
        return conv_calls.conv_request(
            kind, shape, inputs, geometry, activation, options, given["operands"], given["out"]
        )
    rest = given["block_scales"], given["operands"], given["out"]
    if operation is calls.grouped_matmul:
        return grouped_request(given["a"], given["b"], given["offsets"], options, *rest)
    return request(describe_matmul, options, (), ("a", "b"), (given["a"], given["b"]), *rest)


@without_gradients()
def prepare(operation: Callable[..., Any], /, *args: Any, **keywords: Any) -> Callable[..., Any]:
    """Chooses, compiles and loads the kernel for this call, without running it.

    The result takes the same positional arguments, `out`, and any operands that are to change. Arrays that differ from
    these in shape, strides, type, device or alignment still get the right answer, by the ordinary route.
    """
    form, arrays, outs = request_of(operation, *args, **keywords)
    keywords.pop("out", None)
    if not arrays:
        raise InputError("an empty list of problems has no kernel to prepare")
    first, _ = call_for(form, arrays)
    library, inputs = first.library, as_native(form, arrays)[: len(arrays) - len(outs)]
    bound = tuple(inputs[len(args) :])
    fixed = bound[: len(bound) - len(form[4])]
    operands = dict(zip(form[4], bound[len(fixed) :], strict=True))
    ready: list[tuple[list[object], Call] | None] = [None, None]  # without out, and with it
    if len(first.problem.tree.outputs) == 1 and all(isinstance(arg, library.array_type) for arg in args):
        for given in ((), outs or [first.allocators[0]()]):
            signature: list[object] = []
            call, _ = call_for((*form[:-1], len(given)), (*inputs, *given))
            library.inspect((*inputs, *given), signature)
            ready[len(given)] = signature, call
    inspect_arrays = library.inspect

    def prepared(*args: Any, out: Any = None, **changed: Any) -> Any:
        if args and torch_takes_over(args[0]):
            return operation(*args, out=out, **keywords | changed)
        outs = () if out is None else (out,)
        key: list[object] = []
        try:
            others = (*fixed, *(operands | changed).values()) if changed else bound
            values = inspect_arrays(args + others + outs, key)
        except Exception:  # the ordinary route deals with it, or says what is wrong
            key = []
        known = ready[len(outs)]
        if known and key == known[0] and len(others) == len(bound):
            return known[1].run(values, outs)[0]
        return operation(*args, out=out, **keywords | changed)

    return prepared
