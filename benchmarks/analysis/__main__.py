"""Times `laplace` and `influence` beside laplace-torch and kronfluence, on Linux.

    python -m venv .venv-peers
    .venv-peers/bin/pip install laplace-torch kronfluence
    python -m benchmarks.analysis --peer-python .venv-peers/bin/python

Both sides get the same float32 weights and batches, and their results must agree. Each runs in its
own process, whose peak resident memory is given. A time is the best of up to five calls after the
first. That one, in which JAX compiles and PyTorch imports, is given apart.
"""

import argparse
import json
import subprocess
import sys

import numpy as np

from benchmarks.analysis import problems


def run(python, *args):
    command = [python, "-W", "ignore", "-m", "benchmarks.analysis.worker", *map(str, args)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def compare(title, own, other):
    for name, job in own["jobs"].items():
        rival = other["jobs"][name]
        figures = f"{job['seconds']:9.3f}{rival['seconds']:10.3f}"
        figures += f"{rival['seconds'] / job['seconds']:8.1f}"
        figures += f"{job['first']:9.1f}{rival['first']:7.1f}"
        print(f"{f'{title} {name}':30}{figures}", flush=True)
    sizes = own["megabytes"], other["megabytes"]
    print(f"{f'{title} peak MiB':30}{sizes[0]:9.0f}{sizes[1]:10.0f}{sizes[1] / sizes[0]:8.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-python", help="without it, times ten times the data instead")
    parser.add_argument("--networks", nargs="+", choices=problems.LARGE, default=[*problems.LARGE])
    parser.add_argument("--examples", type=int, default=1024)
    args = parser.parse_args()
    other = "peer, s" if args.peer_python else "10×, s"
    print(f"{'':30}{'s':>9}{other:>10}{'ratio':>8}{'first calls, s':>16}")
    for network in args.networks:
        for tool in "laplace", "influence":
            problem = tool, network, args.examples
            own = run(sys.executable, "jaxcurv", *problem, 1)
            if not args.peer_python:
                compare(f"{network} {tool}", own, run(sys.executable, "jaxcurv", *problem, 10))
                continue
            peer = run(args.peer_python, "peer", *problem, 1)
            compare(f"{network} {tool}", own, peer)
            for name, job in own["jobs"].items():
                x, y = np.array(job["sample"]), np.array(peer["jobs"][name]["sample"])
                assert np.linalg.norm(x - y) <= 0.02 * np.linalg.norm(y), f"{name} differs"


if __name__ == "__main__":
    main()
