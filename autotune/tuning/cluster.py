"""Stations on a Dask cluster. Searches run beside their GPUs and report back, so only the job itself writes files."""

import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from distributed import Client

from autotune.builder.toolchain import kernel_source_hash
from autotune.errors import AutotuneError, GpuError, InputError
from autotune.tuning import cluster_node
from autotune.tuning.gpus import Gpu
from autotune.tuning.history import History
from autotune.tuning.protocol import Final
from autotune.tuning.station import Station, StationLostError, Step, Winners
from autotune.tuning.worker_main import describe

FIRST_WORKER_S = 600  # a batch queue may be slow to start one
CHECK_EVERY_S = 1.5 * cluster_node.REPORT_EVERY_S

Result = TypeVar("Result")


class RemoteStation:
    def __init__(self, client: Any, address: str, place: str) -> None:
        self._client, self._address, self._place = client, address, place
        self._closed = threading.Event()
        self.lanes = 0

    def claim(self, gpu: Gpu | None, gpus_here: int) -> bool:
        self.lanes = self._ask(cluster_node.claim, gpu, gpus_here)
        return self.lanes > 0

    def run(self, step: Step, history: History, winners: Winners, on_trial: Callable[[], None]) -> Final:
        report = self._ask(cluster_node.begin, step, history.copy(), dict(winners))
        while True:
            history.catch_up(report.history)
            on_trial()
            if isinstance(report.outcome, Final):
                return report.outcome
            if report.outcome:
                raise report.outcome
            report = self._ask(cluster_node.report, step.task.problem)

    def close(self) -> None:
        if self.lanes and not self._closed.is_set():
            self._closed.set()
            with suppress(StationLostError):
                self._ask(cluster_node.release)

    def _ask(self, request: Callable[..., Result], *arguments: object) -> Result:
        try:
            return _call(self._client, self._address, partial(request, self._place, self._client.id, *arguments))
        except StationLostError:
            if self._closed.is_set() and request is not cluster_node.release:
                raise CancelledError from None
            raise


def _call(client: Any, address: str, function: Callable[[], Result]) -> Result:
    """Dask would wait for ever for a worker that has left, so ask now and then whether it has."""
    try:
        future = client.submit(function, workers=[address], key=f"autotune-{uuid.uuid4().hex}")
        while True:
            with suppress(TimeoutError):
                result: Result = future.result(timeout=CHECK_EVERY_S)
                return result
            if address not in client.nthreads():
                raise AutotuneError("it has left the cluster")
    except Exception as error:  # whatever the worker, the scheduler or the network raised
        raise StationLostError(f"the Dask worker {address} cannot be used: {describe(error)}") from error


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._addresses: list[str] = []
        self._taken: set[str] = set()
        live_jobs = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.clients))
        ask = partial(cluster_node.taken_places, live_jobs, kernel_source_hash())
        for address in sorted(client.nthreads()):
            with _warning_if_lost():
                self._taken.update(_call(client, address, ask))
                self._addresses.append(address)
        self.stations: list[Station] = []

    def claim_for_replay(self) -> list[Station]:
        for address in self._addresses:
            self._claim(address, address, None, 1)
        if not self.stations:
            raise GpuError("the cluster has no worker that is free and usable")
        return self.stations

    def claim_gpus(self, discover: Callable[[], Sequence[Gpu]]) -> list[tuple[Gpu, Station]]:
        """One station for each GPU, however many Dask workers can see it, in an order that does not depend on them."""
        seen: dict[str, list[tuple[str, Gpu]]] = {}
        for address in self._addresses:
            with _warning_if_lost():
                for gpu in _call(self._client, address, discover):
                    seen.setdefault(gpu.uuid, []).append((address, gpu))
        hosted: dict[str, list[Gpu]] = {address: [] for address in self._addresses}
        for _, viewers in sorted(seen.items()):
            address, gpu = min(viewers, key=lambda viewer: len(hosted[viewer[0]]))
            hosted[address].append(gpu)
        claimed = [
            (gpu, station)
            for address, gpus in hosted.items()
            for gpu in gpus
            if (station := self._claim(address, gpu.uuid, gpu, len(gpus)))
        ]
        if not claimed:
            raise GpuError("another job has the cluster's GPUs" if seen else "no Dask worker has a usable GPU")
        return sorted(claimed, key=lambda pair: repr((pair[0].device, pair[0].toolchain)))

    def _claim(self, address: str, place: str, gpu: Gpu | None, gpus_here: int) -> Station | None:
        station = RemoteStation(self._client, address, place)
        with _warning_if_lost():
            if place not in self._taken and station.claim(gpu, gpus_here):
                self.stations.append(station)
                return station
        return None


@contextmanager
def _warning_if_lost() -> Iterator[None]:
    try:
        yield
    except StationLostError as error:
        warnings.warn(str(error), stacklevel=1)


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    try:
        client: Any = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=FIRST_WORKER_S)
        except TimeoutError as error:
            raise GpuError(f"no Dask worker joined {address} in {FIRST_WORKER_S} s") from error
        cluster = Cluster(client)
        try:
            yield cluster
        finally:
            for station in cluster.stations:
                station.close()
