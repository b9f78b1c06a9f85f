import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.runtime.table import read_table, update_table
from autotune.tuning.bench import BenchRow
from autotune.tuning.protocol import Timing, WrongResultError
from tests.command import status_of
from tests.table_helpers import H200, ILLEGAL_STAGES, entry, gemm
from tests.table_helpers import world as world

PROBLEM = "gemm m=512 n=4096 k=4096"
WRONG_M, INTERRUPTED_M = 13, 14


@pytest.fixture
def run(world, capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Its GPU takes 10 us, and the best library m us."""

    def bench_problem(problem):
        if problem.m in (WRONG_M, INTERRUPTED_M):
            raise WrongResultError("3 elements differ") if problem.m == WRONG_M else KeyboardInterrupt
        choice = autotune.lookup(problem)
        return BenchRow(
            problem=problem,
            config=choice.config,
            origin=choice.origin,
            time=Timing(10.0, 0.5),
            time_without_dependent_launch=Timing(20.0, 0.5),
            libraries={"slow": Timing(9000.0, 1.0), "[bold]fast": Timing(problem.m, 1.0)},
            missing_libraries={"torch": "not installed"} if problem.m == 1 else {},
            floor_us=5.0,
        )

    def run(*arguments):
        status = status_of(*arguments)
        out, err = capsys.readouterr()
        return status, " ".join(out.split()), err

    monkeypatch.setattr("autotune.tuning.bench.bench_problem", bench_problem)
    monkeypatch.chdir(tmp_path)
    return run


def test_every_command_is_listed(run):
    status, out, _ = run("--help")
    assert status == 0
    assert {"tune", "workload", "space", "explain", "lookup", "bench", "report", "table"} <= set(out.split())


def test_the_module_runs_and_bad_input_gives_one_message():
    command = [sys.executable, "-m", "autotune", "table", "diff", "[red]none", "b"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: cannot read the table [red]none: No such file or directory\n"


def test_lookup_gives_the_config_and_why(run):
    update_table("t.json", [entry(replayed=True)])
    status, out, _ = run("lookup", PROBLEM, "--arch", "sm90", "--table", "t.json", "--json")
    assert (status, json.loads(out)["origin"], json.loads(out)["config"]["tile"]) == (0, "exact", [128, 128, 64])
    assert "128x128x64 cooperative stages=4 origin exact" in run("lookup", PROBLEM, "--table", "t.json")[1]


def test_lookup_warns_in_one_line(run):
    update_table("t.json", [entry()])
    status, _, err = run("lookup", f"{PROBLEM} b_layout=row", "--table", "t.json")
    assert (status, err.count("\n"), err[:8]) == (0, 1, "warning:")


def test_bench_prints_rows_and_means(run):
    update_table("t.json", [entry(gemm(80))])
    Path("w.csv").write_text("m,n,k\n20,4096,4096\n80,4096,4096\n")
    status, out, _ = run("bench", "w.csv", "gemm m=5 n=8 k=8", "--table", "t.json")
    assert status == 0
    assert "exact 10.00 ± 0.50 20.00 80.00 [bold]fast 5.00 8.00x" in out
    assert "w.csv 2 of 2 4.00x 2.00x" in out
    assert "overall 3 of 3 2.00x 1.00x" in out
    assert "Test H100" in out
    assert "no target" not in out


def test_bench_takes_a_model_config_beside_another_workload(run):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    Path("config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512} | sizes))
    status, out, _ = run("bench", "config.json", PROBLEM, "--tokens", "40")
    assert status == 0
    assert "4.00x 2.00x gemm m=512 n=4096 k=4096 1 of 1" in out
    assert run("bench", PROBLEM, "--tokens", "40")[0] == 2


def test_bench_goes_on_after_a_failure_and_names_missing_baselines(run):
    status, out, err = run("bench", f"m={WRONG_M} n=8 k=8", "m=1 n=8 k=8")
    assert status == 1
    assert "3 elements differ" in err
    assert "overall 1 of 2" in out
    assert "meets no target: torch: not installed" in out


def test_an_interrupted_bench_keeps_the_finished_rows(run):
    assert run("bench", "m=2 n=8 k=8", f"m={INTERRUPTED_M} n=8 k=8", "--csv", "b.csv")[0] == 130
    times = {line["route"]: float(line["time_us"]) for line in csv.DictReader(Path("b.csv").read_text().splitlines())}
    ours = {"autotune": 10, "autotune without dependent launch": 20}
    assert times == ours | {"slow": 9000, "[bold]fast": 2, "floor (estimate)": 5}


def test_bench_refuses_no_workload_an_unwritable_file_and_no_gpu(run, world):
    assert run("bench")[0] == run("bench", PROBLEM, "--csv", "no/folder.csv")[0] == 2
    world.gpus.clear()
    status, _, err = run("bench", PROBLEM, "--csv", "b.csv")
    assert (status, "GPU" in err, Path("b.csv").exists()) == (2, True, False)


def test_merge_keeps_the_better_ratio_for_each_device(run):
    best = entry(stages=3, time_us=20.0, library_us=30.0)
    update_table("a", [best, entry(gemm(1))])
    update_table("b", [entry(), entry(device=H200)])
    assert run("table", "merge", "a", "b", "--out", "b")[0] == 0
    assert read_table("b").entries == (best, entry(device=H200), entry(gemm(1)))


def test_diff_shows_what_changed(run):
    update_table("a", [entry(), entry(gemm(1)), entry(gemm(2))])
    update_table("b", [entry(stages=3, time_us=8.0), entry(gemm(1)), entry(gemm(3))])
    status, out, _ = run("table", "diff", "a", "b")
    assert status == 0
    for text in ("stages: 4 -> 3 was 10.00", "now 8.00", "removed: gemm m=2", "added: gemm m=3", "1 changed, 1 unch"):
        assert text in out


def test_check_compares_this_devices_entries_and_changes_nothing(run):
    update_table("t", [entry(gemm(12)), entry(time_us=5.0), entry(device=H200)])
    before = Path("t").read_bytes()
    status, out, _ = run("table", "check", "t")
    assert (status, Path("t").read_bytes()) == (0, before)
    for text in ("10.00 10.00 1.20x 1.20x right gemm", "5.00 10.00 2.40x 51.20x right, slower", "not checked: 1"):
        assert text in out


def test_check_fails_on_a_wrong_or_illegal_entry_and_refuses_another_devices_table(run):
    update_table("t", [entry(gemm(WRONG_M)), entry(stages=ILLEGAL_STAGES), entry(gemm(2))])
    status, _, err = run("table", "check", "t")
    assert (status, "shared_memory" in err, "2 of 3 failed" in err) == (1, True, True)
    update_table("other", [entry(device=H200)])
    assert run("table", "check", "other")[0] == 2
