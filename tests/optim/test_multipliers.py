"""A constant factor on a layer changes `kfac`'s steps no more than it changes the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import multipliers
from tests.optim.problems import new_layers, trainer


def second_derivative(x, w, b):
    def slope(f):
        return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

    return slope(slope(lambda x: jnp.sin(30 * (x @ w + b))))(x)


def simulated(x, w, b):
    velocity = x @ w + b
    for _ in range(200):
        velocity -= 0.01 * x
        x += 0.01 * velocity
    return x


LAYERS = {
    "sine": (lambda x, w, b: jnp.sin(30 * (x @ w + b)), 30),
    "on the inputs": (lambda x, w, b: jnp.cos(30 * x @ w + b), 30),
    "learned": (lambda x, w, b: jnp.sin(b * (x @ w)), np.inf),
    "on the weights": (lambda x, w, b: jax.nn.relu(x @ (w / 8) + b), 1 / 8),
    "both": (lambda x, w, b: jnp.sin(-4 * (x @ (3 * w))), 12),
    "by example": (lambda x, w, b: jax.vmap(lambda x: jnp.sin(30 * (w.T @ x + b)))(x), 30),
    "differentiated": (second_derivative, 30),
    "wavelet": (lambda x, w, b: (lambda h: jnp.cos(20 * h) * jnp.exp(-((9 * h) ** 2)))(x @ w), 20),
    "modulated": (lambda x, w, b: jnp.sin(30 * (x @ w + x * b)), 30),
    "times data": (lambda x, w, b: jnp.sin(x * (x @ w + b)), 1),
    "residual branch": (lambda x, w, b: jnp.sin(b * (x + x @ w)), 1),
    "simulated": (simulated, 1),
    "plain sine": (lambda x, w, b: jnp.sin(x @ w + b), 1),
    "steep softplus": (lambda x, w, b: jax.nn.softplus(100 * (x @ w + b)) / 100, 1),
    "soft cap": (lambda x, w, b: 15 * jnp.tanh((x @ w + b) / 15), 1),
    "slow sine": (lambda x, w, b: jnp.sin(x + 0.01 * (x @ w + b)), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_factor_is_that_on_the_weights_and_into_a_sine(name):
    layer, expected = LAYERS[name]

    def loss(p, x):
        return jnp.mean((layer(x, p["w"], p["b"]) @ p["head"] - 1) ** 2)

    params = {"w": jnp.ones((3, 3)), "b": jnp.ones(3), "head": jnp.ones((3, 1))}
    plan = Options(loss, allow_unused=True).plan(params, (jnp.ones((4, 3)),))
    assert multipliers.of_layers(plan).get("w", 1) == pytest.approx(expected)


def siren(frequency, learned=False):
    """The losses of one model, of whose weights a `frequency` has been factored out."""

    def loss(p, x, y):
        for w, b in p["inner"]:
            x = jnp.sin(p.get("frequency", frequency) * (x @ w + b))
        return jnp.mean((x @ p["head"][0] + p["head"][1] - y) ** 2)

    rng = np.random.default_rng(0)
    x = np.float32(rng.uniform(-1, 1, (600, 16, 2)))
    first, *inner, head = new_layers(rng, 2, 64, 64, 64, 1)
    inner = [(10 * first[0], np.float32(rng.uniform(-3, 3, 64))), *inner]
    params = {"inner": jax.tree.map(lambda x: x / frequency, inner), "head": head}
    params |= {"frequency": jnp.float32(frequency)} if learned else {}
    return trainer(loss)(params, x, np.sin(9 * x[..., :1]) * np.cos(5 * x[..., 1:]))[1]


@pytest.mark.slow
def test_a_siren_is_fitted_as_with_its_frequency_in_its_weights():
    found, learned, expected = siren(32), siren(32, learned=True), siren(1)
    np.testing.assert_allclose(found[:20], expected[:20], rtol=0.02)
    # The targets' variance is 0.25.
    assert max(found[-100:].mean(), learned[-100:].mean()) < 2 * expected[-100:].mean() < 0.01
