"""What a kernel is launched with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy

from autotune.dtypes import DTYPES, WHOLE_DTYPES, dtype_name
from autotune.errors import InputError

POINTER_BYTES = 8
MAX_THREADS = 1024
MAX_BLOCK, MAX_GRID = (1024, 1024, 64), (2**31 - 1, 65535, 65535)

Extents = int | Sequence[int]


def whole_numbers(name: str, given: object, least: int) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not values or not all(
        isinstance(each, Integral) and not isinstance(each, bool) and int(each) >= least for each in values
    ):
        raise InputError(f"{name} takes only whole numbers from {least}, not {given!r}")
    return tuple(map(int, values))


@dataclass(init=False)
class Array:
    """Packed, in row-major order."""

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Extents, dtype: object) -> None:
        self.shape, self.dtype = whole_numbers("an array's shape", shape, 1), dtype_name(dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].size


class Input(Array):
    """An array that the kernel only reads. `values(rng, shape)` makes its test data, if random ones will not do."""

    def __init__(
        self,
        shape: Extents,
        dtype: object,
        values: Callable[[numpy.random.Generator, tuple[int, ...]], Any] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        if not (values is None or callable(values)):
            raise InputError(f"an input's values must be a function of (rng, shape), not a {type(values).__name__}")
        self.values = values


class Output(Array):
    """An array that the kernel fills. `tolerance` is the relative error allowed beyond its type's rounding."""

    def __init__(self, shape: Extents, dtype: object, tolerance: float | None = None) -> None:
        super().__init__(shape, dtype)
        if tolerance is None:
            floating = {"fp64": 2.0**-40, "fp32": 2.0**-16}.get(self.dtype, 2.0**-10)
            tolerance = 0 if self.dtype in WHOLE_DTYPES else floating
        if not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
            raise InputError(f"an output's tolerance must be at least 0 and below 1, not {tolerance!r}")
        self.tolerance = tolerance


Argument = Input | Output | numpy.generic
Arguments = Mapping[str, Argument]


def checked_arguments(arguments: object) -> Arguments:
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise InputError(f"arguments must return a dict by name, in the kernel's order, not {arguments!r}")
    for name, each in arguments.items():
        is_scalar = isinstance(each, numpy.number | numpy.bool) and each.itemsize <= POINTER_BYTES
        if not (is_scalar or isinstance(each, Input | Output)):
            raise InputError(
                f"the argument {name} must be an Input, an Output, or a NumPy scalar of the parameter's type such as "
                f"numpy.int32(7), not {each!r}"
            )
    if not any(isinstance(each, Output) for each in arguments.values()):
        raise InputError("arguments must include an Output, or there is nothing to verify")
    return arguments


def bytes_moved(arguments: Arguments) -> int:
    return sum(each.nbytes for each in arguments.values() if isinstance(each, Array))


def scalar_word(scalar: numpy.generic) -> int:
    return int.from_bytes(scalar.tobytes(), "little")


@dataclass(init=False)
class Grid:
    """Blocks and threads are each a number, or up to three. `shared_bytes` is the dynamic shared memory."""

    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int

    def __init__(self, blocks: Extents, threads: Extents, shared_bytes: int = 0) -> None:
        self.blocks, self.threads = _xyz("blocks", blocks), _xyz("threads", threads)
        (self.shared_bytes,) = whole_numbers("shared_bytes", [shared_bytes], 0)

    @property
    def can_be_launched(self) -> bool:
        limits = zip(self.blocks + self.threads, MAX_GRID + MAX_BLOCK, strict=True)
        return math.prod(self.threads) <= MAX_THREADS and all(1 <= extent <= most for extent, most in limits)


def _xyz(name: str, given: Extents) -> tuple[int, ...]:
    extents = whole_numbers(name, given, 0)
    if len(extents) > 3:
        raise InputError(f"{name} has at most three dimensions, not {given!r}")
    return (*extents, 1, 1)[:3]
