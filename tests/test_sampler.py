import statistics
from collections import deque

import optuna
import pytest
from msgspec.structs import replace

from autotune.report.measurements import Trial
from autotune.tuning.guided import PATIENCE, GuidedSampler
from autotune.tuning.history import StoredHistory
from autotune.tuning.sampler import FAILED, Axes, ExhaustiveSampler, RandomSampler, TpeSampler
from autotune.tuning.study import ProblemStudy
from tests.fake_task import FINE, FakeTask, problem

SAMPLERS = {
    "guided": lambda task, seed, trials: GuidedSampler(task, seed, trials, {}),
    "tpe": lambda task, seed, trials: TpeSampler(task, seed),
    "random": lambda task, seed, trials: RandomSampler(task, seed),
    "exhaustive": lambda task, seed, trials: ExhaustiveSampler(task, seed),
}


def through_optuna(name, task, seed, trials):
    storage = optuna.storages.InMemoryStorage()
    study = ProblemStudy(StoredHistory(storage, "study", Axes(task)), SAMPLERS[name](task, seed, trials))
    asked, running = [], deque()
    while True:
        while len(running) < 4 and len(asked) < trials and (config := study.ask()):
            asked.append(config)
            running.append(config)
        if not running:
            return asked, optuna.load_study(study_name="study", storage=storage)
        config = running.popleft()
        study.tell(Trial(config=config, time_us=task.true_us(config)))


def search(sampler, trials, time_us=None):
    """The job's order of asking and measuring, without a study's cost."""
    running = deque()
    for done in range(trials):
        while len(running) < min(sampler.ahead, trials - done):
            sampler.before_trial(None, None)
            running.append(sampler.chosen)
        config = running.popleft()
        sampler.times_us[config] = (time_us or sampler.task.true_us)(config)
    return sampler.times_us


@pytest.mark.parametrize("name", SAMPLERS)
def test_proposals_are_legal_distinct_and_repeatable(name):
    task = FakeTask(problem())
    asked, study = through_optuna(name, task, 1, 18)
    assert len(set(asked)) == 18 and all(map(task.is_legal, asked))
    assert asked == through_optuna(name, task, 1, 18)[0]
    assert (asked == through_optuna(name, task, 2, 18)[0]) == (name == "exhaustive")
    for config, trial in zip(asked, study.trials, strict=True):
        assert trial.params.keys() == task.axes().keys()
        assert trial.params["tile"] == "x".join(map(str, config.tile))
        assert trial.distributions == study.trials[0].distributions


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("size", [0, 1, 13])
def test_a_small_space_is_covered_once(name, size):
    task = FakeTask(problem(), size=size)
    assert sorted(through_optuna(name, task, 0, 48)[0]) == sorted(task.candidates())


def test_guided_beats_random_and_the_model_and_nears_the_optimum():
    regrets = {"guided": [], "random": [], "exhaustive": []}
    for m in range(8, 72, 8):
        task = FakeTask(problem(m))
        best = min(task.candidates(), key=task.true_us)
        for _ in range(4):
            best = min([best, *task.variations(best)], key=task.true_us)
        for name, found in regrets.items():
            found.append(min(search(SAMPLERS[name](task, 0, 48), 48).values()) / task.true_us(best))
    means = {name: statistics.geometric_mean(found) for name, found in regrets.items()}
    assert means["guided"] < 1.03
    assert means["guided"] * 1.04 < min(means["random"], means["exhaustive"])


def test_guided_starts_diverse_and_ends_on_variations():
    task = FakeTask(problem())
    asked, candidates = list(search(GuidedSampler(task, 0, 48, {}), 48)), set(task.candidates())
    assert task.estimate_us(asked[0]) < 1.02 * min(map(task.estimate_us, candidates))
    assert len({config.tile for config in asked[:8]}) >= 5
    assert candidates.issuperset(asked[:28])
    assert sum(config not in candidates for config in asked[28:]) >= 8


def test_guided_gives_up_on_fine_axes_that_change_nothing():
    task = FakeTask(problem())
    plain = {axis: values[0] for axis, values in FINE.items()}
    asked = search(GuidedSampler(task, 0, 48, {}), 48, lambda config: task.true_us(replace(config, **plain)))
    varied = set(asked) - set(task.candidates())
    assert 0 < len(varied) <= PATIENCE * len(FINE)


def test_guided_borrows_legal_winners_from_the_nearest_problems():
    task = FakeTask(problem(64))
    slow = sorted(task.candidates(), key=task.estimate_us)[-3:]
    near, illegal = replace(slow[0], swizzle=4), replace(slow[1], tile=(256, 16, 64), stages=5)
    off_the_axes, far = replace(slow[1], swizzle=64), replace(slow[2], swizzle=2)
    winners = {problem(8192): far, problem(65): illegal, problem(70): off_the_axes, problem(128): near}
    asked = list(search(GuidedSampler(task, 0, 48, winners), 8))
    assert asked[1] == near
    assert not {illegal, off_the_axes, far} & set(asked)


def test_guided_turns_away_from_what_fails():
    task = FakeTask(problem())
    times = search(
        GuidedSampler(task, 0, 80, {}), 40, lambda c: FAILED if c.schedule == "pingpong" else task.true_us(c)
    )
    assert sum(time_us == FAILED for time_us in list(times.values())[16:]) <= 6
    assert len(search(GuidedSampler(task, 0, 20, {}), 20, lambda config: FAILED)) == 20
