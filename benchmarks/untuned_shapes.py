"""What not tuning a shape costs: python -m benchmarks.untuned_shapes TABLE...

Each winner of a table is timed beside the choice that the shipped tables give, and the cost model's own.
"""

import sys
from statistics import geometric_mean

import autotune
from autotune.builder.cost import model_choice
from autotune.runtime.table import Entry, read_table
from autotune.tuning.rig import GpuRig
from autotune.tuning.timing import interleaved
from autotune.workloads import problem_text
from benchmarks.timed import verified_graph


def slowdowns(entry: Entry) -> list[float]:
    rig = GpuRig(entry.problem, entry.device)
    configs = entry.config, autotune.lookup(entry.problem).config, model_choice(entry.problem, entry.device)
    times = interleaved({config: verified_graph(rig, config) for config in dict.fromkeys(configs)}, 9)
    return [times[config].median_us / times[entry.config].median_us for config in configs[1:]]


def print_row(ratios: list[float], label: str) -> None:
    print(*(f"{ratio - 1:+9.1%}" for ratio in ratios), label, flush=True)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        entries = read_table(path).entries
        print(f"  shipped  no table: time over the winner's in {path}, on {entries[0].device.name}")
        rows = []
        for entry in entries:
            rows.append(slowdowns(entry))
            print_row(rows[-1], problem_text(entry.problem))
        print_row([geometric_mean(column) for column in zip(*rows, strict=True)], "geometric mean")
