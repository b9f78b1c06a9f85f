"""The report's plots, as SVG. Each function draws on a figure, or returns False if it has no data."""

import io
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from autotune.report import analysis

MOST_BARS, MOST_LINES = 60, 8  # past these, problems are drawn without their names
OURS, LIBRARY, GREY = "#1769aa", "#d1600f", "#8a9099"
VERDICT_COLOURS = {"faster": OURS, "within noise": GREY, "slower": LIBRARY}
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",  # the browser draws the text, so it finds a font for any script
    "svg.hashsalt": "autotune",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "lines.markersize": 4.5,
}


def speedup(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    rows = problems.dropna(subset="speedup").sort_values("speedup")
    if rows.empty:
        return False
    axes, places = figure.subplots(), np.arange(len(rows))
    plain = rows.speedup_without_dependent_launch
    if len(rows) <= MOST_BARS:
        figure.set_figheight(1.4 + 0.21 * len(rows))
        for verdict, colour in VERDICT_COLOURS.items():
            if (chosen := rows.verdict == verdict).any():
                axes.barh(places[chosen], rows.speedup[chosen] - 1, 0.7, left=1, color=colour, label=verdict)
        axes.plot(plain, places, "k|", markersize=9, label="without dependent launch")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(places, [f"{_label(rows, row)}: {rows.speedup[row]:.2f}x" for row in rows.index])
        axes.use_sticky_edges = False
        axes.set(ylim=(-0.7, len(rows) - 0.3), xlabel="library time / our time")
        axes.grid(visible=False, axis="y")
    else:
        for verdict, colour in VERDICT_COLOURS.items():
            if (chosen := rows.verdict == verdict).any():
                axes.vlines(places[chosen] + 1, 1, rows.speedup[chosen], colour, label=verdict, lw=500 / len(rows))
        axes.plot(places + 1, plain, "k.", markersize=1.5, label="without dependent launch")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xlabel="problems, in order of speed-up", ylabel="library time / our time")
    figure.legend(loc="outside lower center", ncols=4)
    return True


def speed_against_m(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    rows = problems[problems.tflop_per_s > 0].sort_values("m")
    if rows.empty:
        return False
    compared = rows.speedup.notna().any()
    speed, *ratio = figure.subplots(1, 1 + int(compared), squeeze=False)[0]
    shape = rows.problem.map(lambda text: re.sub(r" m=\d+", "", text, count=1))
    families = rows.groupby(shape + ", " + rows.device if rows.device.nunique() > 1 else shape)
    named = families.ngroups <= MOST_LINES
    for index, (name, family) in enumerate(families if named else [("ours", rows)]):
        style: dict[str, Any] = {"color": f"C{index}"} if named else {"color": OURS, "linestyle": "", "alpha": 0.6}
        speed.plot(family.m, family.tflop_per_s, marker="o", label=_shortened(str(name), 70), **style)
        for axes in ratio:
            axes.plot(family.m, family.speedup, marker="o", **style)
    for axes in ratio:
        speed.plot(
            rows.m, rows.library_tflop_per_s, "x", color="black" if named else LIBRARY, label="library", zorder=1.9
        )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(ylabel="library time / our time")
    for axes in (speed, *ratio):
        axes.set(xscale="log", xlabel="M")
        _plain_log_ticks(axes.xaxis, base=2)
    speed.set(yscale="log", ylabel="TFLOP/s")
    _plain_log_ticks(speed.yaxis)
    figure.legend(loc="outside lower center", ncols=2)
    return True


def roofline(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    rows = problems[(problems.tflop_per_s > 0) & (problems.peak_tb_per_s > 0)]
    if rows.empty:
        return False
    axes, intensity = figure.subplots(), rows.flop / rows.bytes
    roofs = rows[["peak_tflop_per_s", "peak_tb_per_s"]].value_counts().index[:MOST_LINES]
    ridges = [compute / memory for compute, memory in roofs]
    ends = min(intensity.min(), *ridges) / 2, max(intensity.max(), *ridges) * 2
    for index, (compute, memory) in enumerate(roofs):
        label = f"estimated roof: {compute:,.0f} TFLOP/s, {memory:.2f} TB/s"
        x = np.array([ends[0], ridges[index], ends[1]])
        axes.plot(x, np.minimum(x * memory, compute), color=str(index / len(roofs) * 0.8), lw=1, label=label)
    if rows.library_us.notna().any():
        axes.plot(intensity, rows.library_tflop_per_s, "x", color=LIBRARY, alpha=0.7, label="library")
    axes.plot(intensity, rows.tflop_per_s, "o", color=OURS, alpha=0.7, label="ours")
    for row in rows.index if len(rows) <= MOST_LINES else ():
        axes.annotate(f"#{row}", (intensity[row], rows.tflop_per_s[row]), (6, -9), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte moved", ylabel="TFLOP/s")
    _plain_log_ticks(axes.xaxis)
    _plain_log_ticks(axes.yaxis)
    axes.legend(loc="lower right")
    return True


def convergence(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    best = analysis.best_so_far(trials) - 1
    if best.empty:
        return False
    axes = figure.subplots()
    if len(best.columns) <= MOST_LINES:
        for row in best.columns:
            curve = best[row].loc[: problems.trials[row]]
            axes.step(curve.index, curve, ".-", where="post", markevery=[-1], label=_label(problems, row))
    else:
        low, median, high = best.quantile([0.1, 0.5, 0.9], axis=1).to_numpy()
        axes.fill_between(best.index, low, high, step="post", color=OURS, alpha=0.2, lw=0, label="middle 80%")
        axes.step(best.index, median, where="post", color=OURS, label=f"median of {len(best.columns)} problems")
    axes.set(xlabel="trials", ylabel="best so far, above the fastest trial")
    axes.set_ylim(top=max(axes.get_ylim()[1], 0.01))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper right")
    return True


def tile_by_stages(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    if "tile" not in trials or (timed := trials.dropna(subset=["slowdown", "tile"])).empty:
        return False
    grid, axes = analysis.tile_by_stages(timed), figure.subplots()
    figure.set_figheight(1.3 + 0.25 * len(grid))
    scale = Normalize(1, max(np.nanpercentile(grid, 90), 1.05))
    axes.pcolormesh(grid, cmap="YlGnBu_r", norm=scale, edgecolors="white", linewidth=1)
    for (y, x), value in np.ndenumerate(grid.to_numpy()):
        if not np.isnan(value):
            colour = "white" if scale(value) < 0.45 else "black"
            axes.text(x + 0.5, y + 0.5, f"{value:.2f}", ha="center", va="center", color=colour, in_layout=False)
    axes.set_xticks(np.arange(grid.shape[1]) + 0.5, grid.columns)
    axes.set_yticks(np.arange(len(grid)) + 0.5, grid.index)
    axes.set(xlabel="stages", ylabel="tile")
    axes.grid(visible=False)
    return True


def axes_that_mattered(figure: Figure, problems: pd.DataFrame, trials: pd.DataFrame) -> bool:
    costs = analysis.axis_costs(trials.dropna(subset="slowdown"))
    if costs.empty:
        return False
    axes = figure.subplots()
    figure.set_figheight(1.4 + 0.23 * len(costs))
    labels = [f"{axis} ({count})" for axis, count in costs.problems.items()]
    axes.barh(labels, costs.typical - 1, 0.7, color="#8db8dc", label="a typical other value")
    axes.plot(costs.next_best - 1, labels, "k|", markersize=9, label="the next best value")
    axes.set(xlabel="time above the fastest trial", ylim=(-0.7, len(costs) - 0.3))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False, axis="y")
    figure.legend(loc="outside lower center", ncols=2)
    return True


Plot = Callable[[Figure, pd.DataFrame, pd.DataFrame], bool]
TITLES: dict[Plot, str] = {
    speedup: "Speed-up over the fastest library",
    speed_against_m: "Speed against M",
    roofline: "Roofline",
    convergence: "Best so far against trials",
    tile_by_stages: "Time over the fastest trial, by tile and stages",
    axes_that_mattered: "Which axes mattered",
}


def draw(plot: Plot, problems: pd.DataFrame, trials: pd.DataFrame) -> bytes | None:
    """The title says whether the times are replayed, since a plot's file travels without the page."""
    replayed = " (replayed)" if problems.replayed.all() else " (partly replayed)" if problems.replayed.any() else ""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, svg = Figure((10, 4.2), layout="constrained"), io.BytesIO()
        if not plot(figure, problems, trials):
            return None
        figure.suptitle(TITLES[plot] + replayed, x=0.005, ha="left", size=12, weight="bold")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()


def _label(problems: pd.DataFrame, row: Any) -> str:
    name, text = problems["name"][row], problems.problem[row]
    return f"#{row} " + (f"{_shortened(name, 36)}, m={problems.m[row]:.0f}" if name else _shortened(text, 52))


def _shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def _plain_log_ticks(axis: Axis, base: int = 10) -> None:
    low, high = axis.get_view_interval()
    narrow = base == 10 and high / low < 300
    axis.set_major_locator(LogLocator(base, (1, 2, 5) if narrow else (1,), numticks=12 if narrow else 9))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 100 else f"{value:.3g}"))
    axis.set_minor_locator(NullLocator())
