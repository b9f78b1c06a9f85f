"""Arrays as awkward as a user's: reversed, stepped, permuted and broadcast views inside buffers of NaN."""

from math import prod

import numpy as np

from autotune.tuning.arena import address_of
from tests.machines import DeviceArray


class Scatter:
    """Makes the views of one call on the host, runs it on copies, and checks that only its outputs changed."""

    def __init__(self, machine, rng):
        self.machine, self.rng, self.buffers, self.outs = machine, rng, [], []
        self.awkwardness = rng.choice((0, 0.15, 0.5))

    def _now_and_then(self):
        return self.rng.random() < self.awkwardness

    def empty(self, shape, dtype, order=None):
        """`order` lists the axes from the slowest."""
        rng, size = self.rng, np.dtype(dtype).itemsize
        order = rng.sample(range(len(shape)), len(shape)) if self._now_and_then() else order or range(len(shape))
        strides, pitch = [0] * len(shape), size
        for axis in reversed(order):
            strides[axis] = pitch * (rng.choice((-2, -1, 2, 3)) if self._now_and_then() else 1)
            pitch = abs(strides[axis]) * (max(shape[axis], 1) + rng.choice((1, 8)) * self._now_and_then())
        start = 1024 + size * self._now_and_then()
        start += sum(-stride * max(extent - 1, 0) for extent, stride in zip(shape, strides, strict=True) if stride < 0)
        self.buffers.append(np.full(pitch + 2048, 0xFF, np.uint8))
        return np.ndarray(shape, dtype, self.buffers[-1], start, strides)

    def input(self, shape, dtype, order=None):
        """Whole numbers, so that sums are exact."""
        own = [min(extent, 1) if self._now_and_then() and self._now_and_then() else extent for extent in shape]
        view = self.empty(own, dtype, order)
        view[...] = np.random.default_rng(self.rng.getrandbits(32)).integers(-2, 3, prod(own)).reshape(own)
        return np.broadcast_to(view, shape)

    def out(self, shape, dtype, order=None):
        self.outs.append(self.empty(shape, dtype, order))
        return self.outs[-1]

    def _locate(self, view):
        """Which buffer it lies in, and where."""
        starts = (address_of(view) - address_of(buffer) for buffer in self.buffers)
        return next((i, start) for i, start in enumerate(starts) if 0 <= start < self.buffers[i].size)

    def _placed(self, value, copies):
        if isinstance(value, list):
            return [self._placed(each, copies) for each in value]
        if type(value) is not np.ndarray:
            return value
        index, start = self._locate(value)
        if self.machine.on_gpu:
            strides = value.strides if value.size else None
            return self.machine.xp.ndarray(value.shape, value.dtype, copies[index].data + start, strides)
        return DeviceArray(value.shape, value.dtype, copies[index], start, value.strides)

    def check(self, expected, operation, *arguments, **keywords):
        """`expected` has each output in float64."""
        machine, copies = self.machine, [self.machine.put(buffer) for buffer in self.buffers]
        keywords = {name: self._placed(value, copies) for name, value in keywords.items()}
        results = operation(*self._placed(list(arguments), copies), **keywords)
        for result, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            wanted = exact(np.asarray(wanted).astype(result.dtype))
            np.testing.assert_array_equal(machine.get(result), wanted, strict=True)
        after = [machine.get(copy).astype(np.uint8) for copy in copies]
        for out in self.outs:
            index, start = self._locate(out)
            np.ndarray(out.shape, out.dtype, after[index], start, out.strides)[...] = out
        assert all(map(np.array_equal, after, self.buffers)), "memory outside the outputs was written"


def exact(array):
    return np.asarray(array).astype(np.float64)
