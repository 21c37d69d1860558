"""The race by steps, whose results do not depend on how busy the machine is."""

import itertools
import math
import pathlib
from collections.abc import Callable, Collection

from benchmarks.race import optimizers, trials, tuning
from benchmarks.race.tasks import Task
from benchmarks.race.trials import Trials


def shorter_horizons(steps: int) -> list[int]:
    """Half of `steps`, a quarter and so on, down to 4 steps."""
    return [steps >> i for i in range(1, steps.bit_length() - 2)]


def climb(loss: Callable[[int], float], steps: int, targets: Collection[float]) -> None:
    """Runs horizons until each target lies between two, at most 1.5 times `steps` long."""
    if loss(steps) > min(targets):
        loss(steps * 3 // 2)
    for horizon in (steps, *shorter_horizons(steps)):
        if loss(horizon) > max(targets):
            break


def steps_to(target: float, ladder: dict[int, float]) -> float:
    """The horizon from which on the ladder's losses reach `target`; infinite if the last misses.

    Between two horizons, the loss's logarithm is taken to be linear in the steps'. Nothing is
    extrapolated: if every horizon reaches the target, the answer is the shortest.
    """
    rungs = sorted(ladder.items(), reverse=True)
    if rungs[0][1] > target:
        return math.inf
    for (long, low), (short, high) in itertools.pairwise(rungs):
        if high > target:
            return long * (short / long) ** (math.log(target / low) / math.log(high / low))
    return rungs[-1][0]


def run(task: Task, names: Collection[str], folder: pathlib.Path, seeds: int) -> None:
    """Fills in the named optimizers' missing runs. A peer is tuned first if it has not been."""
    targets = []
    for peer in optimizers.peers(task.name):
        if peer in names:
            if "chosen" not in trials.read(folder, task.name, peer):
                tuning.tune(task, peer, folder)
            Trials(task, peer, folder).median(seeds)
        targets += trials.medians(trials.read(folder, task.name, peer)).values()
    if "kfac" in names:
        kfac = Trials(task, "kfac", folder)
        kfac.median(seeds)
        if targets:
            climb(lambda steps: kfac.median(seeds, steps), task.steps, targets)
    if "kfac-unscheduled" in names and "adamw" in optimizers.peers(task.name):
        Trials(task, "kfac-unscheduled", folder).median(seeds)
