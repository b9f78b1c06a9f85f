"""PyTorch: gradients, autocast and tracing for our calls, and recording and accelerating any model."""

from autotune.torch.layers import Acceleration, accelerate
from autotune.torch.recording import Recording, record
from autotune.torch.routing import Decision, decisions

__all__ = ["Acceleration", "Decision", "Recording", "accelerate", "decisions", "record"]
