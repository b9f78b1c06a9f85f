"""Device arrays, whichever library owns them."""

from typing import NamedTuple


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: int
