"""Benchmarks. Run `python -m benchmarks` for the CPU suite, from the repository root."""
