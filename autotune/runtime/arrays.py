"""What the runtime needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from autotune.dtypes import dtype_name
from autotune.errors import InputError
from autotune.runtime.operands import View

NUMBERS = frozenset((float, int, bool))
NOT_ITS_ARRAY = (AttributeError, TypeError, ValueError)

Match = Callable[[Sequence[Any]], list[Any] | None]


class GradientNeededError(Exception):
    """A tensor takes part in autograd, so the call must go through autotune.torch."""


class Arrays(ABC):
    name: str
    array_type: type[Any]
    pointer: Callable[[Any], int]
    stream: Callable[[int], int]  # the caller's current one, on a device
    mark_written: Callable[[Sequence[Any]], object] = len  # only autograd needs to know

    @abstractmethod
    def inspect(self, arguments: Sequence[Any], key: list[object]) -> list[Any]:
        """Each array's address, or the number itself. Adds to `key` all else that a launch depends on.

        It may raise one of NOT_ITS_ARRAY for what is not one of its arrays.
        """

    def matcher(self, examples: Sequence[Any]) -> Match:
        """As `key_matcher`, for every call to run. To be quicker, it may refuse more."""
        return self.key_matcher(examples)

    def key_matcher(self, examples: Sequence[Any]) -> Match:
        """A function of as many arguments. It gives `inspect`'s values if the key is the examples', and else None."""
        inspect, expected = self.inspect, list[object]()
        inspect(examples, expected)

        def match(arguments: Sequence[Any]) -> list[Any] | None:
            key: list[object] = []
            try:
                values = inspect(arguments, key)
            except Exception:  # the ordinary route deals with it, or says what is wrong
                return None
            return values if key == expected else None

        return match

    @abstractmethod
    def view(self, array: Any, dtype: str) -> View: ...

    @abstractmethod
    def allocator(self, view: View) -> Callable[[], Any]:
        """Makes arrays of this shape and these strides, which leave no gaps."""

    @abstractmethod
    def workspace(self, size: int, device: int, stream: int) -> AbstractContextManager[int]:
        """The address of memory that nothing but this stream's later work will use."""

    def checked_view(self, array: Any, name: str, *, or_packed: bool = False) -> View:
        if not isinstance(array, self.array_type):
            raise InputError(f"{name} is a {class_name(array)}, among {self.name} arrays")
        try:
            view = self.view(array, dtype_name(array.dtype, or_packed=or_packed))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if view.pointer % view.element_bytes:
            raise InputError(f"{name} starts at {view.pointer:#x}, which is not aligned to its {view.dtype} elements")
        return view


class Held(nullcontext[int]):
    """An address, and the array that keeps it allocated."""

    def __init__(self, owner: object, address: int) -> None:
        self.owner, self.enter_result = owner, address


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
