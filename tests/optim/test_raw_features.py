"""On its defaults, `kfac` learns from features as they come."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets

import jaxcurv
from tests.optim.problems import stepper

STEPS, BATCH = 500, 32


def loss_fn(p, x, y):
    for w, b in p[:-1]:
        x = jax.nn.relu(x @ w + b[None])
    logits = x @ p[-1][0] + p[-1][1][None]
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train(load, hidden, scales):
    """The first and the last loss for each scale of the features, each from a start of its own."""
    x, y = load(return_X_y=True)
    x, y, sizes = np.float32(x), jnp.asarray(y), [x.shape[1], *hidden, y.max() + 1]
    fall = optax.linear_schedule(1.0, 0.0, STEPS)
    tx = jaxcurv.kfac(loss_fn, (x[:BATCH], y[:BATCH]), schedule=fall)

    @jax.jit
    def run(start, x, rows):
        carry = start, tx.init(start)
        (params, _), _ = jax.lax.scan(stepper(tx, loss_fn), carry, (x[rows], y[rows]))
        return loss_fn(start, x, y), loss_fn(params, x, y)

    rng, found = np.random.default_rng(0), []
    for scale in scales:
        shapes = itertools.pairwise(sizes)
        start = [(np.float32(rng.normal(0, s[0] ** -0.5, s)), np.zeros(s[1], "f")) for s in shapes]
        found.append(run(start, x * scale, rng.integers(len(x), size=(STEPS, BATCH))))
    return np.transpose(found)


@pytest.mark.slow
def test_features_of_very_different_sizes_are_fitted():
    # Their standard deviations run from 0.003 to 569. Guessing by the classes' shares gives 0.66.
    _, last = train(datasets.load_breast_cancer, [32], [0.001, 0.03, 1])
    assert last.max() < 0.1


def test_a_softmax_that_starts_saturated_does_not_stall():
    first, last = train(datasets.load_wine, [], [1] * 8)
    assert first.min() > 30
    assert (last < 0.03 * first).all()
    assert np.median(last) < np.log(3) / 2
