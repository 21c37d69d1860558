"""The time of a step, for every optimizer in turns. It needs an idle machine."""

import pathlib
import time
from typing import Any

import numpy as np

from benchmarks.race import losses, optimizers, records, trials, tuning
from benchmarks.race.tasks import Run, Task

TURNS = 10
STEPS_IN_A_TURN = 10  # A whole period of SOAP's refreshes.
PAUSE = 0.2  # Seconds, in which OpenBLAS's threads stop spinning after SOAP's decompositions.


def _compiled_run(task: Task, optimizer: str, folder: pathlib.Path) -> Run:
    """A run at its first step, after another has compiled its program and done a refresh."""
    settings = {}
    if optimizer != "kfac":
        peer = "adamw" if optimizer == "floor" else optimizer
        settings = trials.read(folder, task.name, peer).get("chosen")
        settings = settings or tuning.first_settings(task.name, peer)
    task = optimizers.as_run_by(task, optimizer)
    arguments = task, *optimizers.prepare(task, optimizer, settings), task.steps
    Run(*arguments).advance(STEPS_IN_A_TURN + 1)
    return Run(*arguments)


def _time(run: Run, stop: int) -> float:
    start = time.perf_counter()
    run.advance(stop)
    return time.perf_counter() - start


def run(task: Task, folder: pathlib.Path) -> None:
    """Saves each optimizer's `seconds` at some numbers of `steps`, without compilation.

    The peers' steps cost the same throughout, so they are sampled. `kfac` refreshes more often
    early on, so it does its whole run, and its clock is also read at each shorter horizon.
    """
    others = {n: _compiled_run(task, n, folder) for n in (*optimizers.peers(task.name), "floor")}
    kfac = _compiled_run(task, "kfac", folder)
    readings = {name: [(0, 0.0)] for name in (*others, "kfac")}

    def time_steps(name: str, run: Run, count: int) -> None:
        steps, seconds = readings[name][-1]
        readings[name].append((steps + count, seconds + _time(run, run.step + count)))

    for turn in range(1, TURNS + 1):
        for name, other in others.items():
            time.sleep(PAUSE)
            other.advance(other.step + 1)  # Brings its arrays back into the processor's cache.
            time_steps(name, other, STEPS_IN_A_TURN)
        end = task.steps * turn // TURNS
        for stop in sorted({end, *losses.shorter_horizons(task.steps)}):
            if kfac.step < stop <= end:
                time_steps("kfac", kfac, stop - kfac.step)
    entries = {
        name: {
            "steps": [steps for steps, _ in pairs],
            "seconds": [records.rounded(seconds) for _, seconds in pairs],
            "environment": records.environment(),
        }
        for name, pairs in readings.items()
    }
    records.update(folder / "clock.json", task.name, entries)
    print(task.name, *(f"{n} {1e3 * mean_step(e):.2f} ms" for n, e in entries.items()), flush=True)


def mean_step(entry: dict[str, Any], steps: float | None = None) -> float:
    """The mean seconds of the first `steps` steps, or of all that were timed if those are fewer."""
    steps = min(steps or np.inf, entry["steps"][-1])
    return float(np.interp(steps, entry["steps"], entry["seconds"]) / steps)
