"""PyTorch's tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch

from autotune.dtypes import DTYPES
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT
from autotune.runtime.arrays import NUMBERS, Arrays, GradientNeededError, Held, Match
from autotune.runtime.operands import View


class TorchArrays(Arrays):
    name = "PyTorch"

    def __init__(self) -> None:
        self.array_type, self.pointer = torch.Tensor, torch.Tensor.data_ptr
        # 0.1 us, where torch.cuda.current_stream() takes 5. A build without CUDA lacks it, and has no use for it.
        self.stream = getattr(torch._C, "_cuda_getCurrentRawStream", int)
        self.mark_written = torch._C._increment_version
        self._guards = torch._C._dynamo.guards  # what compiled graphs check and allocate with

    def inspect(self, arguments: Sequence[Any], key: list[object]) -> list[Any]:
        values = []
        for array in arguments:
            if type(array) in NUMBERS:
                key.append(None)
                values.append(array)
                continue
            if array.requires_grad and torch.is_grad_enabled():
                raise GradientNeededError
            if array.is_neg():  # as z.conj().imag is: its memory holds the other sign
                raise InputError("a tensor is a negated view; pass its resolve_neg()")
            values.append(pointer := array.data_ptr())
            key += array.shape, array.stride(), array.dtype, array.get_device(), pointer % TMA_ALIGNMENT
        return values

    def matcher(self, examples: Sequence[Any]) -> Match:
        tensors = [each for each in examples if type(each) not in NUMBERS]
        aligned = not any(each.data_ptr() % TMA_ALIGNMENT for each in tensors)
        distinct = len(set(map(id, tensors))) == len(examples)
        match = self._match_together(examples) if aligned and distinct else self._match_each(examples)
        if not any(each.requires_grad for each in tensors):
            return match
        grad_enabled = torch.is_grad_enabled
        return lambda arguments: None if grad_enabled() else match(arguments)

    def _guard(self, *tensors: Any) -> Any:
        """Compares class, type, device, requires_grad, shape and strides in C++. It refuses a tensor given twice."""
        return self._guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def _match_together(self, examples: Sequence[Any]) -> Match:
        alike, pointer = self._guard(*examples), self.pointer

        def match(arguments: Sequence[Any]) -> list[Any] | None:
            if not alike(*arguments):
                return None
            values = []
            for tensor in arguments:
                if (address := pointer(tensor)) % TMA_ALIGNMENT:
                    return None
                values.append(address)
            return values

        return match

    def _match_each(self, examples: Sequence[Any]) -> Match:
        expected = [
            (slot, None, 0) if type(each) in NUMBERS else (slot, self._guard(each), each.data_ptr() % TMA_ALIGNMENT)
            for slot, each in enumerate(examples)
        ]

        def match(arguments: Sequence[Any]) -> list[Any] | None:
            values = []
            for slot, alike, misalignment in expected:
                each = arguments[slot]
                if alike is None and type(each) in NUMBERS:
                    values.append(each)
                elif alike and alike(each) and (pointer := each.data_ptr()) % TMA_ALIGNMENT == misalignment:
                    values.append(pointer)
                else:
                    return None
            return values

        return match

    def view(self, array: Any, dtype: str) -> View:
        if not array.is_cuda:
            raise InputError(f"the tensor is on {array.device}; move it to a GPU")
        return View(array.data_ptr(), tuple(array.shape), array.stride(), dtype, array.get_device())

    def allocator(self, view: View) -> Callable[[], Any]:
        dtype = getattr(torch, DTYPES[view.dtype].array_name)
        return partial(self._empty_strided[view.device], tuple(view.shape), tuple(view.strides), dtype)

    def workspace(self, size: int, device: int, stream: int) -> AbstractContextManager[int]:
        return Held(tensor := self._empty_strided[device]((size,), (1,), torch.uint8), tensor.data_ptr())

    @cached_property
    def _empty_strided(self) -> list[Callable[..., Any]]:
        """For each GPU, a function of shape, strides and type. It skips the dispatcher, as torch.empty cannot."""
        on_current_gpu = self._guards._empty_strided_cuda

        def on_gpu(device: int, *layout: Any) -> Any:
            if torch._C._cuda_getDevice() == device:
                return on_current_gpu(*layout)
            with torch.cuda.device(device):
                return on_current_gpu(*layout)

        count = torch.cuda.device_count()
        return [on_current_gpu] if count == 1 else [partial(on_gpu, device) for device in range(count)]
