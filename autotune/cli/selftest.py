"""`autotune selftest`."""

import platform
import shlex
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import typer

from autotune import __version__

if TYPE_CHECKING:
    from autotune.tuning.gpus import Gpu
    from autotune.tuning.selftest import Check

PACKAGES = ("cupy", "cuda-bindings", "numpy")  # by the start of their names


def selftest() -> None:
    """Verify kernels of every family on the first GPU, and print a result for a bug report."""
    from autotune.tuning import gpus
    from autotune.tuning.selftest import PROBLEMS, run_checks
    from autotune.tuning.worker import Timeouts
    from autotune.workloads import problem_text, read_problem

    gpu, checks = gpus.local_gpus()[0], list["Check"]()
    print(*_setting(gpu), "", sep="\n", flush=True)
    with tempfile.NamedTemporaryFile(prefix="autotune-selftest-", suffix=".log", delete=False) as file:
        log = Path(file.name)
    results = run_checks(gpu, [read_problem(text) for text in PROBLEMS], log, Timeouts())
    for problem, group in groupby(results, lambda check: check.problem):
        checks += (own := list(group))
        failed = [check for check in own if check.failure]
        print(f"{'FAILED' if failed else 'ok':6}  {len(own) - len(failed):2} of {len(own):2}  {problem_text(problem)}")
        for check in failed:
            print(f"    {check.failure}\n    {_explain_command(check, gpu.device.arch)}")
        print(end="", flush=True)
    print("", *_families(checks), sep="\n")
    if failures := sum(bool(check.failure) for check in checks):
        print(f"\n{failures} of {len(checks)} kernels failed. The worker's output is in {log}.")
        raise typer.Exit(1)
    log.unlink()
    print(f"\nAll {len(checks)} kernels passed.")


def _setting(gpu: "Gpu") -> Iterator[str]:
    from importlib.metadata import distributions

    device, toolchain = gpu.device, gpu.toolchain
    packages = {f"{each.name} {each.version}" for each in distributions() if str(each.name).startswith(PACKAGES)}
    yield f"autotune {__version__}, kernel source {toolchain.kernel_source}"
    yield f"{device.name}, {device.arch}, {device.sms} SMs"
    yield f"driver for {toolchain.driver}, {toolchain.compiler}"
    yield ", ".join([f"Python {platform.python_version()}", *sorted(packages), platform.platform()])


def _explain_command(check: "Check", arch: str) -> str:
    from autotune.config import axis_text
    from autotune.workloads import problem_text

    axes = msgspec.structs.asdict(check.config)
    choices = [f"--set={axis}={axis_text(value)}" for axis, value in axes.items() if value is not None]
    return shlex.join(["autotune", "explain", problem_text(check.problem), "--arch", arch, *choices])


def _families(checks: "list[Check]") -> Iterator[str]:
    """How many passed with each value, which shows what the failures have in common."""
    from autotune.tuning.selftest import FAMILY_AXES

    for axis in FAMILY_AXES:
        passed: dict[str, list[bool]] = {}
        for check in checks:
            passed.setdefault(getattr(check.config, axis), []).append(not check.failure)
        yield f"{axis:10} " + ", ".join(f"{value} {sum(each)} of {len(each)}" for value, each in sorted(passed.items()))
