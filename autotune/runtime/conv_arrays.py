"""Brings a convolution's image and filter into the form that TMA reads, copying them only where they are not in it."""

from collections.abc import Sequence
from math import prod

from autotune.arithmetic import round_up
from autotune.problems import TMA_ALIGNMENT
from autotune.problems.correlation import Axis, Correlation
from autotune.runtime.description import (
    CHANNEL_CHECK,
    Axes,
    Digit,
    Image,
    Lines,
    Matrix,
    Pass,
    Rearrangement,
    Transposition,
    Unactivated,
    Workspace,
    merged_axes,
)
from autotune.runtime.operands import View


class ConvArrays:
    """Views have PyTorch's axes: images [batch, channels, ...], and filters [filters, channels, ...]."""

    def __init__(self, aligned_activation: bool = False) -> None:
        self.aligned_activation = aligned_activation
        self.workspace, self.before, self.after = Workspace(), list[Pass](), list[Pass]()

    def image(self, slot: int, view: View, correlation: Correlation, activation: Sequence[Matrix] = ()) -> Image:
        batch, channels, *sizes = view.shape
        if not (correlation.windowed or activation):
            if _is_channels_last(view):
                strides = _spatial_strides(view)
                return Image(Matrix(slot, view.dtype), (channels, *sizes[::-1], batch), strides)
            if view.strides[1] != 1 and len(pixels := _merged_from(view, 2)) == 1:
                pitch = round_up(channels, TMA_ALIGNMENT // view.element_bytes)
                copy = self.workspace.reserve(batch * prod(sizes) * pitch, view.dtype)
                source = Matrix(slot, view.dtype, pixels[0][1], view.strides[1], view.strides[0])
                self.before.append(
                    Transposition(Lines(source, prod(sizes), channels, batch), copy._replace(stride_m=pitch))
                )
                return Image(copy, (channels, *sizes[::-1], batch), _packed_strides(pitch, sizes[::-1]))
        copied = self._rearranged_image(slot, view, correlation, activation)
        if activation and not correlation.windowed and _is_channels_last(view):
            return copied._replace(
                unactivated=Unactivated(
                    self.image(slot, view, correlation), activation, self.aligned_activation, self.before[-1]
                )
            )
        return copied

    def _rearranged_image(self, slot: int, view: View, correlation: Correlation, activation: Sequence[Matrix]) -> Image:
        (batch_stride, channel_stride, *strides), stored = view.strides, correlation.stored
        channels, line = correlation.joined * correlation.channels, correlation.line
        axes = list(enumerate(zip(stored, strides, strict=True)))[::-1]
        inner = [Digit(channels, channel_stride, CHANNEL_CHECK, 1)]
        inner += [Digit(each.folds, stride, check, 1) for check, (each, stride) in axes]
        outer = [Digit(correlation.groups, channels * channel_stride, CHANNEL_CHECK, channels)]
        outer += [Digit(each.axis.size, each.step * stride, check, each.step) for check, (each, stride) in axes]
        outer += [Digit(view.shape[0], batch_stride)]
        packed_strides = _packed_strides(line, [digit.extent for digit in outer])
        outer = [digit._replace(packed_stride=stride) for digit, stride in zip(outer, packed_strides, strict=False)]
        copy = self.workspace.reserve(packed_strides[-1], view.dtype)
        origin = sum(each.origin * stride for each, stride in zip(stored, strides, strict=True)) * view.element_bytes
        checks = {
            check: (each.origin, size) for check, (each, size) in enumerate(zip(stored, view.shape[2:], strict=True))
        }
        checks[CHANNEL_CHECK] = 0, view.shape[1]
        self.before.append(
            Rearrangement(
                Matrix(slot, view.dtype, offset=origin), copy, inner, outer, line, checks, activation=activation
            )
        )
        map_strides = list(packed_strides[1:-1])
        map_strides[0] *= stored[-1].axis.stride if correlation.windowed else 1
        extents = (
            correlation.groups * correlation.tap_channels,
            *(axis.size for axis in correlation.mapped[::-1]),
            view.shape[0],
        )
        return Image(copy, extents, map_strides)

    def packed_filter(
        self, slot: int, view: View, correlation: Correlation, *, transposed: bool = False, unpack: bool = False
    ) -> Matrix:
        """The filter as [groups, filters, taps, whole strips of channels]. With `unpack`, it is copied back after.

        `transposed` exchanges the filters and the channels within each group, as the data gradient needs.
        """
        (filter_stride, channel_stride, *strides), joined = view.strides, correlation.joined
        group_stride = filter_stride * (correlation.channels if transposed else correlation.filters)
        if transposed:
            filter_stride, channel_stride = channel_stride, filter_stride
        axes = list(enumerate(zip(correlation.axes, correlation.stored, strides, strict=True)))[::-1]
        # The channel check holds where a joined group's channels meet its own filters.
        inner = [Digit(correlation.channels, channel_stride), Digit(joined, 0, CHANNEL_CHECK, -1)]
        inner += [Digit(stored.folds, axis.tap_step * stride, check, 1) for check, (axis, stored, stride) in axes]
        outer = [
            Digit(stored.axis.taps, stored.folds * axis.tap_step * stride, check, stored.folds)
            for check, (axis, stored, stride) in axes
        ]
        outer += [Digit(correlation.filters, filter_stride), Digit(joined, group_stride, CHANNEL_CHECK, 1)]
        outer += [Digit(correlation.groups, joined * group_stride)]
        tap_pitch, windowed = correlation.strips * correlation.strip, correlation.windowed
        packed_strides = [correlation.line] * windowed + _packed_strides(
            tap_pitch, [digit.extent for digit in outer[windowed:]]
        )
        outer = [digit._replace(packed_stride=stride) for digit, stride in zip(outer, packed_strides, strict=False)]
        copy = self.workspace.reserve(packed_strides[-1], view.dtype)
        origin = sum(axis.first_tap * stride for _, (axis, _, stride) in axes) * view.element_bytes
        checks = {check: (0, axis.taps) for check, (axis, _, _) in axes}
        step = Rearrangement(
            Matrix(slot, view.dtype, offset=origin), copy, inner, outer, correlation.line, checks, unpack
        )
        (self.after if unpack else self.before).append(step)
        group_pitch = joined * correlation.filters * correlation.depth
        return copy._replace(
            stride_m=correlation.depth, stride_n=1, stride_batch=group_pitch * (correlation.groups > 1)
        )

    def pixel_lines(self, slot: int, view: View) -> Matrix:
        """An image as one matrix of pixels by channels."""
        pixels = _merged_from(view.permuted([1, 0, *range(2, len(view.shape))]), 1)
        if _is_channels_last(view) and len(pixels) <= 1:
            return Matrix(slot, view.dtype, pixels[0][1] if pixels else _spatial_strides(view)[0], 1)
        axes = [Axis(size, size, 1) for size in view.shape[2:]]
        unchanged = Correlation(axes, view.shape[1], 1, 1, view.element_bytes, view.element_bytes)
        copy = (self._rearranged_image if view.strides[1] == 1 else self.image)(slot, view, unchanged, ())
        return copy.start._replace(stride_m=copy.strides[0], stride_n=1)


def filter_lines(slot: int, view: View) -> Lines | None:
    """A filter as a matrix of filters by channels for each tap, if TMA can read it so."""
    if not _is_channels_last(view) or len(taps := _merged_from(view, 2)) > 1:
        return None
    matrix = Matrix(slot, view.dtype, _spatial_strides(view)[-1], 1, taps[0][1] if taps else 0)
    return Lines(matrix, view.shape[0], view.shape[1], prod(view.shape[2:]))


def _merged_from(view: View, first: int) -> Axes:
    return merged_axes(zip(view.shape[first:], view.strides[first:], strict=True))


def _spatial_strides(view: View) -> list[int]:
    """The last axis's first and the batch's last. An axis of length 1 gets one that TMA accepts."""
    order = [*range(len(view.shape) - 1, 1, -1), 0]
    spare = round_up(view.shape[1], TMA_ALIGNMENT // view.element_bytes)
    return [view.strides[axis] if view.shape[axis] > 1 else spare for axis in order]


def _is_channels_last(view: View) -> bool:
    strides = [stride * view.element_bytes for stride in _spatial_strides(view)]
    aligned = (
        all(each % TMA_ALIGNMENT == 0 for each in (view.pointer, *strides)) and 0 < min(strides) <= max(strides) < 2**40
    )
    return aligned and (view.strides[1] == 1 or view.shape[1] == 1)


def _packed_strides(line: int, extents: Sequence[int]) -> list[int]:
    """Of each axis, the fastest first, and then the size of the whole."""
    return [line * prod(extents[:axis]) for axis in range(len(extents) + 1)]
