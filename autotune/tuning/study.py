"""The Optuna study that drives one search. It lives in memory, beside the GPU, and its history is what lasts."""

from functools import cached_property

import optuna

from autotune.kernel_config import AnyConfig
from autotune.report.measurements import Trial
from autotune.tuning.history import STATES, History, optuna_trial
from autotune.tuning.sampler import FAILED, ConfigSampler


class ProblemStudy:
    def __init__(self, history: History, sampler: ConfigSampler) -> None:
        self.history, self.sampler = history, sampler
        self.trials = history.trials
        self._running: dict[AnyConfig, optuna.Trial] = {}
        sampler.times_us.update({config: trial.time_us or FAILED for config, trial in self.trials.items()})

    @cached_property
    def _study(self) -> optuna.Study:
        study = optuna.create_study(sampler=self.sampler, direction="minimize")
        study.add_trials(optuna_trial(trial, self.sampler.axes) for trial in self.trials.values())
        return study

    def ask(self) -> AnyConfig | None:
        """The next config to measure, or None if there is none until more trials have ended."""
        if not self.sampler.has_next():
            return None
        running = self._study.ask(self.sampler.axes.searched)
        self._running[self.sampler.chosen] = running
        return self.sampler.chosen

    def tell(self, trial: Trial) -> None:
        self.history.add(trial)
        self.sampler.times_us[trial.config] = trial.time_us or FAILED
        if running := self._running.pop(trial.config, None):
            if trial.outcome == "pruned" and trial.time_us:
                running.report(trial.time_us, step=0)
            state = STATES.get(trial.outcome, optuna.trial.TrialState.FAIL)
            self._study.tell(running, trial.time_us if trial.outcome == "ok" else None, state)

    def ranking(self) -> dict[AnyConfig, float]:
        """The times of the configs that were timed in full and are still legal, the fastest first."""
        passed = {config: trial.time_us or FAILED for config, trial in self.trials.items() if trial.outcome == "ok"}
        legal = filter(self.sampler.task.is_legal, sorted(passed, key=passed.__getitem__))
        return {config: passed[config] for config in legal}
