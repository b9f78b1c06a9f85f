"""Inputs for a user's kernel, and the bounds that their reference puts on each element of its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy

from autotune.custom.arguments import Arguments, Array, Input, Output, scalar_word
from autotune.custom.kernel import Kernel
from autotune.dtypes import DTYPES, WHOLE_DTYPES
from autotune.errors import InputError
from autotune.runtime.operands import View
from autotune.tuning.arena import Arena, address_of, any_set
from autotune.tuning.protocol import OutOfBoundsError
from autotune.tuning.verification import Dataset, Expected, operand_pool


class KernelVerifier:
    def __init__(self, kernel: Kernel, arguments: Arguments, xp: Any) -> None:
        self.kernel, self.arguments, self.xp, self.arena = kernel, arguments, xp, Arena(xp)
        self.views = {
            name: self.arena.add(each.shape, each.dtype) for name, each in arguments.items() if isinstance(each, Array)
        }
        self._inputs = {name: each for name, each in arguments.items() if isinstance(each, Input)}
        self._outputs = {name: each for name, each in arguments.items() if isinstance(each, Output)}
        self.pristine = self._filled_buffer()
        results = self._reference(self._precise_copy)
        expected = [self._expected(name, result) for name, result in zip(self._outputs, results, strict=True)]
        self._dataset = Dataset("random", self.pristine.copy(), expected)
        self._guards = self.arena.guard_positions()

    def words(self, buffer: Any) -> list[int]:
        """What the plan's `run` takes."""
        return [
            address_of(buffer) + self.views[name].pointer if isinstance(each, Array) else scalar_word(each)
            for name, each in self.arguments.items()
        ]

    def check(self, run: Callable[[Any], object]) -> None:
        """`run` computes the outputs in the buffer that it is given."""

        def run_and_check_inputs(buffer: Any) -> None:
            run(buffer)
            for name in self._inputs:
                view = self.views[name]
                span = slice(view.pointer, view.pointer + view.span[1])
                if any_set(buffer[span] != self.pristine[span]):
                    raise OutOfBoundsError(f"its input {name} was written")

        self._dataset.check(run_and_check_inputs, self.arena, self._guards)

    def baseline(self, buffer: Any) -> list[Any]:
        """The reference doing the kernel's own work: on the declared types, into packed outputs."""
        results = self._reference(lambda view: self.arena.bits(buffer, view).view(DTYPES[view.dtype].array_name))
        return [
            self.xp.ascontiguousarray(result, DTYPES[output.dtype].array_name)
            for result, output in zip(results, self._outputs.values(), strict=True)
        ]

    def _filled_buffer(self) -> Any:
        buffer, rng = self.arena.poisoned(), numpy.random.default_rng(0)
        for name, each in self._inputs.items():
            if each.values is None:
                self.arena.draw(buffer, self.views[name], operand_pool(rng, each.dtype, 1))
            elif (values := numpy.asarray(each.values(rng, each.shape))).shape == each.shape:
                self.arena.write(buffer, self.views[name], values)
            else:
                raise InputError(f"the values of {name} have the shape {values.shape}, not {each.shape}")
        return buffer

    def _precise_copy(self, view: View) -> Any:
        values = self.arena.read(self.pristine, view)
        return values.astype(DTYPES[view.dtype].array_name) if view.dtype in WHOLE_DTYPES else values

    def _reference(self, array_of: Callable[[View], Any]) -> Sequence[Any]:
        values = {}
        for name in self.kernel.reference_parameters(self.arguments):
            each = self.arguments[name]
            values[name] = array_of(self.views[name]) if isinstance(each, Array) else each.item()
        returned = self.kernel.reference(**values)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != len(self._outputs) or any(result is None for result in results):
            raise InputError(f"the reference must return an array for each output: {', '.join(self._outputs)}")
        return results

    def _expected(self, name: str, result: Any) -> Expected:
        xp, output = self.xp, self._outputs[name]
        wanted = xp.atleast_1d(xp.asarray(result, numpy.float64))
        if wanted.shape != output.shape:
            raise InputError(f"the reference gives {name} the shape {wanted.shape}, not {output.shape}")
        sizes = abs(wanted)
        if math.isnan(typical := float(sizes.mean())):  # NaN limits allow anything
            raise InputError(f"the reference gives NaN in {name}; give the inputs `values` within its domain")
        if math.isinf(typical):  # an infinity must be matched exactly
            sizes = xp.where(xp.isinf(sizes), 0.0, sizes)
            typical = float(sizes.mean())
        # A result near zero may be the sum of terms of a typical size, and then has their error.
        margin = output.tolerance * (sizes + typical)
        if output.dtype not in WHOLE_DTYPES:
            rounding = ml_dtypes.finfo(DTYPES[output.dtype].array_name)
            margin = margin + float(rounding.eps) * sizes + float(rounding.smallest_subnormal)
        return Expected(self.views[name], wanted - margin, wanted + margin)
