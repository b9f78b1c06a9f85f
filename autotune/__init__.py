"""Finds, verifies and dispatches fast GPU kernels."""
