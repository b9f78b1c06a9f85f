import pytest
from msgspec.structs import replace

from autotune.errors import GpuError
from autotune.report.measurements import read_measurements, write_measurements
from autotune.tuning.job import tune
from autotune.workloads import read_workloads
from tests.command import status_of
from tests.fake_task import FakeGpu, problem, run


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("autotune.tuning.job.write_report", lambda directory: None)
        task = {"size": 30, "faults": {3: "wrong"}}
        return run(tmp_path_factory.mktemp("real"), [8, 16], task=task, sampler="exhaustive", trials=1).records


@pytest.fixture(autouse=True)
def recordings(recorded, tmp_path, monkeypatch):
    demo = [replace(recorded[0], problem=each) for row in read_workloads(["demo"]) for each in row.problems()]
    write_measurements(tmp_path / "recordings" / "fake.json.gz", recorded)
    write_measurements(tmp_path / "recordings" / "demo.json", demo)
    monkeypatch.setattr("autotune.paths.RECORDINGS", tmp_path / "recordings")
    monkeypatch.setattr("autotune.runtime.driver.device_count", lambda: 0)
    monkeypatch.chdir(tmp_path)


def command(capsys, *arguments):
    status = status_of("tune", *arguments)
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize("sampler", ["guided", "tpe", "random"])
def test_a_replay_repeats_and_holds_only_recorded_figures(recorded, no_report, sampler):
    for out in ("a", "b"):
        table = tune([problem(8), problem(16)], out, replay=True, trials=14, sampler=sampler)
    first, second = (read_measurements(f"{out}/measurements.json") for out in "ab")
    assert [record.trials for record in first] == [record.trials for record in second]
    for record, recording, entry in zip(second, recorded, table.entries, strict=True):
        assert record.replayed and entry.replayed and len(record.trials) == 14
        assert {(t.config, t.time_us) for t in record.trials} < {(t.config, t.time_us) for t in recording.trials}
        assert record.winner in recording.final.finalists and entry.time_us == record.winner.time.median_us


def test_a_replay_leaves_measured_results_alone(tmp_path, no_report):
    measured = run(tmp_path, [8], trials=2).directory
    table, records = measured.table(), measured.measurements_path.read_bytes()
    assert tune(problem(8), "run", replay=True) == table
    assert measured.measurements_path.read_bytes() == records


def test_with_no_gpu_the_demo_is_replayed_into_a_report_and_says_so(tmp_path, capsys):
    status, text = command(capsys, "--trials", "4")
    assert not status and "No GPU was found" in text and "Times replayed" in text and "geometric mean" in text
    assert "baseline absent did not load: [not] installed" in text
    assert "replayed" in (tmp_path / "run" / "report.html").read_text().lower()


def test_with_no_gpu_or_no_recording_nothing_is_made_up(tmp_path, capsys):
    status, text = command(capsys, "gemm m=8 n=256 k=256")
    assert status == 2 and "needs an NVIDIA GPU" in text
    with pytest.raises(GpuError, match=r"no recording of .*m=9"):
        tune([problem(8), problem(9)], replay=True)
    assert not (tmp_path / "run").exists()


def test_a_recording_on_all_sms_is_not_replayed_for_fewer(capsys):
    status, text = command(capsys, "gemm m=8 n=256 k=256", "--replay", "--reserve-sms", "8")
    assert status == 2 and "no recording" in text and "with 8 SMs reserved" in text


def test_the_command_lists_failures_and_exits_1(monkeypatch, capsys, no_report):
    gpu = FakeGpu(options={"size": 3, "faults": {0: "wrong"}}, options_by_m={16: {"faults": {"rig": "memory"}}})
    monkeypatch.setattr("autotune.tuning.job.local_gpus", lambda reserve_sms: [gpu])
    status, text = command(capsys, *(f"gemm m={m} n=256 k=256" for m in (0, 8, 16)))
    assert status == 1 and "replayed" not in text
    for words in (
        "Measured on Fake GPU",
        "wrong trials: 1",
        "3 elements differ",
        "too large",
        "zero size",
        "table.json",
    ):
        assert words in text
