"""Saved bytes against PyTorch, real peak memory, and planning time: `python -m benchmarks.memory`."""
