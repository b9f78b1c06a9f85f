"""The calls that users make. docs/runtime.md describes them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from autotune.errors import InputError
from autotune.files import PathLike
from autotune.runtime.describe_matmul import describe_grouped, describe_list, describe_matmul
from autotune.runtime.dispatch import CALLS, Describe, Form, Settings, dispatch, prepared

Request = tuple[Form, Sequence[Any], Sequence[Any]]  # the form, all arrays, and the outs among them
_SEQUENCES = (tuple, list)


def matmul(
    a: Any,
    b: Any,
    /,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: str = "",
    precision: str = "full",
    deterministic: bool = True,
    block_scales: tuple[Any, Any] | None = None,
    **operands: Any,
) -> Any:
    """epilogue(a @ b), with the shapes of numpy.matmul. An epilogue with several outputs gives a tuple."""
    options = out_dtype, epilogue, precision, deterministic
    results = dispatch(*_request(describe_matmul, options, (), ("a", "b"), (a, b), block_scales, operands, out))
    return results[0] if len(results) == 1 else tuple(results)


def grouped_matmul(
    a: Any,
    b: Any,
    /,
    offsets: Any = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    epilogue: str = "",
    precision: str = "full",
    deterministic: bool = True,
    block_scales: tuple[Any, Any] | None = None,
    **operands: Any,
) -> Any:
    """Many products in one launch. `offsets` is an int32 vector on the device: where each group ends.

    a[m, k] with b[groups, k, n] has ragged rows and gives [m, n]; a[m, k] with b[k, n] has ragged K and gives
    [groups, m, n]. Two lists of matrices, with no offsets, give a list.
    """
    if type(a) in _SEQUENCES and type(b) in _SEQUENCES and not (a or b):
        return []
    options = out_dtype, epilogue, precision, deterministic
    results = dispatch(*_grouped_request(a, b, offsets, options, block_scales, operands, out))
    if type(a) not in _SEQUENCES:
        return results[0] if len(results) == 1 else tuple(results)
    each = len(results) // len(a)
    return list(results) if each == 1 else [tuple(results[i : i + each]) for i in range(0, len(results), each)]


def _request(
    describe: Describe,
    options: tuple[Any, ...],
    settings: tuple[Any, ...],
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    block_scales: tuple[Any, Any] | None,
    operands: dict[str, Any],
    out: Any,
) -> Request:
    if block_scales is not None:
        if type(block_scales) not in _SEQUENCES or len(block_scales) != 2:
            raise InputError("block_scales must be a pair: a's scales and b's")
        names, inputs = (*names, "a's block scales", "b's block scales"), (*inputs, *block_scales)
    outs = () if out is None else tuple(out) if type(out) in _SEQUENCES else (out,)
    if operands:
        return (
            (describe, options, settings, names, tuple(operands), 1, len(outs)),
            (*inputs, *operands.values(), *outs),
            outs,
        )
    return (describe, options, settings, names, (), 1, len(outs)), inputs + outs, outs


def _grouped_request(
    a: Any, b: Any, offsets: Any, options: tuple[Any, ...], block_scales: Any, operands: dict[str, Any], out: Any
) -> Request:
    if type(a) not in _SEQUENCES:
        if offsets is None:
            raise InputError("grouped_matmul needs offsets, or a and b as lists; matmul takes batches of equal sizes")
        return _request(
            describe_grouped, options, (), ("a", "b", "offsets"), (a, b, offsets), block_scales, operands, out
        )
    if offsets is not None or block_scales is not None or type(b) not in _SEQUENCES or len(a) != len(b):
        raise InputError("a list of matrices needs b as a list of the same length, and no offsets or block scales")
    arrays = [factor for pair in zip(a, b, strict=True) for factor in pair]
    for name, operand in operands.items():
        if type(operand) in _SEQUENCES and len(operand) != len(a):
            raise InputError(f"{name} has {len(operand)} entries for {len(a)} problems")
        arrays += operand if type(operand) in _SEQUENCES else [operand] * len(a)
    if out is not None and type(out) not in _SEQUENCES:
        raise InputError("with lists of matrices, out must be a list too")
    outs = [array for each in out or () for array in (each if type(each) in _SEQUENCES else (each,))]
    names = tuple(f"{name}[{i}]" for i in range(len(a)) for name in "ab")
    return (describe_list, options, (), names, tuple(operands), len(a), len(outs)), arrays + outs, outs


def request_of(operation: Callable[..., Any], *args: Any, **keywords: Any) -> Request:
    """What `operation(*args, **keywords)` would dispatch."""
    if operation not in (matmul, grouped_matmul):
        raise InputError(f"the operation must be autotune.matmul or autotune.grouped_matmul, not {operation!r}")
    bound = inspect.signature(operation).bind(*args, **keywords)
    bound.apply_defaults()
    given = bound.arguments
    options = given["out_dtype"], given["epilogue"], given["precision"], given["deterministic"]
    rest = given["block_scales"], given["operands"], given["out"]
    if operation is grouped_matmul:
        return _grouped_request(given["a"], given["b"], given["offsets"], options, *rest)
    return _request(describe_matmul, options, (), ("a", "b"), (given["a"], given["b"]), *rest)


def prepare(operation: Callable[..., Any], /, *args: Any, **keywords: Any) -> Callable[..., Any]:
    """Chooses, compiles and loads the kernel for this call, without running it.

    The result takes the same positional arguments, `out`, and any operands that are to change. Arrays that differ from
    these in shape, strides, type, device or alignment still get the right answer, by the ordinary route.
    """
    form, arrays, outs = request_of(operation, *args, **keywords)
    keywords.pop("out", None)
    first, _ = prepared(form, arrays)
    library, input_count = first.library, len(form[3])
    extra_inputs, operands = tuple(arrays[len(args) : input_count]), {name: keywords[name] for name in form[4]}
    ready = {}  # by whether out is given: (the signature, its call)
    for given in (outs, ()) if outs else ((), [allocate() for allocate in first.allocators[:1]]):
        if all(arg is array for arg, array in zip(args, arrays, strict=False)) and isinstance(
            args[0], library.array_type
        ):
            own = (*arrays[: len(arrays) - len(outs)], *given)
            if len(first.problem.tree.outputs) == 1:
                library.inspect(own, signature := list[object]())
                ready[bool(given)] = signature, prepared((*form[:-1], len(given)), own)[0]
    del arrays, outs, args

    def call(*inputs: Any, out: Any = None, **changed: Any) -> Any:
        outs, key = () if out is None else (out,), list[object]()
        try:
            signature, known = ready[out is not None]
            current = (operands | changed).values() if changed else operands.values()
            values = library.inspect((*inputs, *extra_inputs, *current, *outs), key)
        except Exception:  # the ordinary route deals with it, or says what is wrong
            signature = []
        if signature and key == signature and len(current) == len(operands):
            return known(values, outs)[0]
        return operation(*inputs, out=out, **keywords | changed)

    return call


def reserve_sms(count: int) -> None:
    """Leave this many SMs free in all later calls, for kernels that run beside ours, such as communication."""
    if type(count) is not int or count < 0:
        raise InputError(f"the number of SMs to reserve must be a whole number from 0 up, not {count!r}")
    Settings.reserved_sms = count
    CALLS.clear()


@contextmanager
def record(path: PathLike) -> Iterator[None]:
    """Add the calls that the block makes, on any thread, to a workload file."""
    from autotune.workloads.recording import Recorder

    recorder = Recorder(path)
    Settings.recorders += (recorder.add,)
    try:
        yield
    finally:
        Settings.recorders = tuple(other for other in Settings.recorders if other != recorder.add)
        recorder.save()
