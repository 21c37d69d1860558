"""The race's models and data, in plain JAX. `kfac` was not tuned on the held-out tasks."""

import functools
import pathlib

from benchmarks.race.tasks import clicks, fields, graphs, small, text, vision
from benchmarks.race.tasks.training import Run, Task, decay, final_loss
from examples import fashion_mnist

__all__ = ["HELD_OUT", "TASKS", "TUNING", "Run", "Task", "decay", "final_loss", "load"]

TUNING = (
    *("mlp", "cnn", "resnet", "vit", "autoencoder", "flow", "image", "pinn", "helmholtz"),
    *("lstm", "gru", "transformer", "finetune", "million", "digits", "onehot", "contrastive"),
    "clicks",
)
HELD_OUT = ("graph", "unet", "vae")
TASKS = TUNING + HELD_OUT


@functools.cache
def load(name: str, folder: pathlib.Path | str = fashion_mnist.DEFAULT_FOLDER) -> Task:
    """Builds one of `TASKS`. Those that use Fashion-MNIST read it from `folder`."""
    if name not in TASKS:
        raise ValueError(f"Unknown task {name!r}. The tasks are: {', '.join(TASKS)}.")
    if name in vision.TASKS:
        return vision.TASKS[name](*(fashion_mnist.load(s, folder) for s in ("train", "test")))
    return (text.TASKS | fields.TASKS | small.TASKS | graphs.TASKS | clicks.TASKS)[name]()
