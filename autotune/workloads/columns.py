"""Cells of text <-> rows. The columns and their parsing follow from the fields of the problem classes."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from msgspec.structs import asdict, fields

from autotune.errors import InputError
from autotune.fusion import PRESETS, parse
from autotune.problems import MAX_SIZE, Problem
from autotune.workloads.row import MAX_COUNT, Row

CLASSES: dict[str, type[Problem]] = {cls.__struct_config__.tag: cls for cls in get_args(Problem)}
FIELDS = {op: {field.name: field for field in fields(cls)} for op, cls in CLASSES.items()}
COLUMNS = tuple(dict.fromkeys(["name", "op", *(name for names in FIELDS.values() for name in names), "count"]))
FREE_TEXT = ("name", "epilogue")

# Spreadsheets group thousands and append ".0". "4.096" and "1.000" could be read in two ways, so they are refused.
_WHOLE_NUMBER = re.compile(r"([0-9]+|[1-9][0-9]{0,2}(?:[,_'\u2019\s][0-9]{3})+)(?:[.,]00?)?")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class CellError(InputError):
    """An error for which one column is to blame."""

    def __init__(self, column: str, reason: str) -> None:
        super().__init__(column, reason)
        self.column, self.reason = column, reason

    def __str__(self) -> str:
        return f"{self.column}: {self.reason}"


def suggestion(word: str, choices: Collection[str]) -> str:
    close = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(choices)}"


def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def check_columns(columns: list[str]) -> None:
    for position, column in enumerate(columns):
        if column not in COLUMNS:
            raise InputError(f"unknown column {column[:80]!r}; {suggestion(column[:80], COLUMNS)}")
        if column in columns[:position]:
            raise InputError(f"column {column!r} is given twice")


def whole_number(text: str, largest: int = MAX_SIZE, smallest: int = 0) -> int:
    match = _WHOLE_NUMBER.fullmatch(text.strip()) if len(text) < 40 else None
    if not match or not smallest <= (number := int(re.sub(r"\D", "", match[1]))) <= largest:
        raise InputError(f"expected a whole number from {smallest} to {largest} in plain digits, not {text[:40]!r}")
    return number


def row_from_cells(cells: Mapping[str, str]) -> Row:
    """An empty cell takes its default."""
    given = {column: text.strip() for column, text in cells.items() if text.strip()}
    op = given.pop("op", "gemm").lower()
    if op not in CLASSES:
        raise CellError("op", f"unknown op {op[:80]!r}; {suggestion(op[:80], CLASSES)}")
    values: dict[str, Any] = {}
    extras: dict[str, Any] = {"name": given.pop("name", "")}
    for column, text in given.items():
        try:
            if column == "count":
                extras["count"] = whole_number(text, MAX_COUNT, smallest=1)
            elif column not in FIELDS[op]:
                owners = " or ".join(other for other in FIELDS if column in FIELDS[other])
                raise InputError(f"{op} has no {column}; leave it out, or set op to {owners}")
            elif column == "m" and ".." in text:
                first, last = text.split("..", 1)
                values["m"] = whole_number(first)
                extras["m_last"] = whole_number(last, smallest=values["m"])
            elif column == "epilogue":
                values[column] = text.lower() if text.lower() in PRESETS else text
            else:
                values[column] = _value(text.lower(), FIELDS[op][column].type)
        except InputError as error:
            raise CellError(column, str(error)) from None
    for name, field in FIELDS[op].items():
        if field.required and name not in values:
            raise CellError(name, f"{op} needs a value for {name}")
    return Row(_problem(op, values), **extras)


def _value(text: str, kind: Any) -> object:
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        parts = re.split(r"[x\u00d7,]" if item is int else r"[x+,]", text)
        return tuple(_value(part.strip(), item) for part in parts)
    if kind is bool:
        if text not in _BOOLEANS:
            raise InputError(f"expected true or false, not {text[:40]!r}")
        return _BOOLEANS[text]
    return whole_number(text) if kind is int else text


def _attempt(op: str, values: Mapping[str, Any], without: str = "") -> Problem | str:
    """The problem, or why there is none."""
    try:
        return CLASSES[op](**{name: value for name, value in values.items() if name != without})
    except InputError as error:
        return str(error)


def _optional(op: str, values: Mapping[str, Any]) -> list[str]:
    """Last field first, since defaults derive from earlier fields."""
    return [name for name, field in reversed(FIELDS[op].items()) if name in values and not field.required]


def _problem(op: str, values: Mapping[str, Any]) -> Problem:
    outcome = _attempt(op, values)
    if not isinstance(outcome, str):
        return outcome
    for name in _optional(op, values):
        if _attempt(op, values, without=name) != outcome:
            raise CellError(name, outcome)
    raise InputError(outcome)


def needed_columns(row: Row) -> set[str]:
    """The columns without which the row would read back differently, and op and dtype for the reader's sake."""
    problem, op = row.problem, row.problem.op
    values = {name: value for name, value in asdict(problem).items() if value != FIELDS[op][name].default}
    for name in _optional(op, values):
        if _attempt(op, values, without=name) == problem:
            del values[name]
    return {"op", "dtype", *values, *(["name"] if row.name else []), *(["count"] if row.count != 1 else [])}


def cells_of(row: Row) -> dict[str, str]:
    """Every cell that applies to the row."""
    cells = {"name": row.name, "op": row.problem.op}
    cells |= {name: _text(value) for name, value in asdict(row.problem).items()}
    if row.m_last is not None:
        cells["m"] += f"..{row.m_last}"
    if epilogue := cells.get("epilogue"):
        cells["epilogue"] = next((name for name in PRESETS if parse(name).text == epilogue), epilogue)
    return cells | {"count": str(row.count)}


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ("x" if all(isinstance(item, int) for item in value) else "+").join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
