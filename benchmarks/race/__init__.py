"""A race to the held-out loss of tuned Adam: `python -m benchmarks.race --help`."""
