"""Device arrays, whichever library owns them."""

from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import NamedTuple, Self

from autotune.dtypes import DTYPES
from autotune.errors import InputError

_OVERLAP_WORK = 100_000  # steps of NumPy's exact solver, after which two arrays count as overlapping


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int

    @classmethod
    def packed(cls, shape: Sequence[int], dtype: str, device: int, pointer: int = 0) -> Self:
        return cls(pointer, tuple(shape), tuple(prod(shape[i + 1 :]) for i in range(len(shape))), dtype, device)

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: str, device: int, pointer: int = 0) -> Self:
        """An image of shape [batch, channels, ...]."""
        last = len(shape) - 1
        return cls.packed((shape[0], *shape[2:], shape[1]), dtype, device, pointer).permuted([0, last, *range(1, last)])

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte and the one after its last, counted from `pointer`."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return low * self.element_bytes, (high + 1) * self.element_bytes

    def permuted(self, order: Sequence[int]) -> Self:
        return self._replace(shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def with_axis(self, position: int) -> Self:
        """With an axis of length 1 inserted."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(position, 1)
        strides.insert(position, 0)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def broadcast_strides(self, shape: Sequence[int], name: str) -> list[int]:
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(size not in (1, wanted) for size, wanted in zip(self.shape, shape[extra:], strict=True)):
            raise InputError(f"{name} has shape {self.shape}, which does not broadcast to {tuple(shape)}")
        return [0] * extra + [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]

    def same_elements(self, other: Self) -> bool:
        """Whether both name the same memory, element for element."""

        def axes(view: View) -> list[tuple[int, int]]:
            return [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]

        return (self.pointer, self.element_bytes, axes(self)) == (other.pointer, other.element_bytes, axes(other))

    @property
    def overlaps_itself(self) -> bool:
        """Errs towards True: each axis must step over all that the finer ones reach."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += max(size - 1, 0) * stride
        return False

    def overlaps(self, other: Self) -> bool:
        """Exact, so that two column slices of one buffer do not overlap. No memory is touched."""
        import numpy

        def as_host_array(view: View) -> object:
            strides = tuple(stride * view.element_bytes for stride in view.strides)
            interface = {"data": (view.pointer, True), "shape": view.shape, "strides": strides, "version": 3}
            return numpy.asarray(
                SimpleNamespace(__array_interface__=interface | {"typestr": f"<u{view.element_bytes}"})
            )

        return bool(numpy.may_share_memory(as_host_array(self), as_host_array(other), max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
