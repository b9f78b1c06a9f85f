"""PyTorch tensors on the emulated GPU, or on the real one."""

from contextlib import nullcontext
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from autotune.fusion.torch_walk import torch_dtype  # noqa: E402
from autotune.runtime import lookup, torch_state  # noqa: E402
from autotune.runtime.dispatch import Settings  # noqa: E402
from autotune.runtime.libraries import LIBRARIES  # noqa: E402
from autotune.runtime.operands import View  # noqa: E402
from autotune.runtime.torch_arrays import TorchArrays  # noqa: E402
from autotune.torch import routing  # noqa: E402


class EmulatedTensors(TorchArrays):
    """CPU tensors count as the emulated GPU's."""

    def __init__(self):
        super().__init__()
        self.stream = lambda _: 0

    def view(self, array, dtype):
        return View(array.data_ptr(), tuple(array.shape), array.stride(), dtype, 0)

    def allocator(self, view):
        empty = partial(torch.empty_strided, view.shape, view.strides, dtype=torch_dtype(view.dtype))
        return lambda: empty().fill_(torch.nan if view.dtype[:2] in ("bf", "fp") else 1)

    def workspace(self, size, device, stream):
        self.held = torch.empty(size + 256, dtype=torch.uint8)
        return nullcontext(self.held.data_ptr() + -self.held.data_ptr() % 256)


@pytest.fixture
def cpu(emulated, monkeypatch):
    for kind in routing.PLAIN_TENSORS:
        monkeypatch.setitem(LIBRARIES, kind, EmulatedTensors())
    monkeypatch.setattr(routing, "gpu_of", lambda tensor: None if tensor.is_meta else 0)
    torch_state._bind(torch)
    monkeypatch.setattr(torch_state, "_autocasting", partial(torch.is_autocast_enabled, "cpu"))
    torch.manual_seed(0)
    torch.compiler.reset()
    return "cpu"


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    yield "cuda"
    lookup.unload()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def launched(monkeypatch):
    """The problems that our kernels have run."""
    problems = []
    monkeypatch.setattr(Settings, "recorders", (problems.append,))
    return problems


def assert_near(got, wanted, share=0.02):
    """Within a share of the largest element."""
    assert got.shape == wanted.shape
    limit = share * wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(got.double().cpu(), wanted.double().cpu(), rtol=0, atol=limit + 1e-12)
