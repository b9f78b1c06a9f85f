# ruff: noqa: F401, F811
"""A user's kernel on PyTorch's tensors."""

import pytest

import autotune
from autotune import InputError
from autotune.runtime import driver
from autotune.runtime.table import KernelEntry, Table
from tests import custom_machine
from tests.test_custom_tuning import PROBLEM, good_scale
from tests.torch_machines import cpu, cuda, device, torch


def loaded_input(device):
    """The kernel's x, with a made-up winner in place."""
    (config,), gpu = good_scale.configs(PROBLEM), driver.describe_device(0)
    entry = KernelEntry(PROBLEM, config, gpu, driver.current_toolchain(), 10.0, 0.1, 10.0, 30.0, "reference")
    autotune.load(Table(kernel_entries=(entry,)))
    return torch.arange(PROBLEM.n, dtype=torch.float32, device=device)


@pytest.fixture
def x(device, monkeypatch):
    if device == "cpu":
        custom_machine.install(monkeypatch)
    return loaded_input(device)


def test_tensors_go_in_and_come_out_and_autograd_learns_of_a_write(x):
    y = good_scale.run(PROBLEM, x)
    assert (type(y), y.dtype, y.device) == (torch.Tensor, x.dtype, x.device) and torch.equal(y, 3 * x)
    loss = (torch.ones_like(y, requires_grad=True) * y).sum()
    assert good_scale.run(PROBLEM, x, y=y, factor=-2) is y and torch.equal(y, -2 * x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_comes_only_from_the_users_own_function(x):
    class Scale(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, tensor: good_scale.run(PROBLEM, tensor))

    weight = torch.nn.Parameter(x.clone())
    for inputs in ({"x": weight}, {"x": x, "y": weight}):
        with pytest.raises(InputError, match="needs a gradient"):
            good_scale.run(PROBLEM, **inputs)
    y = Scale.apply(weight)
    y.backward(2 * x)
    assert torch.equal(y, 3 * x) and torch.equal(weight.grad, 6 * x)


def test_tensors_unlike_those_verified_are_refused(x):
    long = x.new_zeros(2 * len(x))
    for arguments, cause in [
        ({"x": x.bfloat16()}, "not bf16"),
        ({"x": long[::2]}, "contiguous"),
        ({"x": long[1 : len(x) + 1]}, "aligned to 16"),
        ({"x": x, "y": x}, "y overlaps x"),
        ({"x": x, "y": x.cpu().numpy()}, "among PyTorch arrays"),
        ({"x": x, "factor": x[0]}, "must be a number"),
    ]:
        with pytest.raises(InputError, match=cause):
            good_scale.run(PROBLEM, **arguments)


@pytest.mark.gpu
def test_a_launch_follows_pytorchs_stream_into_a_graph(cuda):
    x = loaded_input(cuda)
    good_scale.run(PROBLEM, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = good_scale.run(PROBLEM, x)
    x += 1
    graph.replay()
    assert torch.equal(y, 3 * x)
