"""Times what the cost model might choose, to fit it: python -m benchmarks.model_favourites WORKLOAD MEASUREMENTS

A search soon leaves the short list that untuned calls choose from, so its trials say little about that choice.
"""

import math
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from msgspec.structs import replace

from autotune.builder import cost
from autotune.builder.pool import CompilerPool
from autotune.builder.product_source import build_product
from autotune.config import Config
from autotune.device import Device
from autotune.problems import Problem
from autotune.report.measurements import Trial, write_measurements
from autotune.search_spaces import space_of
from autotune.tuning.gpus import local_gpus
from autotune.tuning.rig import GpuRig
from autotune.workloads import read_workloads

CONTENDERS, FAVOURITES, DRAWS = 50, 12, 40
DOUBT = 0.6  # the deviation of each weight's logarithm


def favourites(device: Device, problem: Problem) -> list[Config]:
    """Today's choice, then the choices of models with other weights."""
    rng, candidates = random.Random(0), space_of(device).candidates(problem, device, few=True)
    contenders = sorted(candidates, key=lambda config: cost.estimate_us(problem, config, device))[:CONTENDERS]
    chosen = [cost.model_choice(problem, device)]
    for _ in range(DRAWS * bool(contenders)):
        weights = cost.Weights(*(weight * math.exp(rng.gauss(0, DOUBT)) for weight in cost.WEIGHTS))
        chosen.append(min(contenders, key=partial(cost.estimate_us, problem, device=device, weights=weights)))
    return list(dict.fromkeys(chosen + contenders))[:FAVOURITES]


def main(workload: str, path: str) -> None:
    gpu, rows, records = local_gpus()[0], read_workloads([workload]), []
    with ProcessPoolExecutor() as pool:
        chosen = list(pool.map(partial(favourites, gpu.device), [row.problem for row in rows]))
    with CompilerPool() as compilers:
        builds = [
            {config: compilers.submit(build_product, row.problem, config, gpu.device.arch) for config in configs}
            for row, configs in zip(rows, chosen, strict=True)
        ]
        for row, binaries in zip(rows, builds, strict=True):
            rig = GpuRig(row.problem, gpu.device)
            times = {config: rig.measure(config, binary.result(), math.inf) for config, binary in binaries.items()}
            trials = tuple(Trial(config=config, time_us=round(time_us, 2)) for config, time_us in times.items())
            records.append(replace(gpu.assign(row).record, trials=trials))
            write_measurements(path, records)


if __name__ == "__main__":
    main(*sys.argv[1:])
