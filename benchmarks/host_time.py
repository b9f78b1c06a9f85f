"""Host time of loading, lookup and calls beside the libraries' own: python -m benchmarks.host_time

The calls need a GPU, and are so small that it keeps up with them. "Rotating" rows cycle through a few sets of
arrays, as a model's steps do; in "new" rows no operand's address ever comes again.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import autotune
from autotune.builder.toolchain import Toolchain
from autotune.runtime import driver
from autotune.runtime.table import Entry, update_table
from autotune.search_spaces import space_for

CALLS, ROUNDS, BUFFERS, ENTRIES = 300, 11, 8, 10_000
STEP = 128  # elements between new addresses, which are then aligned as allocations are
LOADING = """
import sys, time
start = time.perf_counter()
import autotune
autotune.load(sys.argv[1])
print(time.perf_counter() - start)
"""

Contenders = dict[str, Callable[[], object]]  # the first is the one that the others are compared with


def loading_seconds() -> float:
    """In a new process. The entries' times are made up."""
    space, toolchain = space_for("sm90"), Toolchain("made up", "made up", "made up")
    config = autotune.lookup(autotune.Gemm(m=512, n=4096, k=4096), arch="sm90").config
    entries = [
        Entry(autotune.Gemm(m=m, n=4096, k=4096), config, space.reference_device, toolchain, 10, 0.1, 11, 12, "made up")
        for m in range(1, ENTRIES + 1)
    ]
    with tempfile.TemporaryDirectory() as folder:
        update_table(path := Path(folder, "table.json"), entries)
        return statistics.median(
            float(subprocess.check_output([sys.executable, "-c", LOADING, path])) for _ in range(3)
        )


def lookups() -> Contenders:
    problem = autotune.Gemm(m=48, n=4096, k=4096)
    return {"repeated lookup": lambda: autotune.lookup(problem, arch="sm90")}


def gpu_calls() -> list[Contenders]:
    import cupy
    import torch
    from torch.nn import functional

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, w, bias, y, experts = random(16, 256), random(256, 256), random(256), random(16, 256), random(2, 256, 256).mT
    b, offsets = w.T, torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    image, filters = random(1, 8, 8, 64).permute(0, 3, 1, 2), random(64, 3, 3, 64).permute(0, 3, 1, 2)  # channels last
    cupy_x, cupy_b = cupy.from_dlpack(x.half()), cupy.from_dlpack(w.half()).T
    call, cupy_call = autotune.prepare(autotune.matmul, x, b), autotune.prepare(autotune.matmul, cupy_x, cupy_b)
    conv_call = autotune.prepare(autotune.conv, image, filters, padding=1)
    buffers = itertools.cycle([(random(16, 256), random(256, 256).T, random(16, 256)) for _ in range(BUFFERS)])
    results: deque[object] = deque(maxlen=BUFFERS)  # kept alive, so that the next gets another address

    def never_repeated() -> Iterator[tuple[torch.Tensor, ...]]:
        """Views for all of one row's calls, so that none finds a remembered argument block."""
        count = CALLS * ROUNDS
        xs, ws, ys = (random(count * STEP + like.numel()) for like in (x, w, y))

        def view(buffer: torch.Tensor, like: torch.Tensor, number: int) -> torch.Tensor:
            return buffer.as_strided(like.shape, like.stride(), number * STEP)

        return iter([(view(xs, x, i), view(ws, b, i), view(ys, y, i)) for i in range(count)])

    def over(
        arrays: Iterator[tuple[torch.Tensor, ...]], product: Callable[..., object], *, out: bool = False
    ) -> Callable[[], None]:
        def next_call() -> None:
            x, b, y = next(arrays)
            results.append(product(x, b, out=y) if out else product(x, b))

        return next_call

    return [
        {
            "torch.mm": lambda: torch.mm(x, b),
            "torch.mm(out=)": lambda: torch.mm(x, b, out=y),
            "prepared(out=)": lambda: call(x, b, out=y),
            "prepared": lambda: call(x, b),
            "matmul(out=)": lambda: autotune.matmul(x, b, out=y),
            "matmul": lambda: autotune.matmul(x, b),
            "matmul with a number": lambda: autotune.matmul(x, b, epilogue="acc * scale", scale=0.5),
        },
        {
            "torch.mm, rotating": over(buffers, torch.mm),
            "prepared(out=), rotating": over(buffers, call, out=True),
            "prepared, rotating": over(buffers, call),
            "matmul, rotating": over(buffers, autotune.matmul),
        },
        {
            "torch.mm, new": over(never_repeated(), torch.mm),
            "prepared(out=), new": over(never_repeated(), call, out=True),
            "prepared, new": over(never_repeated(), call),
            "matmul, new": over(never_repeated(), autotune.matmul),
        },
        {
            "F.linear with bias": lambda: functional.linear(x, w, bias),
            "matmul with bias": lambda: autotune.matmul(x, b, epilogue="bias", bias=bias),
        },
        {
            "torch._grouped_mm": lambda: torch._grouped_mm(x, experts, offsets),
            "grouped_matmul": lambda: autotune.grouped_matmul(x, experts, offsets),
        },
        {
            "F.conv2d": lambda: functional.conv2d(image, filters, padding=1),
            "prepared conv": lambda: conv_call(image, filters),
            "conv": lambda: autotune.conv(image, filters, padding=1),
        },
        {
            "cupy.matmul": lambda: cupy.matmul(cupy_x, cupy_b),
            "prepared on CuPy": lambda: cupy_call(cupy_x, cupy_b),
            "matmul on CuPy": lambda: autotune.matmul(cupy_x, cupy_b),
        },
    ]


def report(groups: list[Contenders], wait: Callable[[], object]) -> None:
    def host_us(call: Callable[[], object]) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    rounds = [{name: host_us(call) for group in groups for name, call in group.items()} for _ in range(ROUNDS)]
    for group in groups:
        medians, peer = {name: statistics.median(each[name] for each in rounds) for name in group}, next(iter(group))
        for name, median_us in medians.items():
            ratio = "" if name == peer else f"  {median_us / medians[peer]:.2f}x {peer}"
            print(f"{name:28} {median_us:6.2f} us{ratio}", flush=True)


if __name__ == "__main__":
    if driver.device_count():
        import torch

        print(torch.cuda.get_device_name())
        report(gpu_calls(), torch.cuda.synchronize)
    report([lookups()], lambda: None)
    print(f"import, and load {ENTRIES:,} entries: {loading_seconds():.3f} s")
