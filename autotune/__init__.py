"""Finds, verifies and dispatches fast GPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, BuildError, GpuError, InputError, RefusedError

__version__ = "0.1.0"
__all__ = [
    "AutotuneError",
    "BuildError",
    "Choice",
    "Config",
    "Conv",
    "ConvDgrad",
    "ConvWgrad",
    "Device",
    "Gemm",
    "GpuError",
    "Grid",
    "GroupedGemm",
    "Input",
    "InputError",
    "Kernel",
    "Output",
    "RefusedError",
    "Table",
    "conv",
    "conv_dgrad",
    "conv_wgrad",
    "grouped_matmul",
    "load",
    "lookup",
    "matmul",
    "prepare",
    "record",
    "reserve_sms",
    "tune",
]

# Each name is imported on first use, so that a program pays only for the layers that it calls.
_NAMES_BY_MODULE = {
    "config": ("Config",),
    "custom.arguments": ("Grid", "Input", "Output"),
    "custom.kernel": ("Kernel",),
    "device": ("Device",),
    "problems": ("Conv", "ConvDgrad", "ConvWgrad", "Gemm", "GroupedGemm"),
    "runtime.calls": ("grouped_matmul", "matmul", "record", "reserve_sms"),
    "runtime.conv_calls": ("conv", "conv_dgrad", "conv_wgrad"),
    "runtime.lookup": ("Choice", "load", "lookup"),
    "runtime.prepared": ("prepare",),
    "runtime.table": ("Table",),
    "tuning.job": ("tune",),
}

if TYPE_CHECKING:
    from autotune.config import Config
    from autotune.custom.arguments import Grid, Input, Output
    from autotune.custom.kernel import Kernel
    from autotune.device import Device
    from autotune.problems import Conv, ConvDgrad, ConvWgrad, Gemm, GroupedGemm
    from autotune.runtime.calls import grouped_matmul, matmul, record, reserve_sms
    from autotune.runtime.conv_calls import conv, conv_dgrad, conv_wgrad
    from autotune.runtime.lookup import Choice, load, lookup
    from autotune.runtime.prepared import prepare
    from autotune.runtime.table import Table
    from autotune.tuning.job import tune
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return import_module("autotune.torch")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"autotune.{module}"), name))
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
