"""Which problem goes next, and with how many trials."""

import heapq
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.kernel_config import AnyConfig
from autotune.report.measurements import Record
from autotune.tuning.protocol import Task

FIRST_STEP_TRIALS = 4
STEP_GROWTH = 4  # each step ends in a final, so few steps are cheaper
LEAST_ROOM = 0.02  # of a problem's time: the floor is only an estimate


@dataclass
class Assignment:
    task: Task
    record: Record  # what is known so far
    digest: str = ""  # of what else the trials depend on: a replay's recording, or the functions of a user's kernel
    offered: tuple[AnyConfig, ...] = ()  # once a range's points are tuned, their winners
    step_trials: int = 0
    wall_seconds: float = 0.0  # of the current step: time shared with other problems is divided among them


class Schedule:
    """Without a deadline, each problem gets all its trials in turn. With one, each first gets a few, which makes its
    entry, and more then go wherever count x (time - floor) is largest for the trials already spent."""

    def __init__(self, assignments: Sequence[Assignment], trials: int, deadline: float) -> None:
        self._trials, self.deadline = trials, deadline
        self._assignments = list(assignments)
        timed = deadline < math.inf
        for assignment in assignments:
            assignment.step_trials = min(FIRST_STEP_TRIALS, trials) if timed else trials
        self._queue = [
            (False, -each.record.count * each.record.floor_us * timed, index) for index, each in enumerate(assignments)
        ]
        heapq.heapify(self._queue)
        self._active: dict[int, int] = {}  # id of an assignment -> its index
        self._begun = False
        self._clock = time.monotonic()
        self._lock = threading.Lock()

    def _charge(self) -> None:
        now = time.monotonic()
        for index in self._active.values():
            self._assignments[index].wall_seconds += (now - self._clock) / len(self._active)
        self._clock = now

    def take(self) -> Assignment | None:
        """Past the deadline, only a job that has not begun gets a problem."""
        with self._lock:
            if not self._queue or (self._begun and time.monotonic() > self.deadline):
                return None
            self._begun = True
            self._charge()
            *_, index = heapq.heappop(self._queue)
            assignment = self._assignments[index]
            assignment.wall_seconds = 0.0
            self._active[id(assignment)] = index
            return assignment

    def step_seconds(self, assignment: Assignment) -> float:
        """The wall seconds of the step so far."""
        with self._lock:
            self._charge()
            return assignment.wall_seconds

    def put_back(self, assignment: Assignment) -> None:
        """A step that was cut short goes first."""
        with self._lock:
            self._charge()
            heapq.heappush(self._queue, (False, -math.inf, self._active.pop(id(assignment))))

    def give_back(self, assignment: Assignment) -> bool:
        """Queues the problem again if it has trials left that may help, and says whether it did."""
        with self._lock:
            self._charge()
            index, record = self._active.pop(id(assignment)), assignment.record
            spent = len(record.trials)
            if not assignment.step_trials <= spent < self._trials:
                return False
            assignment.step_trials = min(STEP_GROWTH * spent, self._trials)
            time_us = record.winner.time.median_us if record.winner else math.inf
            gain_us = record.count * max(time_us - record.floor_us, LEAST_ROOM * time_us)
            heapq.heappush(self._queue, (True, -gain_us / spent, index))
            return True
