"""Workloads: the problems that a model runs, read from files, built-in suites or inline text."""

from autotune.workloads.inline import problem_text
from autotune.workloads.row import Row
from autotune.workloads.sources import SUITES, read_problem, read_workloads
from autotune.workloads.spreadsheet import as_text_cell, to_csv

__all__ = ["SUITES", "Row", "as_text_cell", "problem_text", "read_problem", "read_workloads", "to_csv"]
