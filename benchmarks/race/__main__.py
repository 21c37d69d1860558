"""Races jaxcurv's defaults against tuned AdamW, Muon and kfac-jax, to AdamW's best held-out loss.

Results merge into the output folder by task and optimizer, so a race can run in parts. The tuning
record fixes each run's number of steps from timings on the machine that made it. To give another
machine its own budget, pass --tune and a new --tuning file, and then race with that file.
"""

import argparse
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Sequence

from benchmarks.race import heats, records, report, runner, tasks, tuning
from examples import fashion_mnist

_ROOT = pathlib.Path(__file__).parents[2]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("--tasks", nargs="+", choices=tasks.TASKS, default=tasks.TASKS)
    add("--optimizers", nargs="+", choices=runner.OPTIMIZERS, default=runner.OPTIMIZERS)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="one seed and a tenth of the steps")
    mode("--tune", action="store_true", help="search for settings and horizons; do not race")
    add("--resume", action="store_true", help="skip what the output folder already holds")
    add("--tuning", type=pathlib.Path, default=tuning.PATH, metavar="FILE", help="tuning record")
    add(
        "--output",
        type=pathlib.Path,
        metavar="FOLDER",
        help="default: benchmarks/race/results, or build/race with --quick",
    )
    add("--kfac-jax-python", metavar="PATH", help="a Python that has kfac-jax 0.0.8 and optax")
    add("--no-report", action="store_true", help="write only results.json")
    fashion_mnist.add_data_argument(parser)
    args = parser.parse_args(argv)
    if args.kfac_jax_python and not shutil.which(args.kfac_jax_python):
        parser.error(f"--kfac-jax-python: {args.kfac_jax_python} is not a program")
    args.output = args.output or _ROOT / ("build/race" if args.quick else "benchmarks/race/results")
    args.results = args.output / "results.json"
    return args


def _delegate(args: argparse.Namespace, task: str) -> None:
    """Runs kfac-jax's part of this command in its own environment, on the same files."""
    python = pathlib.Path(shutil.which(args.kfac_jax_python)).absolute()
    command = [python, "-m", "benchmarks.race", "--tasks", task, "--optimizers", "kfac-jax"]
    command += [f"--{flag}" for flag in ("quick", "tune") if getattr(args, flag)]
    command += [
        f"--{name}={getattr(args, name).resolve()}" for name in ("tuning", "output", "data")
    ]
    env = dict(os.environ)
    if task == "autoencoder":
        # With XNNPACK, JAX 0.8.1 miscompiles this model's step, and even Adam diverges.
        env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} --xla_cpu_use_xnnpack=false".strip()
    if subprocess.run([*command, "--no-report"], cwd=_ROOT, env=env).returncode:
        sys.exit(f"kfac-jax's process failed on {task}. Pass --resume to keep the finished runs.")


def _tune(args: argparse.Namespace, task: str, optimizer: str) -> None:
    tuner = tuning.Tuner(tasks.load(task, args.data), optimizer, args.tuning)
    if optimizer == "kfac-jax":
        try:
            runner.run(tuner.task, optimizer, steps=1, **tuning.STARTS[task][optimizer])
        except Exception as error:  # Which models it refuses, and how, is one of the results.
            message = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"kfac-jax does not run on {task}: {message}")
            tuner.save(error=message)
            return
    tuner.tune()


def _race(args: argparse.Namespace, task: str, optimizers: list[str]) -> None:
    tuned = {name: tuning.chosen(task, name, args.tuning) for name in optimizers}
    results = {name: {"error": x["error"]} for name, x in tuned.items() if "error" in x}
    runnable = {name: x for name, x in tuned.items() if name not in results}
    goal = None if "adam" in tuned else heats.target(records.read(args.results)[task]["adam"])
    results |= heats.heat(tasks.load(task, args.data), runnable, goal, args.quick)
    for name, result in results.items():
        records.update(args.results, task, name, result)


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    for task in args.tasks:
        done = records.read(args.results).get(task, {})
        # Adam sets the target, so it runs, asked for or not.
        wanted = {*args.optimizers, *(() if args.tune or "adam" in done else ["adam"])}
        if args.resume and not args.tune:
            wanted -= done.keys()
        at_hand = importlib.util.find_spec("kfac_jax") and not args.kfac_jax_python
        here = [x for x in runner.OPTIMIZERS if x in wanted and (x != "kfac-jax" or at_hand)]
        if args.tune:
            for optimizer in here:
                _tune(args, task, optimizer)
        elif here:
            _race(args, task, here)
        if "kfac-jax" in wanted and args.kfac_jax_python:
            _delegate(args, task)
        elif "kfac-jax" in wanted and not at_hand:
            print(f"Skipping kfac-jax on {task}: pass --kfac-jax-python to include it.")
    if not (args.tune or args.no_report):
        results = records.read(args.results)
        table = report.table(results)
        (args.output / "results.md").write_text(table, encoding="utf-8")
        print(table)
        report.plot(results, args.output / "curves.png")
        print(f"Wrote results.json, results.md and curves.png to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (fashion_mnist.DataError, tuning.NotTunedError) as error:
        sys.exit(str(error))
