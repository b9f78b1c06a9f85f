"""The config of a user's own kernel."""

from typing import Annotated, NamedTuple

import msgspec

from autotune.config import Config

AXIS_NAME = r"\A[A-Z][A-Z0-9_]*\Z"  # a macro's, which no attribute of a config and no column of a report shares

AxisValue = bool | int | float | str


class KernelConfig(NamedTuple):
    """Its axes are attributes. JSON has it as an array, which tells it from a Config."""

    settings: tuple[tuple[Annotated[str, msgspec.Meta(pattern=AXIS_NAME)], AxisValue], ...]

    def __getattr__(self, axis: str) -> AxisValue:
        for name, value in self.settings:
            if name == axis:
                return value
        raise AttributeError(f"there is no axis {axis!r}, only {', '.join(dict(self.settings))}")

    def __str__(self) -> str:
        return " ".join(f"{axis}={value!r}" for axis, value in self.settings)


AnyConfig = Config | KernelConfig


def axis_values(config: AnyConfig) -> dict[str, object]:
    return msgspec.structs.asdict(config) if isinstance(config, Config) else dict(config.settings)
