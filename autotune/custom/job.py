"""Kernel.tune: everything that can be checked without a GPU, and then the usual job."""

import math
import pickle
import warnings
from collections.abc import Iterable
from functools import partial

import cloudpickle

from autotune.custom.kernel import Kernel
from autotune.custom.task import assign
from autotune.errors import InputError
from autotune.files import PathLike
from autotune.problems import KernelProblem
from autotune.runtime.table import Table
from autotune.tuning.gpus import local_gpus
from autotune.tuning.job import Orders, run_orders
from autotune.tuning.settings import Settings
from autotune.tuning.worker import Timeouts

MAX_TIMEOUT_S = 86_400


def timeouts_of(timeout_s: float) -> Timeouts:
    if not (isinstance(timeout_s, int | float) and 0 < timeout_s <= MAX_TIMEOUT_S):
        raise InputError(f"timeout must be above 0 and at most {MAX_TIMEOUT_S} seconds, not {timeout_s!r}")
    usual = Timeouts()
    return Timeouts(
        measure_s=timeout_s,
        first_measure_s=timeout_s + usual.first_measure_s - usual.measure_s,
        compare_s=usual.compare_s * math.ceil(timeout_s / usual.measure_s),
    )


def tune_kernel(
    kernel: Kernel, problems: KernelProblem | Iterable[KernelProblem], out: PathLike, settings: Settings
) -> Table:
    orders: Orders = {}
    for problem in problems if isinstance(problems, Iterable) else [problems]:
        kernel.configs(problem)  # raises if there are none
        kernel.reference_parameters(kernel.arguments_for(problem))
        orders[problem] = partial(assign, kernel, problem)
    if not orders:
        raise InputError("there are no problems to tune")
    try:
        cloudpickle.dumps(kernel)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"the functions of {kernel.name} cannot be sent to the worker process: {error}") from error
    result = run_orders(orders, out, settings, partial(local_gpus, any_arch=True), lambda done, total: None, {})
    for note in result.trial_notes + result.notes:
        warnings.warn(note, stacklevel=3)
    return result.directory.table()
