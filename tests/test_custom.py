"""Users' own kernels: declaration, compilation, tables, lookup and reports. Every time here is made up."""

import math
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace as changed

import autotune
from autotune import BuildError, Grid, Input, InputError, Output
from autotune.builder.toolchain import Toolchain
from autotune.custom.build import build, kernel_source
from autotune.custom.digest import digest_of
from autotune.custom.task import KernelTask
from autotune.kernel_config import KernelConfig
from autotune.report import write_report
from autotune.report.measurements import Final, Finalist, Record, Timing, Trial, read_measurements, write_measurements
from autotune.runtime.bundle import table_in
from autotune.runtime.table import KernelEntry, Table, read_table, update_table
from autotune.tuning.history import History
from autotune.tuning.settings import Settings
from autotune.tuning.station import Step
from autotune.tuning.study import ProblemStudy
from autotune.tuning.warm_start import Known
from examples.rmsnorm import rmsnorm
from tests.command import status_of
from tests.table_helpers import CONFIG, H100, H200, entry, gemm, world  # noqa: F401

PROBLEM = rmsnorm.problem(rows=2048, columns=4096)
ARGUMENTS = rmsnorm.arguments_for(PROBLEM)
TOOLCHAIN = Toolchain("made up", "made up", rmsnorm.source_hash)

pytestmark = pytest.mark.usefixtures("world")


def config(**changes):
    return KernelConfig(tuple(({"THREADS": 128, "ROWS": 1, "VECTOR": 4} | changes).items()))


def winner(rows=2048, columns=4096, device=H100, **changes):
    problem = rmsnorm.problem(rows=rows, columns=columns)
    return KernelEntry(problem, config(**changes), device, TOOLCHAIN, 10.0, 0.1, 10.0, 30.0, "reference")


def load(*entries):
    return autotune.load(Table(kernel_entries=entries))


def command(*words):
    assert status_of(*words) == 0


def test_every_config_of_the_example_builds():
    configs = rmsnorm.configs(PROBLEM)
    assert len(configs) == 45 and all(each.THREADS * each.ROWS <= 1024 for each in configs)
    binaries = [build(rmsnorm, ARGUMENTS, each, "sm90") for each in configs]
    assert all(each.cubin.startswith(b"\x7fELF") for each in binaries)
    assert len({each.cubin for each in binaries}) == len(configs)


@pytest.mark.parametrize("arch", ["sm80", "sm90", "sm120"])
def test_a_source_may_use_cudas_types_and_any_kind_of_axis(arch):
    source = """
    #include <cuda_fp16.h>
    #include "cuda_bf16.h"
    #include <cuda_fp8.h>
    #include <math_constants.h>
    static_assert(sizeof(ELEMENT) == 2 && FAST && 4 -SHIFT == 5 && GAIN == 0.5);
    extern "C" __global__ void rmsnorm(ELEMENT* y, __half value) { *y = float(value); }  // no newline"""
    axes = {"ELEMENT": ["__nv_bfloat16"], "FAST": [True], "SHIFT": [-1], "GAIN": [0.5]}
    kernel = replace(rmsnorm, source=source, axes=axes, rules={}, grid=lambda p, c: Grid(1, 1))
    assert build(kernel, {"y": Output(1, "bf16"), "value": np.float16(1)}, *kernel.configs(PROBLEM), arch).registers


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        (rmsnorm.source.replace('extern "C"', ""), ARGUMENTS, 'as extern "C" __global__'),
        (rmsnorm.source, ARGUMENTS | {"rows": np.int64(1)}, "have 8, 8, 8, 8, 4, 4 bytes"),
        (rmsnorm.source, dict(list(ARGUMENTS.items())[:-1]), "have 8, 8, 8, 4, 4 bytes"),
        ("\n\nrmsnorm?", ARGUMENTS, r"rmsnorm\.cu\(3\)"),
    ],
)
def test_a_kernel_that_does_not_match_its_declaration_does_not_build(source, arguments, cause):
    with pytest.raises(BuildError, match=cause):
        build(replace(rmsnorm, source=source), arguments, config(), "sm90")


def test_the_manuals_kernel_builds():
    manual = (Path(__file__).parents[1] / "docs" / "custom-kernels.md").read_text()
    exec(manual.split("```python")[1].split("axpy.tune")[0], scope := {})
    task = KernelTask(scope["axpy"], scope["problem"], H100)
    assert task.kernel.reference_parameters(task.arguments) == ["x", "y", "a"]
    assert task.build(task.candidates()[-1]).registers


def test_lookup_is_exact_or_else_the_nearest_legal():
    load(winner(ROWS=2), winner(rows=16, THREADS=1024), winner(columns=100_000, VECTOR=1), winner(device=H200))

    def found(rows, columns, **where):
        choice = rmsnorm.lookup(rmsnorm.problem(columns=columns, rows=rows), **where)
        return choice.config, choice.origin

    assert found(2048, 4096) == found(2048, 4096, device=H100) == (config(ROWS=2), "exact")
    assert found(2048, 4096, device=H200) == found(2048, 4096, arch="sm_90a") == (config(), "exact")
    assert found(16, 4096, device=H200) == found(40, 4096, arch="sm90") == (config(THREADS=1024), "nearest")
    assert found(2048, 4097) == (config(VECTOR=1), "nearest")
    assert "vectors divide a row" in rmsnorm.lookup(rmsnorm.problem(rows=2048, columns=4097)).reason
    load(winner(ROWS=4))
    assert found(2048, 4096) == (config(ROWS=4), "exact")
    assert "stale" not in rmsnorm.lookup(PROBLEM).reason
    assert "stale" in replace(rmsnorm, source=rmsnorm.source + " ").lookup(PROBLEM).reason
    with pytest.raises(InputError, match=r"no loaded table has a legal config .* on sm80"):
        found(2048, 4096, arch="sm80")
    with pytest.raises(InputError, match="is sm90, not sm80"):
        found(2048, 4096, arch="sm80", device=H100)


@pytest.mark.parametrize(
    "stored",
    [config(ROWS=value) for value in ("1\n#error pasted", "1", 3, True, 1.0)]
    + [config(OTHER=1), KernelConfig((("THREADS", 128),)), KernelConfig(())],
)
def test_only_declared_values_reach_the_source(tmp_path, stored):
    update_table(tmp_path / "table.json", [changed(winner(), config=stored)])
    autotune.load(tmp_path / "table.json")
    with pytest.raises(InputError, match=r"no loaded table .* skipped the winner .*(declared values|its axes are)"):
        rmsnorm.lookup(PROBLEM)
    with pytest.raises(InputError):
        kernel_source(rmsnorm, ARGUMENTS, stored)
    step = Step(KernelTask(rmsnorm, PROBLEM, H100), Settings(), 8, math.inf, Known((stored,)), ())
    assert rmsnorm.refusal(PROBLEM, ProblemStudy(History(), step.sampler({})).ask()) is None


def test_one_table_holds_both_kinds_of_entry(tmp_path, capsys):
    old, new, merged = (tmp_path / f"{name}.json" for name in ("old", "new", "merged"))
    update_table(old, [winner(), winner(rows=1)])
    update_table(old, [entry()])
    assert read_table(old) == Table(entries=(entry(),), kernel_entries=(winner(), winner(rows=1)))
    autotune.load(old)
    assert autotune.lookup(gemm()).config == CONFIG and rmsnorm.lookup(PROBLEM).config == config()
    faster = changed(winner(ROWS=2, OTHER="a"), time_us=5.0)
    update_table(new, [faster])
    command("table", "merge", new, old, "--out", merged)
    assert set(read_table(merged).all_entries) == {entry(), faster, winner(rows=1)}
    command("table", "diff", old, merged)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("changed: rmsnorm rows=2048", "ROWS: 1 -> 2", "OTHER: none -> a"))
    command("table", "bundle", new)
    assert "kept without code: rmsnorm" in capsys.readouterr().err
    assert table_in(new.with_suffix(".bundle")) == read_table(new)


@pytest.mark.parametrize(
    ("old", "new"), [('"ROWS"', '"ROWS\\n"'), ('"rmsnorm"', '"=cmd"'), ("2048", "-1"), (",128]", ",[128]]")]
)
def test_a_damaged_entry_is_refused_on_load(tmp_path, old, new):
    update_table(path := tmp_path / "table.json", [winner()])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="damaged"):
        autotune.load(path)


def record(problem, configs):
    finalist = Finalist(configs[0], Timing(10, 0.1), Timing(10, 0.1))
    return Record(
        problem=problem,
        device=H100,
        toolchain=TOOLCHAIN,
        floor_us=5,
        peak_flops_per_us=1e9 * (problem != PROBLEM),
        peak_bytes_per_us=3e6,
        trials=tuple(Trial(config=each, time_us=10 + index) for index, each in enumerate(configs)),
        final=Final((finalist,), {"reference": Timing(30, 0.1)}, {}),
        winner=finalist,
    )


@pytest.mark.parametrize("with_gemm", [False, True])
def test_the_report_shows_a_users_axes_as_text(tmp_path, with_gemm):
    text = "=<script>alert(1)</script>"
    records = [record(PROBLEM, [config(TYPE=text), config(TYPE="b"), config(TYPE="b", ROWS=2)])]
    records += [record(gemm(), [CONFIG, changed(CONFIG, stages=3)])] * with_gemm
    write_measurements(tmp_path / "measurements.json", records)
    assert read_measurements(tmp_path / "measurements.json") == records
    page = write_report(tmp_path).read_text()
    assert "rmsnorm rows=2048 columns=4096" in page and "3.00x" in page and "&lt;script&gt;" in page
    assert "<script>" not in page and "Dependent launch flatters" not in page
    trials = pd.read_csv(tmp_path / "trials.csv")
    assert (trials.TYPE[0], list(trials.ROWS[:3]), "tile" in trials) == (f"'{text}", [1, 1, 2], with_gemm)
    plots = {"speedup", "convergence", "axes_that_mattered"}
    plots |= {"speed_against_m", "roofline", "tile_by_stages"} if with_gemm else set()
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == plots
    assert "ROWS (1)" in (tmp_path / "plots" / "axes_that_mattered.svg").read_text()


def test_the_guided_sampler_learns_a_users_space():
    axes = {name: [2**power for power in range(7)] for name in "ABC"} | {"D": ["p", "q", "r"]}
    task = KernelTask(replace(rmsnorm, axes=axes, rules={}, grid=lambda p, c: Grid(1, 1)), PROBLEM, H100)

    def time_us(c):
        return 50 * math.exp(0.04 * sum(math.log2(x) ** 2 for x in (c.A / 16, c.B / 2, c.C / 8)) + 0.2 * (c.D != "q"))

    def best_us(sampler, seed):
        step = Step(task, Settings(sampler=sampler, seed=seed), 48, math.inf, Known(), ())
        study = ProblemStudy(History(), step.sampler({}))
        for _ in range(6):
            for each in [study.ask() for _ in range(8)]:
                study.tell(Trial(config=each, time_us=time_us(each)))
        assert len(study.trials) == 48
        return min(trial.time_us for trial in study.trials.values())

    guided, random = (np.mean([best_us(sampler, seed) for seed in range(4)]) for sampler in ("guided", "random"))
    assert guided < 1.03 * 50 < random


def test_the_digest_follows_what_functions_do_and_not_where_they_are():
    def digest(text):
        exec(text, scope := {"__name__": "__main__"})
        return digest_of([partial(scope["f"]), ARGUMENTS])

    text = "import numpy\nE = 1\ndef g(x): return [numpy.exp(x) + E for _ in x]\ndef f(x, k=2): return g(x) * k or f(x)"
    assert digest(text) == digest(f"# moved\n\n{text}")
    edits = [("E = 1", "E = 2"), ("k=2", "k=3"), ("exp", "log"), ("* k", "/ k"), ("", "")]
    assert len({digest(text.replace(*edit)) for edit in edits}) == len(edits)
    assert digest_of(Output(4, "fp32")) != digest_of(Output(4, "fp32", tolerance=0.1))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "rms norm"}, "name must be"),
        ({"name": "other"}, "that defines other"),
        ({"sizes": "rows"}, "sizes must be a list"),
        ({"sizes": ["rows", "rows"]}, "'rows' is taken"),
        ({"sizes": ["kernel"]}, "'kernel' is taken"),
        ({"axes": {}}, "axes must be a dict"),
        ({"axes": {"threads": [1]}}, "capitals"),
        ({"axes": {"A": []}}, "A needs a list"),
        ({"axes": {"A": "float"}}, "A needs a list"),
        ({"axes": {"A": [1, True]}}, "of one type"),
        ({"axes": {"A": [(1, 2)]}}, "of one type"),
        ({"axes": {"A": ["a\nb"]}}, "one line"),
        ({"axes": {"A": [math.nan]}}, "finite"),
        ({"axes": {"A": range(1000), "B": range(1000)}}, "1,000,000 combinations"),
        ({"rules": [len]}, "rules must be a dict"),
        ({"rules": {"even": "A % 2"}}, "the rule 'even' must be a function"),
        ({"rules": {"odd": lambda p, c: c.ROWS == 1, "even": lambda p, c: c.ROWS == 2}}, "18 by 'even', 36 by 'odd'"),
        ({"grid": lambda p, c: Grid(0, 32)}, "by \"CUDA's limits"),
        ({"grid": lambda p, c: (1, 32)}, "must return an autotune.Grid"),
        ({"grid": lambda p, c: Grid(p.rows / 2, 32)}, "blocks takes only whole numbers"),
        ({"grid": lambda p, c: Grid(1, (1, 1, 1, 1))}, "at most three"),
        ({"arguments": lambda p: [Output(1, "fp32")]}, "must return a dict"),
        ({"arguments": lambda p: ARGUMENTS | {"rows": 5}}, r"rows must be .* numpy\.int32"),
        ({"arguments": lambda p: {"x": Input(1, "fp32")}}, "must include an Output"),
        ({"arguments": lambda p: {"y": Output((1, 0), "fp32")}}, "shape takes only whole numbers from 1"),
        ({"arguments": lambda p: {"y": Output(1, "complex64")}}, "unsupported element type"),
        ({"arguments": lambda p: {"y": Output(1, "fp32", math.nan)}}, "tolerance"),
        ({"arguments": lambda p: {"x": Input(1, "fp32", [1])}}, "values must be a function"),
        ({"reference": None}, "reference must be a function"),
        ({"reference": lambda x, y: x}, "among x, weight, rows, columns, epsilon: .*'y'"),
        ({"reference": lambda x, lock=threading.Lock(): x}, "cannot be sent to the worker"),  # noqa: B008
    ],
)
def test_a_bad_declaration_is_refused_before_any_work(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        replace(rmsnorm, **changes).tune(PROBLEM, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda out: rmsnorm.problem(rows=1), "has the sizes rows, columns, not rows"),
        (lambda out: rmsnorm.problem(rows=0, columns=1), "rows takes only whole numbers from 1"),
        (lambda out: rmsnorm.problem(rows=2**63, columns=1), "below 2"),
        (lambda out: rmsnorm.tune([], out), "no problems"),
        (lambda out: rmsnorm.tune(gemm(), out), r"its own problem\(rows=\.\.\., columns=\.\.\.\)"),
        (lambda out: rmsnorm.lookup(changed(PROBLEM, kernel="other")), "its own problem"),
        (lambda out: rmsnorm.tune(PROBLEM, out, timeout=0), "timeout"),
        (lambda out: rmsnorm.tune(PROBLEM, out, sampler="best"), "sampler"),
        (lambda out: autotune.tune(PROBLEM, out), "that Kernel's tune"),
        (lambda out: autotune.lookup(PROBLEM), "that Kernel's lookup"),
    ],
)
def test_a_bad_call_names_its_cause(tmp_path, call, cause):
    with pytest.raises(InputError, match=cause):
        call(tmp_path)
