"""Finds the search space of an architecture. The spaces themselves lie in the top-level search_spaces folder."""

from functools import cache
from importlib import import_module

from autotune.device import arch_name
from autotune.errors import InputError
from autotune.paths import ROOT
from autotune.space import Space

__path__ = [str(ROOT / "search_spaces")]

ARCHITECTURES = ("sm90",)


@cache
def space_for(arch: str) -> Space:
    name = arch_name(arch)
    if name not in ARCHITECTURES:
        raise InputError(f"there are no kernels for {arch!r}; supported architectures: {', '.join(ARCHITECTURES)}")
    space: Space = import_module(f"{__name__}.{name}").SPACE
    return space
