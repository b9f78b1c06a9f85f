import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.errors import InputError
from autotune.problems import Gemm
from autotune.workloads import Row, read_workloads
from autotune.workloads.recording import Recorder, folded


def record(path, sizes):
    recorder = Recorder(path)
    for m in sizes:
        recorder.add(Gemm(m=m, n=64, k=64))
    recorder.save()


def summary(path):
    return [(row.problem.m, row.m_last, row.count) for row in read_workloads([path])]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([16, 16, 32, 2048], [(16, None, 2), (32, None, 1), (2048, None, 1)]),
        ([*range(1, 33), 2048], [(1, 32, 32), (2048, None, 1)]),
        ([*range(1, 65), *[48] * 99], [(1, 64, 63), (48, None, 100)]),
    ],
)
def test_a_varying_m_becomes_a_range(tmp_path, sizes, expected):
    record(tmp_path / "new" / "shapes.csv", sizes)
    assert summary(tmp_path / "new" / "shapes.csv") == expected


def test_folding_keeps_every_call():
    rng = random.Random(0)
    for _ in range(100):
        rows, calls = [], []
        for _ in range(3):
            new = [Row(Gemm(m=int(2 ** rng.uniform(0, 9)), n=8, k=8), count=rng.choice([1, 50])) for _ in range(8)]
            rows, calls = list(folded(rows + new)), calls + new
        assert sum(row.count for row in rows) == sum(call.count for call in calls)
        for call in calls:
            assert any(row.problem.m <= call.problem.m <= (row.m_last or row.problem.m) for row in rows)


def test_saving_adds_to_what_is_there_once(tmp_path):
    path = tmp_path / "shapes.csv"
    path.write_text("name;m;n;k\nmine;4;64;64\n;1..8;64;64\n;1..8;64;64\n;1..8;64;64\n")
    recorder = Recorder(path)
    recorder.add(Gemm(m=9, n=64, k=64))
    recorder.save()
    recorder.save()
    assert summary(path) == [(4, None, 1), (1, 9, 4)]


def test_another_kind_of_file_is_left_alone_and_the_calls_are_kept(tmp_path):
    path = tmp_path / "shapes.csv"
    recorder = Recorder(path)
    recorder.add(Gemm(m=1, n=64, k=64))
    path.write_text("notes")
    for refused in (recorder.save, lambda: Recorder(path)):
        with pytest.raises(InputError, match="no header"):
            refused()
    assert path.read_text() == "notes"
    path.unlink()
    recorder.save()
    assert summary(path) == [(1, None, 1)]


def test_threads_lose_nothing(tmp_path):
    recorder, problem = Recorder(tmp_path / "shapes.csv"), Gemm(m=1, n=64, k=64)

    def work(_):
        for _ in range(2000):
            recorder.add(problem)
        recorder.save()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
    assert summary(recorder.path) == [(1, None, 16_000)]


def test_ranks_lose_nothing(tmp_path):
    path = tmp_path / "shapes.csv"
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.starmap(record, [(path, [16, 16, 512])] * 24, chunksize=1)
    assert summary(path) == [(16, None, 48), (512, None, 24)]
