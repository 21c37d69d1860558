"""Runs optimizers on one task with their tuned settings, on the clock and for every seed."""

import math
import statistics
from typing import Any

from benchmarks.race import records, runner, tuning
from benchmarks.race.runner import Curve
from benchmarks.race.tasks import Task

Entry = dict[str, Any]
_BESIDE = "adam_on_this_batch"


def curves(result: dict[str, Any]) -> list[Curve]:
    """The curves of an entry that `heat` returned."""
    return [
        Curve(**run | {"losses": [math.inf if x is None else x for x in run["losses"]]})
        for run in result["runs"]
    ]


def target(result: dict[str, Any]) -> float:
    """The median over seeds of the best held-out loss. Adam's is everyone's target."""
    return statistics.median(curve.best for curve in curves(result))


def _steps(tuned: Entry, horizon: float, quick: bool) -> int:
    return math.ceil(tuned["steps"] * (horizon / tuned["horizon"]) * (0.1 if quick else 1))


def _in_turns(task: Task, runs: dict[str, Entry], quick: bool) -> dict[str, list[Curve]]:
    """Each of `runs` for every seed, in turns."""
    found: dict[str, list[Curve]] = {name: [] for name in runs}
    for seed in tuning.SEEDS[: 1 if quick else None]:
        memory = seed == tuning.SEEDS[0]
        turns = [runner.stretches(task, seed=seed, memory=memory, **run) for run in runs.values()]
        for name, curve in zip(runs, runner.in_turns(*turns), strict=True):
            found[name].append(curve)
            print(
                f"{task.name}, {name}, seed {seed}: held-out loss {curve.best:.5g} "
                f"in {curve.steps[-1]} steps and {curve.seconds[-1]:.1f} s",
                flush=True,
            )
    return found


def _goes_on(horizon: float, loss: float, goal: float) -> bool:
    """Whether a run that misses gets more time; past the budget, only if it is within a tenth."""
    longest = max(tuning.OVERTIME) if loss < 1.1 * goal else tuning.BUDGET
    return loss > goal and horizon < longest


def heat(task: Task, tuned: dict[str, Entry], goal: float | None, quick: bool) -> dict[str, Entry]:
    """Races optimizers at their tuned horizons, and at longer ones while most seeds miss `goal`.

    If Adam is among them, it sets the goal. `quick` takes one seed and a tenth of the steps.
    """
    results: dict[str, Entry] = {}
    horizons = {name: entry["horizon"] for name, entry in tuned.items()}
    while horizons:
        runs = {
            name: tuned[name]["chosen"]
            | {"optimizer": name, "steps": _steps(tuned[name], x, quick)}
            for name, x in horizons.items()
        }
        if "jaxcurv" in runs:
            runs[_BESIDE] = runs["jaxcurv"] | {"optimizer": "adam", "learning_rate": 1e-3}
            runs[_BESIDE]["steps"] = min(runs["jaxcurv"]["steps"], 150)
        entries = {name: _entry(found) for name, found in _in_turns(task, runs, quick).items()}
        for name, horizon in horizons.items():
            if name in results:
                # Only the first heat compiles from nothing.
                entries[name]["compile_seconds"] = results[name]["compile_seconds"]
            results[name] = {"settings": tuned[name]["chosen"], "horizon": horizon} | entries[name]
        if "jaxcurv" in runs:
            results["jaxcurv"][_BESIDE] = entries[_BESIDE]
        goal = target(results["adam"]) if "adam" in results else goal
        horizons = {
            name: min(x for x in tuning.LADDER + tuning.OVERTIME if x > horizon)
            for name, horizon in horizons.items()
            if not quick and _goes_on(horizon, target(results[name]), goal)
        }
    return results


def _entry(runs: list[Curve]) -> Entry:
    return {
        "environment": records.environment(),
        # Later runs may find their programs compiled already.
        "compile_seconds": records.rounded(runs[0].compile_seconds),
        "peak_bytes": runs[0].peak_bytes,
        "state_bytes": runs[0].state_bytes,
        "runs": [
            {
                "steps": run.steps,
                "seconds": [records.rounded(x) for x in run.seconds],
                "losses": [records.rounded(x) for x in run.losses],
            }
            for run in runs
        ],
    }
