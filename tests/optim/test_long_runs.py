"""On its defaults, `kfac` stays sound for hundreds of epochs after it has fitted its data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxcurv
from jaxcurv import losses
from tests.optim.problems import flat, stepper

pytestmark = pytest.mark.slow


EXAMPLES, STEPS, CHECKS = 130, 6000, 20
LOSSES = {
    "softmax": losses.softmax_cross_entropy,
    "sigmoid": losses.sigmoid_binary_cross_entropy,
    "squared": losses.squared_error,
}


@functools.cache
def digits():
    x, y = load_digits(return_X_y=True)
    return np.float32(x[:EXAMPLES] / 16), np.eye(10, dtype=np.float32)[y[:EXAMPLES]]


@pytest.mark.parametrize(
    ("kind", "batch_size", "scheduled", "hidden"),
    [
        ("softmax", 4, True, True),
        ("softmax", EXAMPLES, False, True),
        ("softmax", 16, True, False),
        ("sigmoid", 4, False, True),
        ("sigmoid", EXAMPLES, True, True),
        ("squared", 4, False, True),
        ("squared", EXAMPLES, True, True),
    ],
)
def test_the_loss_stays_down_and_the_weights_near_adams(kind, batch_size, scheduled, hidden):
    rng, (x, y) = np.random.default_rng(0), digits()
    shapes = [(64, 24), (24, 10)] if hidden else [(64, 10)]
    start = [(np.float32(rng.normal(size=s) / s[0] ** 0.5), np.zeros(s[1], "f")) for s in shapes]
    picks = np.stack([rng.permutation(EXAMPLES)[:batch_size] for _ in range(STEPS)])
    fall = optax.linear_schedule(1.0, 0.0, STEPS) if scheduled else None

    def loss_fn(p, x, y):
        for w, b in p[:-1]:
            x = jnp.tanh(x @ w + b[None])
        return LOSSES[kind](x @ p[-1][0] + p[-1][1][None], y).mean()

    def run(tx):
        step = stepper(optax.with_extra_args_support(tx), loss_fn)

        def part(carry, rows):
            carry, _ = jax.lax.scan(step, carry, (jnp.asarray(x)[rows], jnp.asarray(y)[rows]))
            return carry, loss_fn(carry[0], x, y)

        parts = picks.reshape(CHECKS, -1, batch_size)
        (params, _), history = jax.jit(lambda: jax.lax.scan(part, (start, tx.init(start)), parts))()
        return np.linalg.norm(flat(params)), np.asarray(history)

    norm, history = run(jaxcurv.kfac(loss_fn, (x[:batch_size], y[:batch_size]), schedule=fall))
    adams_norm, _ = run(optax.adam(lambda t: 1e-2 * (fall(t) if fall else 1)))
    first = loss_fn(start, x, y)
    assert history[-1] < 0.01 * first
    assert (history - np.minimum.accumulate(history)).max() < 0.01 * first
    assert norm < 10 * adams_norm


@pytest.mark.parametrize("batch", [256, 32])
def test_a_fitted_classifier_soon_follows_new_labels(batch):
    def loss(params, x, y):
        logits = jax.nn.relu(x @ params[0]) @ params[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(256, 8)))
    y = (x @ rng.normal(size=(8, 3))).argmax(1)
    params = [np.float32(rng.normal(size=(m, n)) / m**0.5) for m, n in [(8, 32), (32, 3)]]
    tx = jaxcurv.kfac(loss, (x[:batch], y[:batch]))

    def trained(carry, labels, steps):
        rows = np.arange(steps * batch).reshape(steps, batch) % 256
        return jax.lax.scan(stepper(tx, loss), carry, (x[rows], labels[rows]))[0]

    fitted, new = trained((params, tx.init(params)), y, 1000), (y + 1) % 3
    assert loss(fitted[0], x, y) < 0.01
    assert loss(trained(fitted, new, 100)[0], x, new) < 0.3
