"""`kfac` leaves the local minimum that a penalty makes of a network of zeros."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim.problems import stepper

STEPS, BATCH, NOISE = 600, 32, 0.1


def network(params, x):
    for w, b in params[:-1]:
        x = jax.nn.relu(x @ w + b[None])
    return x @ params[-1][0] + params[-1][1][None]


def train(model, seed, scale, decay, start=1.0):
    """The squared error of each batch, on a linear function whose targets have this `scale`."""
    rng, sizes = np.random.default_rng(seed), [8, 16, 8, 3]
    weights = [rng.normal(0, start * s[0] ** -0.5, s) for s in itertools.pairwise(sizes)]
    params = [(np.float32(w), np.zeros(w.shape[1], "f")) for w in weights]
    x = rng.normal(size=(STEPS, BATCH, 8))
    y = x @ rng.normal(0, 8**-0.5, (8, 3)) + NOISE * rng.normal(size=(STEPS, BATCH, 3))
    x, y = np.float32(x), np.float32(y * np.reshape(scale, (-1, 1, 1)))

    def error(params, x, y):
        return optax.squared_error(model(params, x), y).mean()

    def loss_fn(params, x, y):
        return error(params, x, y) + decay * sum(jnp.sum(w**2) for w, _ in params)

    tx = jaxcurv.kfac(loss_fn, (x[0], y[0]))

    def step(carry, batch):
        return stepper(tx, loss_fn)(carry, batch)[0], error(carry[0], *batch)

    return jax.lax.scan(step, (params, tx.init(params)), (x, y))[1]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(3))
def test_a_network_that_collapsed_on_tiny_targets_learns_when_they_grow(seed):
    errors = train(network, seed, np.where(np.arange(STEPS) < STEPS // 2, 1e-4, 1), 2e-3)
    # A constant has an error of about 1.
    assert errors[-50:].mean() < 5 * NOISE**2


@pytest.mark.slow
def test_where_zeros_are_best_the_restarts_do_not_reach_the_outputs():
    errors = train(network, 0, 1e-3, 1e-2)
    of_zeros = train(lambda *args: 1e-12 * network(*args), 0, 1e-3, 1e-2)
    np.testing.assert_allclose(errors[-200:], of_zeros[-200:], rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "decay"), [(1e4, 1e-6), (1e4, 1e-2), (1e6, 1e-4)])
def test_a_useful_network_of_small_weights_is_left_alone(unit, decay):
    """Its features are large, and its penalty as good as nothing."""
    errors = train(lambda p, x: network(p, unit * x), 0, 1, decay, start=unit ** (-1 / 3))
    assert errors[-200:].max() < 5 * NOISE**2
