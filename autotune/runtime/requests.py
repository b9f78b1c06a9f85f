"""Flattens a call's arguments into a form, which can be hashed, and its arrays."""

from collections.abc import Sequence
from typing import Any

from autotune.errors import InputError
from autotune.runtime.describe_matmul import BLOCK_SCALES, describe_grouped, describe_list
from autotune.runtime.dispatch import Describe, Form

Request = tuple[Form, Sequence[Any], Sequence[Any]]  # the form, all arrays, and the outs among them
SEQUENCES = (tuple, list)


def request(
    describe: Describe,
    options: tuple[Any, ...],
    settings: tuple[Any, ...],
    names: tuple[str, ...],
    inputs: tuple[Any, ...],
    block_scales: tuple[Any, Any] | None,
    operands: dict[str, Any],
    out: Any,
) -> Request:
    if block_scales is not None:
        names, inputs = names + BLOCK_SCALES, inputs + scale_pair(block_scales)
    outs = () if out is None else tuple(out) if type(out) in SEQUENCES else (out,)
    if operands:
        return (
            (describe, options, settings, names, tuple(operands), 1, len(outs)),
            (*inputs, *operands.values(), *outs),
            outs,
        )
    return (describe, options, settings, names, (), 1, len(outs)), inputs + outs, outs


def scale_pair(block_scales: Any) -> tuple[Any, ...]:
    if block_scales is not None and (type(block_scales) not in SEQUENCES or len(block_scales) != 2):
        raise InputError("block_scales must be a pair: a's scales and b's")
    return tuple(block_scales or ())


def grouped_request(
    a: Any, b: Any, offsets: Any, options: tuple[Any, ...], block_scales: Any, operands: dict[str, Any], out: Any
) -> Request:
    if type(a) not in SEQUENCES:
        if offsets is None:
            raise InputError("grouped_matmul needs offsets, or a and b as lists; matmul takes batches of equal sizes")
        return request(
            describe_grouped, options, (), ("a", "b", "offsets"), (a, b, offsets), block_scales, operands, out
        )
    if offsets is not None or block_scales is not None or type(b) not in SEQUENCES or len(a) != len(b):
        raise InputError("a list of matrices needs b as a list of the same length, and no offsets or block scales")
    arrays = [factor for pair in zip(a, b, strict=True) for factor in pair]
    for name, operand in operands.items():
        if type(operand) in SEQUENCES and len(operand) != len(a):
            raise InputError(f"{name} has {len(operand)} entries for {len(a)} problems")
        arrays += operand if type(operand) in SEQUENCES else [operand] * len(a)
    if out is not None and type(out) not in SEQUENCES:
        raise InputError("with lists of matrices, out must be a list too")
    outs = [array for each in out or () for array in (each if type(each) in SEQUENCES else (each,))]
    names = tuple(f"{name}[{i}]" for i in range(len(a)) for name in "ab")
    return (describe_list, options, (), names, tuple(operands), len(a), len(outs)), arrays + outs, outs
