"""For the optimizer, a robust loss has the curvature of reweighted least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes
from jaxcurv.losses import convex

RESIDUALS = np.float32([0.5, -3, 40, -1e3, 1e6])


def curvature(each, residuals, mode="exact_GGN", weights=1.0, for_steps=True):
    """The mean `G` of a linear layer, whose one row of outputs has these `residuals`."""

    def loss(w, x, y):
        return jnp.sum(weights * each(x @ w, y))

    options = Options(loss, mode, for_steps=for_steps)
    args = jnp.ones((1, 2)), -residuals[None]
    plan = options.plan(jnp.zeros((2, len(residuals))), args)
    estimates = jax.jit(jax.vmap(lambda key: Passes(options, plan, key).statistics()))
    return estimates(jax.random.split(jax.random.key(0), 2000))["params"]["g"].mean(0)[0]


def distances(r):
    return np.maximum(abs(r), np.exp(np.log(abs(r)).mean()))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("mode", ["exact", "curvature_prop_GGN"])
def test_hubers_loss_has_the_secants_curvature_beyond_delta(mode):
    expected = np.where(abs(RESIDUALS) < 1, 1, 1 / distances(RESIDUALS))
    found = curvature(optax.huber_loss, RESIDUALS, mode)
    np.testing.assert_allclose(np.diag(found), expected, rtol=0.03)


def test_the_estimator_keeps_the_hessian():
    found = curvature(optax.huber_loss, RESIDUALS, for_steps=False)
    np.testing.assert_array_equal(found, np.diag([1, 0, 0, 0, 0]))


@pytest.mark.slow
def test_a_quantile_loss_has_its_slope_over_the_distance_and_padding_plays_no_part():
    pinball = convex(lambda z, y: jnp.maximum(0.9 * (y - z), 0.1 * (z - y)))
    padded, weights = np.float32([*RESIDUALS, 1e15]), np.float32([1] * 5 + [0])
    expected = np.where(RESIDUALS < 0, 0.9, 0.1) / distances(RESIDUALS)
    found = curvature(pinball, padded, weights=weights)
    np.testing.assert_allclose(np.diag(found), [*expected, 0], rtol=0.03)


@pytest.mark.slow
def test_a_loss_of_several_outputs_gains_curvature_only_along_its_gradient():
    r = np.float32([300, -400])
    found = curvature(convex(lambda z, y: jnp.sqrt(1 + jnp.sum((z - y) ** 2, -1))), r)
    # Across the gradient, the Hessian of a length is already one over that length.
    np.testing.assert_allclose(np.linalg.eigvalsh(found), 1 / 500, rtol=0.05)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "each",
    [
        lambda z, y: jnp.exp(z) - abs(y) * z,
        optax.l2_loss,
        lambda z, y: jax.nn.softplus(jnp.sign(y) * (z + 20)),
    ],
    ids=["steep beyond its minimum", "squares", "no minimum"],
)
def test_other_losses_keep_their_curvature(each):
    found, own = (curvature(convex(each), RESIDUALS, for_steps=x) for x in (True, False))
    np.testing.assert_allclose(found, own, rtol=1e-5)
