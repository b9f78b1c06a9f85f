"""What every kind of problem has: element types, an epilogue and a precision."""

import operator
from typing import Any, cast

import msgspec
from msgspec.structs import force_setattr

from autotune.dtypes import DTYPES, FACTOR_DTYPES, FP4_PAIR, FP8_DTYPES, compute_dtype, dtype_name, sum_dtype
from autotune.errors import InputError
from autotune.fusion import parse
from autotune.fusion.tree import Operand, Output, Tree

MAX_SIZE = 2**31 - 2**16  # TMA coordinates are 32-bit, and the last tile may overhang
TMA_ALIGNMENT = 16  # bytes, for base addresses and outer strides


class Typed:
    """A mix-in, so that each problem lists its sizes first."""

    __slots__ = ()
    dtype: str
    out_dtype: str
    epilogue: str
    operand_dtypes: tuple[str, ...]
    precision: str

    def _set(self, name: str, value: object) -> None:
        force_setattr(cast(msgspec.Struct, self), name, value)

    def _choose(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise InputError(f"{name} must be {' or '.join(choices)}, not {getattr(self, name)!r}")

    def _settle_types(self, *, or_packed: bool = False) -> None:
        if self.dtype == "tf32":
            self._set("dtype", "fp32")
            self._set("precision", "tf32")
        self._set("dtype", dtype_name(self.dtype, or_packed=or_packed))
        self._choose("dtype", *FACTOR_DTYPES, *[FP4_PAIR] * or_packed)
        self._choose("precision", "full", "tf32", "fast")
        # Both are permissions: where they change nothing they must not split the key.
        relaxed = "tf32" if self.dtype == "fp32" else "fast" if self.dtype in (*FP8_DTYPES, FP4_PAIR) else None
        if self.precision != relaxed:
            self._set("precision", "full")
        tree = parse(self.epilogue)
        self._set("epilogue", tree.text)
        self._set("out_dtype", dtype_name(self.out_dtype) if self.out_dtype else self._default_out_dtype())
        given = tuple(map(dtype_name, self.operand_dtypes))
        if given and len(given) != len(tree.operands):
            raise InputError(f"operand_dtypes has {len(given)} types for the epilogue's {len(tree.operands)} operands")
        self._set("operand_dtypes", given or tuple(map(self._default_operand_dtype, tree.operands)))

    def _default_out_dtype(self) -> str:
        if self.dtype == "int8" and not self.epilogue:
            return "int32"
        return self.dtype if self.element_bytes > 1 else "bf16"

    def _default_operand_dtype(self, operand: Operand) -> str:
        if operand.index == "mn":
            return self.out_dtype
        return self.dtype if operand.index and self.element_bytes > 1 else self.compute_dtype

    def output_dtype(self, output: Output) -> str:
        """Reductions keep the epilogue's precision unless the text casts them."""
        return output.dtype or (self.compute_dtype if output.reduce else self.out_dtype)

    @property
    def op(self) -> str:
        return str(cast(msgspec.Struct, self).__struct_config__.tag)

    @property
    def tree(self) -> Tree:
        return parse(self.epilogue)

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.dtype)

    @property
    def compute_dtype(self) -> str:
        return compute_dtype(self.dtype)

    @property
    def allows_approximation(self) -> bool:
        """Approximate instructions serve only outputs of 16 bits or fewer."""
        sizes = (DTYPES[self.output_dtype(output)].size for output in self.tree.outputs)
        return self.compute_dtype == "fp32" and max(sizes) <= 2

    @property
    def matrix_element_bytes(self) -> list[int]:
        """Element sizes of the epilogue's [m, n] outputs and operands."""
        tree = self.tree
        outputs = [self.output_dtype(output) for output in tree.outputs if output.is_matrix]
        inputs = [
            dtype for operand, dtype in zip(tree.operands, self.operand_dtypes, strict=True) if operand.index == "mn"
        ]
        return [DTYPES[dtype].size for dtype in outputs + inputs]


def checked_size(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= MAX_SIZE:
        raise InputError(f"{name} must be a whole number from {least} to {MAX_SIZE}, not {value!r}")
    return operator.index(value)
