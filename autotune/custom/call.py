"""Launches a user's kernel on their own arrays, which must be like those that it was verified on."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy

from autotune.custom.arguments import Argument, Arguments, Array, Input, Output, scalar_word
from autotune.custom.build import build
from autotune.custom.kernel import Kernel
from autotune.custom.plan import plan_of
from autotune.errors import InputError
from autotune.problems import KernelProblem
from autotune.runtime import driver
from autotune.runtime.arrays import Arrays, GradientNeededError
from autotune.runtime.index import LoadedTable
from autotune.runtime.launch import Plan
from autotune.runtime.libraries import library_of
from autotune.runtime.lookup import tables
from autotune.runtime.operands import View

ALIGNMENT = 16  # bytes: the widest load
MEMO_SIZE = 2**12


def run(kernel: Kernel, problem: KernelProblem, inputs: Sequence[Any], named: dict[str, Any]) -> Any:
    kernel.check_problem(problem)
    arguments = _arguments(kernel, problem)
    given = _by_name(kernel.name, arguments, inputs, named)
    arrays = {name: each for name, each in given.items() if isinstance(arguments[name], Array)}
    library, views = _views(arguments, arrays)
    device = next(iter(views.values())).device
    plan = _plan(kernel, problem, device, tuple(tables()))
    words, outputs = [], []
    for name, each in arguments.items():
        if not isinstance(each, Array):
            words.append(scalar_word(_scalar(name, each, given[name]) if name in given else each))
            continue
        array = arrays[name] if name in arrays else library.allocator(View.packed(each.shape, each.dtype, device))()
        words.append(library.pointer(array))
        if isinstance(each, Output):
            outputs.append(array)
    plan.run(words, library.stream(device))
    library.mark_written(outputs)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


_arguments = lru_cache(MEMO_SIZE)(Kernel.arguments_for)


@lru_cache(MEMO_SIZE)
def _plan(kernel: Kernel, problem: KernelProblem, device: int, _: tuple[LoadedTable, ...]) -> Plan:
    """The tables are in the key, so that loading one takes effect at the next call."""
    config, arguments = kernel.lookup(problem, device=device).config, _arguments(kernel, problem)
    gpu = driver.gpu_at(device)
    binary = build(kernel, arguments, config, gpu.device.arch)
    return plan_of(binary, kernel.name, len(arguments), kernel.grid_for(problem, config), gpu)


def _by_name(kernel: str, arguments: Arguments, inputs: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = [name for name, each in arguments.items() if isinstance(each, Input)]
    if unknown := named.keys() - arguments.keys():
        raise InputError(f"{kernel} has no argument {min(unknown)}, only {', '.join(arguments)}")
    if len(inputs) > len(names) or named.keys() & set(names) != set(names[len(inputs) :]):
        raise InputError(f"{kernel} takes each of its inputs once ({', '.join(names)}), and any outputs by name")
    return dict(zip(names, inputs, strict=False)) | named


def _views(arguments: Arguments, arrays: dict[str, Any]) -> tuple[Arrays, dict[str, View]]:
    if not arrays:
        raise InputError("a kernel with no input needs an output by name, to tell its device")
    first = next(iter(arrays))
    if not (library := library_of(arrays[first])):
        raise InputError(f"{first} must be a CuPy array or a PyTorch tensor, not a {type(arrays[first]).__name__}")
    views = {name: library.checked_view(array, name) for name, array in arrays.items()}
    try:
        library.inspect(list(arrays.values()), [])
    except GradientNeededError:
        raise InputError("a tensor needs a gradient: call the kernel within a torch.autograd.Function") from None
    for name, view in views.items():
        _check(name, view, arguments[name], views[first].device)
        for other in views.keys() - {name} if isinstance(arguments[name], Output) else ():
            if view.pointer < _end(views[other]) and views[other].pointer < _end(view):
                raise InputError(f"the output {name} overlaps {other}")
    return library, views


def _end(view: View) -> int:
    return view.pointer + view.span[1]


def _check(name: str, view: View, declared: Argument, device: int) -> None:
    assert isinstance(declared, Array)
    if (view.shape, view.dtype) != (declared.shape, declared.dtype):
        raise InputError(f"{name} must be {declared.dtype} {declared.shape}, not {view.dtype} {view.shape}")
    if view.pointer % ALIGNMENT or not view.same_elements(View.packed(view.shape, view.dtype, device, view.pointer)):
        raise InputError(f"{name} must be contiguous in row-major order, and aligned to {ALIGNMENT} bytes")
    if view.device != device:
        raise InputError(f"{name} is on GPU {view.device}, but the first array is on GPU {device}")


def _scalar(name: str, declared: numpy.generic, value: object) -> numpy.generic:
    try:
        if isinstance(value, int | float | numpy.number | numpy.bool):
            scalar: numpy.generic = declared.dtype.type(value)
            if isinstance(scalar, numpy.inexact) or scalar == value:
                return scalar
    except (OverflowError, ValueError):
        pass
    raise InputError(f"{name} must be a number that fits {declared.dtype}, not {value!r}")
