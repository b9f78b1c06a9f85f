"""Runs the real kernels and launch code on an x86-64 CPU, against a model of Hopper written from the PTX ISA.

A deadlock, or a use of the hardware that the model forbids, raises GpuError with the cause. Not modelled: time,
registers, memory ordering and fences, clusters that run at the same time, and the short sums of fp8 tensor cores.
"""

from autotune.builder import compiler
from autotune.runtime import driver
from tests.emulator import host_compiler, host_driver


class _ClearsCaches(dict):
    """monkeypatch has no finalizers, but it does delete the items that it set."""

    def __setitem__(self, *_):
        for function in (compiler.build, driver.describe_device, driver.gpu_at):
            function.cache_clear()

    __delitem__ = __setitem__


def install(monkeypatch, sms=4, seed=0):
    """Until `monkeypatch` is undone, GPU 0 is emulated. `seed` chooses the order of clusters, warps and copies."""
    api = host_driver.Driver(sms, seed)
    monkeypatch.setitem(_ClearsCaches(), "installed", True)
    monkeypatch.setattr(compiler, "_compile", host_compiler.compile_for_host)
    monkeypatch.setattr(compiler, "compiler_version", host_compiler.version)
    monkeypatch.setattr(compiler, "cache_folder", lambda: host_compiler.CACHE)
    monkeypatch.setattr(driver, "api", lambda: api)
    return api
