"""On its defaults, `kfac` fits labels and targets that are absent from most batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim import tasks
from tests.optim.problems import mlp, new_layers, stepper, trainer

STEPS, BATCH, INPUTS = 3000, 32, 20


def logits(params, x):
    return mlp(params, x)[:, 0]


def loss_fn(params, x, y):
    return optax.sigmoid_binary_cross_entropy(logits(params, x), y).mean()


def fit(hidden, shift):
    """The predicted rate over the true one, the relative excess loss, and the last state."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(STEPS * BATCH, INPUTS)))
    chance = jax.nn.sigmoid(x[:, 0] + x[:, 1] - shift)
    y = np.float32(rng.random(len(x)) < chance)
    start = new_layers(rng, INPUTS, *hidden, 1)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hidden", "batch"), [("poisson", jnp.tanh, 1), ("squares", None, 1)]
)
def test_rare_targets_in_a_small_batch_are_predicted_near_their_mean(name, hidden, batch):
    """The typical target is zero. With no hold on the rate, these get about a quarter of it."""
    shape, rate, steps = tasks.Shape((name,), hidden, batch), 0.03, 2000
    mean, link = (rate, jnp.exp) if name == "poisson" else (1.0, lambda z: z)

    def loss(params, x, y):
        return tasks.loss_fn(shape, params, x, [y], [1.0], 0.0)

    run = trainer(loss, schedule=optax.linear_schedule(1.0, 0.0, steps))

    def share(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(steps, batch, 8))
        y = rng.poisson(rate, (steps, batch, 3)) * mean / rate
        start = new_layers(rng, 8, *[16, 16] * bool(hidden), 3)
        params, _ = run(start, np.float32(x), np.float32(y))
        return link(mlp(params, x.reshape(-1, 8), hidden)).mean() / mean

    assert 0.5 < np.mean([share(seed) for seed in range(4)]) < 1.4
