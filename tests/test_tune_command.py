"""`autotune tune` on the real kernels: on the emulator, and where marked on the GPU."""

import signal

import pytest

import autotune
from autotune.report.measurements import read_measurements
from autotune.runtime.table import read_table
from tests.command import status_of
from tests.product_tasks import EmulatedTask, TaskWithoutLibraries


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys, no_report):
    def tune(machine, *arguments):
        task = TaskWithoutLibraries if machine.on_gpu else EmulatedTask
        monkeypatch.setattr("autotune.tuning.gemm_task.GemmTask", task)
        if not machine.on_gpu:
            monkeypatch.setattr("autotune.runtime.driver.device_uuid", lambda ordinal: "")
        status = status_of("tune", *arguments, "--out", str(tmp_path))
        return status, "".join(capsys.readouterr())

    return tune


def test_a_problem_too_large_for_the_gpu_is_reported_and_the_other_is_tuned(machine, tune, tmp_path):
    # All of a problem's arrays are one allocation, here of 730 GB, so nothing of it is ever held.
    status, text = tune(machine, "gemm m=600000 n=600000 k=4096", "gemm m=64 n=64 k=64", "--trials", "2")
    assert status == 1 and "failed 'gemm m=600000" in text, text
    small, large = sorted(read_measurements(tmp_path / "measurements.json"), key=lambda record: record.problem.m)
    assert large.error.startswith("too large for the GPU's memory") and not large.trials, text
    assert not small.error and len(small.trials) == 2 and all(trial.time_us for trial in small.trials), text
    (entry,) = read_table(tmp_path / "table.json").entries
    assert (entry.problem, entry.config) == (small.problem, small.winner.config)


def test_with_reserved_sms_trials_leave_them_free_and_the_winner_has_its_own_entry(emulated, tune, tmp_path):
    problem = "gemm m=512 n=512 k=64"
    status, text = tune(emulated, problem, "--reserve-sms", "4")
    assert status == 2 and "less than the GPU's 4 SMs" in text
    for reserved in (0, 2):
        status, text = tune(emulated, problem, "--trials", "1", "--reserve-sms", str(reserved))
        assert not status, text
    whole, reduced = read_measurements(tmp_path / "measurements.json")
    assert whole.trials[0].time_us >= 4 and reduced.trials[0].time_us == reduced.device.usable_sms == 2
    assert [entry.device.reserved_sms for entry in read_table(tmp_path / "table.json").entries] == [0, 2]
    autotune.load(tmp_path / "table.json")
    for record in (whole, reduced):
        choice = autotune.lookup(record.problem, device=record.device)
        assert (choice.origin, choice.config) == ("exact", record.winner.config)


def test_a_second_ctrl_c_on_the_heels_of_the_first_does_not_cut_the_clean_up_short(tmp_path, monkeypatch):
    cleaned = []

    def job(*_):
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append(True)

    monkeypatch.setattr("autotune.tuning.job.run_job", job)
    monkeypatch.setattr("autotune.cli.tune.CLEAN_UP_S", 3600)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    assert status_of("tune", "--replay", "--out", tmp_path) == 130
    assert cleaned and signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_stand_in_is_tuned_under_its_own_name(machine, stand_in, tune, tmp_path):
    stand_in("sm80")
    status, text = tune(machine, "gemm m=64 n=64 k=256", "--trials", "3")
    assert status == 0, text
    (entry,) = read_table(tmp_path / "table.json").entries
    assert (entry.device.arch, entry.config.schedule) == ("sm80-on-sm90", "multistage")
