"""Runs many problems at once: a few lanes for each GPU, over one pool of compilers."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import filelock
import optuna
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from autotune.config import Config
from autotune.device import Device
from autotune.errors import AutotuneError, InputError
from autotune.problems import Problem
from autotune.tuning.directory import RunDirectory
from autotune.tuning.guided import GuidedSampler
from autotune.tuning.journal import open_storage
from autotune.tuning.sampler import ConfigSampler, ExhaustiveSampler, RandomSampler, TpeSampler
from autotune.tuning.schedule import Assignment, Schedule
from autotune.tuning.search import Search, winner_of
from autotune.tuning.study import ProblemStudy, study_name
from autotune.tuning.warm_start import Known, WarmStart
from autotune.tuning.worker import RemoteRig, Timeouts, Worker
from autotune.tuning.worker_main import describe

PLAIN_SAMPLERS: dict[str, Callable[..., ConfigSampler]] = {
    "tpe": TpeSampler,
    "random": RandomSampler,
    "exhaustive": ExhaustiveSampler,
}
SAMPLERS = ("guided", *PLAIN_SAMPLERS)
COMPILER_NICENESS = 5  # the worker and the samplers go first
WIND_DOWN_S = 2.0  # kept back from `seconds` for the last finals

Progress = Callable[[int, int], None]  # trials done, of how many


@dataclass(frozen=True)
class Settings:
    trials: int = 48
    seconds: float | None = None
    seed: int = 0
    sampler: str = "guided"
    replay: bool = False
    reserve_sms: int = 0
    storage: str | None = None
    warm_start: bool = True
    timeouts: Timeouts = field(default_factory=Timeouts)

    def __post_init__(self) -> None:
        for name, least in (("trials", 1), ("seed", 0), ("reserve_sms", 0)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value < 2**32:
                raise InputError(f"{name} must be a whole number from {least} to {2**32 - 1}, not {value!r}")
        if self.seconds is not None and not (isinstance(self.seconds, int | float) and self.seconds > 0):
            raise InputError(f"seconds must be a number above 0, not {self.seconds!r}")
        if self.sampler not in SAMPLERS:
            raise InputError(f"sampler must be one of {', '.join(SAMPLERS)}, not {self.sampler!r}")


@dataclass(frozen=True)
class Crew:
    """Workers on identical GPUs, and the problems that they share."""

    workers: Sequence[Worker]
    assignments: Sequence[Assignment]


class Runner:
    def __init__(self, directory: RunDirectory, settings: Settings, progress: Progress) -> None:
        self._directory, self._settings, self._progress = directory, settings, progress
        self._trials = sys.maxsize if settings.sampler == "exhaustive" else settings.trials
        seconds = settings.seconds or math.inf
        self._deadline = time.monotonic() + seconds - min(WIND_DOWN_S, seconds / 4)
        self._winners: dict[Device, dict[Problem, Config]] = {}
        # A replay would be handed its answer.
        warm = settings.warm_start and settings.sampler == "guided" and not settings.replay
        self._warm_start = WarmStart(directory.table()) if warm else None
        self._counts: dict[int, tuple[int, int]] = {}  # by assignment, as Progress takes them
        self._stopped = threading.Event()

    def run(self, crews: Sequence[Crew]) -> None:
        """Fills in each assignment's record."""
        workers = [worker for crew in crews for worker in crew.workers]
        self._counts = {id(each): (0, self._settings.trials) for crew in crews for each in crew.assignments}
        with ExitStack() as stack:
            stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(logging.WARNING)
            stack.enter_context(threadpool_limits(1))  # idle BLAS threads spin on the compilers' cores
            self._storage = stack.enter_context(open_storage(self._directory.path, self._settings.storage))
            lanes = stack.enter_context(ThreadPoolExecutor(sum(worker.lanes for worker in workers)))
            cores = len(os.sched_getaffinity(0))
            self._compilers = ThreadPoolExecutor(cores, initializer=_yield_to_others)
            # On the way out, last first: these wake every lane, which `lanes` then waits for.
            stack.callback(self._compilers.shutdown, cancel_futures=True)
            for worker in workers:
                stack.callback(worker.close)
            stack.callback(self._stopped.set)
            running = []
            for crew in crews:
                schedule = Schedule(crew.assignments, self._trials, self._deadline)
                for lane in range(max(worker.lanes for worker in crew.workers)):
                    running += [lanes.submit(self._lane, schedule, each) for each in crew.workers if lane < each.lanes]
            for ended in as_completed(running):
                ended.result()

    def _lane(self, schedule: Schedule, worker: Worker) -> None:
        while not self._stopped.is_set() and (assignment := schedule.take()):
            try:
                self._step(assignment, worker)
            except OSError:  # such as a full disk, which would fail every problem
                raise
            except Exception as error:
                if self._stopped.is_set():
                    return
                if not isinstance(error, AutotuneError):
                    logging.getLogger(__name__).exception("an unexpected error stopped one problem")
                assignment.record = replace(assignment.record, error=describe(error))
            record = assignment.record
            self._directory.store(replace(record, wall_seconds=schedule.step_seconds(assignment)))
            self._count(assignment, len(record.trials), finished=not schedule.give_back(assignment))

    def _step(self, assignment: Assignment, worker: Worker) -> None:
        task, settings = assignment.task, self._settings
        winners = self._winners.setdefault(assignment.record.device, {})
        known = self._warm_start.known(task.problem, assignment.record.device) if self._warm_start else Known()
        sampler = (
            GuidedSampler(task, settings.seed, assignment.step_trials, winners, known.holders + known.neighbours)
            if settings.sampler == "guided"
            else PLAIN_SAMPLERS[settings.sampler](task, settings.seed)
        )

        def on_trial(best: Config | None) -> None:
            if best:
                winners[task.problem] = best
            self._count(assignment, len(study.trials), finished=False)

        name = study_name(assignment)
        rig = RemoteRig(worker, task, settings.timeouts)
        with self._claim(name), rig:
            study = ProblemStudy(self._storage, name, sampler)
            search = Search(task, study, worker, rig, self._compilers, on_trial, known.holders)
            try:
                search.run_trials(assignment.step_trials, self._deadline)
                final = search.run_final()
            finally:
                assignment.record = replace(assignment.record, trials=tuple(study.trials.values()))
        winner = winner_of(final)
        winners[task.problem] = winner.config
        assignment.record = replace(assignment.record, final=final, winner=winner, error="")

    @contextmanager
    def _claim(self, study: str) -> Iterator[None]:
        """Waits for another job that is tuning the same problem, whose trials then count for this one."""
        lock = self._directory.lock(study.rpartition("#")[2])
        while not lock.is_locked:
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
            if not lock.is_locked and self._stopped.is_set():
                raise CancelledError
            if not lock.is_locked and time.monotonic() > self._deadline:
                raise AutotuneError("the time ran out while another job was tuning it")
        try:
            yield
        finally:
            lock.release()

    def _count(self, assignment: Assignment, trials: int, finished: bool) -> None:
        self._counts[id(assignment)] = trials, trials if finished else max(trials, self._settings.trials)
        done, total = map(sum, zip(*self._counts.values(), strict=True))
        self._progress(done, total)


def _yield_to_others() -> None:
    with suppress(OSError):
        os.nice(COMPILER_NICENESS)  # on Linux, of this thread alone
