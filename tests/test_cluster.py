"""A real Dask cluster on loopback, whose workers are processes with their own working directories."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import distributed
import pytest

from autotune.errors import GpuError, InputError
from autotune.report.measurements import read_measurements, write_measurements
from autotune.tuning.cluster import connect
from autotune.tuning.job import tune
from tests.fake_task import FakeGpu, discover, events, is_alive, problem, run

GPUS = {"first": "a b", "twin": "a b", "third": "c"}  # by worker


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(n_workers=0, **loopback) as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0", "--nthreads=1"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)}
        workers = {
            name: subprocess.Popen(command, env=environment | {"FAKE_GPUS": gpus}, cwd=tmp_path_factory.mktemp(name))
            for name, gpus in GPUS.items()
        }
        try:
            with cluster.get_client() as client:
                client.wait_for_workers(len(workers), timeout=120)
            yield cluster.scheduler_address, workers
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()


@pytest.fixture
def job(cluster, tmp_path, monkeypatch, no_report):
    def job(sizes, task=None, **settings):
        monkeypatch.setattr("autotune.tuning.job.local_gpus", partial(discover, tmp_path, task or {}))
        return run(tmp_path, sizes, cluster=cluster[0], **settings)

    return job


def test_each_gpu_has_one_timer_and_a_job_resumes_with_or_without_the_cluster(job, tmp_path):
    sizes, task = [8, 16, 24, 32, "gemm m=40..64 n=256 k=256"], {"size": 6, "faults": {1: "wrong"}}
    result = job(sizes, task)
    assert all(record.winner and len(record.trials) == 6 for record in result.records)
    assert all([each.outcome for each in record.trials].count("wrong") == 1 for record in result.records)
    timers = {(pid, gpu) for _, _, pid, gpu in events(tmp_path)}
    assert sorted(gpu for _, gpu in timers) == ["a", "b", "c"] and not any(is_alive(pid) for pid, _ in timers)
    before = events(tmp_path)
    assert job(sizes, task).records == run(tmp_path, sizes, task=task).records == result.records
    assert events(tmp_path) == before and len(result.directory.table().entries) == 6


def test_a_problem_that_fails_on_a_worker_is_reported(job):
    (record,) = job([8], {"faults": {"rig": "memory"}}).records
    assert "too large" in record.error


def test_a_gpu_is_refused_to_a_second_job_until_the_first_has_gone(cluster, job):
    with connect(cluster[0]) as other:
        assert len(other.claim_gpus(lambda: [FakeGpu(uuid=name) for name in "abc"])) == 3
        with pytest.raises(GpuError, match="another job"):
            job([8])
        other.stations.clear()  # it dies, and releases nothing
    assert job([8], trials=1).records[0].winner


def test_workers_with_other_kernels_are_not_used(job, monkeypatch):
    monkeypatch.setattr("autotune.tuning.cluster.kernel_source_hash", lambda: "edited")
    with pytest.warns(UserWarning, match="other kernel source"), pytest.raises(GpuError, match="no Dask worker"):
        job([8])


@pytest.mark.parametrize("address", ["", "nonsense://127.0.0.1:1", 5])
def test_a_bad_address_is_named(address, tmp_path):
    with pytest.raises(InputError, match="scheduler"):
        tune(problem(), tmp_path, cluster=address)


def test_a_replay_on_the_cluster_equals_one_here_even_if_it_loses_a_worker(cluster, job, tmp_path, monkeypatch):
    sizes, (address, workers) = range(8, 24), cluster
    recorded = run(tmp_path, sizes, task={"size": 8}, sampler="exhaustive").records
    write_measurements(tmp_path / "recordings" / "fake.json", recorded)
    monkeypatch.setattr("autotune.paths.RECORDINGS", tmp_path / "recordings")

    def replay(name, **settings):
        directory = run(tmp_path / name, sizes, replay=True, trials=4, sampler="random", **settings).directory
        assert len(directory.table().entries) == len(sizes)
        return {each.problem: (each.trials, each.winner) for each in read_measurements(directory.measurements_path)}

    def kill_twin(done, total):
        workers["twin"].kill()
        workers["twin"].wait()

    here = replay("here")
    assert replay("there", cluster=address) == here
    with pytest.warns(UserWarning, match="cannot be used"):
        assert replay("lost", cluster=address, progress=kill_twin) == here


def test_the_others_finish_what_a_lost_worker_began_and_losing_all_is_reported(cluster, job, tmp_path):
    """Last, since it leaves no worker."""
    workers = cluster[1]

    def kill_third(done, total):
        if any(gpu == "c" for *_, gpu in events(tmp_path, "measure")):
            workers["third"].kill()

    with pytest.warns(UserWarning, match="cannot be used"):
        result = job([8, 16, 24], {"measure_s": 0.25, "size": 8}, trials=8, progress=kill_third)
    assert all(record.winner and len(record.trials) == 8 for record in result.records)
    assert {m for _, m, _, gpu in events(tmp_path, "compare") if gpu != "c"} >= {"8", "16", "24"}

    def kill_all(done, total):
        for worker in workers.values() if done else ():
            worker.kill()

    with pytest.warns(UserWarning, match="cannot be used"):
        (record,) = job([32], {"measure_s": 0.1}, trials=100, progress=kill_all).records
    assert "was lost" in record.error and record.trials
    (resumed,) = run(tmp_path, [32], trials=len(record.trials) + 1).records
    assert resumed.trials[:-1] == record.trials
