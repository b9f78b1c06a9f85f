import random

import pytest

from autotune.report.measurements import Final, Finalist, Timing, read_measurements
from autotune.tuning.ranges import shared_winners
from tests.fake_task import FakeTask, events, problem, run

RANGE = "gemm m=8..256 n=256 k=256"

pytestmark = pytest.mark.usefixtures("no_report")


def final(times_us):
    return Final(tuple(Finalist(config, Timing(us, 0), Timing(us, 0)) for config, us in times_us.items()), {}, {})


def test_one_config_serves_all_the_points_that_it_nearly_wins():
    finals = [
        final({"a": 100, "b": 102}),
        final({"b": 50, "c": 51}),
        final({"c": 20, "b": 20.5}),
        final({"d": 9, "b": 10}),
    ]
    assert [each.config for each in shared_winners(finals)] == ["b", "b", "b", "d"]


def test_no_point_gives_up_more_than_three_percent():
    rng = random.Random(0)
    for _ in range(200):
        times = [{each: rng.uniform(100, 110) for each in rng.sample("abcdef", rng.randint(1, 6))} for _ in range(9)]
        for point, winner in zip(times, shared_winners([*map(final, times)]), strict=True):
            assert winner.time.median_us == point[winner.config] <= 1.03 * min(point.values())


def test_a_range_ends_with_fewer_configs_than_its_points_and_resumes_with_no_gpu_work(tmp_path):
    task = {"likeness": 0.7}
    shared = run(tmp_path, [RANGE], task=task, trials=24, sampler="random")
    before = events(tmp_path)
    assert run(tmp_path, [RANGE], task=task, trials=24, sampler="random").records == shared.records
    assert events(tmp_path) == before
    winners = {record.problem: record.winner.config for record in shared.records}
    assert winners == {entry.problem: entry.config for entry in shared.directory.table().entries}
    assert winners == {
        each.problem: each.winner.config for each in read_measurements(tmp_path / "run/measurements.json")
    }

    apart = run(tmp_path, [RANGE, *winners], task=task, trials=24, sampler="random").records
    assert len(set(winners.values())) < len({record.winner.config for record in apart})
    for record, alone in zip(shared.records, apart, strict=True):
        assert record.winner.time.median_us <= 1.03 * alone.winner.time.median_us
        assert record.winner.config in [trial.config for trial in record.trials if trial.outcome == "ok"]


def test_a_winner_that_is_wrong_at_another_point_is_not_shared_with_it(tmp_path):
    task = {"size": 6, "likeness": 1}
    fake = FakeTask(problem(), **task)
    best = min(fake.candidates(), key=fake.true_us)
    by_m = {16: {"faults": {fake.candidates().index(best): "wrong"}}}
    first, second, third = run(tmp_path, ["gemm m=8..32 n=256 k=256"], task=task, by_m=by_m).records
    assert first.winner and third.winner and second.winner.config != best and not second.error
    assert [trial.config for trial in second.trials if trial.outcome == "wrong"] == [best]
