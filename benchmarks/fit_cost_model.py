"""Fits the cost model's weights to recorded trials: python -m benchmarks.fit_cost_model MEASUREMENTS..."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from autotune.builder import cost
from autotune.config import SHAPE_AXES
from autotune.report.measurements import read_measurements

PULL_TO_TODAYS = 0.06  # keeps a weight that the trials say little about where it is


def distinct_trials(record):
    """One for each kernel that the model can tell from the others."""
    axes = (*SHAPE_AXES, "stages", "epilogue_schedule", "epilogue_tile")
    return list(
        {tuple(getattr(each.config, axis) for axis in axes): each for each in record.trials if each.time_us}.values()
    )


def log_times(record, trials, weights):
    estimates = [cost.estimate_us(record.problem, each.config, record.device, weights) for each in trials]
    return np.log([each.time_us for each in trials]), np.log(estimates)


def weights_at(log_factors):
    return cost.Weights(*map(float, np.array(cost.WEIGHTS) * np.exp(log_factors)))


def residuals(log_factors, runs):
    """The order within a problem matters most, and most among its fast configs."""
    parts = [PULL_TO_TODAYS * log_factors]
    for record, trials in runs:
        measured, estimated = log_times(record, trials, weights_at(log_factors))
        errors, importance = estimated - measured, 1 / (1 + 4 * (measured - measured.min()))
        offset = np.average(errors, weights=importance)
        parts += [(errors - offset) * importance, [1.5 * offset]]
    return np.concatenate(parts)


def regret(weights, runs):
    """How much slower than the best trial the model's favourite was, as a geometric mean."""
    pairs = [log_times(record, trials, weights) for record, trials in runs]
    return np.expm1(np.mean([measured[estimated.argmin()] - measured.min() for measured, estimated in pairs]))


if __name__ == "__main__":
    cost.footprint_of, cost.expected_tiling = cache(cost.Footprint), cache(cost.expected_tiling)
    records = [record for name in sys.argv[1:] for record in read_measurements(Path(name))]
    runs = [(record, trials) for record in records if (trials := distinct_trials(record))]
    fit = least_squares(residuals, np.zeros(len(cost.WEIGHTS)), args=(runs,), loss="soft_l1", f_scale=0.05, max_nfev=12)
    print(f"regret: {regret(cost.WEIGHTS, runs):.1%} today, {regret(weights_at(fit.x), runs):.1%} with these weights")
    for name, weight in weights_at(fit.x)._asdict().items():
        print(f"{name} = {weight:.3g}")
