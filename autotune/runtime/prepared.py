"""The cheapest launch: a call whose signature is compared with one that is known, instead of being looked up."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from autotune.errors import InputError
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime import calls, conv_calls
from autotune.runtime.describe_conv import NAMES
from autotune.runtime.describe_matmul import describe_matmul
from autotune.runtime.dispatch import Form, as_native, call_for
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


class _Ready:
    """A call, and the test of whether arrays suit it."""

    def __init__(self, form: Form, arrays: Sequence[Any]) -> None:
        self.call, _ = call_for(form, arrays)
        self.match, self._match_key = self.call.library.matcher(arrays), self.call.library.key_matcher(arrays)

    def rematch(self, arrays: Sequence[Any]) -> list[Any] | None:
        """`match` also refuses changes that no launch depends on, such as of inference mode. This follows them."""
        if values := self._match_key(arrays):
            self.match = self.call.library.matcher(arrays)
        return values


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
    ready: list[_Ready | None] = [None, None]  # without out, and with it
    if len(first.problem.tree.outputs) == 1 and all(isinstance(arg, library.array_type) for arg in args):
        for given in ((), outs or [first.allocators[0]()]):
            ready[len(given)] = _Ready((*form[:-1], len(given)), (*inputs, *given))
    (allocating, writing), positional = ready, len(args)

    def with_operands(changed: dict[str, Any]) -> tuple[Any, ...] | None:
        return (*fixed, *(operands | changed).values()) if changed.keys() <= operands.keys() else None

    def prepared(*args: Any, out: Any = None, **changed: Any) -> Any:
        if len(args) == positional and not torch_takes_over(args[0]):
            known, outs = (allocating, ()) if out is None else (writing, (out,))
            others = with_operands(changed) if changed else bound
            if known is not None and others is not None:
                arrays = args + others + outs
                if values := known.match(arrays) or known.rematch(arrays):
                    return known.call.run(values, outs)[0]
        return operation(*args, out=out, **keywords | changed)

    return prepared
