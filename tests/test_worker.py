"""Faults, each really caused in a worker process."""

import errno
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import pytest

from autotune.files import write_atomically
from autotune.report import write_report
from autotune.report.measurements import read_measurements
from autotune.runtime.table import read_table
from autotune.tuning.gpus import visible_as
from autotune.tuning.journal import open_storage
from autotune.tuning.worker import Timeouts
from tests.fake_task import FakeTask, events, is_alive, problem, run, wait_until

SCRIPT = """
import pathlib, signal, sys
sys.path[:0] = {paths!r}
signal.signal(signal.SIGINT, signal.default_int_handler)
from tests import fake_task, write_faults
from autotune.tuning import job
job.write_report = lambda directory: None
print("the script runs")
{setup}
fake_task.run(pathlib.Path({directory!r}), {arguments})
"""

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def start_job(tmp_path):
    """From a script with no __main__ guard."""
    jobs = []

    def start(arguments, setup=""):
        script, tests = tmp_path / f"job{len(jobs)}.py", Path(__file__).parent
        paths = [str(tests), str(tests.parent)]
        script.write_text(SCRIPT.format(paths=paths, directory=str(tmp_path), arguments=arguments, setup=setup))
        jobs.append(subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.wait()
        job.stdout.close()


def stored_trials(directory):
    with open_storage(directory / "run") as storage:
        names = optuna.get_all_study_names(storage)
        return [trial for name in names for trial in optuna.load_study(study_name=name, storage=storage).trials]


def test_each_fault_is_recorded_by_kind_and_its_neighbours_are_unharmed(tmp_path):
    faults = dict(
        enumerate(["wrong", "out_of_bounds", "exception", "exit", "segfault", "hang", "unbuildable", "memory"])
    )
    timeouts = Timeouts(measure_s=1.5, first_measure_s=1.5)
    result = run(tmp_path, [64, 128], task={"size": 10}, by_m={64: {"faults": faults}}, timeouts=timeouts)
    faulty, healthy = result.records
    failed = sorted((trial for trial in faulty.trials if not trial.time_us), key=lambda trial: trial.detail)
    expected = [
        ("wrong", "3 elements differ"),
        ("crashed", "RuntimeError: illegal address"),
        ("unbuildable", "it spills"),
        ("hung", "no answer"),
        ("crashed", "out of memory"),
        ("out_of_bounds", "the guard band"),
        ("crashed", "the worker died (Segmentation fault)"),
        ("crashed", "the worker exited with status 3"),
    ]
    for trial, (outcome, detail) in zip(failed, expected, strict=True):
        assert trial.outcome == outcome and trial.detail.startswith(detail)
    assert faulty.winner.config not in [trial.config for trial in failed]
    assert healthy.winner and len(healthy.trials) == 10 and all(trial.time_us for trial in healthy.trials)
    assert not any(is_alive(pid) for _, _, pid, _ in events(tmp_path))


def test_a_compiler_that_crashes_costs_one_trial(tmp_path):
    (record,) = run(tmp_path, [8], task={"size": 4, "faults": {1: "compiler crash"}}).records
    (failed,) = (trial for trial in record.trials if not trial.time_us)
    assert failed.outcome == "unbuildable" and "Segmentation fault" in failed.detail
    assert record.winner and len(record.trials) == 4


def test_a_problem_that_cannot_be_tuned_is_reported_and_the_rest_go_on(tmp_path):
    by_m = {
        8: {"faults": {"rig": "memory"}},
        16: {"faults": {"rig": "segfault"}},
        24: {"faults": dict.fromkeys(range(4), "wrong")},
        32: {"size": 0},
    }
    result = run(tmp_path, [8, 16, 24, 32, 40], task={"size": 4}, by_m=by_m)
    reasons = ["too large", "could not be made", "none of 4 candidates passed", "no config"]
    for record, reason in zip(result.records, reasons, strict=False):
        assert reason in record.error and not record.winner
    assert not result.records[0].trials and not result.records[1].trials
    assert [entry.problem.m for entry in result.directory.table().entries] == [40]
    assert len(read_measurements(result.directory.measurements_path)) == 5


def test_problems_that_fit_only_alone_take_turns(tmp_path):
    result = run(tmp_path, [8, 16, 24, 32], task={"rigs_that_fit": 1}, trials=10)
    assert all(record.winner and all(trial.time_us for trial in record.trials) for record in result.records)
    assert len(events(tmp_path, "rig")) <= 16


def test_a_problem_whose_every_candidate_crashes_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.tuning.search.MAX_FAULTS_BEFORE_A_PASS", 2)
    (record,) = run(tmp_path, [8], task={"size": 9, "faults": dict.fromkeys(range(9), "exit")}).records
    assert record.error == "none of 2 candidates passed"


def test_a_failed_final_keeps_the_trials_and_a_finalist_is_verified_again(tmp_path):
    with pytest.warns(UserWarning, match="a final of"):
        (first,) = run(tmp_path, [8], task={"size": 6, "faults": {"compare": "exit"}}).records
    assert "the final comparison failed" in first.error and len(first.trials) == 6
    fastest = min(first.trials, key=lambda trial: trial.time_us).config
    faults = {FakeTask(problem(8), size=6).candidates().index(fastest): "wrong", "compare several": "exception"}
    with pytest.warns(UserWarning, match="a final of"):
        (second,) = run(tmp_path, [8], task={"size": 6, "faults": faults}).records
    assert second.winner.config != fastest and not second.error
    assert [trial.config for trial in second.trials if trial.outcome == "wrong"] == [fastest]
    before = events(tmp_path)
    assert run(tmp_path, [8], task={"size": 6}).records == [second]
    assert events(tmp_path) == before


def stored_results(directory):
    return [trial.user_attrs["result"] for trial in stored_trials(directory)]


def test_after_kill_9_at_any_moment_the_files_are_whole_and_the_job_resumes_with_no_trial_lost(tmp_path, start_job):
    old, rng, finished = run(tmp_path, [4], trials=20).directory, random.Random(0), []
    (entry,), sizes = old.table().entries, [8, 16, 24]
    arguments = f"{sizes}, trials=20, task={{'measure_s': 0.02}}, progress=lambda done, total: print(done, flush=True)"
    for moment in (*sorted(rng.sample(range(1, 20), 3)), "table.json", "measurements.json"):
        if isinstance(moment, str):
            data = (old.path / moment).read_bytes()
            job = start_job(arguments, f"write_faults.kill_while_writing({moment!r}, {rng.random()})")
            shown = [0, *job.stdout.readlines()[1:]]
            assert (old.path / moment).read_bytes() == data and any(old.path.glob(".*.tmp"))
        else:
            job, shown = start_job(arguments), [0]
            assert job.stdout.readline() == "the script runs\n"
            while int(shown[-1]) < moment:
                shown.append(job.stdout.readline())
            time.sleep(rng.uniform(0, 0.02))
            job.kill()
        assert job.wait(30) == -signal.SIGKILL
        assert entry in old.table().entries and read_measurements(old.measurements_path)[0].problem == entry.problem
        stored = stored_results(tmp_path)
        assert len(stored) >= 20 + int(shown[-1]) and all(each in stored for each in finished)
        finished = stored
        with (old.path / "study.journal").open("ab") as journal:
            journal.write(b'{"op_code":5,"work')
    assert all(record.winner and len(record.trials) == 20 for record in run(tmp_path, sizes, trials=20).records)
    stored = stored_results(tmp_path)
    assert len(stored) == 80 and all(each in stored for each in finished) and not any(old.path.glob(".*.tmp"))
    assert len(old.table().entries) == len(read_measurements(old.measurements_path)) == 4


@pytest.mark.parametrize("moment, live_drafts", [("os.fsync", 1), ("fcntl.flock", 0)])
def test_a_write_removes_abandoned_drafts_and_harms_no_other_write(tmp_path, monkeypatch, moment, live_drafts):
    """A second writer comes once the first has locked its draft, or just before."""
    (tmp_path / ".notes.tmp").write_text("mine")
    names = set()

    def second_writer(*_):
        monkeypatch.undo()
        (tmp_path / ".0123456789abcdef.tmp").touch()
        write_atomically(tmp_path / "second", b"2")
        names.update(path.name for path in tmp_path.iterdir())

    monkeypatch.setattr(moment, second_writer)
    write_atomically(tmp_path / "first", b"1")
    assert len(names - {".notes.tmp", "second"}) == live_drafts
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {".notes.tmp": "mine", "first": "1", "second": "2"}


@pytest.mark.parametrize("name", ["table.json", "measurements.json"])
def test_a_full_disk_stops_the_job_and_loses_neither_a_file_nor_a_trial(tmp_path, start_job, name):
    old = run(tmp_path, [8], trials=5).directory
    data, files = (old.path / name).read_bytes(), set(old.path.iterdir())
    job = start_job("[16], trials=5", f"write_faults.fill_disk_while_writing({name!r}); sys.stderr = sys.stdout")
    assert f"OSError: [Errno {errno.EFBIG}]" in job.communicate()[0].splitlines()[-1] and job.returncode == 1
    assert (old.path / name).read_bytes() == data and set(old.path.iterdir()) == files
    before = events(tmp_path)
    (record,) = run(tmp_path, [16], trials=5).records
    assert len(record.trials) == 5 and events(tmp_path) == before
    assert len(old.table().entries) == len(read_measurements(old.measurements_path)) == 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_hung_worker_ends_with_its_job_and_no_candidate_is_blamed(tmp_path, start_job, ending):
    job = start_job("[8, 16], task={'size': 1, 'faults': {0: 'hang'}}")
    wait_until(lambda: events(tmp_path, "measure"))
    job.send_signal(ending)
    assert job.wait(30) == -ending
    wait_until(lambda: not is_alive(events(tmp_path)[0][2]))
    assert not any(trial.user_attrs for trial in stored_trials(tmp_path))


SIGNAL_TO_ANOTHER_THREAD = """
import threading, time
def interrupt():
    fake_task.wait_until(lambda: len(fake_task.events(pathlib.Path({directory!r}), "measure")) > 8)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
threading.Thread(target=interrupt).start()
"""


def test_ctrl_c_ends_the_job_whichever_thread_gets_it_and_the_report_shows_what_is_unfinished(tmp_path, start_job):
    sizes, setup = list(range(8, 88, 8)), SIGNAL_TO_ANOTHER_THREAD.format(directory=str(tmp_path))
    assert start_job(f"{sizes}, trials=500, task={{'measure_s': 0.1}}", setup).wait(30) == -signal.SIGINT
    records = read_measurements(tmp_path / "run" / "measurements.json")
    assert sorted(record.problem.m for record in records) == sizes
    assert sum(len(record.trials) for record in records) == len(stored_trials(tmp_path)) >= 4
    assert write_report(tmp_path / "run").read_text().count("the job ended before it was tuned") >= len(sizes)
    run(tmp_path, sizes, trials=2)
    assert not any(record.error for record in read_measurements(tmp_path / "run" / "measurements.json"))


def test_two_jobs_share_a_directory(tmp_path, start_job):
    jobs = [start_job(f"[8, 16, {m}], trials=10, task={{'measure_s': 0.02}}") for m in (24, 32)]
    assert [job.communicate()[0] for job in jobs] == ["the script runs\n"] * 2
    assert [job.returncode for job in jobs] == [0, 0]
    assert {entry.problem.m for entry in read_table(tmp_path / "run" / "table.json").entries} == {8, 16, 24, 32}
    assert [len(record.trials) for record in read_measurements(tmp_path / "run" / "measurements.json")] == [10] * 4
    assert len(events(tmp_path, "measure")) == 40


def test_each_gpu_has_its_own_worker(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_as(1) == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-abc")
    run(tmp_path, [8, 16, 24, 32], gpus=[{"visible_as": visible_as(ordinal)} for ordinal in (0, 1)], trials=4)
    workers = {(pid, visible) for _, _, pid, visible in events(tmp_path)}
    assert sorted(visible for _, visible in workers) == ["5", "GPU-abc"]
    assert len(events(tmp_path, "rig")) == 4
