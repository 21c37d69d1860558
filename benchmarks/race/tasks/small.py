"""Little data for hundreds of epochs: runs that go on long after they fit their training set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Task, in_batches
from jaxcurv import losses


def _digits(count: int) -> tuple[Batch, Batch]:
    """`count` of scikit-learn's 8×8 digits (Alpaydin and Kaynak, 1998), and the others."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    train, test = ((np.float32(x[i] / 16), np.int32(y[i])) for i in np.split(order, [count]))
    return train, in_batches(test, 1, len(x) - count)


def digits() -> Task:
    """A tanh classifier, 64-32-10, for 200 epochs of 960 examples."""

    def loss_fn(params: Params, x: Array, y: Array) -> Array:
        logits = layers.mlp(params, x, jnp.tanh)
        return losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    init = functools.partial(layers.init_mlp, sizes=(64, 32, 10))
    return Task("digits", init, loss_fn, *_digits(960), 32, 6000)


def onehot() -> Task:
    """A ReLU network, 64-64-64-10, regresses on the labels of 256 digits, all in one batch."""

    def loss_fn(params: Params, x: Array, y: Array) -> Array:
        outputs = layers.mlp(params, x, jax.nn.relu)
        return losses.squared_error(outputs, jax.nn.one_hot(y, 10)).mean()

    init = functools.partial(layers.init_mlp, sizes=(64, 64, 64, 10))
    return Task("onehot", init, loss_fn, *_digits(256), 256, 500)


TASKS = {task.__name__: task for task in (digits, onehot)}
