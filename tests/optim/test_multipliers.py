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


LAYERS = {
    "sine": (lambda x, w, b: jnp.sin(30 * (x @ w + b)), 30),
    "before the bias": (lambda x, w, b: jnp.tanh(x @ w / 8 + b), 1 / 8),
    "on the weights": (lambda x, w, b: jax.nn.relu(x @ (w / 8) + b), 1 / 8),
    "both": (lambda x, w, b: jnp.sin(-4 * (x @ (3 * w))), 12),
    "by example": (lambda x, w, b: jax.vmap(lambda x: jnp.sin(30 * (w.T @ x + b)))(x), 30),
    "differentiated": (second_derivative, 30),
    "wavelet": (lambda x, w, b: (lambda h: jnp.cos(20 * h) * jnp.exp(-((9 * h) ** 2)))(x @ w), 20),
    "scaled gelu": (lambda x, w, b: jax.nn.gelu(x @ w / 8, approximate=False), 0.5**0.5 / 8),
    "gelu": (lambda x, w, b: jax.nn.gelu(x @ w + b), 1),
    "exact gelu": (lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False), 1),
    "residual": (lambda x, w, b: jnp.tanh(x + 0.1 * (x @ w + b)), 1),
    "queries": (lambda x, w, b: jax.nn.softmax((x @ w / 8) @ x.T) @ x, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_factor_is_that_before_the_activation(name):
    layer, expected = LAYERS[name]

    def loss(p, x):
        return jnp.mean((layer(x, p["w"], p["b"]) @ p["head"] - 1) ** 2)

    params = {"w": jnp.ones((3, 3)), "b": jnp.ones(3), "head": jnp.ones((3, 1))}
    plan = Options(loss, allow_unused=True).plan(params, (jnp.ones((4, 3)),))
    assert multipliers.of_layers(plan).get("w", 1) == pytest.approx(expected)


@pytest.mark.slow
def test_a_siren_is_fitted_as_with_its_frequency_in_its_weights():
    def fitted(frequency):
        def loss(p, x, y):
            for w, b in p[:-1]:
                x = jnp.sin(frequency * (x @ w + b))
            return jnp.mean((x @ p[-1][0] + p[-1][1] - y) ** 2)

        inner = jax.tree.map(lambda x: x / frequency, layers[:-1])
        return trainer(loss)([*inner, layers[-1]], x, y)[1]

    rng = np.random.default_rng(0)
    x, layers = np.float32(rng.uniform(-1, 1, (600, 16, 2))), new_layers(rng, 2, 64, 64, 64, 1)
    layers[0] = 10 * layers[0][0], np.float32(rng.uniform(-3, 3, 64))
    y = np.sin(9 * x[..., :1]) * np.cos(5 * x[..., 1:])
    found, expected = fitted(32), fitted(1)
    np.testing.assert_allclose(found[:20], expected[:20], rtol=0.02)
    assert found[-100:].mean() < 1.5 * expected[-100:].mean() < y.var() / 20
