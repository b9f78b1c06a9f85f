"""Epilogue text -> canonical tree."""

from autotune.fusion.tree import PLAIN, Tree


def parse(text: str) -> Tree:
    assert not text
    return PLAIN
