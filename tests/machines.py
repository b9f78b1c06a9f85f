"""Where a test's kernels run: on the emulator with NumPy arrays, or on the GPU with CuPy's or PyTorch's."""

import numpy as np
import pytest

from autotune.dtypes import DTYPES
from autotune.runtime import arrays
from autotune.runtime.libraries import LIBRARIES
from autotune.runtime.operands import View
from autotune.tuning.arena import address_of
from tests import emulator


class DeviceArray(np.ndarray):
    """A NumPy array that the runtime takes for one on the emulated GPU."""


def device_empty(size):
    """Aligned as a device allocation is, and full of NaN."""
    raw = np.full(size + 512, 0xFF, np.uint8)
    return raw[-address_of(raw) % 256 :][: size + 1].view(DeviceArray)


class EmulatedArrays(arrays.Arrays):
    name, array_type, pointer, stream = "emulated", DeviceArray, staticmethod(address_of), staticmethod(lambda _: 0)

    def inspect(self, arguments, key):
        numbers = [type(each) in arrays.NUMBERS for each in arguments]
        values = [each if number else address_of(each) for each, number in zip(arguments, numbers, strict=True)]
        for each, number, value in zip(arguments, numbers, values, strict=True):
            key.append(None if number else (type(each), each.shape, each.strides, each.dtype, value % 16))
        return values

    def view(self, array, dtype):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(address_of(array), array.shape, strides, dtype, 0)

    def allocator(self, view):
        strides = [stride * view.element_bytes for stride in view.strides]
        dtype = DTYPES[view.dtype].array_name
        return lambda: DeviceArray(view.shape, dtype, device_empty(view.span[1]), 0, strides)

    def workspace(self, size, device, stream):
        return arrays.Held(memory := device_empty(size), address_of(memory))


class Emulated:
    xp, on_gpu = np, False

    def __init__(self, monkeypatch):
        emulator.install(monkeypatch, sms=4)
        monkeypatch.setitem(LIBRARIES, DeviceArray, EmulatedArrays())

    def put(self, host):
        array = DeviceArray(host.shape, host.dtype, device_empty(host.nbytes))
        array[...] = host
        return array

    def get(self, array):
        return np.asarray(array).astype(np.float64)


class Cupy:
    on_gpu = True

    def __init__(self):
        import cupy

        self.xp = cupy

    def put(self, host):
        raw = self.xp.asarray(np.ascontiguousarray(host).reshape(-1).view(np.uint8))
        return self.xp.ndarray(host.shape, host.dtype, raw.data)

    def get(self, array):
        bits = self.xp.ndarray(array.shape, f"u{array.itemsize}", array.data, array.strides if array.size else None)
        return bits.get().view(array.dtype).astype(np.float64)


class Torch:
    on_gpu = True

    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("PyTorch was built without CUDA")

    def put(self, host):
        dtype = getattr(self.torch, host.dtype.name)
        if not host.size:
            return self.torch.empty(host.shape, dtype=dtype, device="cuda")
        raw = self.torch.from_numpy(np.ascontiguousarray(host).reshape(-1).view(np.uint8)).cuda()
        return raw.view(dtype).reshape(host.shape)

    def get(self, array):
        return array.cpu().double().numpy()
