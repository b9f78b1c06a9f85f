"""A search's finished trials and its final, which are all that a later run needs to resume."""

import hashlib
from dataclasses import dataclass, field

import msgspec
import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from autotune.kernel_config import AnyConfig
from autotune.report.measurements import Final, Trial
from autotune.tuning.sampler import Axes
from autotune.tuning.schedule import Assignment
from autotune.workloads import problem_text

STATES = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}  # any other outcome is FAIL


class Verdict(msgspec.Struct, frozen=True):
    """The final comparison, which stands for as long as the same configs lead the trials."""

    leaders: tuple[AnyConfig, ...]
    final: Final


def study_name(assignment: Assignment) -> str:
    """Trials from another GPU, toolchain or set of axes, or from a replay, belong to another study."""
    record = assignment.record
    axes = {axis: list(values) for axis, values in assignment.task.axes().items()}
    identity = msgspec.json.encode([record.problem, record.device, record.toolchain, assignment.digest, axes])
    purpose = " (sharing)" if assignment.offered else ""
    return f"{problem_text(record.problem)[:200]}{purpose} #{hashlib.sha256(identity).hexdigest()[:16]}"


def optuna_trial(trial: Trial, axes: Axes) -> FrozenTrial:
    state = STATES.get(trial.outcome, TrialState.FAIL)
    frozen = optuna.create_trial(state=state, value=trial.time_us, user_attrs={"result": msgspec.to_builtins(trial)})
    # Given these, create_trial would compare every choice of every axis with itself. The study validates them.
    frozen.params, frozen.distributions = axes.params(trial.config), axes.distributions
    return frozen


@dataclass
class History:
    trials: dict[AnyConfig, Trial] = field(default_factory=dict)  # in the order in which they ended
    verdict: Verdict | None = None

    def add(self, trial: Trial) -> None:
        """A trial that passed, and then failed as a finalist, is overruled by a second."""
        self.trials[trial.config] = trial

    def conclude(self, verdict: Verdict) -> None:
        self.verdict = verdict

    def copy(self) -> "History":
        return History(dict(self.trials), self.verdict)

    def catch_up(self, later: "History") -> None:
        for config, trial in later.trials.items():
            if trial != self.trials.get(config):
                self.add(trial)
        if later.verdict and later.verdict != self.verdict:
            self.conclude(later.verdict)


class StoredHistory(History):
    """Kept as an Optuna study. A trial is one write, made when it ends, so a job that dies leaves none running."""

    def __init__(self, storage: BaseStorage, name: str, axes: Axes) -> None:
        self._axes = axes
        self._study = optuna.create_study(storage=storage, study_name=name, direction="minimize", load_if_exists=True)
        results = [stored.user_attrs.get("result") for stored in self._study.get_trials(deepcopy=False)]
        trials = msgspec.convert([result for result in results if result], list[Trial])
        verdict = msgspec.convert(self._study.user_attrs.get("verdict"), Verdict | None)
        super().__init__({trial.config: trial for trial in trials}, verdict)

    def add(self, trial: Trial) -> None:
        self._study.add_trial(optuna_trial(trial, self._axes))
        super().add(trial)

    def conclude(self, verdict: Verdict) -> None:
        self._study.set_user_attr("verdict", msgspec.to_builtins(verdict))
        super().conclude(verdict)
