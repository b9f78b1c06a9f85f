"""Users' kernels without a GPU: the emulator runs them, and NumPy stands in for CuPy. Workers import it too."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import numpy
import pytest

from autotune.builder import compiler
from autotune.custom.task import KernelTask
from autotune.runtime import driver
from autotune.tuning.gpus import Gpu
from tests import emulator
from tests.emulator.host_compiler import compile_for_host

# The emulator runs one block at a time, and passes a kernel one argument.
_FOR_THE_HOST = """
#define __shared__ static
inline long long clock64() {{ return __builtin_ia32_rdtsc(); }}
inline void __trap() {{ fail("trap"); }}
namespace user {{
{source}
}}
template <class... P> struct Words {{ unsigned long long words[sizeof...(P)]; }};
template <class... P> Words<P...> words_of(void (*)(P...));
template <class... P, class... Taken> void call(void (*kernel)(P...), unsigned long long* words, Taken... taken) {{
  if constexpr (sizeof...(Taken) == sizeof...(P)) kernel(*reinterpret_cast<P*>(taken)...);
  else call(kernel, words + 1, taken..., words);
}}
__global__ void {name}(decltype(words_of(user::{name})) given) {{ call(user::{name}, given.words); }}
"""


def _compile(source, target, key):
    name = re.search(r'#line 1 "(\w+)\.cu"', source)[1]
    source = _FOR_THE_HOST.format(source=source.replace('extern "C" __global__', ""), name=name)
    return compile_for_host(source, target, key)


class Stream(nullcontext):
    """A launch runs as it is captured, and a replay only moves the clock."""

    ptr, capturing, clock_ms = 0, False, 0

    def begin_capture(self):
        assert not Stream.capturing
        Stream.capturing = True

    def end_capture(self):
        Stream.capturing = False
        return SimpleNamespace(launch=lambda: setattr(Stream, "clock_ms", Stream.clock_ms + 1))


class Event:
    def record(self):
        self.time_ms = Stream.clock_ms

    def synchronize(self):
        pass


class WorkersTask(KernelTask):
    def rig(self):
        monkeypatch = pytest.MonkeyPatch()
        emulator.install(monkeypatch)
        install(monkeypatch)
        return super().rig()


def install_timer(monkeypatch):
    stream = Stream()
    cuda = SimpleNamespace(Event=Event, get_elapsed_time=lambda start, end: end.time_ms - start.time_ms)
    timer = {"cupy": SimpleNamespace(cuda=cuda), "stream": lambda: stream, "MAX_SETS": 2, "MAX_REPEATS": 2}
    for name, value in timer.items():
        monkeypatch.setattr(f"autotune.tuning.timing.{name}", value)
    return stream


def install(monkeypatch):
    """On top of the emulator."""
    stream = install_timer(monkeypatch)
    gpu = Gpu(driver.describe_device(0), driver.current_toolchain(), "0")
    monkeypatch.setattr(compiler, "_compile", _compile)
    for name, value in {
        "custom.build._has_symbol": lambda binary, name: True,
        "custom.rig.cupy": numpy,
        "custom.rig.stream": lambda: stream,
        "custom.task.KernelTask": WorkersTask,
        "custom.job.local_gpus": lambda any_arch: [gpu],
    }.items():
        monkeypatch.setattr(f"autotune.{name}", value)
