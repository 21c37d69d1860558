"""`kfac` with nothing tuned, beside tuned peers: `python -m benchmarks.race --help`."""
