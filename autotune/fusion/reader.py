"""Text -> formula, by a whitelist over Python's syntax tree. Every refusal points at its spot."""

import ast
import difflib
import math
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn, cast

from autotune.dtypes import DTYPES
from autotune.errors import InputError
from autotune.fusion import language
from autotune.fusion.graph import Formula, Graph
from autotune.fusion.language import FUNCTIONS, MAX_DEPTH, REDUCTIONS, ROW_FUNCTIONS, SUM_NAMES
from autotune.fusion.tree import Index, Node

_OPERATORS: dict[type, str] = {kind: op for op, kind in (language.ARITHMETIC | language.COMPARISONS).items()}
_FOREIGN_CHARACTER = re.compile(r"""[^ -~]|["'\\]""")  # Python would read some other letters as ASCII ones
_TOO_DEEP = f"operations are nested too deeply; the limit is {MAX_DEPTH}"
_EXCERPT_COLUMNS = 60  # shown on each side of the spot
_HINTS: dict[type, str] = {
    ast.IfExp: "write where(condition, x, y)",
    ast.BoolOp: "multiply conditions for 'and', and take their maximum for 'or'",
    ast.Compare: "compare two values at a time, with < <= > >= == or !=",
    ast.BinOp: "the operators are + - * / and **",
    ast.Tuple: "only the last line may list several values",
    ast.Attribute: "call functions by their bare names, as in relu(acc)",
}


def read_epilogue(text: str) -> Formula:
    reader = _Reader(text)
    formula = reader.read()
    if not any(node.op in SUM_NAMES for node in formula.nodes.values()):
        reader.refuse_unused_sum()
    return formula


def read_function(name: str) -> Formula:
    """The body of a built-in function, whose operands are its parameters."""
    return _Reader(FUNCTIONS[name].body).read()


def _suggestion(name: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(name.lower(), list(choices), cutoff=0.55)
    return f"; did you mean {' or '.join(near)}?" if near else ""


class _Reader:
    def __init__(self, text: str) -> None:
        self.lines = [line.partition("#")[0].strip().expandtabs(1) for line in re.split(r"\r\n?|\n", text)]
        self.graph = Graph()
        self.depths: dict[int, int] = {}
        self.steps: dict[str, int] = {}
        self.indexes: dict[str, Index] = {}
        self.sum_names: set[str] = set()

    def read(self) -> Formula:
        statements = self._statements()
        if not statements:
            self._refuse_at(1, 0, "there is no output; the bare sum is acc")
        *steps, last = statements
        for step in steps:
            self._assign(step)
        if not isinstance(last, ast.Expr):
            self._refuse(last, "the last line must be the output: an expression, or several with commas between")
        listed = last.value.elts if isinstance(last.value, ast.Tuple) and last.value.elts else [last.value]
        if len(listed) > language.MAX_OUTPUTS:
            self._refuse(listed[language.MAX_OUTPUTS], f"too many outputs; the limit is {language.MAX_OUTPUTS}")
        outputs = tuple(self._value(output, 0) for output in listed)
        nodes = self.graph.needed_by(outputs)
        names = [str(node.value) for node in nodes.values() if node.op == "operand"]
        return Formula(nodes, outputs, {name: self.indexes[name] for name in names})

    def refuse_unused_sum(self) -> NoReturn:
        last = self._statements()[-1]
        if isinstance(last, ast.Expr) and isinstance(last.value, ast.Name) and not self.steps:
            name = last.value.id
            self._refuse(last, f"there is no preset '{name}'{_suggestion(name, [*language.PRESETS, 'acc'])}")
        hints = (_suggestion(name, SUM_NAMES) for name in self.indexes)
        self._refuse(last, f"no output uses the sum, which is acc, or gate and up{next(filter(None, hints), '')}")

    def _statements(self) -> list[ast.stmt]:
        for number, line in enumerate(self.lines, 1):
            if foreign := _FOREIGN_CHARACTER.search(line):
                self._refuse_at(number, foreign.start(), f"the character {foreign.group()!a} is not allowed")
        try:
            return ast.parse("\n".join(self.lines)).body
        except SyntaxError as error:
            number = min(error.lineno or 1, len(self.lines))
            self._refuse_at(number, error.offset - 1 if error.offset else len(self.lines[number - 1]), error.msg)
        except (RecursionError, MemoryError):  # how Python's parser reports its own limit on depth
            self._refuse_at(1, 0, _TOO_DEEP)

    def _assign(self, step: ast.stmt) -> None:
        match step:
            case ast.Assign(targets=[ast.Name(id=name)]):
                value = self._value(step.value, 0)
                if name in language.RESERVED_NAMES:
                    self._refuse(step, f"'{name}' is a word of the language, so it cannot name a step")
                if name in self.indexes:
                    self._refuse(step, f"'{name}' was already used as an operand, so it cannot name a step")
                self.steps[name] = value
            case _:
                self._refuse(step, "every line but the last must be a step: name = expression")

    def _value(self, spot: ast.expr, depth: int) -> int:
        if depth > MAX_DEPTH + 1:  # a number's sign is a level here, though it is no operation
            self._refuse(spot, _TOO_DEEP)
        match spot:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                return self.graph.constant(float(number) if number <= sys.float_info.max else math.inf)
            case ast.Name(id=name):
                return self._name(spot, name)
            case ast.Subscript(value=ast.Name(id=name)):
                return self._operand(spot, name, self._index(spot.slice))
            case ast.UnaryOp(op=ast.UAdd()):
                return self._value(spot.operand, depth + 1)
            case ast.UnaryOp(op=ast.USub()):
                return self._apply(spot, "neg", [spot.operand], depth)
            case ast.BinOp(op=ast.Pow()):
                power = self._whole_number(spot.right, depth, "a power", language.POWERS)
                return self._apply(spot, "pow", [spot.left], depth, power)
            case ast.BinOp(op=op, right=right) | ast.Compare(ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return self._apply(spot, _OPERATORS[type(op)], [spot.left, right], depth)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(spot, name, depth)
        hint = _HINTS.get(type(spot.func if isinstance(spot, ast.Call) else spot))
        self._refuse(spot, "this is not part of the language" + (f"; {hint}" if hint else ""))

    def _name(self, spot: ast.expr, name: str) -> int:
        if name in self.steps:
            return self.steps[name]
        if name == "inf":
            return self.graph.constant(math.inf)
        if name not in SUM_NAMES:
            return self._operand(spot, name, "")
        self.sum_names.add(name)
        if "acc" in self.sum_names and len(self.sum_names) > 1:
            self._refuse(spot, "acc cannot be mixed with gate or up, which are half as wide")
        return self.graph.add(Node(name))

    def _index(self, spot: ast.expr) -> Index:
        axes = spot.elts if isinstance(spot, ast.Tuple) else [spot]
        names = [axis.id if isinstance(axis, ast.Name) else "?" for axis in axes]
        if ", ".join(names) not in language.INDEXES:
            self._refuse(spot, f"an index is one of {', '.join(f'[{index}]' for index in language.INDEXES)}")
        return cast(Index, "".join(names))

    def _operand(self, spot: ast.expr, name: str, index: Index) -> int:
        if name in self.steps or name in SUM_NAMES:
            self._refuse(spot, f"'{name}' is not an operand, so it takes no index")
        if name in language.CALLABLE_NAMES:
            self._refuse(spot, f"'{name}' is a function: call it, or give the operand another name")
        if name in language.RESERVED_NAMES:
            self._refuse(spot, f"'{name}' is a word of the language; give the operand another name")
        if name in language.CALL_KEYWORDS:
            self._refuse(spot, f"'{name}' is an argument of the call itself; give the operand another name")
        if (earlier := self.indexes.setdefault(name, index)) != index:
            was = f"{name}[{', '.join(earlier)}]" if earlier else "a scalar"
            self._refuse(spot, f"an operand has one index throughout, and '{name}' was {was}")
        if len(self.indexes) > language.MAX_OPERANDS:
            self._refuse(spot, f"too many operands; the limit is {language.MAX_OPERANDS}")
        return self.graph.add(Node("operand", value=name))

    def _call(self, spot: ast.Call, name: str, depth: int) -> int:
        args = spot.args
        if name not in language.CALLABLE_NAMES:
            self._refuse(spot.func, f"there is no function '{name}'{_suggestion(name, language.CALLABLE_NAMES)}")
        if spot.keywords:
            self._refuse(spot.keywords[0], "arguments are given by position, not by name")
        if name in REDUCTIONS:
            match args:
                case [_]:
                    return self._apply(spot, name, args, depth, "mn")
                case [value, ast.Name(id="m" | "n" as axis)]:
                    return self._apply(spot, name, [value], depth, axis)
            hint = "; the larger of two values is maximum(x, y)" if name == "max" else ""
            self._refuse(spot, f"write {name}(x, m), {name}(x, n) or {name}(x){hint}")
        if name in ROW_FUNCTIONS:
            if len(args) != 2:
                self._refuse(spot, f"write {name}(x, count)")
            count = self._whole_number(args[1], depth, f"{name}'s count", ROW_FUNCTIONS[name])
            return self._apply(spot, name, args[:1], depth, count)
        parameters, _, last_default = FUNCTIONS[name]
        if last_default is not None and len(args) == len(parameters) - 1:
            args = [*args, ast.copy_location(ast.Constant(last_default), spot)]
        if len(args) != len(parameters):
            self._refuse(spot, f"wrong number of arguments; write {name}({', '.join(parameters)})")
        return self._apply(spot, "cast", args, depth, name) if name in DTYPES else self._apply(spot, name, args, depth)

    def _whole_number(self, spot: ast.expr, depth: int, what: str, choices: Sequence[int]) -> int:
        node = self.graph.nodes[self._value(spot, depth + 1)]
        if node.op != "constant" or node.value not in choices:
            self._refuse(spot, f"{what} must be one of {', '.join(map(str, choices))}")
        return int(cast(float, node.value))

    def _apply(self, spot: ast.expr, op: str, args: list[ast.expr], depth: int, value: int | str | None = None) -> int:
        positions = tuple(self._value(arg, depth + 1) for arg in args)
        for arg, position in zip(args, positions, strict=True):
            node = self.graph.nodes[position]
            is_cast_reduction = node.op == "cast" and self.graph.nodes[node.args[0]].op in REDUCTIONS
            if is_cast_reduction or (node.op in REDUCTIONS and op != "cast"):
                self._refuse(arg, "a reduction ends after the last tile, so it can only be an output, or cast once")
            if op == "neg" and node.op == "constant":
                return self.graph.constant(-cast(float, node.value))
        result = self.graph.add(Node(op, positions, value))
        self.depths[result] = 1 + max(self.depths.get(position, 0) for position in positions)
        if self.depths[result] > MAX_DEPTH:
            self._refuse(spot, _TOO_DEEP)
        return result

    def _refuse(self, spot: ast.expr | ast.stmt | ast.keyword, reason: str) -> NoReturn:
        end = spot.end_col_offset if spot.end_lineno == spot.lineno else None
        self._refuse_at(spot.lineno, spot.col_offset, reason, end - spot.col_offset if end else 1)

    def _refuse_at(self, number: int, column: int, reason: str, width: int = 1) -> NoReturn:
        start = max(column - _EXCERPT_COLUMNS, 0)
        excerpt = re.sub(r"[^ -~]", "?", self.lines[number - 1][start : column + _EXCERPT_COLUMNS])
        carets = " " * (column - start) + "^" * min(width, _EXCERPT_COLUMNS)
        raise InputError(f"epilogue, line {number}: {reason}\n    {excerpt}\n    {carets}") from None
