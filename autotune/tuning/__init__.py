"""The search for each problem's fastest kernel: studies, samplers, the worker and what it measures."""
