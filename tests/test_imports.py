import subprocess
import sys

import pytest

import autotune

HEAVY = {"optuna", "pandas", "matplotlib", "torch", "cupy", "numpy"}


def modules_after(script):
    command = [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=autotune.__path__[0] + "/..", text=True).split())


@pytest.mark.parametrize(
    "script",
    [
        "import autotune; autotune.load('tests/data/format1.json')",
        "import autotune; autotune.lookup(autotune.Gemm(m=48, n=4096, k=4096), arch='sm90')",
        "from autotune import grouped_matmul, matmul, prepare, reserve_sms",
        "from autotune.cli import build_app; build_app()",
    ],
)
def test_the_runtime_and_the_command_import_nothing_heavy(script):
    assert not modules_after(script) & HEAVY


def test_every_public_name_resolves():
    assert all(getattr(autotune, name) for name in autotune.__all__)
    assert set(autotune.__all__) <= set(dir(autotune))
    assert not hasattr(autotune, "no_such_name")
