"""Tunes the peers by coordinate search, on one seed, for the lowest loss at a task's last step."""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.race.optimizers import Settings
from benchmarks.race.tasks import Task
from benchmarks.race.trials import Trials

_RATES = tuple(1e-3 * 2**i for i in range(-7, 11))
# Each setting's values, in order. A search moves between neighbours.
AXES: dict[str, Sequence[Any]] = {
    "learning_rate": _RATES,
    "adam_learning_rate": _RATES[1::2],
    "head": ("adam", "muon"),
    "beta": (0.95, 0.9, 0.8),
    "b1": (0.95, 0.9, 0.8),
    "b2": (0.999, 0.99, 0.95),
    "weight_decay": (0.0, 0.1),
}
# Where a search starts: the learning rates of AdamW, Muon, Muon's Adam and SOAP.
_FIRST_RATES = {
    "mlp": (0.004, 0.016, 0.004, 0.004),
    "transformer": (0.008, 0.016, 0.016, 0.008),
    "lstm": (0.016, 0.032, 0.016, 0.016),
    "flow": (0.008, 0.016, 0.004, 0.004),
    "image": (0.016, 0.032, 0.016, 0.008),
    "finetune": (0.016, 0.016, None, 0.016),
    "autoencoder": (0.002, 0.016, 0.004, 0.004),
    "vit": (0.004, 0.016, 0.016, 0.004),
    "cnn": (0.016, 0.032, 0.016, 0.016),
    "gru": (0.016, 0.064, 0.016, 0.016),
    "pinn": (0.016, 0.016, 0.016, 0.016),
    "resnet": (0.008, 0.032, 0.016, 0.008),
    "helmholtz": (0.016, 0.032, 0.016, 0.016),
    "million": (0.004, 0.032, 0.064, 0.004),
    "digits": (0.004, 0.004, 0.004, 0.002),
    "onehot": (0.008, 0.008, 0.004, 0.004),
    "graph": (0.008, 0.032, 0.016, 0.008),
    "contrastive": (0.008, 0.032, 0.016, 0.008),
    "clicks": (0.008, 0.016, 0.016, 0.008),
    "unet": (0.016, 0.032, 0.016, 0.016),
    "vae": (0.008, 0.032, 0.016, 0.008),
}


def first_settings(task: str, optimizer: str) -> Settings:
    """Where a search starts. It varies these settings in this order."""
    adamw, muon, muons_adam, soap = _FIRST_RATES[task]
    # Adapters are all matrices, which leaves Muon's Adam nothing to do.
    adam_part = {"adam_learning_rate": muons_adam, "head": "adam"} if muons_adam else {}
    return {
        "adamw": {"learning_rate": adamw, "b2": 0.99, "weight_decay": 0.0},
        "adamw-long": {"learning_rate": 0.002, "b2": 0.9, "weight_decay": 0.1},
        "muon": {"learning_rate": muon, **adam_part, "beta": 0.95, "weight_decay": 0.0},
        "soap": {"learning_rate": soap, "b1": 0.95, "b2": 0.99, "weight_decay": 0.0},
    }[optimizer]


def search(loss: Callable[[Settings], float], start: Settings, names: Sequence[str]) -> Settings:
    """Moves along each named axis in turn until neither neighbour has a lower loss."""
    best = start
    for name in names:
        values = AXES[name]
        for direction in (1, -1):
            while 0 <= (i := values.index(best[name]) + direction) < len(values):
                candidate = best | {name: values[i]}
                if not loss(candidate) < loss(best):
                    break
                best = candidate
    return best


def tune(task: Task, optimizer: str, folder: pathlib.Path, rate_only: bool = False) -> None:
    """Searches every setting, then the rate again beside the others' new values."""
    trials, start = Trials(task, optimizer, folder), first_settings(task.name, optimizer)
    if not trials.entry.get("searched"):
        rate = ["learning_rate"]
        names = rate if rate_only or optimizer == "adamw-long" else [*start, *rate]
        trials.save(chosen=search(trials.loss, start, names), searched=not rate_only)
