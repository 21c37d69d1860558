"""Runs one optimizer on one task with its tuned settings, on the clock and for every seed."""

import math
import statistics
from typing import Any

from benchmarks.race import records, runner, tuning
from benchmarks.race.runner import Curve
from benchmarks.race.tasks import Task


def curves(result: dict[str, Any]) -> list[Curve]:
    """The curves of an entry that `heat` returned."""
    return [
        Curve(**run | {"losses": [math.inf if x is None else x for x in run["losses"]]})
        for run in result["runs"]
    ]


def target(result: dict[str, Any]) -> float:
    """The median over seeds of the best held-out loss. Adam's is everyone's target."""
    return statistics.median(curve.best for curve in curves(result))


def heat(
    task: Task, optimizer: str, tuned: dict[str, Any], goal: float, quick: bool = False
) -> dict[str, Any]:
    """Runs at the tuned horizon, and at longer ones of the ladder while most seeds miss `goal`.

    `quick` takes one seed and a tenth of the steps.
    """
    seeds, share = (tuning.SEEDS[:1], 0.1) if quick else (tuning.SEEDS, 1.0)
    horizons = sorted(h for h in tuning.LADDER if h >= tuned["horizon"])
    first = None
    for horizon in horizons:
        steps = math.ceil(tuned["steps"] * (horizon / tuned["horizon"]) * share)
        runs: list[Curve] = []
        for seed in seeds:
            settings = tuned["chosen"] | {"steps": steps, "seed": seed, "memory": first is None}
            runs.append(curve := runner.run(task, optimizer, **settings))
            first = first or curve
            print(
                f"{task.name}, {optimizer}, seed {seed}: held-out loss {curve.best:.5g} "
                f"in {curve.steps[-1]} steps and {curve.seconds[-1]:.1f} s",
                flush=True,
            )
            if horizon < horizons[-1] and sum(run.best > goal for run in runs) > len(seeds) / 2:
                break
        else:
            break
    beside = {}
    if optimizer == "jaxcurv":
        settings = {"batch_size": tuned["chosen"]["batch_size"], "learning_rate": 1e-3}
        count = min(steps, 200)
        adam = runner.run(task, "adam", steps=count, evaluations=2, memory=True, **settings)
        beside["adam_on_this_batch"] = {
            "seconds_per_step": records.rounded(adam.fastest_step),
            "peak_bytes": adam.peak_bytes,
            "state_bytes": adam.state_bytes,
        }
    return beside | {
        "environment": records.environment(),
        "settings": tuned["chosen"],
        "horizon": horizon * share,
        # Later runs may find their programs compiled already.
        "compile_seconds": records.rounded(first.compile_seconds),
        "peak_bytes": first.peak_bytes,
        "state_bytes": first.state_bytes,
        "runs": [
            {
                "steps": run.steps,
                "seconds": [records.rounded(x) for x in run.seconds],
                "losses": [records.rounded(x) for x in run.losses],
            }
            for run in runs
        ],
    }
