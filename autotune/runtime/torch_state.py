"""Whether a call must go through autotune.torch. Every call asks, so PyTorch's own functions are looked up once."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

_in_dynamo: Any = None
_compiler: Any = None
_autocasting: Any = None
_forward_ad: Any = None


def torch_takes_over(first: Any) -> bool:
    """Whether `first` is a tensor while PyTorch is tracing, casting or carrying tangents. Dynamo reads this code."""
    if _in_dynamo is None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(first, getattr(torch, "Tensor", ())):
            return False
        if torch.compiler.is_dynamo_compiling():
            return True
        _bind(torch)
    if _in_dynamo() or _compiler._is_compiling_flag or _autocasting() or _forward_ad._current_level >= 0:
        return isinstance(first, sys.modules["torch"].Tensor)
    return False


def _bind(torch: Any) -> None:
    global _in_dynamo, _compiler, _autocasting, _forward_ad
    _compiler, _autocasting, _forward_ad = torch.compiler, torch.is_autocast_enabled, torch.autograd.forward_ad
    _in_dynamo = torch.compiler.is_dynamo_compiling  # last, since other threads test it


@contextmanager
def without_gradients() -> Iterator[None]:
    """For looking at tensors without computing with them."""
    with sys.modules["torch"].no_grad() if sys.modules.get("torch") else nullcontext():
        yield
