"""Host time of a call beside PyTorch's own, on products that the GPU keeps up with: python -m benchmarks.host_time"""

import statistics
import time
from collections.abc import Callable

import torch

import autotune

CALLS, ROUNDS = 300, 15


def contenders() -> dict[str, Callable[[], object]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, w, bias, y, experts = random(16, 256), random(256, 256), random(256), random(16, 256), random(2, 256, 256).mT
    b, offsets = w.T, torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    call = autotune.prepare(autotune.matmul, x, b)
    return {
        "torch.mm": lambda: torch.mm(x, b),
        "torch.mm(out=)": lambda: torch.mm(x, b, out=y),
        "F.linear with bias": lambda: torch.nn.functional.linear(x, w, bias),
        "torch._grouped_mm": lambda: torch._grouped_mm(x, experts, offsets),
        "prepared(out=)": lambda: call(x, b, out=y),
        "prepared": lambda: call(x, b),
        "matmul(out=)": lambda: autotune.matmul(x, b, out=y),
        "matmul": lambda: autotune.matmul(x, b),
        "matmul with bias": lambda: autotune.matmul(x, b, epilogue="bias", bias=bias),
        "grouped_matmul": lambda: autotune.grouped_matmul(x, experts, offsets),
    }


def host_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


if __name__ == "__main__":
    calls = contenders()
    rounds = [{name: host_us(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
    print(torch.cuda.get_device_name())
    for name, median_us in medians.items():
        print(f"{name:24} {median_us:6.2f} us  {median_us / medians['torch.mm']:.2f}x torch.mm")
