"""A digest of a user's functions, so that trials judged by an older reference or grid are not resumed.

A pickle would not do: it holds line numbers, and the names of a notebook's cells.
"""

import hashlib
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType

import numpy

from autotune.custom.arguments import Array


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(_traits(value, set())).encode()).hexdigest()


def _traits(value: object, seen: set[FunctionType]) -> object:
    match value:
        case None | int() | float() | str() | bytes() | numpy.generic():
            return value
        case tuple() | list():
            return [_traits(each, seen) for each in value]
        case Mapping():
            return _traits(list(value.items()), seen)
        case Array():
            return _traits(vars(value), seen)
        case partial():
            return _traits([value.func, value.args, value.keywords], seen)
        case CodeType():
            return _traits([value.co_code, value.co_names, value.co_consts], seen)
        case FunctionType() if value not in seen:
            seen.add(value)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [value.__globals__.get(name) for name in _names(value.__code__)]
            own = [each for each in used if getattr(each, "__module__", value.__module__) == value.__module__]
            return _traits([value.__code__, value.__defaults__, value.__kwdefaults__, cells, own], seen)
    return type(value).__name__


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
