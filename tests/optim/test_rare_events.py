"""On its defaults, `kfac` fits a classifier whose positives are absent from most batches."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim.problems import stepper

STEPS, BATCH, INPUTS = 3000, 32, 20


def logits(params, x):
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w + b[None])
    return (x @ params[-1][0] + params[-1][1][None])[:, 0]


def loss_fn(params, x, y):
    return optax.sigmoid_binary_cross_entropy(logits(params, x), y).mean()


def fit(hidden, shift):
    """The predicted rate over the true one, the relative excess loss, and the last state."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(STEPS * BATCH, INPUTS)))
    chance = jax.nn.sigmoid(x[:, 0] + x[:, 1] - shift)
    y = np.float32(rng.random(len(x)) < chance)
    sizes = itertools.pairwise((INPUTS, *hidden, 1))
    start = [(np.float32(rng.normal(size=s) / s[0] ** 0.5), np.zeros(s[1], "f")) for s in sizes]
    fall = optax.linear_schedule(1.0, 0.0, STEPS)
    tx = jaxcurv.kfac(loss_fn, (x[:BATCH], y[:BATCH]), schedule=fall)
    batches = x.reshape(STEPS, BATCH, -1), y.reshape(STEPS, BATCH)
    (params, state), _ = jax.lax.scan(stepper(tx, loss_fn), (start, tx.init(start)), batches)
    least = optax.sigmoid_binary_cross_entropy(jnp.log(chance / (1 - chance)), chance).mean()
    rate = jax.nn.sigmoid(logits(params, x)).mean() / chance.mean()
    return rate, loss_fn(params, x, chance) / least - 1, state


@pytest.mark.slow_after(0)
@pytest.mark.parametrize("hidden", [(), (32, 32)])
def test_one_positive_in_a_hundred_is_predicted_near_its_rate(hidden):
    rate, excess, _ = fit(hidden, 5.5)
    assert 0.8 < rate < 1.2 and excess < 0.1


@pytest.mark.slow
def test_one_positive_in_a_thousand_does_not_stall_the_steps():
    rate, excess, state = fit((32, 32), 8.0)
    assert 0.6 < rate < 1.5 and excess < 0.4 and state.feedback.gain > 0.2
