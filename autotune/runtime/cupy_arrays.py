"""CuPy's arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
import ml_dtypes  # noqa: F401  teaches NumPy the names of bf16 and fp8

from autotune.dtypes import DTYPES
from autotune.errors import InputError
from autotune.problems import TMA_ALIGNMENT
from autotune.runtime import driver
from autotune.runtime.arrays import NUMBERS, Arrays, Held
from autotune.runtime.operands import View


class CupyArrays(Arrays):
    name = "CuPy"

    def __init__(self) -> None:
        self.array_type, self.from_dlpack = cupy.ndarray, cupy.from_dlpack
        self.pointer = lambda array: array.data.ptr
        self.stream = lambda device: cupy.cuda.get_current_stream(device).ptr

    def inspect(self, arguments: Sequence[Any], key: list[object]) -> list[Any]:
        values = []
        for array in arguments:
            if type(array) in NUMBERS:
                key.append(None)
                values.append(array)
                continue
            memory = array.data
            values.append(pointer := memory.ptr)
            key += array.shape, array.strides, array.dtype, memory.device_id, pointer % TMA_ALIGNMENT
        return values

    def view(self, array: Any, dtype: str) -> View:
        if any(stride % array.itemsize for stride in array.strides):
            raise InputError(f"strides of {array.strides} bytes are not whole {dtype} elements")
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(array.data.ptr, array.shape, strides, dtype, array.data.device_id)

    def allocator(self, view: View) -> Callable[[], Any]:
        dtype = cupy.dtype(DTYPES[view.dtype].array_name)
        size, strides = view.span[1], tuple(stride * view.element_bytes for stride in view.strides)
        return lambda: cupy.ndarray(view.shape, dtype, self._memory(size, view.device), strides if size else None)

    def _memory(self, size: int, device: int) -> Any:
        cuda = cupy.cuda
        if cuda.runtime.getDevice() == device:
            return cuda.alloc(size)
        with cuda.Device(device):
            return cuda.alloc(size)

    def workspace(self, size: int, device: int, stream: int) -> AbstractContextManager[int]:
        # CuPy's pool knows nothing of graphs: it would hand a captured workspace to others while the graph lives.
        if stream and driver.checked(driver.api().cuStreamIsCapturing(stream)):
            return _graph_memory(size, stream)
        return Held(memory := self._memory(size, device), memory.ptr)


@contextmanager
def _graph_memory(size: int, stream: int) -> Iterator[int]:
    address = driver.checked(driver.api().cuMemAllocAsync(size, stream))
    try:
        yield int(address)
    finally:
        driver.checked(driver.api().cuMemFreeAsync(address, stream))
