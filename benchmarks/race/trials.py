"""Training runs, each saved as it ends and never run twice."""

import hashlib
import math
import pathlib
import statistics
from typing import Any

from benchmarks.race import optimizers, records, tasks
from benchmarks.race.optimizers import Settings
from benchmarks.race.tasks import Task

Entry = dict[str, Any]


def _path(folder: pathlib.Path, optimizer: str) -> pathlib.Path:
    return folder / ("kfac.json" if optimizer in optimizers.KFACS else "peers.json")


def read(folder: pathlib.Path, task: str, optimizer: str) -> Entry:
    """An optimizer's `trials` on a task, its `chosen` settings, and the task's `steps`."""
    return records.read(_path(folder, optimizer)).get(task, {}).get(optimizer, {})


def _loss(row: dict[str, Any]) -> float:
    return math.inf if row["loss"] is None else row["loss"]


def by_horizon(entry: Entry) -> dict[int, list[float]]:
    """For each length of run, shortest first, the seeds' losses with the chosen settings."""
    losses: dict[int, list[float]] = {}
    if "chosen" in entry:
        for row in sorted(entry["trials"], key=lambda row: row["steps"]):
            if entry["chosen"].items() <= row.items():
                losses.setdefault(row["steps"], []).append(_loss(row))
    return losses


def medians(entry: Entry) -> dict[int, float]:
    return {steps: statistics.median(losses) for steps, losses in by_horizon(entry).items()}


class Trials:
    """One optimizer's runs on one task.

    `kfac`'s runs are dropped once its step is another computation than the one that made them.
    """

    def __init__(self, task: Task, optimizer: str, folder: pathlib.Path) -> None:
        self.task = optimizers.as_run_by(task, optimizer)
        self.optimizer, self.folder = optimizer, folder
        self.entry = {"trials": []} | read(folder, task.name, optimizer)
        self.entry["steps"] = self.task.steps
        if optimizer in optimizers.KFACS:
            run = tasks.Run(task, *optimizers.prepare(task, optimizer, {}), task.steps)
            program = hashlib.sha256(run.program().encode()).hexdigest()[:16]
            if self.entry.get("program") != program:
                self.entry |= {"trials": [], "chosen": {}, "program": program}

    def save(self, **fields: Any) -> None:
        self.entry |= fields
        path = _path(self.folder, self.optimizer)
        records.update(path, self.task.name, {self.optimizer: self.entry})

    def loss(self, settings: Settings, steps: int | None = None, seed: int = 0) -> float:
        """The final held-out loss, after the task's steps unless others are given."""
        task, steps = self.task, steps or self.task.steps
        trial = settings | {"batch_size": task.batch_size, "steps": steps, "seed": seed}
        row = next((row for row in self.entry["trials"] if trial.items() <= row.items()), None)
        if row is None:
            build, numbers = optimizers.prepare(task, self.optimizer, settings)
            loss = tasks.final_loss(task, build, numbers, steps, seed)
            row = trial | {"loss": records.rounded(loss)}
            print(task.name, self.optimizer, row, flush=True)
            self.save(trials=[*self.entry["trials"], row])
        return _loss(row)

    def median(self, seeds: int, steps: int | None = None) -> float:
        """The median loss of the chosen settings over the first `seeds` seeds."""
        return statistics.median(self.loss(self.entry["chosen"], steps, s) for s in range(seeds))
