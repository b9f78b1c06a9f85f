"""Decides, for each call of an accelerated layer, between our kernel and PyTorch's library."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from autotune.dtypes import dtype_name
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT, Problem
from autotune.runtime import driver
from autotune.runtime.dispatch import MAX_SIGNATURES, Settings, described
from autotune.runtime.lookup import SEARCHED_SIZES, lookup, on_load, tables
from autotune.runtime.operands import View
from autotune.runtime.table import Entry
from autotune.torch.call import Call, Values
from autotune.torch.operations import OPERATIONS, empty_results, form_of

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
NOISE = 0.02  # of our time, beyond its spread
WIDEST_GAP = 4  # the ratio of two tuned values of M, past which they say too little about those between


class Decision(NamedTuple):
    ours: bool
    reason: str


_decisions: dict[Problem, Decision] = {}
_verdicts: dict[tuple[object, ...], bool] = {}  # by signature
on_load(_decisions.clear)
on_load(_verdicts.clear)


def decisions() -> dict[Problem, Decision]:
    """Where each problem that accelerated layers have met since the last `autotune.load` runs, and why."""
    return dict(_decisions)


def gpu_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def precision_of(tensor: Tensor, *, convolution: bool = False) -> str:
    """What PyTorch's flags allow its own library."""
    if tensor.dtype is not torch.float32:
        return "full"
    flags = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul
    return "tf32" if flags.fp32_precision == "tf32" else "full"


def _misalignment(tensor: Tensor) -> int:
    """A traced tensor has no address, but its storage will be aligned."""
    traced = type(tensor) not in PLAIN_TENSORS
    return int(tensor.storage_offset() * tensor.element_size() if traced else tensor.data_ptr()) % TMA_ALIGNMENT


def problem_of(call: Call, values: Values) -> Problem:
    """The key under which the runtime looks this call up. No memory is touched, so any device will do."""
    views = [View(_misalignment(each), tuple(each.shape), each.stride(), dtype_name(each.dtype), 0) for each in values]
    return described(form_of(call, len(values)), views)[1].problem


def beats_library(entry: Entry) -> bool:
    """Without dependent launch, which gains nothing after one of PyTorch's kernels."""
    ours_us = entry.time_without_dependent_launch_us * (1 + NOISE) + entry.spread_us
    return not entry.replayed and ours_us < (entry.library_us or 0)


def decide(problem: Problem, gpu: int) -> Decision:
    problem, device = problem.key, replace(driver.describe_device(gpu), reserved_sms=Settings.reserved_sms)
    varying = problem.SIZES[0]
    tuned: dict[int, Entry] = {}  # by M
    for table in tables():
        for entry, _, _, other_weights in table.around(problem, device.arch, SEARCHED_SIZES):
            if entry.device == device and not other_weights and entry.problem.operand_dtypes == problem.operand_dtypes:
                tuned.setdefault(getattr(entry.problem, varying), entry)
    size = getattr(problem, varying)
    below = max((other for other in tuned if other <= size), default=None)
    above = min((other for other in tuned if other >= size), default=None)
    if below is None or above is None or above > WIDEST_GAP * below:
        return Decision(False, "not tuned on this device")
    where = "its entry" if below == above else f"the entries at {varying}={below} and {varying}={above}"
    if not (beats_library(tuned[below]) and beats_library(tuned[above])):
        return Decision(False, f"{where} did not beat the library by more than noise, in a real measurement")
    winners = [tuned[size]] if size in tuned else filter(beats_library, tuned.values())
    if lookup(problem, device=device).config not in [entry.config for entry in winners]:
        return Decision(False, f"{where} beat the library, but lookup chooses another kernel")
    return Decision(True, f"{where} beat the library")


def is_ours(call: Call, values: Values, *, or_a_gradient: bool = False) -> bool:
    """With `or_a_gradient`: whether this call, or one that its backward pass is expected to make, is ours."""
    gpu = gpu_of(values[0])
    key: list[Any] = [call, gpu, Settings.reserved_sms, or_a_gradient]
    for each in values:
        shape, strides = each.shape, each.stride()
        if type(each) not in PLAIN_TENSORS and torch.SymInt in map(type, (*shape, *strides, each.storage_offset())):
            return False  # one graph would serve sizes that win and sizes that do not
        key += shape, strides, each.dtype, each.get_device(), each.requires_grad, _misalignment(each)
    if (verdict := _verdicts.get(signature := tuple(key))) is None:
        if len(_verdicts) >= MAX_SIGNATURES:
            _verdicts.clear()
        verdict = _verdicts[signature] = gpu is not None and _any_is_ours(call, values, gpu, or_a_gradient)
    return verdict


def _any_is_ours(call: Call, values: Values, gpu: int, with_gradients: bool) -> bool:
    if any(gpu_of(each) != gpu for each in values):
        return False
    try:
        problems = [problem_of(call, values), *(_gradient_problems(call, values) if with_gradients else ())]
    except InputError:  # the library runs it, or says what is wrong
        return False
    _decisions.update({problem: decide(problem, gpu) for problem in problems})
    return any(_decisions[problem].ours for problem in problems)


def _gradient_problems(call: Call, values: Values) -> Iterator[Problem]:
    operation, (dy,) = OPERATIONS[call.operation], empty_results(call, values, device="meta")
    for position in (0, 1):
        if values[position].requires_grad:
            step = operation.gradient(call.plain(), values[: len(operation.inputs)], dy, position)
            yield problem_of(step.call, step.values)
