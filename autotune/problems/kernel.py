"""A user's own kernel at some sizes."""

from typing import Annotated

import msgspec

IDENTIFIER = r"\A[A-Za-z][A-Za-z0-9_]*\Z"

Identifier = Annotated[str, msgspec.Meta(pattern=IDENTIFIER)]


class KernelProblem(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="op", tag="kernel"):
    """Made by Kernel.problem. Its sizes are attributes."""

    kernel: Identifier
    sizes: tuple[tuple[Identifier, Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]], ...]

    def __getattr__(self, size: str) -> int:
        for name, value in self.sizes:
            if name == size:
                return value
        raise AttributeError(f"{self.kernel} has no size {size!r}, only {', '.join(dict(self.sizes))}")

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.sizes)])
