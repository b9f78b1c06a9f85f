"""Kernel launches with everything but the addresses worked out beforehand."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.builder.params import TENSOR_MAP_ALIGNMENT
from autotune.errors import GpuError
from autotune.runtime import driver
from autotune.runtime.description import HOST_NUMBER, Matrix, Workspace

MAX_REMEMBERED_BYTES = 1 << 18  # of one plan's argument blocks
MAX_REMEMBERING_PLANS = 256  # a server keeps a plan for each M it has met
_DRIVER_API_VERSION = 12000
_DriverFunction = ctypes.CFUNCTYPE(ctypes.c_int)  # releases the GIL, as a launch waits when the stream's queue is full


_remembering: deque[dict[Any, Any]] = deque()  # plans' blocks, the oldest first


class Launch:
    """One kernel's argument block, and the places in it that each call fills in."""

    def __init__(self, params_type: Any) -> None:
        size = ctypes.sizeof(params_type)
        self._buffer = ctypes.create_string_buffer(size + TENSOR_MAP_ALIGNMENT)
        start = -ctypes.addressof(self._buffer) % TENSOR_MAP_ALIGNMENT
        self.params = params_type.from_buffer(self._buffer, start)
        block = memoryview(self._buffer).cast("B")[start : start + size]
        self.block, self.words, self.doubles = block, block.cast("Q"), block.cast("d")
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
        self._context, self._lock = int(gpu.context), threading.RLock()
        self._current_context, self._replace = gpu.cuda.cuCtxGetCurrent, gpu.cuda.cuTensorMapReplaceAddress
        self._starters: list[Callable[[], int]] = []  # one for each launch, from the first run on
        self._stream, self._values = -1, list[Any]()  # what the launches now hold
        self._blocks: dict[tuple[Any, ...], list[tuple[memoryview, bytes]]] = {}  # as they were for earlier values

    def run(self, values: list[Any], stream: int) -> None:
        """`values` holds each argument's address or number, then the workspace's address if there is one."""
        if int(self._current_context()[1]) != self._context:
            with self.gpu.current():
                return self.run(values, stream)
        try:
            self._lock.acquire()  # the driver's calls release the GIL; `with` takes twice as long
            if stream != self._stream:
                self._move_to(stream)
            if values != self._values or self._numbers:  # equal numbers may differ, as 0.0 and -0.0 do
                self._fill_in(values)
            for start in self._starters:
                if status := start():
                    name = driver.checked(self.gpu.cuda.cuGetErrorName(self.gpu.cuda.CUresult(status)))
                    raise GpuError(f"the CUDA driver reported {name.decode()}")
        finally:
            self._lock.release()
        return None

    def _move_to(self, stream: int) -> None:
        if not self._starters:
            self._bind()
        self._stream = -1  # unknown, should this be interrupted
        for launch in self.launches:
            launch.config.hStream = stream
        self._stream = stream

    def _bind(self) -> None:
        """With its arguments converted once, a launch costs less through ctypes than through cuda.bindings."""
        launches = self.launches
        self._maps = [place for launch in launches for place in launch.maps]
        self._pointers = [(launch.words, *place) for launch in launches for place in launch.pointers]
        self._numbers = [(launch.doubles, *place) for launch in launches for place in launch.numbers]
        self._most_blocks = MAX_REMEMBERED_BYTES // max(sum(len(launch.block) for launch in launches), 1)
        found = self.gpu.cuda.cuGetProcAddress(b"cuLaunchKernelEx", _DRIVER_API_VERSION, 0)
        launch_kernel, pointer = _DriverFunction(driver.checked(found[:2])), ctypes.c_void_p.from_param
        self._starters = [
            partial(launch_kernel, *map(pointer, (each.config.getPtr(), int(each.function), each.argument_list, None)))
            for each in launches
        ]

    def _fill_in(self, values: list[Any]) -> None:
        """A model's layers share a plan, and meet the same addresses each step. A copy is cheaper than a patch."""
        before, key = self._values, tuple(values)
        self._values = []  # unknown, should this fail halfway
        if remembered := self._blocks.get(key):
            for block, content in remembered:
                block[:] = content
        else:
            self._patch_addresses(values, before)
            self._remember(key)
        for doubles, word, slot in self._numbers:
            doubles[word] = values[slot]
        self._values = values.copy()

    def _remember(self, key: tuple[Any, ...]) -> None:
        if not self._blocks:
            _remembering.append(self._blocks)
            if len(_remembering) > MAX_REMEMBERING_PLANS:
                _remembering.popleft().clear()
        elif len(self._blocks) >= self._most_blocks:
            self._blocks.clear()
        self._blocks[key] = [(launch.block, bytes(launch.block)) for launch in self.launches]

    def _patch_addresses(self, values: list[Any], before: list[Any]) -> None:
        replace = self._replace
        for handle, slot, offset in self._maps:
            address = values[slot]
            if (not before or address != before[slot]) and (result := replace(handle, address + offset))[0]:
                driver.checked(result)
        for words, word, slot, offset in self._pointers:
            words[word] = values[slot] + offset
