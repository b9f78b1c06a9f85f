"""Turns a config into a cubin, and estimates its time."""
