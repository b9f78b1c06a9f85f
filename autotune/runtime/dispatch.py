"""From a call's arguments to its launches. All but the first call of a signature only compare, patch and launch."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from msgspec.structs import replace

from autotune.errors import InputError
from autotune.problems import Problem
from autotune.runtime import driver
from autotune.runtime.arrays import NOT_ITS_ARRAY, NUMBERS, Arrays, Match, class_name
from autotune.runtime.describe_matmul import BLOCK_SCALES
from autotune.runtime.description import Arguments, Description, Options
from autotune.runtime.launch import Plan
from autotune.runtime.libraries import cupy_arrays, library_of
from autotune.runtime.lookup import lookup, on_load
from autotune.runtime.operands import View
from autotune.runtime.planner import plan_for

MAX_SIGNATURES = 2**14
MAX_RECENT = 8  # signatures that share a form and their first two shapes
_DLPACK_CUDA = (2, 13)  # device and managed memory

Describe = Callable[..., Description]
# (describe, options, the operation's own settings, input names, operand names, arrays for each operand, number of outs)
Form = tuple[Describe, tuple[Any, ...], tuple[Any, ...], tuple[str, ...], tuple[str, ...], int, int]


class Settings:
    reserved_sms = 0
    recorders: tuple[Callable[[Problem], None], ...] = ()


def described(
    form: Form, views: Sequence[View | None], problem: Problem | None = None
) -> tuple[Arguments, Description]:
    describe, options, settings, inputs, operands, each, outs = form
    operand_slots = {name: len(inputs) + each * position for position, name in enumerate(operands)}
    arguments = Arguments(views, range(len(inputs)), operand_slots, range(len(views) - outs, len(views)), problem)
    description = describe(arguments, Options(*options), *settings)
    return arguments, description._replace(problem=problem or description.problem)


class Call:
    """One signature, ready to launch."""

    def __init__(self, library: Arrays, form: Form, arrays: Sequence[Any]) -> None:
        inputs, operands, each, outs = form[3:]
        self.names = [*inputs, *(name for name in operands for _ in range(each)), *["out"] * outs]
        scaled = BLOCK_SCALES[0] in inputs
        self.views = [
            None if type(array) in NUMBERS else library.checked_view(array, name, or_packed=scaled and slot < 2)
            for slot, (name, array) in enumerate(zip(self.names, arrays, strict=True))
        ]
        devices = {view.device: name for name, view in zip(self.names, self.views, strict=True) if view}
        if len(devices) > 1:
            raise InputError(
                "the arrays are on different devices: "
                + ", ".join(f"{name} on GPU {device}" for device, name in devices.items())
            )
        arguments, description = described(form, self.views)
        self.out_slots, operand_slots = arguments.outs, arguments.operands
        self.library, self.problem, self.device = library, description.problem, next(iter(devices))
        self._pointer, self._stream, self._mark_written = library.pointer, library.stream, library.mark_written
        self.allocators = [library.allocator(view) for view in description.results]
        full_operands = [operand_slots[operand.name] for operand in self.problem.tree.operands if operand.index == "mn"]
        # In a list each problem may update only its own operand.
        per_problem = max(outs // each, 1)
        self.updatable = {
            (out, slot + i // per_problem) for i, out in enumerate(self.out_slots) for slot in full_operands
        }
        self.gaps = self._safe_gaps()
        self._apart: list[Any] = []  # the last addresses to pass the check
        self._check_overlaps([view and view.pointer for view in self.views])
        gpu, reserved = driver.gpu_at(self.device), Settings.reserved_sms
        if reserved >= gpu.device.sms:
            raise InputError(f"{reserved} SMs are reserved, but {gpu.device.name} has only {gpu.device.sms}")
        self.choice = lookup(self.problem, device=replace(gpu.device, reserved_sms=reserved))
        self.plan: Plan = plan_for(description, self.choice.config, gpu, reserved)

    def _safe_gaps(self) -> list[tuple[int, int, int, int]]:
        """(out, other, low, high): their spans meet only if low < out's address - other's < high."""
        spans = {slot: view.span for slot, view in enumerate(self.views) if view and 0 not in view.shape}
        return [
            (out, other, spans[other][0] - spans[out][1], spans[other][1] - spans[out][0])
            for out in self.out_slots
            for other in spans
            if out in spans and other < out
        ]

    def _check_overlaps(self, values: list[Any]) -> None:
        for out, other, low, high in self.gaps:
            if low < values[out] - values[other] < high:
                written, read = (self._view_at(slot, values[slot]) for slot in (out, other))
                if not ((out, other) in self.updatable and written.same_elements(read)) and written.overlaps(read):
                    raise InputError(
                        f"out overlaps {self.names[other]}; it may only be exactly an [m, n] operand of the epilogue"
                    )
        self._apart = values

    def _view_at(self, slot: int, pointer: int) -> View:
        view = self.views[slot]
        assert view
        return view._replace(pointer=pointer)

    def run(self, values: list[Any], outs: Sequence[Any]) -> Sequence[Any]:
        plan = self.plan
        if outs:
            if values != self._apart:
                self._check_overlaps(values)
            self._mark_written(outs)
        else:
            outs = []
            for allocate in self.allocators:
                outs.append(result := allocate())
                values.append(self._pointer(result))
        stream = self._stream(self.device)
        if plan.workspace.size:
            with self.library.workspace(plan.workspace.size, self.device, stream) as workspace:
                plan.run([*values, workspace], stream)
        else:
            plan.run(values, stream)
        for record in Settings.recorders:
            record(self.problem)
        return outs


CALLS: dict[tuple[object, ...], Call] = {}  # by whole signature
RECENT: dict[tuple[object, ...], tuple[tuple[Match, Call], ...]] = {}  # matching a few is quicker than reading one


def forget_calls() -> None:
    CALLS.clear()
    RECENT.clear()


on_load(forget_calls)


def dispatch(form: Form, arrays: Sequence[Any], outs: Sequence[Any]) -> Sequence[Any]:
    """Runs a call on its inputs and operands, then its outs, all in `arrays`. Returns the outputs."""
    try:
        recent = RECENT[form, arrays[0].shape, arrays[1].shape]
    except (KeyError, *NOT_ITS_ARRAY):
        recent = ()
    for match, call in recent:
        if values := match(arrays):
            return call.run(values, outs)
    native = as_native(form, arrays)
    call, values = call_for(form, native)
    if all(given is used or type(given) in NUMBERS for given, used in zip(arrays, native, strict=True)):
        key = form, arrays[0].shape, arrays[1].shape
        RECENT[key] = (call.library.matcher(arrays), call), *RECENT.get(key, ())[: MAX_RECENT - 1]
    results = call.run(values, native[len(native) - len(outs) :])
    if outs or native[0] is arrays[0]:
        return outs or results
    # Neither CuPy nor PyTorch: the results go back the way the arrays came.
    namespace = arrays[0].__array_namespace__() if hasattr(arrays[0], "__array_namespace__") else None
    return [namespace.from_dlpack(result) for result in results] if namespace else results


def call_for(form: Form, arrays: Sequence[Any]) -> tuple[Call, list[Any]]:
    arrays = as_native(form, arrays)
    library = library_of(arrays[0])
    assert library
    key: list[object] = [form]
    try:
        values = library.inspect(arrays, key)
        call = CALLS.get(tuple(key))
    except NOT_ITS_ARRAY as error:
        Call(library, form, arrays)  # says which argument is wrong
        raise InputError(f"an argument of this call cannot be used: {error}") from error
    if call is None:
        if len(CALLS) >= MAX_SIGNATURES:
            forget_calls()
        call = CALLS[tuple(key)] = Call(library, form, arrays)
    return call, values


def as_native(form: Form, arrays: Sequence[Any]) -> list[Any]:
    """NumPy's numbers become Python's, and if the first array is foreign, all arrays become CuPy's."""
    first = arrays[0]
    foreign = library_of(first) is None
    if foreign and not (hasattr(first, "__dlpack_device__") and first.__dlpack_device__()[0] in _DLPACK_CUDA):
        kind = class_name(first)
        raise InputError(f"{form[3][0]} must be a CuPy, PyTorch or DLPack array on a GPU, not a {kind} on the host")
    return [
        float(array)
        if isinstance(array, Real)
        else cupy_arrays().from_dlpack(array)
        if foreign and type(array) is type(first)
        else array
        for array in arrays
    ]
