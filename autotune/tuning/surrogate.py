"""A Gaussian process that learns how far the cost model is off: log(time / estimate), from a config's axes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.kernel_config import AnyConfig

Floats = NDArray[np.float64]

# Distances are in doublings of a number, or changes of a choice. Deviations are in log(time).
SCALES = ((8.0, 0.20), (1.5, 0.08))  # (distance, deviation): trends that hold across the space, and local quirks
FINE_AXIS_WEIGHT = 0.1  # an axis that variations explore matters less than the tile does
OFFSET_DEVIATION = 1.0  # the model may be off by one factor throughout
SLOPE_DEVIATION = 0.2  # or exaggerate the differences between configs
NOISE_DEVIATION = 0.01
FAILURE_PENALTY = 0.3  # a failure counts as a slow, vague measurement, which turns the search from its like


def _features(value: Any, values: Sequence[Any]) -> list[float]:
    if isinstance(value, tuple):
        return [math.log2(max(part, 0.5)) for part in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return [math.log2(max(value, 0.5))]
    return [0.5 * (value == each) for each in values]


class Surrogate:
    """Holds a growing pool of configs, and their covariances with those that have been tried."""

    def __init__(
        self, axes: Mapping[str, Sequence[Any]], fine_axes: Collection[str], estimate_us: Callable[[AnyConfig], float]
    ) -> None:
        self._estimate_us = estimate_us
        self._encodings = {
            axis: {
                value: [(FINE_AXIS_WEIGHT if axis in fine_axes else 1) * x for x in _features(value, values)]
                for value in values
            }
            for axis, values in axes.items()
            if len(values) > 1
        }
        self.configs: list[AnyConfig] = []
        self.rows: dict[AnyConfig, int] = {}
        self._points: Floats = np.empty((0, 0))  # a row a config: log(estimate), then its features
        self._columns: dict[AnyConfig, Floats] = {}

    def add(self, configs: Iterable[AnyConfig]) -> None:
        new = [config for config in dict.fromkeys(configs) if config not in self.rows]
        if not new:
            return
        points = np.array([self._point(config) for config in new])
        self._points = np.vstack([self._points, points]) if self.configs else points
        self.rows.update({config: row for row, config in enumerate(new, len(self.configs))})
        self.configs += new
        for tried, column in self._columns.items():
            self._columns[tried] = np.concatenate([column, self._covariance(points, tried)])

    def _point(self, config: AnyConfig) -> list[float]:
        point = [math.log(self._estimate_us(config))]
        for axis, encoding in self._encodings.items():
            point += encoding[getattr(config, axis)]
        return point

    def _covariance(self, points: Floats, config: AnyConfig) -> Floats:
        point, origin = self._points[self.rows[config]], self._points[0, 0]
        distances = np.abs(points[:, 1:] - point[1:]).sum(axis=1)
        covariance: Floats = OFFSET_DEVIATION**2 + SLOPE_DEVIATION**2 * (points[:, 0] - origin) * (point[0] - origin)
        for distance, deviation in SCALES:
            covariance += deviation**2 * np.exp(-distances / distance)
        return covariance

    def predict(self, times_us: Mapping[AnyConfig, float | None]) -> tuple[Floats, Floats]:
        """The mean and deviation of log(time) over the pool.

        A running trial (None) leaves the mean alone but narrows the deviation near it, which keeps a batch diverse.
        """
        log_estimates = self._points[:, 0]
        if not times_us:
            return log_estimates, np.zeros_like(log_estimates)
        ended = {config: time_us for config, time_us in times_us.items() if time_us is not None}
        tried = [*ended, *(config for config in times_us if config not in ended)]
        for config in tried:
            if config not in self._columns:
                self._columns[config] = self._covariance(self._points, config)
        rows = [self.rows[config] for config in tried]
        covariances = np.array([self._columns[config] for config in tried])

        residuals = np.log(list(ended.values())) - log_estimates[rows[: len(ended)]]
        failed = np.isinf(residuals)
        if failed.any():
            residuals[failed] = FAILURE_PENALTY + (0 if failed.all() else np.median(residuals[~failed]))
        noise = np.full(len(tried), NOISE_DEVIATION**2)
        noise[: len(ended)][failed] = (FAILURE_PENALTY / 2) ** 2

        whitening = np.linalg.inv(np.linalg.cholesky(covariances[:, rows] + np.diag(noise)))
        whitened = whitening @ covariances
        mean = log_estimates + (whitening[: len(ended), : len(ended)] @ residuals) @ whitened[: len(ended)]
        prior = OFFSET_DEVIATION**2 + sum(deviation**2 for _, deviation in SCALES)
        variance = prior + (SLOPE_DEVIATION * (log_estimates - log_estimates[0])) ** 2 - (whitened**2).sum(axis=0)
        return mean, np.sqrt(np.maximum(variance, 0))
