"""Records as two tables: a row for each problem, and a row for each trial."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from autotune.config import axis_text
from autotune.kernel_config import AnyConfig, axis_values
from autotune.problems import KernelProblem
from autotune.report.measurements import Record, Timing
from autotune.workloads import as_text_cell, problem_text

TRIAL_COLUMNS = ["row", "trial", "replayed", "outcome", "time_us", "modelled_us", "detail"]
TIMED_OUTCOMES = ("ok", "pruned")

_UNTIMED = Timing(np.nan, np.nan)


def one_line(text: str) -> str:
    """Without control characters, which would break a row of CSV or the XML of a plot."""
    printable = text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
    return " ".join(printable.split())


def problem_frame(records: Sequence[Record]) -> pd.DataFrame:
    """Indexed by position, from 1. A figure that was not measured is NaN."""
    frame = pd.DataFrame(map(_problem_row, records), index=pd.RangeIndex(1, len(records) + 1, name="row"))
    times = ["time_us", "time_without_dependent_launch_us", "library_us"]
    frame[times] = frame[times].where(frame[times] > 0)
    gain_us, noise_us = frame.library_us - frame.time_us, frame.spread_us + frame.library_spread_us
    verdicts = {"faster": gain_us > noise_us, "slower": gain_us < -noise_us, "within noise": gain_us.notna()}
    return frame.assign(
        speedup=frame.library_us / frame.time_us,
        speedup_without_dependent_launch=frame.library_us / frame.time_without_dependent_launch_us,
        verdict=np.select(list(verdicts.values()), list(verdicts), default=""),
        saved_us=gain_us * frame["count"],
        tflop_per_s=frame.flop / frame.time_us / 1e6,
        library_tflop_per_s=frame.flop / frame.library_us / 1e6,
    )


def _problem_row(record: Record) -> dict[str, object]:
    problem, winner = record.problem, record.winner
    product = None if isinstance(problem, KernelProblem) else problem
    library, library_time = record.best_library
    ours, theirs = winner.time if winner else _UNTIMED, library_time or _UNTIMED
    return {
        "name": one_line(record.name),
        "problem": problem_text(problem),
        "count": record.count,
        "device": one_line(record.device.name),
        "replayed": record.replayed,
        "config": str(winner.config) if winner else "",
        "time_us": ours.median_us,
        "spread_us": ours.spread_us,
        "time_without_dependent_launch_us": winner.time_without_dependent_launch.median_us if winner else np.nan,
        "library": one_line(library),
        "library_us": theirs.median_us,
        "library_spread_us": theirs.spread_us,
        "missing_libraries": one_line(" ".join(record.final.missing_libraries)) if record.final else "",
        "estimated_floor_us": record.floor_us,
        "m": product.gemm.m if product else np.nan,  # of a convolution, the equivalent product's
        "flop": float(product.flops) if product else np.nan,
        "bytes": float(product.bytes_moved) if product else np.nan,
        "peak_tflop_per_s": record.peak_flops_per_us / 1e6,
        "peak_tb_per_s": record.peak_bytes_per_us / 1e6,
        "trials": len(record.trials),
        "wall_seconds": record.wall_seconds,
        "other_load": one_line(record.other_load),
        "error": one_line(record.error),
    }


def trial_frame(records: Sequence[Record]) -> pd.DataFrame:
    """`row` is the problem's, and `slowdown` the time over that of the problem's fastest trial."""
    codes: dict[AnyConfig, int] = {}
    rows = [
        (row, number, record.replayed, trial.outcome, trial.time_us, trial.estimate_us, one_line(trial.detail),
         codes.setdefault(trial.config, len(codes)))
        for row, record in enumerate(records, 1)
        for number, trial in enumerate(record.trials, 1)
    ]  # fmt: skip
    columns = [*TRIAL_COLUMNS, "code"]
    frame = pd.DataFrame(rows, columns=columns).astype({"time_us": float, "modelled_us": float, "code": int})
    frame["time_us"] = frame.time_us.where(frame.outcome.isin(TIMED_OUTCOMES) & (frame.time_us > 0))
    frame["slowdown"] = frame.time_us / frame.groupby("row").time_us.transform("min")
    axes = pd.DataFrame(map(_axis_cells, codes), dtype="category")
    return frame.join(axes, on="code").drop(columns="code")


def _axis_cells(config: AnyConfig) -> dict[str, str]:
    """A user's axis may hold any text."""
    return {
        axis: as_text_cell(one_line(value)) if isinstance(value, str) else axis_text(value)
        for axis, value in axis_values(config).items()
    }


def axes_of(trials: pd.DataFrame) -> list[str]:
    """A trial of another kind of kernel has NaN in their columns."""
    return [column for column in trials.columns if column not in (*TRIAL_COLUMNS, "slowdown")]


def to_csv(frame: pd.DataFrame, text_columns: Sequence[str]) -> bytes:
    """With a byte-order mark, without which Excel does not read UTF-8."""
    guarded = frame.assign(**{column: frame[column].map(as_text_cell) for column in text_columns})
    return guarded.round(4).to_csv(index=False, lineterminator="\n").encode("utf-8-sig")
