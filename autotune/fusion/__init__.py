"""Epilogue text -> canonical tree. Needs only the standard library; `reference` evaluates a tree on arrays."""

from functools import lru_cache

from autotune.errors import InputError
from autotune.fusion.canonical import canonical_text
from autotune.fusion.language import MAX_CHARACTERS, PRESETS
from autotune.fusion.lowering import lower
from autotune.fusion.reader import read_epilogue
from autotune.fusion.tree import PLAIN, Tree

__all__ = ["PLAIN", "PRESETS", "Tree", "parse"]


def parse(text: str) -> Tree:
    """The tree of an epilogue's text or of a preset's name. The text is never executed."""
    if not isinstance(text, str):
        raise InputError(f"an epilogue is text such as 'relu(acc + bias[n])', not {type(text).__name__}")
    return _parse(text)


@lru_cache(maxsize=4096)
def _parse(text: str) -> Tree:
    _check_length(text, "has")
    formula = read_epilogue(PRESETS.get(text.strip(), text) if text.strip() else "acc")
    canonical = canonical_text(formula)
    _check_length(canonical, "has, in its canonical form,")  # tables store that form, so it must parse too
    return PLAIN if canonical == "acc" else lower(formula, canonical)


def _check_length(text: str, has: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the epilogue {has} {len(text)} characters; the limit is {MAX_CHARACTERS}")
