"""Runs many problems at once, in a few lanes for each GPU, and keeps what they find."""

import logging
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import filelock
import optuna
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from autotune.arithmetic import ceil_div
from autotune.device import Device
from autotune.errors import AutotuneError
from autotune.problems import Problem
from autotune.tuning.directory import RunDirectory
from autotune.tuning.history import StoredHistory, study_name
from autotune.tuning.journal import open_storage
from autotune.tuning.ranges import shared_winners
from autotune.tuning.sampler import Axes
from autotune.tuning.schedule import Assignment, Schedule
from autotune.tuning.search import winner_of
from autotune.tuning.settings import Settings
from autotune.tuning.station import Station, StationLostError, Step, Winners
from autotune.tuning.warm_start import Known, WarmStart
from autotune.tuning.worker_main import describe

WIND_DOWN_S = 2.0  # kept back from `seconds` for the last finals
SHARING_SHARE = 0.2  # of `seconds`, kept back if every problem is a point of a range
LANES_UNDER_A_DEADLINE = 4  # each has a final to run after it
SWITCH_INTERVAL_S = 0.00005  # the GPU idles while a lane waits for the GIL
SIGNAL_CHECK_S = 0.1  # Ctrl-C may be delivered to any thread, which does not wake the main one
UNFINISHED = "the job ended before it was tuned"

Progress = Callable[[int, int], None]  # trials done, of how many


@dataclass(frozen=True)
class Crew:
    """Stations with identical GPUs, and the problems that they share."""

    stations: Sequence[Station]
    assignments: Sequence[Assignment]


class Runner:
    def __init__(self, directory: RunDirectory, settings: Settings, progress: Progress) -> None:
        self._directory, self._settings, self._progress = directory, settings, progress
        self._trials = sys.maxsize if settings.sampler == "exhaustive" else settings.trials
        seconds = settings.seconds or math.inf
        self._deadline = time.monotonic() + seconds - min(WIND_DOWN_S, seconds / 4)
        self._winners: dict[Device, Winners] = {}
        # A replay would be handed its answer.
        warm = settings.warm_start and settings.sampler == "guided" and not settings.replay
        self._warm_start = WarmStart(directory.table()) if warm else None
        self._counts: dict[int, tuple[int, int]] = {}  # by assignment, as Progress takes them
        self._done = self._total = 0
        self._counting = threading.Lock()
        self._lost: set[Station] = set()
        self._stopped = threading.Event()

    def run(self, crews: Sequence[Crew], ranges: Collection[Collection[Problem]] = ()) -> None:
        """Fills in each assignment's record, and closes the stations. `ranges` are the points of each range."""
        stations = [station for crew in crews for station in crew.stations]
        self._counts = {id(each): (0, self._settings.trials) for crew in crews for each in crew.assignments}
        self._total = len(self._counts) * self._settings.trials
        sharing_s = SHARING_SHARE * (self._settings.seconds or 0) * sum(map(len, ranges)) / max(len(self._counts), 1)
        with ExitStack() as stack:
            stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(logging.WARNING)
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(SWITCH_INTERVAL_S)
            stack.enter_context(threadpool_limits(1))  # idle BLAS threads spin on the compilers' cores
            self._storage = stack.enter_context(open_storage(self._directory.path, self._settings.storage))
            self._directory.expect(replace(each.record, error=UNFINISHED) for c in crews for each in c.assignments)
            stack.callback(self._directory.flush)
            self._lanes = stack.enter_context(ThreadPoolExecutor(sum(station.lanes for station in stations)))
            # On the way out, last first: these wake every lane, which the pool then waits for.
            for station in stations:
                stack.callback(station.close)
            stack.callback(self._stopped.set)
            self._work({Schedule(c.assignments, self._trials, self._deadline - sharing_s): c for c in crews})
            self._share(crews, ranges)

    def _work(self, schedules: dict[Schedule, Crew]) -> None:
        """A lost station's problems may come back after the other lanes have ended, so a loss starts another round."""
        while True:
            lost_before = len(self._lost)
            running = {
                self._lanes.submit(self._lane, schedule, station)
                for schedule, crew in schedules.items()
                for lane in range(self._lanes_for(crew))
                for station in crew.stations
                if lane < station.lanes
            }
            while running:
                ended, running = wait(running, SIGNAL_CHECK_S, FIRST_COMPLETED)
                for lane in ended:
                    lane.result()
            if len(self._lost) == lost_before:
                break
        for crew in schedules.values():
            for each in crew.assignments if self._lost.issuperset(crew.stations) else ():
                if not (each.record.winner or each.record.error):
                    each.record = replace(each.record, error="every worker that could tune it was lost")

    def _lanes_for(self, crew: Crew) -> int:
        """Waves of equal size, since a last problem on its own would leave most compilers idle."""
        most = LANES_UNDER_A_DEADLINE if self._settings.seconds else max(station.lanes for station in crew.stations)
        problems = max(ceil_div(len(crew.assignments), len(crew.stations)), 1)
        return ceil_div(problems, ceil_div(problems, most))

    def _share(self, crews: Sequence[Crew], ranges: Collection[Collection[Problem]]) -> None:
        groups, schedules = [], {}
        for crew in crews:
            tuned = {each.record.problem: each for each in crew.assignments if each.record.winner}
            for problems in ranges:
                points = [tuned[problem] for problem in problems if problem in tuned]
                offered = tuple(dict.fromkeys(each.record.winner.config for each in points if each.record.winner))
                if len(offered) > 1:
                    groups.append(points)
                    for each in points:
                        each.offered = offered
            schedules[Schedule([each for each in tuned.values() if each.offered], sys.maxsize, math.inf)] = crew
        self._work(schedules)
        for points in groups:
            finals = [each.record.final for each in points if each.record.final]
            for each, winner in zip(points, shared_winners(finals), strict=True):
                each.record = replace(each.record, winner=winner)
                self._directory.store(each.record)

    def _lane(self, schedule: Schedule, station: Station) -> None:
        while not (self._stopped.is_set() or station in self._lost) and (assignment := schedule.take()):
            try:
                self._step(assignment, station, min(schedule.deadline, self._deadline))
            except OSError:  # such as a full disk, which would fail every problem
                raise
            except StationLostError as error:
                if station not in self._lost:
                    self._lost.add(station)
                    warnings.warn(str(error), stacklevel=1)
                schedule.put_back(assignment)
                return
            except Exception as error:
                if self._stopped.is_set():
                    if not assignment.record.winner:
                        self._directory.store(replace(assignment.record, error=UNFINISHED), may_write=False)
                    return
                if not isinstance(error, AutotuneError):
                    logging.getLogger(__name__).exception("an unexpected error stopped one problem")
                assignment.record = replace(assignment.record, error=describe(error))
            record = assignment.record
            self._directory.store(replace(record, wall_seconds=schedule.step_seconds(assignment)))
            self._count(assignment, len(record.trials), finished=not schedule.give_back(assignment))

    def _step(self, assignment: Assignment, station: Station, deadline: float) -> None:
        task, record, offered = assignment.task, assignment.record, assignment.offered
        if offered and time.monotonic() > deadline:
            return
        winners = self._winners.setdefault(record.device, {})
        name = study_name(assignment)
        with self._claim(name):
            history = StoredHistory(self._storage, name, Axes(task))
            # A warm start runs the cost model, which would be most of the work of resuming a finished problem.
            finished = history.verdict and len(history.trials) >= assignment.step_trials
            warm_start = None if offered or finished else self._warm_start
            known = warm_start.known(task.problem, record.device) if warm_start else Known()
            seconds = math.inf if offered else deadline - time.monotonic()  # each point must try its own winner
            step = Step(task, self._settings, assignment.step_trials, seconds, known, offered)

            def on_trial() -> None:
                self._count(assignment, max(len(history.trials), len(record.trials)), finished=False)

            try:
                final = station.run(step, history, winners, on_trial)
            finally:
                trials = {trial.config: trial for trial in record.trials} | history.trials
                assignment.record = replace(record, trials=tuple(trials.values()))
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
        total = trials if finished else max(trials, self._settings.trials)
        with self._counting:
            trials_before, total_before = self._counts[id(assignment)]
            self._counts[id(assignment)] = trials, total
            self._done += trials - trials_before
            self._total += total - total_before
            self._progress(self._done, self._total)
