"""Tuning and dispatch for a user's own CUDA kernel. docs/custom-kernels.md is the manual."""
