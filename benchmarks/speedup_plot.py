"""Draws the README's plot from `autotune bench --csv`: python -m benchmarks.speedup_plot results/bench.csv OUT.svg"""

import sys
from statistics import geometric_mean

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from autotune.workloads import problem_text, read_workloads

SUITES = ("decode", "dense", "fused", "quantized", "grouped", "ragged", "conv", "types")
TICKS = (1, 1.25, 1.5, 2, 3, 5, 8)

if __name__ == "__main__":
    rows = pd.read_csv(sys.argv[1])
    times = rows.pivot_table(index="problem", columns="route", values="time_us")
    ratios = times.filter(regex="^(?!autotune|floor)").min(axis=1) / times["autotune"]
    figure, rng = Figure(figsize=(8, 3.6), layout="constrained"), np.random.default_rng(0)
    axes, labels = figure.subplots(), []
    for height, suite in enumerate(SUITES):
        own = ratios[[problem_text(row.problem) for row in read_workloads([suite])]]
        axes.scatter(own, height + rng.uniform(-0.2, 0.2, len(own)), s=14, color="C0", alpha=0.6, linewidths=0)
        axes.vlines(mean := geometric_mean(own), height - 0.38, height + 0.38, color="C3")
        labels.append(f"{suite}  {mean:.2f}x")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="speed-up over the fastest library route: each row, and the geometric mean")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.set_yticks(range(len(SUITES)), labels)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.set_title(rows["device"].iloc[0])
    with mpl.rc_context({"svg.hashsalt": "autotune"}):
        figure.savefig(sys.argv[2], metadata={"Date": None})
