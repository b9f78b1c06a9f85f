import math
import time

import optuna
import pytest
from msgspec.structs import replace

from autotune.builder.toolchain import Toolchain
from autotune.config import Config
from autotune.errors import InputError
from autotune.report.measurements import Final, Finalist, Timing, read_measurements
from autotune.runtime import lookup
from autotune.runtime.table import Table
from autotune.tuning.job import tune
from autotune.tuning.journal import open_storage
from autotune.tuning.schedule import Schedule
from autotune.tuning.search import finalists_of, winner_of
from autotune.tuning.warm_start import Known, WarmStart
from autotune.workloads import Row
from tests.fake_task import DEVICE, FakeGpu, FakeTask, events, problem, run

pytestmark = pytest.mark.usefixtures("no_report")


def test_a_job_writes_its_results_resumes_extends_and_keeps_what_is_there(tmp_path):
    shown = []
    first = run(tmp_path, [8, 16], trials=12, sampler="random", progress=lambda *counts: shown.append(counts))
    assert max(shown) == (24, 24)
    table = first.directory.table()
    for record in first.records:
        (entry,) = [entry for entry in table.entries if entry.problem == record.problem]
        assert entry.config == record.winner.config and not entry.replayed
        assert entry.time_us == min(trial.time_us for trial in record.trials)
        assert (entry.library, entry.library_us) == ("fast", 2 * record.floor_us)
        best_us = math.inf
        for trial in record.trials:
            assert trial.outcome == ("pruned" if trial.time_us > 1.2 * best_us else "ok")
            best_us = min(best_us, trial.time_us)
    with open_storage(tmp_path / "run") as storage:
        study = optuna.load_study(study_name=optuna.get_all_study_names(storage)[0], storage=storage)
        assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
        assert all(trial.value for trial in study.trials)

    before, stored = events(tmp_path), first.directory.measurements_path.read_bytes()
    assert run(tmp_path, [8, 16], trials=12).records == first.records
    assert events(tmp_path) == before and first.directory.measurements_path.read_bytes() == stored

    longer, _ = run(tmp_path, [8, 24], trials=30).records
    assert len(longer.trials) == 30 and longer.trials[:12] == first.records[0].trials
    assert longer.winner.time.median_us < first.records[0].winner.time.median_us
    assert first.records[0].winner.config in [finalist.config for finalist in longer.final.finalists]
    assert {entry.problem.m for entry in first.directory.table().entries} == {8, 16, 24}
    assert len(read_measurements(first.directory.measurements_path)) == 3


def test_only_a_problem_with_work_left_gets_a_warm_start(tmp_path, monkeypatch):
    run(tmp_path, [8], trials=3)
    asked = []
    monkeypatch.setattr(WarmStart, "known", lambda self, problem, device: asked.append(problem.m) or Known())
    run(tmp_path, [8, 16], trials=3, warm_start=True)
    run(tmp_path, [8], trials=4, warm_start=True)
    assert asked == [16, 8]


def test_trials_of_another_gpu_or_toolchain_are_not_mixed_in(tmp_path):
    for gpu in ({}, {"device": replace(DEVICE, reserved_sms=8)}, {"toolchain": Toolchain("fake", "fake", "edited")}):
        result = run(tmp_path, [8], gpus=[gpu], trials=3)
    assert len(events(tmp_path, "measure")) == 9
    assert len(result.directory.table().entries) == 2


def test_a_database_holds_the_studies_instead(tmp_path):
    url = f"sqlite:///{tmp_path}/studies.db"
    first, second = (run(tmp_path, [8, 16], trials=2, storage=url).records for _ in range(2))
    assert first == second and all(record.winner for record in first) and len(events(tmp_path, "measure")) == 4
    assert len(optuna.get_all_study_names(url)) == 2 and not (tmp_path / "run" / "study.journal").exists()


def test_a_database_shows_each_trial_to_optuna_and_serves_another_directory(tmp_path):
    url, task = f"sqlite:///{tmp_path}/studies.db", {"size": 9, "faults": {2: "wrong"}, "log": tmp_path / "gpu.log"}
    (first,) = run(tmp_path / "a", [8], task=task, storage=url).records
    study = optuna.load_study(study_name=None, storage=url)
    assert [trial.value for trial in study.trials] == [trial.time_us for trial in first.trials]
    assert study.best_params["tile"] == "x".join(map(str, first.winner.config.tile))
    assert run(tmp_path / "b", [8], task=task, storage=url).records == [first]
    assert len(events(tmp_path, "measure")) == 9
    with pytest.raises(InputError, match="cannot open the storage"):
        run(tmp_path, [8], storage=f"sqlite:///{tmp_path}/absent/studies.db")


def test_records_that_wait_for_a_write_are_written_when_the_job_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.tuning.directory.WRITING_SHARE", 1e-9)
    written = []
    monkeypatch.setattr("autotune.tuning.directory.update_table", lambda path, entries: written.append(len(entries)))
    result = run(tmp_path, range(8, 14), trials=1)
    assert written == [1, 5] and len(read_measurements(result.directory.measurements_path)) == 6


def test_tune_takes_every_kind_of_source(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.tuning.job.local_gpus", lambda reserve_sms: [FakeGpu()])
    (tmp_path / "shapes.csv").write_text("m,n,k,count\n8,256,256,5\n")
    sources = [problem(8), Row(problem(16), "range", 9, 40), "gemm m=0 n=8 k=8", tmp_path / "shapes.csv"]
    with pytest.warns(UserWarning, match="zero size"):
        table = tune(iter(sources), tmp_path, trials=1)
    counts = {record.problem.m: record.count for record in read_measurements(tmp_path / "measurements.json")}
    assert counts == {8: 6, 16: 3, 32: 3, 40: 3}
    assert tune("gemm m=8 n=256 k=256", str(tmp_path), trials=1) == tune(problem(8), tmp_path, trials=1) == table


@pytest.mark.parametrize(
    "bad", [{"trials": 0}, {"seed": -1}, {"seconds": 0}, {"seconds": math.nan}, {"sampler": "x"}, {"reserve_sms": -1}]
)
def test_bad_options_are_named(tmp_path, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        tune(problem(), tmp_path, **bad)


def test_bad_problems_and_a_damaged_table_are_refused_before_any_work(tmp_path):
    for problems in ([], [3], None):
        with pytest.raises(InputError):
            tune(problems, tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "table.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        run(tmp_path, [8])
    assert not events(tmp_path) and (tmp_path / "run" / "table.json").read_text() == "{"


def test_finalists_are_the_best_two_and_then_other_tiles_that_come_close():
    first = FakeTask(problem()).candidates()[0]
    same = [replace(first, stages=stages) for stages in range(2, 8)]
    swapped, wide, far = replace(first, swap=True), replace(first, tile=(64, 32, 64)), replace(first, tile=(64, 48, 64))
    ranking = dict.fromkeys(same, 100) | {swapped: 103, wide: 105, replace(wide, stages=2): 105.5, far: 107}
    assert finalists_of(ranking) == (*same[:2], swapped, wide, same[2])
    assert finalists_of({}) == ()


def test_after_a_kernel_change_a_short_search_keeps_the_old_winner(tmp_path):
    old = run(tmp_path, [64], trials=40)
    winner, edited = old.records[0].winner, [{"toolchain": Toolchain("fake", "fake", "edited")}]
    same, near = run(tmp_path, [64, 80], gpus=edited, trials=8, warm_start=True).records
    assert same.trials[0].config == near.trials[0].config == winner.config and same.winner == winner
    shipped = Config(tile=(256, 16, 128), stages=3, schedule="cooperative", epilogue_tile=(128, 16))  # legal on sm90
    lookup.load(Table(entries=(replace(old.directory.table().entries[0], problem=problem(64), config=shipped),)))
    try:
        for warm_start in (True, False):
            (record,) = run(
                tmp_path / str(warm_start), [64], task={"log": None}, trials=8, warm_start=warm_start
            ).records
            assert (record.trials[0].config == shipped) == warm_start
            assert (shipped in [each.config for each in record.final.finalists]) == warm_start
    finally:
        lookup.unload()


def test_near_ties_go_to_the_time_without_dependent_launch_and_then_to_the_order():
    a, b, c, d = sorted(FakeTask(problem(), size=4).candidates())
    times = {d: (100, 110), c: (100.5, 105), b: (100.9, 105), a: (101.5, 102)}
    finalists = tuple(Finalist(config, Timing(us, 0), Timing(alone_us, 0)) for config, (us, alone_us) in times.items())
    assert winner_of(Final(finalists, {}, {})).config == b


def test_under_a_time_limit_all_get_an_entry_and_then_the_largest_gain_goes_first():
    gpu = FakeGpu()
    assignments = [gpu.assign(Row(problem(m), count=count)) for m, count in ((8, 1), (16, 1000), (24, 20))]
    schedule, steps = Schedule(assignments, 48, time.monotonic() + 1000), []
    while assignment := schedule.take():
        record = assignment.record
        steps.append((record.problem.m, assignment.step_trials))
        winner = Finalist(None, Timing(2 * record.floor_us, 0), None)
        assignment.record = replace(record, trials=(None,) * assignment.step_trials, winner=winner)
        schedule.give_back(assignment)
    assert steps == [(16, 4), (24, 4), (8, 4), (16, 16), (16, 48), (24, 16), (24, 48), (8, 16), (8, 48)]


def test_a_time_limit_ends_the_job_and_what_it_missed_is_reported(tmp_path):
    late = run(tmp_path, [8, 16], trials=10**6, seconds=1e-3)
    assert [record.error for record in late.records] == ["the time ran out", ""]
    assert len(late.records[1].trials) == 1
    ample = run(tmp_path, [8, 16], trials=20, seconds=1000)
    assert all(record.winner and len(record.trials) == 20 for record in ample.records)
