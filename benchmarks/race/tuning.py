"""Tunes the peers by coordinate search, counting steps so that a busy machine changes nothing.

The time of a step is measured once for each batch size and turns a horizon in seconds into a number
of steps. Every setting is first searched in runs of `SCREEN` seconds. Adam is then refined at the
full budget, where its best held-out loss sets the target. The other peers are refined at the
shortest horizon of `LADDER` in which they reach that target. jaxcurv runs on its defaults, with
the peers' schedule; only its horizon is searched.
"""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.race import records, runner
from benchmarks.race.tasks import Task

Settings = dict[str, Any]

PATH = pathlib.Path(__file__).with_name("tuning.json")
BUDGET = 20.0
LADDER = tuple(round(BUDGET * 2 ** (-i / 3), 1) for i in range(13))
SCREEN = LADDER[6]
# The race goes on to these horizons, to show by how much a slower optimizer loses.
OVERTIME = (25.2, 31.7)
SEEDS = (0, 1, 2)  # The search uses the first.

_RATES = tuple(1e-3 * 2**i for i in range(-5, 13))
_SCALES = tuple(10.0**i for i in range(-6, 3))
# Each setting's values, in order. A search moves between neighbours.
AXES: dict[str, Sequence[Any]] = {
    "learning_rate": _RATES,
    "damping": _SCALES,
    "norm_constraint": _SCALES,
    "batch_size": tuple(2**i for i in range(1, 13)),
    "adam_learning_rate": _RATES[1::2],
    "head": ("adam", "muon"),
    "b2": (0.9, 0.99, 0.999, 0.9999),
    "weight_decay": (0.0, 0.1),
    "schedule": ("decay", "constant"),
    "adaptive": (False, True),
}

_ADAM = {"schedule": "decay", "b2": 0.99, "weight_decay": 0.0}
_MUON = {
    "schedule": "decay",
    "weight_decay": 0.0,
    "learning_rate": 0.016,
    "adam_learning_rate": 0.004,
}
_KFAC = {"schedule": "decay", "adaptive": False, "norm_constraint": 0.01}
# Where each search starts. It varies exactly these settings.
STARTS: dict[str, dict[str, Settings]] = {
    "autoencoder": {
        "adam": {**_ADAM, "batch_size": 128, "learning_rate": 0.002},
        "muon": {**_MUON, "batch_size": 1024, "head": "adam"},
        "kfac-jax": {**_KFAC, "batch_size": 512, "learning_rate": 0.064, "damping": 0.01},
    },
    "cnn": {
        "adam": {**_ADAM, "batch_size": 64, "learning_rate": 0.008},
        "muon": {**_MUON, "batch_size": 128, "adam_learning_rate": 0.016},
        "kfac-jax": {**_KFAC, "batch_size": 128, "learning_rate": 0.016, "damping": 0.001},
    },
    "gru": {
        "adam": {**_ADAM, "batch_size": 16, "learning_rate": 0.008},
        "muon": {**_MUON, "batch_size": 32, "adam_learning_rate": 0.016},
        "kfac-jax": {**_KFAC, "batch_size": 32, "learning_rate": 0.064, "damping": 0.001},
    },
    "transformer": {
        "adam": {**_ADAM, "batch_size": 8, "learning_rate": 0.008},
        "muon": {**_MUON, "batch_size": 16, "adam_learning_rate": 0.016},
        "kfac-jax": {**_KFAC, "batch_size": 16, "learning_rate": 0.064, "damping": 0.001},
    },
}
# The best of two or three sizes that were tried on each task while the defaults were chosen.
JAXCURV_BATCH_SIZES = {"autoencoder": 512, "cnn": 64, "gru": 16, "transformer": 16}


def search(
    loss: Callable[[Settings], float],
    start: Settings,
    names: Sequence[str],
    directions: Sequence[int] = (1, -1),
) -> Settings:
    """Moves along each named axis in turn until neither neighbour has a lower loss."""
    best = start
    for name in names:
        values = AXES[name]
        for direction in directions:
            while 0 <= (i := values.index(best[name]) + direction) < len(values):
                candidate = best | {name: values[i]}
                if not loss(candidate) < loss(best):
                    break
                best = candidate
    return best


def shortest_horizon(reaches: Callable[[float], bool], start: float) -> float:
    """Walks `LADDER` from `start` to the last horizon that reaches the target, or the budget."""
    i = LADDER.index(start)
    while i > 0 and not reaches(LADDER[i]):
        i -= 1
    while i + 1 < len(LADDER) and reaches(LADDER[i + 1]):
        i += 1
    return LADDER[i]


class Tuner:
    """One optimizer's trials on one task, each saved as it ends and never run twice."""

    def __init__(self, task: Task, optimizer: str, path: pathlib.Path = PATH) -> None:
        self.task, self.optimizer, self.path = task, optimizer, path
        # Settings that show their worth only in long runs, and are searched there.
        self.late = ["weight_decay"] if optimizer == "muon" else []
        fresh = {"environment": records.environment(), "seconds_per_step": {}, "grid": []}
        self.entry = fresh | records.read(path).get(task.name, {}).get(optimizer, {})

    def save(self, **fields: Any) -> None:
        self.entry |= fields
        records.update(self.path, self.task.name, self.optimizer, self.entry)

    def seconds_per_step(self, settings: Settings) -> float:
        """The only measurement that needs an idle machine."""
        key = f"{settings['batch_size']}{' adaptive' if settings.get('adaptive') else ''}"
        if key not in self.entry["seconds_per_step"]:
            self.entry["seconds_per_step"][key] = records.rounded(self._time(settings))
            self.save()
        return self.entry["seconds_per_step"][key]

    def _time(self, settings: Settings) -> float:
        # jaxcurv's first steps are its slowest, since it refreshes less and less often.
        length = {"steps": 480 if self.optimizer == "jaxcurv" else 160, "evaluations": 4}
        own = runner.stretches(self.task, self.optimizer, **length, **settings)
        if self.optimizer == "adam":
            return list(own)[-1].fastest_step
        # Taking turns with Adam puts this time on Adam's clock, whatever the machine's speed now.
        adam = chosen(self.task.name, "adam", self.path)
        pace = runner.stretches(self.task, "adam", **length, **adam["chosen"])
        curve, reference = runner.in_turns(own, pace)
        return curve.fastest_step / reference.fastest_step * adam["horizon"] / adam["steps"]

    def steps(self, settings: Settings, horizon: float) -> int:
        return max(1, round(horizon / self.seconds_per_step(settings)))

    def loss(self, settings: Settings, horizon: float, seed: int = SEEDS[0]) -> float:
        """The best held-out loss of a run that lasts `horizon` seconds."""
        trial = settings | {"steps": self.steps(settings, horizon), "seed": seed}
        for row in self.entry["grid"]:
            if trial.items() <= row.items():
                return row["loss"]
        curve = runner.run(self.task, self.optimizer, evaluations=3, **trial)
        row = trial | {"horizon": horizon, "loss": records.rounded(curve.best)}
        print(self.task.name, self.optimizer, row, flush=True)
        self.save(grid=[*self.entry["grid"], row])
        return row["loss"]

    def screen(self) -> Settings:
        """Searches every setting in short runs."""
        start = STARTS[self.task.name][self.optimizer]
        names = [name for name in AXES if name in start and name not in self.late]
        return search(lambda settings: self.loss(settings, SCREEN), start, names)

    def refine(self, start: Settings, horizon: float) -> Settings:
        """Searches batch size and learning rate again, since the horizon shifts their optima."""
        loss = functools.partial(self.loss, horizon=horizon)
        best = search(loss, start, ["batch_size"], directions=[1 if horizon > SCREEN else -1])
        if best.get("adaptive"):
            return best
        return search(loss, best, ["learning_rate", *self.late])

    def horizon(self, settings: Settings, start: float) -> float:
        target = chosen(self.task.name, "adam", self.path)["target"]
        return shortest_horizon(lambda horizon: self.loss(settings, horizon) <= target, start)

    def tune(self) -> None:
        """Records the chosen settings, horizon and steps, and for Adam the target."""
        if self.optimizer == "adam":
            best, horizon = self.refine(self.screen(), BUDGET), BUDGET
            self.save(target=self.loss(best, BUDGET))
        elif self.optimizer == "jaxcurv":
            # Nothing is searched, and trials of an earlier version of the library are void.
            self.entry |= {"seconds_per_step": {}, "grid": []}
            best = {"batch_size": JAXCURV_BATCH_SIZES[self.task.name], "schedule": "decay"}
            horizon = self.horizon(best, chosen(self.task.name, "muon", self.path)["horizon"])
        else:
            best = self.screen()
            horizon = self.horizon(best, LADDER[2])
            best = self.refine(best, horizon)
            horizon = self.horizon(best, horizon)
        self.save(chosen=best, horizon=horizon, steps=self.steps(best, horizon))


class NotTunedError(Exception):
    """The tuning record lacks an entry that is needed."""


def chosen(task: str, optimizer: str, path: pathlib.Path = PATH) -> dict[str, Any]:
    """A finished entry of the tuning record: settings, horizon and steps, or else an error."""
    entry = records.read(path).get(task, {}).get(optimizer, {})
    if "chosen" not in entry and "error" not in entry:
        raise NotTunedError(
            f"{path} has no settings for {optimizer} on {task}. "
            f"Run with --tune --tasks {task} --optimizers {optimizer} first."
        )
    return entry
