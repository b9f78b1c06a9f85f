"""What users wait for that needs no GPU, at a usual size and at ten times that: python -m benchmarks.waits

Each figure is one command in a new process. The large tables and recordings repeat the shipped ones at other sizes.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace

from autotune import Gemm, paths
from autotune.report.measurements import write_measurements
from autotune.runtime.table import read_table, update_table
from autotune.tuning.replay import read_recordings
from autotune.workloads import Row, to_csv

WITH_RECORDINGS = """
import pathlib, sys, autotune.cli, autotune.paths
autotune.paths.RECORDINGS = pathlib.Path(sys.argv[1])
autotune.cli.main(sys.argv[2:])
"""
UNTUNED = ("gemm m=200 n=3000 k=1000", "--arch", "sm90")


def repeated(items, count):
    """Entries or records of plain products, each with a problem of its own."""
    plain = sorted((each for each in items if type(each.problem) is Gemm), key=lambda each: repr(each.problem))
    return [
        replace(each, problem=each.problem.resized(m=each.problem.m + index, k=each.problem.k + 128 * index))
        for index, each in enumerate(islice(cycle(plain), count))
    ]


def commands(folder):
    """Makes their files on the way."""
    entries = read_table(paths.SHIPPED_TABLES / "h100.json").entries
    records = read_recordings(paths.RECORDINGS).values()
    yield "--help", ["--help"]
    yield "tune, replaying the demo", ["tune", "demo", "--replay", "--out", folder / "demo"]
    yield "lookup, a shipped entry", ["lookup", "gemm m=16 n=4096 k=4096", "--arch", "sm90"]
    yield "lookup, the cost model", ["lookup", *UNTUNED]
    for cache in ("cold", "warm"):
        yield f"explain --compile, {cache} cache", ["explain", *UNTUNED, "--compile"]
    yield "space", ["space", *UNTUNED]
    for count in (1_000, 10_000):
        workload, old, new = (folder / f"{count}-{name}" for name in ("workload.csv", "old.json", "new.json"))
        many = update_table(old, repeated(entries, count)).entries
        update_table(new, (replace(each, time_us=0.9 * each.time_us) for each in many))
        workload.write_text(to_csv(Row(each.problem) for each in many))
        yield f"workload, {count:,} rows", ["workload", workload]
        yield f"lookup, {count:,} entries", ["lookup", *UNTUNED, "--table", old]
        yield f"table diff, {count:,} entries", ["table", "diff", old, new]
        yield f"table merge, {count:,} entries", ["table", "merge", new, "--out", old]
    for count in (100, 1_000):
        workload, run, many = folder / "job.csv", folder / f"run-{count}", repeated(records, count)
        write_measurements(folder / "recordings" / "repeated.json", many)
        workload.write_text(to_csv(Row(each.problem) for each in many))
        for name in ("tune --replay", "its resume"):
            yield f"{name}, {count:,} problems", ["tune", workload, "--replay", "--out", run]
        yield f"report, {count:,} problems", ["report", run]


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds(arguments, folder):
    """Of the wall, and of all the CPUs."""
    recordings = folder / "recordings" if (folder / "recordings").exists() else paths.RECORDINGS
    started, cpu_before = time.monotonic(), cpu_seconds()
    subprocess.run([sys.executable, "-c", WITH_RECORDINGS, recordings, *arguments], check=True, capture_output=True)
    return time.monotonic() - started, cpu_seconds() - cpu_before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # An installed package has its bytecode, and matplotlib its list of fonts, so untimed runs make them.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "AUTOTUNE_CACHE": f"{name}/untimed"}
        seconds(["tune", "demo", "--replay", "--out", folder / "untimed"], folder)
        seconds(["explain", *UNTUNED, "--compile"], folder)
        os.environ["AUTOTUNE_CACHE"] = f"{name}/cache"
        print("| command | wall s | CPU s |\n|---|---|---|")
        for title, arguments in commands(folder):
            print("| {} | {:.2f} | {:.2f} |".format(title, *seconds(arguments, folder)), flush=True)
