"""Users' own kernels, really run: on the emulator, and where marked on the GPU."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import autotune
from autotune import Grid, Input, InputError, Kernel, Output
from autotune.custom.build import build
from autotune.custom.plan import plan_of
from autotune.custom.task import KernelTask
from autotune.custom.verification import KernelVerifier
from autotune.dtypes import DTYPES
from autotune.report.measurements import read_measurements
from autotune.runtime import driver, lookup
from autotune.tuning.protocol import OutOfBoundsError, WrongResultError
from examples import rmsnorm as example
from tests import custom_machine
from tests.test_worker import stored_trials

SCALE = r"""
enum { wrong, out_of_bounds, unbuildable, trap, hang, good };
extern "C" __global__ void scale(const float* x, float* y, int n, float factor) {
  static_assert(MODE != unbuildable, "this one does not build");
  const int i = blockIdx.x * 64 + threadIdx.x;
  if (MODE == trap) __trap();
  if (MODE == hang && i == 0)
    for (const long long start = clock64(); clock64() - start < 40000000000;) {}  // cycles: some seconds
  if (i < n + (MODE == out_of_bounds)) y[i] = i < n ? x[i] * factor + (MODE == wrong && i == 70) : 0;
}
"""
OUTCOMES = {
    "wrong": "wrong",  # first, since its longer timeout covers the compiling of the checks
    "out_of_bounds": "out_of_bounds",
    "unbuildable": "unbuildable",
    "trap": "crashed",
    "hang": "hung",
    "good": "ok",
}
scale = Kernel(
    "scale",
    SCALE,
    sizes=["n"],
    axes={"MODE": list(OUTCOMES)},
    arguments=lambda p: {
        "x": Input(p.n, "fp32"),
        "y": Output(p.n, "fp32"),
        "n": np.int32(p.n),
        "factor": np.float32(3),
    },
    grid=lambda p, c: Grid(p.n // 64 + 1, 64),
    reference=lambda x, factor: x * factor,
)
good_scale = replace(scale, axes={"MODE": ["good"]})
PROBLEM = scale.problem(n=100)


@pytest.fixture
def stand_in(emulated, monkeypatch):
    custom_machine.install(monkeypatch)
    return emulated


def records_in(directory):
    return read_measurements(directory / "measurements.json")


def test_each_fault_is_recorded_by_kind_and_the_good_config_wins(machine, monkeypatch, tmp_path, no_report):
    if not machine.on_gpu:
        custom_machine.install(monkeypatch)
    with pytest.warns(UserWarning) as warned:
        # On a GPU that other tests share, the driver can take seconds to report a trap.
        table = scale.tune(PROBLEM, tmp_path, sampler="exhaustive", timeout=8 if machine.on_gpu else 2.5)
    (record,) = records_in(tmp_path)
    assert {trial.config.MODE: trial.outcome for trial in record.trials} == OUTCOMES, record
    assert "1 of 100 elements of output 0 are wrong: at [70]" in record.trials[0].detail
    assert any("scale.cu" in str(each.message) and "does not build" in str(each.message) for each in warned)
    (entry,) = table.kernel_entries
    assert (entry.config.MODE, entry.library) == ("good", "reference") and entry.library_us > 0, record.final
    autotune.load(table)
    x = np.arange(100, dtype=np.float32)
    y = scale.run(PROBLEM, machine.put(x), factor=-2)
    lookup.unload()
    np.testing.assert_array_equal(machine.get(y), -2 * x)


def test_the_faults_build_for_the_gpu_too():
    arguments = scale.arguments_for(PROBLEM)
    configs = [config for config in scale.configs(PROBLEM) if config.MODE != "unbuildable"]
    assert len({build(scale, arguments, config, "sm90").cubin for config in configs}) == 5


def test_the_example_tunes_launches_and_checks_itself(stand_in, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=stand_in.put, asnumpy=stand_in.get))
    example.main(tmp_path, rows=3, columns=70)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("winner: THREADS=", "(exact)", "the reference: ", "largest error"))
    (record,) = records_in(tmp_path)
    assert {trial.config for trial in record.trials} == set(example.rmsnorm.configs(record.problem))
    assert all(trial.outcome == "ok" for trial in record.trials)
    assert "rmsnorm rows=3 columns=70" in (tmp_path / "report.html").read_text()


SCRIPT = """
import sys, dataclasses, pytest
from tests import custom_machine, emulator
from tests.test_custom_tuning import PROBLEM, good_scale
patch = pytest.MonkeyPatch()
emulator.install(patch), custom_machine.install(patch)
patch.setattr("autotune.tuning.job.write_report", lambda directory: None)
print("the script runs")
def thrice(x):
    return 3 * x
def reference(x):
    return thrice(x)
kernel = dataclasses.replace(good_scale, reference=reference)
print(kernel.tune(PROBLEM, sys.argv[1]).kernel_entries[0].config)
"""


def test_functions_of_an_unguarded_main_with_no_file_reach_the_worker(emulated, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    assert (
        subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True) == "the script runs\nMODE='good'\n"
    )


def test_a_study_resumes_until_its_reference_changes(stand_in, tmp_path, no_report):
    def tune(kernel, trials):
        kernel.tune([PROBLEM], tmp_path / "run", trials=trials)
        return len(stored_trials(tmp_path))

    kernel = replace(scale, axes={"MODE": ["good"], "UNUSED": range(3), "ALSO_UNUSED": [False, True]})
    tune(kernel, 2)
    first = records_in(tmp_path / "run")[0].trials
    assert tune(kernel, 4) == 4
    trials = records_in(tmp_path / "run")[0].trials
    assert trials[:2] == first and len({trial.config for trial in trials}) == 4
    assert tune(replace(kernel, reference=lambda x, factor: x * factor), 4) == 4
    with pytest.warns(UserWarning) as warned:
        tune(replace(kernel, reference=lambda x, factor: x + factor), 1)
    holder = records_in(tmp_path / "run")[0].winner.config
    assert f"wrong trials: 1; the first was scale n=100 with {holder}" in str(warned[0].message)
    assert "none of 1 candidates passed" in str(warned[1].message)


def test_a_reference_that_fails_stops_only_its_problem(stand_in, tmp_path, no_report):
    kernel = replace(good_scale, reference=lambda x, n: x * 3 if n == 100 else x.no_such_method())
    with pytest.warns(UserWarning, match="failed 'scale n=5'.*no_such_method"):
        table = kernel.tune([kernel.problem(n=5), PROBLEM], tmp_path)
    assert [entry.problem for entry in table.kernel_entries] == [PROBLEM]


def test_a_reference_that_cannot_be_captured_leaves_no_baseline(stand_in):
    def reference(x):
        if custom_machine.Stream.capturing:
            raise RuntimeError("it synchronises\nand more")
        return 3 * x

    task = KernelTask(replace(good_scale, reference=reference), PROBLEM, driver.describe_device(0))
    (config,), rig = task.candidates(), task.rig()
    assert rig.measure(config, task.build(config), 1e9) > 0
    final = rig.compare([config])
    assert [each.config for each in final.finalists] == [config] and not final.libraries
    assert final.missing_libraries == {"reference": "RuntimeError: it synchronises"}


def test_the_driver_gets_each_parameter_and_dimension(stand_in):
    arguments = scale.arguments_for(PROBLEM)
    binary, gpu = build(good_scale, arguments, *good_scale.configs(PROBLEM), "sm90"), driver.gpu_at(0)
    (launch,) = plan_of(binary, "scale", 4, Grid((2, 3, 4), (5, 6), 100), gpu).launches
    config = launch.config
    assert (config.gridDimX, config.gridDimY, config.gridDimZ, config.sharedMemBytes) == (2, 3, 4, 100)
    assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (5, 6, 1)
    plan = plan_of(binary, "scale", 4, Grid(1, 64, 200_000), gpu)  # above the first one's limit on shared memory
    plan.run([11, 22, 0, 44], 0)
    addresses = (ctypes.c_void_p * 4).from_address(plan.launches[0].argument_list)
    assert [ctypes.c_uint32.from_address(each).value for each in addresses] == [11, 22, 0, 44]


def check(kernel, write):
    """`write` plays the kernel, on the arrays by name."""
    verifier = KernelVerifier(kernel, kernel.arguments_for(PROBLEM), np)

    def run(buffer):
        types = {name: DTYPES[view.dtype].array_name for name, view in verifier.views.items()}
        write(**{name: verifier.arena.bits(buffer, view).view(types[name]) for name, view in verifier.views.items()})

    verifier.check(run)


def unary(reference, dtype="fp32", values=None, **output):
    arguments = {"x": Input(4096, dtype, values), "y": Output(4096, dtype, **output)}
    return replace(scale, arguments=lambda p: arguments, reference=reference)


def storing(function):
    return lambda x, y: np.copyto(y, function(x.astype(float)), casting="unsafe")


@pytest.mark.parametrize(("dtype", "error"), [("fp64", 1e-9), ("fp32", 1e-4), ("fp16", 0.01), ("bf16", 0.03)])
def test_rounding_passes_and_a_coarser_type_does_not(dtype, error):
    kernel = unary(lambda x: np.exp(x), dtype)
    check(kernel, storing(np.exp))
    coarse = storing(lambda x: np.exp(x) * (1 + error))
    with pytest.raises(WrongResultError):
        check(kernel, coarse)
    check(unary(kernel.reference, dtype, tolerance=error), coarse)


def test_whole_numbers_and_infinities_must_match_exactly():
    gather = unary(lambda x: np.arange(4096)[::-1][x], "int32", lambda rng, shape: rng.permutation(*shape))
    check(gather, storing(lambda x: 4095 - x))
    with pytest.raises(WrongResultError, match="1 of 4096"):
        check(gather, storing(lambda x: 4095 - x + (x == 7)))
    mask = unary(lambda x: np.where(x > 0, x, -np.inf))
    check(mask, storing(mask.reference))
    for wrong in (lambda x: np.where(x > 0, x, -1e30), lambda x: np.where(x > 0, 2 * x, -np.inf)):
        with pytest.raises(WrongResultError):
            check(mask, storing(wrong))


def test_an_unwritten_element_and_a_written_input_are_caught():
    kernel = unary(lambda x: 0 * x)
    with pytest.raises(WrongResultError, match=r"1 of 4096 .* it is nan"):
        check(kernel, lambda x, y: y[1:].fill(0))
    with pytest.raises(OutOfBoundsError, match="its input x was written"):
        check(kernel, lambda x, y: (y.fill(0), x[-1:].fill(0)))


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (unary(lambda x: np.where(x > 0, x, np.nan)), "gives NaN in y"),
        (unary(lambda x: x[:5]), r"gives y the shape \(5,\)"),
        (unary(lambda x: (x, x)), "an array for each output: y"),
        (unary(lambda x: None), "an array for each output: y"),
        (unary(lambda x: x, values=lambda rng, shape: [1]), r"values of x have the shape \(1,\)"),
    ],
)
def test_a_reference_that_can_verify_nothing_is_refused(kernel, cause):
    with pytest.raises(InputError, match=cause):
        check(kernel, None)


def test_run_takes_the_nearest_winner_and_only_arrays_like_those_verified(stand_in, tmp_path, no_report):
    table, put = good_scale.tune(PROBLEM, tmp_path), stand_in.put
    problem, x, y = scale.problem(n=8), put(np.arange(8, dtype="f4")), put(np.zeros(8, "f4"))
    with pytest.raises(InputError, match="no loaded table"):
        scale.run(problem, x)
    autotune.load(table)
    assert scale.run(problem, x=x, y=y) is y and y.tolist() == list(range(0, 24, 3))
    long = put(np.zeros(16, "f4"))
    for inputs, named, cause in [
        ([long], {}, r"x must be fp32 \(8,\), not fp32 \(16,\)"),
        ([put(np.zeros(8))], {}, "not fp64"),
        ([long[::2]], {}, "contiguous"),
        ([long[1:9]], {}, "aligned to 16"),
        ([long[:8]], {"y": long[4:12]}, "y overlaps x"),
        ([np.zeros(8, "f4")], {}, "CuPy array or a PyTorch tensor"),
        ([x], {"y": [0] * 8}, "y is a builtins.list"),
        ([x, y], {}, "each of its inputs once"),
        ([x], {"x": x}, "each of its inputs once"),
        ([], {}, "each of its inputs once"),
        ([x], {"z": 1}, "no argument z"),
        ([x], {"n": 2**31}, "fits int32"),
        ([x], {"n": 1.5}, "fits int32"),
        ([x], {"factor": "2"}, "fits float32"),
    ]:
        with pytest.raises(InputError, match=cause):
            scale.run(problem, *inputs, **named)
    lookup.unload()
    with pytest.raises(InputError, match="no loaded table"):
        scale.run(problem, x)
