"""Checks and times each workload beside the installed peers. Run as `python -m benchmarks`."""
