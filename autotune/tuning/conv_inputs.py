"""The arrays of a convolution in an arena, and its sums in float64, tap by tap from the definition."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy

from autotune.arithmetic import ceil_div
from autotune.fusion.reference import round_to
from autotune.problems import Conv, ConvDgrad, ConvWgrad
from autotune.runtime import conv_calls
from autotune.runtime.describe_conv import ACTIVATION
from autotune.runtime.operands import View
from autotune.tuning.arena import POOL, Arena
from autotune.tuning.gemm_inputs import NUMBER, Part, Sums


class ConvInputs:
    """Its views have the channels as their last axis, whatever the layout, so that they flatten to [m, n]."""

    offsets: View | None = None
    group_sizes: Sequence[int] = ()

    def __init__(self, problem: Conv, arena: Arena) -> None:
        self.problem, self.arena, self.rank = problem, arena, len(problem.size)
        x, w, y = problem.shapes
        self.kind = type(problem)
        layout, filter_layout = problem.layout, problem.filter_layout
        first, second = {
            Conv: ((x, layout), (w, filter_layout)),
            ConvDgrad: ((w, filter_layout), (y, layout)),
            ConvWgrad: ((x, layout), (y, layout)),
        }[self.kind]
        a, b = (self._array(shape, problem.dtype, layout) for shape, layout in (first, second))
        scales = tuple(
            arena.add([problem.in_channels], problem.compute_dtype) for _ in range(2 * problem.input_activation)
        )
        outer, channels, *sizes = shape = problem.result_shape
        operands: dict[str, View | float] = {}
        for (name, index, _), dtype in zip(problem.tree.operands, problem.operand_dtypes, strict=True):
            if index == "mn":
                operands[name] = self._array(shape, dtype, layout)
            else:
                wanted = {"m": (outer, *sizes), "n": (channels,), "": (1,)}[index]
                operands[name] = arena.add(wanted, dtype) if index or dtype != problem.compute_dtype else NUMBER
        outs = tuple(
            arena.add({"m": (channels,), "n": (outer, *sizes), "mn": ()}[output.over], problem.output_dtype(output))
            if output.reduce
            else self._array((outer, ceil_div(channels, output.block), *sizes), problem.output_dtype(output), layout)
            for output in problem.tree.outputs
        )
        self.parts = [Part(a, b, scales, operands, outs)]
        self.longest_k = {
            Conv: prod(w[1:]),
            ConvDgrad: w[0] // problem.groups * prod(w[2:]),
            ConvWgrad: y[0] * prod(y[2:]),
        }[self.kind]

    def _array(self, shape: tuple[int, ...], dtype: str, layout: str) -> View:
        order = None if layout == "channels_last" else [0, self.rank + 1, *range(1, self.rank + 1)]
        return self.arena.add((shape[0], *shape[2:], shape[1]), dtype, order)

    def as_called(self, view: View) -> View:
        """With PyTorch's order of axes."""
        return view.permuted([0, self.rank + 1, *range(1, self.rank + 1)]) if len(view.shape) == self.rank + 2 else view

    def scale_pool(self, rng: numpy.random.Generator, exact: bool) -> Any:
        """Powers of two, so that the activation rounds only once, as its reference does."""
        return rng.choice((-1.0, 1.0), POOL) * 2.0 ** rng.integers(-1, 1, POOL)

    def call(self, place: Callable[[View], Any]) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        problem, (a, b, scales, operands, outs) = self.problem, self.parts[0]

        def placed(value: View | float) -> Any:
            return place(self.as_called(value)) if isinstance(value, View) else value

        keywords = {
            name: getattr(problem, name)
            for name in ("stride", "dilation", "groups", "epilogue", "precision", "deterministic", "out_dtype")
        }
        arrays = operands | dict(zip(ACTIVATION, scales, strict=False))
        keywords |= {name: placed(value) for name, value in arrays.items()}
        keywords |= {"padding": problem.padding_pairs, "out": tuple(map(placed, outs))}
        if self.kind is ConvDgrad:
            return conv_calls.conv_dgrad, [problem.shapes[0], placed(a), placed(b)], keywords
        if self.kind is ConvWgrad:
            return conv_calls.conv_wgrad, [placed(a), problem.shapes[1], placed(b)], keywords
        return conv_calls.conv, [placed(a), placed(b)], keywords

    def sums(self, buffer: Any) -> Iterator[Sums]:
        problem, xp, (a, b, scales, operands, _) = self.problem, self.arena.xp, self.parts[0]
        first, second = self.arena.read(buffer, a), self.arena.read(buffer, b)
        if scales:
            scale, bias = (self.arena.read(buffer, view) for view in scales)
            first = round_to(
                round_to(xp.maximum(first * scale + bias, 0), problem.compute_dtype, xp), problem.dtype, xp
            )
        acc = self._convolved(first, second)
        rows = acc.shape[0] if self.kind is ConvWgrad else prod(acc.shape[:-1])
        values = []
        for name, index, _ in problem.tree.operands:
            value = operands[name]
            read = self.arena.read(buffer, value) if isinstance(value, View) else value
            values.append(read.reshape(rows, -1) if "m" in index else read)  # type: ignore[union-attr]
        yield Sums(acc.reshape(rows, prod(acc.shape[1:]) if self.kind is ConvWgrad else acc.shape[-1]), values)

    def _convolved(self, first: Any, second: Any) -> Any:
        problem, xp, groups = self.problem, self.arena.xp, self.problem.groups
        x_shape, w_shape, y_shape = ((shape[0], *shape[2:], shape[1]) for shape in problem.shapes)
        sides = list(zip(problem.padding, problem.size, problem.padding_end or problem.padding, strict=True))
        padded = xp.zeros((x_shape[0], *map(sum, sides), x_shape[-1]))
        inside = (slice(None), *(slice(before, before + size) for before, size, _ in sides))
        pixels, channels, filters = prod(y_shape[:-1]), w_shape[-1], y_shape[-1] // groups

        def by_group(image: Any) -> Any:
            return image.reshape(pixels, groups, image.shape[-1] // groups).transpose(1, 0, 2)

        def as_image(matrices: Any) -> Any:
            return matrices.transpose(1, 0, 2).reshape(*y_shape[:-1], groups * matrices.shape[-1])

        if self.kind is not ConvDgrad:
            padded[inside] = first
        result = (
            xp.zeros(w_shape if self.kind is ConvWgrad else y_shape) if self.kind is not ConvDgrad else padded[inside]
        )
        for tap in product(*map(range, problem.filter)):
            reached = zip(tap, problem.dilation, problem.stride, problem.out_size, strict=True)
            window = (
                slice(None),
                *(slice(j * step, j * step + (count - 1) * stride + 1, stride) for j, step, stride, count in reached),
            )
            at = (slice(None), *tap)
            if self.kind is ConvWgrad:
                result[at] = (by_group(second).transpose(0, 2, 1) @ by_group(padded[window])).reshape(-1, channels)
            elif self.kind is ConvDgrad:
                padded[window] += as_image(by_group(second) @ first[at].reshape(groups, filters, channels))
            else:
                result += as_image(
                    by_group(padded[window]) @ second[at].reshape(groups, filters, channels).transpose(0, 2, 1)
                )
        return result
