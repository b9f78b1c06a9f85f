"""One problem's Optuna study, which is all that a later run needs to resume."""

import hashlib
from contextlib import suppress
from typing import Any

import msgspec
import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from autotune.config import Config
from autotune.report.measurements import Final, Trial
from autotune.tuning.sampler import FAILED, ConfigSampler
from autotune.tuning.schedule import Assignment
from autotune.workloads import problem_text

STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}  # any other outcome is FAIL


class Verdict(msgspec.Struct, frozen=True):
    """The final comparison, which stands for as long as the same configs lead the trials."""

    leaders: tuple[Config, ...]
    final: Final


def study_name(assignment: Assignment) -> str:
    """Trials from another GPU, toolchain or set of axes, or from a replay, belong to another study."""
    record = assignment.record
    axes = {axis: list(values) for axis, values in assignment.task.axes().items()}
    identity = msgspec.json.encode([record.problem, record.device, record.toolchain, assignment.recording, axes])
    return f"{problem_text(record.problem)[:200]} #{hashlib.sha256(identity).hexdigest()[:16]}"


class ProblemStudy:
    """Open it only under the study's lock: whatever is then running was left by a job that ended."""

    def __init__(self, storage: BaseStorage, name: str, sampler: ConfigSampler) -> None:
        self.sampler = sampler
        self.trials: dict[Config, Trial] = {}  # in the order in which they ended
        self._running: dict[Config, optuna.Trial] = {}
        self._study = optuna.create_study(
            storage=storage, study_name=name, sampler=sampler, direction="minimize", load_if_exists=True
        )
        for stored in self._study.get_trials(deepcopy=False):
            result = stored.user_attrs.get("result")
            trial = msgspec.convert(result, Trial) if result else None
            if stored.state == TrialState.RUNNING:  # without a result its config is untried, and so is retried
                self._finish(stored.number, trial)
            if trial:
                self._remember(trial)
        verdict = self._study.user_attrs.get("verdict")
        self.verdict = msgspec.convert(verdict, Verdict) if verdict else None

    def _remember(self, trial: Trial) -> None:
        self.trials[trial.config] = trial
        self.sampler.times_us[trial.config] = trial.time_us or FAILED

    def _finish(self, number: int, trial: Trial | None) -> None:
        state = STATES.get(trial.outcome, TrialState.FAIL) if trial else TrialState.FAIL
        time_us = trial.time_us if trial and state == TrialState.COMPLETE else None
        self._study.tell(number, time_us, state, skip_if_finished=True)

    def ask(self) -> Config | None:
        """The next config to measure, or None if there is none until more trials have ended."""
        if not self.sampler.has_next():
            return None
        running = self._study.ask(self.sampler.axes.distributions)
        self._running[self.sampler.chosen] = running
        return self.sampler.chosen

    def tell(self, trial: Trial) -> None:
        """End a trial, or overrule one that passed and then failed as a finalist."""
        self._remember(trial)
        result: dict[str, Any] = msgspec.to_builtins(trial)
        if running := self._running.pop(trial.config, None):
            # A job in another directory, on the same database, may have taken it for an orphan.
            with suppress(UpdateFinishedTrialError):
                if trial.outcome == "pruned" and trial.time_us:
                    running.report(trial.time_us, step=0)
                running.set_user_attr("result", result)
                self._finish(running.number, trial)
            return
        axes = self.sampler.axes
        self._study.add_trial(
            optuna.create_trial(
                state=TrialState.FAIL,
                params=axes.params(trial.config),
                distributions=axes.distributions,
                user_attrs={"result": result},
            )
        )

    def abandon(self) -> None:
        """Give up the running trials. A later run may ask for their configs again."""
        while self._running:
            self._finish(self._running.popitem()[1].number, None)

    def conclude(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self._study.set_user_attr("verdict", msgspec.to_builtins(verdict))

    def ranking(self) -> dict[Config, float]:
        """The times of the configs that were timed in full and are still legal, the fastest first."""
        passed = {config: trial.time_us or FAILED for config, trial in self.trials.items() if trial.outcome == "ok"}
        return {
            each: passed[each] for each in sorted(passed, key=passed.__getitem__) if self.sampler.task.is_legal(each)
        }
