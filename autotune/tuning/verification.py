"""No candidate is ranked until every element it stores lies within bounds that were worked out without it."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy

from autotune.dtypes import DTYPES, FP4_PAIR, FP8_DTYPES, WHOLE_DTYPES
from autotune.errors import InputError
from autotune.fusion.reference import bounds, outside
from autotune.problems import Conv, Problem
from autotune.runtime.description import Description
from autotune.runtime.dispatch import described
from autotune.runtime.operands import View
from autotune.runtime.prepared import request_of
from autotune.tuning.arena import POISON, POOL, Arena, address_of, any_set, on_host
from autotune.tuning.conv_inputs import ConvInputs
from autotune.tuning.gemm_inputs import GemmInputs, Sums
from autotune.tuning.protocol import OutOfBoundsError, WrongResultError

FLUSHED = 1e-30  # an approximate instruction may flush a subnormal, which later steps then scale


class Expected(NamedTuple):
    out: View
    low: Any
    high: Any


class Dataset(NamedTuple):
    name: str
    buffer: Any
    expected: list[Expected]

    def check(self, run: Callable[[Any], object], arena: Arena, guards: Any) -> None:
        name, buffer, expected = self
        for out, _, _ in expected:
            buffer[out.pointer : out.pointer + out.span[1]].fill(POISON)
        run(buffer)
        _check_guards(buffer, guards)
        for number, (out, low, high) in enumerate(expected):
            stored = arena.read(buffer, out)
            if any_set(wrong := arena.xp.asarray(outside(stored, low, high))):
                wrong = on_host(wrong)
                at = tuple(map(int, numpy.unravel_index(int(wrong.argmax()), wrong.shape)))
                raise WrongResultError(
                    f"on {name} inputs, {int(wrong.sum())} of {wrong.size} elements of output {number} are wrong: "
                    f"at {list(at)} it is {float(stored[at])}, not from {float(low[at])} to {float(high[at])}"
                )


def sum_tolerance(problem: Problem, k: int) -> float:
    """For random data, relative to the sum's size. Tensor cores truncate at each step, so that part grows with K."""
    if problem.dtype == "int8":
        return 0.0 if problem.out_dtype == "int32" and not problem.epilogue else 2.0**-23
    if problem.precision == "fast":
        return 2.0**-12 * (16 + k / 16)
    narrow_steps = 2.0**-9 if problem.precision == "tf32" or problem.dtype in FP8_DTYPES else 0
    # True fp32 rounds to nearest, so its error grows only as a random walk. A wider bound would let tf32 through.
    steps = min(k / 8, 4 * math.sqrt(k)) if (problem.dtype, problem.precision) == ("fp32", "full") else k / 8
    return narrow_steps + 2.0 ** (2 - DTYPES[problem.sum_dtype].precision_bits) * (8 + steps)


class Verifier:
    """Two sets of inputs: small whole numbers, whose sums are exact in any order, and random ones."""

    def __init__(self, problem: Problem, xp: Any) -> None:
        self.problem, self.xp, self.arena = problem, xp, Arena(xp)
        self.inputs = ConvInputs(problem, self.arena) if isinstance(problem, Conv) else GemmInputs(problem, self.arena)
        self.exact, self.random = self._dataset("whole-number", exact=True), self._dataset("random", exact=False)
        self._guards = self.arena.guard_positions()
        operation, args, keywords = self.inputs.call(lambda view: view)
        form, self.arguments, _ = request_of(operation, *args, **keywords)
        views = [argument if isinstance(argument, View) else None for argument in self.arguments]
        self.description: Description = described(form, views, problem)[1]

    def values(self, buffer_address: int) -> list[Any]:
        """What Plan.run takes, but for the workspace."""
        return [buffer_address + each.pointer if isinstance(each, View) else each for each in self.arguments]

    def check_plan(self, plan: Any, stream: int) -> None:
        scratch = Arena(self.xp)
        workspace = scratch.add([plan.workspace.size], "int8").pointer
        garbage = scratch.poisoned()
        self.check(lambda buffer: plan.run([*self.values(address_of(buffer)), address_of(garbage) + workspace], stream))
        if plan.workspace.size:
            _check_guards(garbage, scratch.guard_positions())

    def check(self, run: Callable[[Any], object]) -> None:
        """`run` computes the outputs in the buffer that it is given."""
        for dataset in (self.exact, self.random):
            dataset.check(run, self.arena, self._guards)

    def _dataset(self, name: str, exact: bool) -> Dataset:
        problem, arena, rng = self.problem, self.arena, numpy.random.default_rng(0)
        buffer, k = arena.poisoned(), max(self.inputs.longest_k, 1)
        factors = self._factor_pool(rng, k, exact)
        size = float(numpy.mean(factors**2)) * math.sqrt(k)  # of a typical sum
        if self.inputs.offsets:
            arena.write(buffer, self.inputs.offsets, list(accumulate(self.inputs.group_sizes)))
        for part in self.inputs.parts:
            for view in (part.a, part.b):
                arena.draw(buffer, view, factors)
            for view in part.scales:
                arena.draw(buffer, view, self.inputs.scale_pool(rng, exact))
            for operand in part.operands.values():
                if isinstance(operand, View):
                    # Two scales bring integer sums back to about 1.
                    arena.draw(buffer, operand, operand_pool(rng, operand.dtype, 1 / math.sqrt(max(size, 1))))
        tolerance = 0 if exact else sum_tolerance(problem, k)
        expected = []
        for part, sums in zip(self.inputs.parts, self.inputs.sums(buffer), strict=True):
            error = tolerance * (abs(sums.acc) + 2 * size) if tolerance else 0.0
            expected += [
                Expected(out, low.reshape(out.shape), high.reshape(out.shape))
                for out, (low, high) in zip(part.outs, self._bounds(sums, error), strict=True)
            ]
        return Dataset(name, buffer, expected)

    def _factor_pool(self, rng: numpy.random.Generator, k: int, exact: bool) -> Any:
        """Values whose sums are about 1 where the type allows, which is where activations bend."""
        problem = self.problem
        if exact:
            # As large as stays exact, so that sums pass 2048, where 16 bits would round them.
            most = 1 if problem.precision == "fast" else 4 if problem.dtype in (*FP8_DTYPES, FP4_PAIR) else 64
            reach = min(max(round(math.sqrt(3 * 4096 / math.sqrt(k))), 2), most)
            values = rng.integers(-reach, reach + 1, POOL).astype(float)
        else:
            values = rng.standard_normal(POOL)
        if problem.dtype == "int8":
            return values if exact else numpy.clip(numpy.rint(30 * values), -127, 127)
        if problem.dtype == FP4_PAIR:  # it has no small values
            return values if exact else numpy.clip(2 * values, -6, 6)
        halvings = round(math.log2(float(numpy.mean(values**2)) * math.sqrt(k)) / 2)
        return values / 2 ** min(halvings, 6 if exact else 3 if problem.element_bytes == 1 else 6)

    def _bounds(self, sums: Sums, error: Any) -> list[tuple[Any, Any]]:
        problem, xp, tree = self.problem, self.xp, self.problem.tree
        dtypes = [problem.output_dtype(output) for output in tree.outputs]
        step_error = 2.0 ** (1 - DTYPES[problem.compute_dtype].precision_bits)
        rows, columns = sums.acc.shape[-2:]
        longest_sum = 300 + max(rows, columns) // 32 + rows * columns // 2**16
        found = bounds(
            tree,
            sums.acc,
            error,
            sums.operands,
            dtypes,
            step_error,
            2.0**-10 if problem.allows_approximation else 8 * step_error,
            xp,
            longest_sum=longest_sum,
        )
        limits = []
        for output, dtype, (low, high) in zip(tree.outputs, dtypes, found, strict=True):
            if low.size and not any_set(xp.asarray(low == low)):  # NaN limits allow anything
                raise InputError("the epilogue gives only NaN on inputs of both signs, so it cannot be verified")
            if problem.epilogue:
                low, high = low - FLUSHED, high + FLUSHED
            if sums.blank_rows and "m" not in output.over:
                zeros = xp.zeros((sums.blank_rows, *low.shape[1:]))
                low, high = xp.concatenate([low, zeros]), xp.concatenate([high, zeros])
            # The limits are values of the output's type, so where that is narrow they take half the memory.
            kind = numpy.float32 if DTYPES[dtype].precision_bits <= 24 else numpy.float64
            limits.append((xp.asarray(low).astype(kind), xp.asarray(high).astype(kind)))
        return limits


def operand_pool(rng: numpy.random.Generator, dtype: str, scale: float) -> Any:
    if dtype in WHOLE_DTYPES:
        return rng.integers(0 if dtype == "bool" else -3, 2 if dtype == "bool" else 4, POOL)
    return 2.0 ** rng.integers(-2, 3, POOL) if dtype == "e8m0" else scale * rng.standard_normal(POOL)


def _check_guards(buffer: Any, positions: Any) -> None:
    if any_set(changed := buffer.take(positions) != POISON):
        raise OutOfBoundsError(f"{int(on_host(changed).sum())} bytes outside its arrays were written")
