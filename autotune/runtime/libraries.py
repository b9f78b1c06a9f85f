"""Which library an array belongs to. None is imported until one of its arrays arrives."""

import sys
from functools import cache
from typing import TYPE_CHECKING

from autotune.runtime.arrays import Arrays

if TYPE_CHECKING:
    from autotune.runtime.cupy_arrays import CupyArrays

LIBRARIES: dict[type, Arrays] = {}


@cache
def _torch_arrays() -> Arrays:
    from autotune.runtime.torch_arrays import TorchArrays

    return TorchArrays()


@cache
def cupy_arrays() -> "CupyArrays":
    from autotune.runtime.cupy_arrays import CupyArrays

    return CupyArrays()


def library_of(array: object) -> Arrays | None:
    """None for any other array, which goes through DLPack."""
    if type(array) in LIBRARIES:
        return LIBRARIES[type(array)]
    for module, library in (("torch", _torch_arrays), ("cupy", cupy_arrays)):
        if sys.modules.get(module) and isinstance(array, library().array_type):
            return LIBRARIES.setdefault(type(array), library())
    return None
