"""The products that can be tuned. One frozen value is the key in studies, tables and caches."""

from autotune.problems.conv import Conv, ConvDgrad, ConvWgrad
from autotune.problems.gemm import SCALE_BLOCK, Gemm, GroupedGemm, ImplicitGemm
from autotune.problems.kernel import KernelProblem
from autotune.problems.typed import MAX_SIZE, TMA_ALIGNMENT

__all__ = [
    "MAX_SIZE",
    "SCALE_BLOCK",
    "TMA_ALIGNMENT",
    "AnyProblem",
    "Conv",
    "ConvDgrad",
    "ConvWgrad",
    "Gemm",
    "GroupedGemm",
    "ImplicitGemm",
    "KernelProblem",
    "Problem",
]

Problem = Gemm | GroupedGemm | Conv | ConvDgrad | ConvWgrad
AnyProblem = Problem | KernelProblem  # what the tuner takes
