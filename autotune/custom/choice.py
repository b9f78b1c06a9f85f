"""Chooses a config for a user's kernel. With no cost model, only a config that has won somewhere will do."""

from typing import Literal

import msgspec

from autotune.custom.kernel import Kernel
from autotune.device import Device, arch_name
from autotune.errors import InputError
from autotune.kernel_config import KernelConfig
from autotune.problems import KernelProblem
from autotune.runtime.index import kernel_entries_near
from autotune.runtime.lookup import device_of, tables
from autotune.runtime.table import KernelEntry


class KernelChoice(msgspec.Struct, frozen=True):
    config: KernelConfig
    origin: Literal["exact", "nearest"]
    entry: KernelEntry
    reason: str


def choose(kernel: Kernel, problem: KernelProblem, arch: str | None, device: int | Device | None) -> KernelChoice:
    kernel.check_problem(problem)
    gpu = None if arch is not None and device is None else device_of(device)
    arch = gpu.arch if gpu and arch is None else arch_name(str(arch))
    if gpu and gpu.arch != arch:
        raise InputError(f"{gpu.name} is {gpu.arch}, not {arch}")
    skipped: list[str] = []  # only the closest, of what may be thousands
    for entry, table in kernel_entries_near(tables(), problem, arch, gpu):
        source = f"winner for '{entry.problem}' in {table.name}"
        if refusal := kernel.refusal(problem, entry.config):
            skipped = skipped or [f"skipped the {source}, as {refusal}"]
            continue
        notes = [f"The {source}, tuned on {entry.device.name}"]
        if entry.toolchain.kernel_source != kernel.source_hash:
            notes.append("it is stale, as it was timed on other source")
        exact = dict(entry.problem.sizes) == dict(problem.sizes) and gpu in (None, entry.device)
        reason = "; ".join(notes + skipped) + "."
        return KernelChoice(kernel.declared(entry.config), "exact" if exact else "nearest", entry, reason)
    advice = "tune it, and give its table to autotune.load"
    raise InputError("; ".join([f"no loaded table has a legal config for '{problem}' on {arch}", *skipped, advice]))
