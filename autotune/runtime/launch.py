"""Kernel launches with everything but the addresses worked out beforehand."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from autotune.builder.params import TENSOR_MAP_ALIGNMENT
from autotune.runtime import driver
from autotune.runtime.description import HOST_NUMBER, Matrix, Workspace


class Launch:
    """One kernel's argument block, and the places in it that each call fills in."""

    def __init__(self, params_type: Any) -> None:
        size = ctypes.sizeof(params_type)
        self._buffer = ctypes.create_string_buffer(size + TENSOR_MAP_ALIGNMENT)
        start = -ctypes.addressof(self._buffer) % TENSOR_MAP_ALIGNMENT
        self.params = params_type.from_buffer(self._buffer, start)
        block = memoryview(self._buffer).cast("B")[start : start + size]
        self.words, self.doubles = block.cast("Q"), block.cast("d")
        self._argument_list = (ctypes.c_void_p * 1)(ctypes.addressof(self.params))
        self.argument_list = ctypes.addressof(self._argument_list)
        self.maps: list[tuple[Any, int, int]] = []  # handle, slot, offset
        self.pointers: list[tuple[int, int, int]] = []  # word, slot, offset
        self.numbers: list[tuple[int, int]] = []  # word, slot
        self.function: Any = None
        self.config: Any = None

    def _word(self, struct: Any, field: str) -> int:
        return int(ctypes.addressof(struct) + getattr(type(struct), field).offset - ctypes.addressof(self.params)) // 8

    def point(self, struct: Any, field: str, matrix: Matrix) -> None:
        self.pointers.append((self._word(struct, field), matrix.slot, matrix.offset))

    def set_tensor(self, tensor: Any, matrix: Matrix) -> None:
        tensor.stride_m, tensor.stride_n, tensor.stride_batch = matrix.stride_m, matrix.stride_n, matrix.stride_batch
        if matrix.dtype == HOST_NUMBER:
            self.numbers.append((self._word(tensor, "value"), matrix.slot))
        else:
            self.point(tensor, "pointer", matrix)


class Plan:
    """The launches of one call. The driver copies an argument block at launch, so one serves every call and graph."""

    def __init__(self, gpu: driver.Gpu, workspace: Workspace) -> None:
        self.gpu, self.launches, self.workspace = gpu, list[Launch](), workspace
        self._context, self._stream, self._lock = int(gpu.context), 0, threading.Lock()
        cuda = gpu.cuda
        self._current_context, self._replace, self._launch = (
            cuda.cuCtxGetCurrent,
            cuda.cuTensorMapReplaceAddress,
            cuda.cuLaunchKernelEx,
        )

    def run(self, values: Sequence[Any], stream: int) -> None:
        """`values` holds each argument's address or number, then the workspace's address if there is one."""
        if int(self._current_context()[1]) != self._context:
            with self.gpu.current():
                return self.run(values, stream)
        replace = self._replace
        with self._lock:  # the driver's calls release the GIL
            if stream != self._stream:
                for launch in self.launches:
                    launch.config.hStream = stream
                self._stream = stream
            for launch in self.launches:
                for handle, slot, offset in launch.maps:
                    if (result := replace(handle, values[slot] + offset))[0]:
                        driver.checked(result)
                words = launch.words
                for word, slot, offset in launch.pointers:
                    words[word] = values[slot] + offset
                for word, slot in launch.numbers:
                    launch.doubles[word] = values[slot]
                if (result := self._launch(launch.config, launch.function, launch.argument_list, 0))[0]:
                    driver.checked(result)
        return None
