import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from autotune import GroupedGemm, InputError
from autotune.files import write_atomically
from autotune.runtime import table as table_module
from autotune.runtime.table import better, read_table, update_table
from tests.table_helpers import H200, entry, gemm

FORMAT_1 = Path(__file__).parent / "data" / "format1.json"  # never edit it: users have tables like it


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.json"


def test_a_format_1_table_is_read_whole():
    dense, swapped, grouped = read_table(FORMAT_1).entries
    assert (dense.problem, dense.config, dense.device) == (entry().problem, entry().config, entry().device)
    assert (dense.time_us, dense.spread_us, dense.time_without_dependent_launch_us) == (10, 0.1, 11)
    assert swapped.problem == gemm(16, dtype="fp16", a_layout="col", b_layout="row", batch=2, deterministic=False)
    assert (swapped.config.swap, swapped.config.cluster_k, swapped.device, swapped.speedup) == (True, 2, H200, None)
    assert grouped.problem == GroupedGemm(m=96, n=1024, k=512, groups=3, group_sizes=(64, 0, 32), dtype="e4m3")
    assert grouped.replayed


def test_entries_read_back_and_lie_one_a_line(path):
    entries = (*read_table(FORMAT_1).entries, entry(gemm(7, epilogue="gelu(acc + bias[n])")))
    assert update_table(path, entries).entries == read_table(path).entries == entries
    lines = path.read_text().splitlines()[1:-1]
    assert [json.loads(line.rstrip(","))["problem"]["m"] for line in lines] == [512, 16, 96, 7]


def test_an_update_replaces_only_the_same_problem_on_the_same_device(path):
    update_table(path, [entry(), entry(gemm(1)), entry(device=H200)])
    assert update_table(path, [entry(stages=3)]).entries == (entry(stages=3), entry(gemm(1)), entry(device=H200))


def test_a_replayed_entry_never_replaces_a_measured_one(path):
    replayed = entry(replayed=True, time_us=1.0)
    assert update_table(path, [replayed, entry(), replayed]).entries == (entry(),)
    assert better(entry(), replayed) == better(replayed, entry()) == entry()


def test_better_judges_each_run_by_its_own_library_time():
    throttled = entry(time_us=20.0, library_us=30.0)
    assert better(entry(), throttled) == better(throttled, entry()) == throttled
    assert better(entry(library_us=None), throttled).time_us == 10


def test_jobs_that_write_at_once_lose_nothing(path):
    script = (
        "import sys; sys.path[:0] = ['.', 'tests']; from table_helpers import entry, gemm\n"
        "from autotune.runtime.table import update_table\n"
        "for m in range(int(sys.argv[2]), 60, 3): update_table(sys.argv[1], [entry(gemm(m))])"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", script, path, first], cwd=FORMAT_1.parents[2]) for first in "012"]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert sorted(entry.problem.m for entry in read_table(path).entries) == list(range(60))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "damaged"),
        (FORMAT_1.read_bytes()[:900], "damaged"),
        (b"m,n,k\n1,2,3\n", "not a table"),
        (b"[1]", "not a table"),
        (b'{"entries": []}', "not a table"),
        (b'{"format": 2, "kernels": {}}', "newer format 2"),
        (b'{"x":' + b"[" * 100_000, "damaged"),
        (FORMAT_1.read_bytes().replace(b'"stages":8', b'"stages":0'), r"entries\[1\].config.stages"),
        (FORMAT_1.read_bytes().replace(b'"single"', b'"x); evil("'), r"entries\[1\].config.schedule"),
        (FORMAT_1.read_bytes().replace(b'"m":96', b'"m":-1'), "m must be a whole number"),
        (FORMAT_1.read_bytes().replace(b"Test", b"\xff"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_and_never_overwritten(path, data, message):
    path.write_bytes(data)
    with pytest.raises(InputError, match=message):
        update_table(path, [entry()])
    assert path.read_bytes() == data


def test_missing_and_oversized_tables_are_refused(path, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_table(path)
    monkeypatch.setattr(table_module, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(InputError, match="too large"):
        read_table(FORMAT_1)


def test_an_entry_that_would_not_load_is_not_written(path):
    update_table(path, [entry()])
    with pytest.raises(InputError, match="time_us"):
        update_table(path, [entry(time_us=float("nan"))])
    assert read_table(path).entries == (entry(),)


def test_any_changed_byte_gives_a_table_or_an_input_error(path):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(FORMAT_1.read_bytes())
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            assert len(read_table(path).entries) == 3
        except InputError:
            refused += 1
    assert refused > 200


def test_an_atomic_write_keeps_links_and_permissions(path, tmp_path):
    path.touch(mode=0o640)
    (link := tmp_path / "link").symlink_to(path)
    write_atomically(link, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o640, True)


def test_a_failed_write_leaves_the_old_file_and_no_draft(path, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
