"""Records a model's workload, tunes it, accelerates the model, and times it beside the stock one in CUDA graphs."""

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

import autotune
import autotune.torch

# (toy sizes?) -> a model with random weights, and its input. In training mode the model returns its loss.
Build = Callable[[bool], tuple[torch.nn.Module, torch.Tensor]]
Step = Callable[[], object]
TOLERANCE = 0.05  # of the norm of the stock result: both sides round each layer to bf16
ROUNDS, REPLAYS = 15, 5


def results(model: torch.nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    """The output, and in training the gradients."""
    model.zero_grad()
    with torch.set_grad_enabled(model.training):
        y = model(x)
    if model.training:
        y.backward()
    return [y.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]


def difference(stock: torch.nn.Module, other: torch.nn.Module, x: torch.Tensor) -> float:
    """The larger relative error, of the output or of all gradients together."""
    norm = torch.nn.utils.get_total_norm
    wanted, got = ([each.float() for each in results(model, x)] for model in (stock, other))
    errors = [mine - theirs for mine, theirs in zip(got, wanted, strict=True)]
    parts = [slice(1), slice(1, None)] if stock.training else [slice(1)]
    return torch.stack([norm(errors[part]) / norm(wanted[part]) for part in parts]).max().item()


def captured(model: torch.nn.Module, x: torch.Tensor) -> Step:
    """One step as a CUDA graph. In training it ends with AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True, capturable=True)

    def step() -> None:
        results(model, x)
        if model.training:
            optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    return lambda: (graph.replay(), optimizer)  # the graph uses the optimizer's state, but does not own it


def times_ms(steps: dict[str, Step]) -> dict[str, list[float]]:
    """Interleaved, so that all meet the same clocks."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            step()
            start.record()
            for _ in range(REPLAYS):
                step()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / REPLAYS)
    return times


def main(name: str, build: Build) -> None:
    parser = argparse.ArgumentParser(description=f"{name}: record, tune, accelerate, compare.")
    parser.add_argument("--out", type=Path, default=Path("run", name), help="for the workload, table and report")
    parser.add_argument("--seconds", type=float, help="a limit for tuning")
    parser.add_argument("--table", type=Path, help="use this table, and do not tune")
    parser.add_argument("--compile", action="store_true", help="also time both models through torch.compile")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the steps")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, and PyTorch built with CUDA")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # stock PyTorch at its best
    with torch.device("cuda"):
        stock, x = build(options.toy)

    workload = options.out / "workload.csv"
    workload.unlink(missing_ok=True)  # a recording adds to what the file holds
    with autotune.torch.record(workload):
        results(stock, x)
    autotune.load(options.table or autotune.tune(workload, out=options.out, seconds=options.seconds))
    ours = copy.deepcopy(stock)
    print(autotune.torch.accelerate(ours))

    error, decisions = difference(stock, ours, x), autotune.torch.decisions().values()
    print(f"{sum(each.ours for each in decisions)} of the routed layers' {len(decisions)} problems run on our kernels")
    print(f"relative difference from stock PyTorch: {error:.2g}")
    models = {"stock": stock, "accelerated": ours}
    if options.compile:
        models |= {f"{label}, compiled": torch.compile(copy.deepcopy(m), dynamic=False) for label, m in models.items()}
    times = times_ms({label: captured(model, x) for label, model in models.items()})
    print(f"{name} on {torch.cuda.get_device_name()}, median and interquartile range:")
    for label, each in times.items():
        low, median, high = statistics.quantiles(each)
        print(f"  {label:22}{median:9.3f} ms ± {high - low:.3f}  {statistics.median(times['stock']) / median:.2f}x")
    if not error <= TOLERANCE:
        raise SystemExit(f"the results differ by more than {TOLERANCE}, so these times count for nothing")
