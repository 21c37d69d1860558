"""The curvature that the optimizer steps by, for a robust loss and for an `identity_loss`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes
from jaxcurv.losses import convex, identity_loss
from jaxcurv.optim.kfac import stand_ins

RESIDUALS = np.float32([0.5, -3, 40, -1e3, 1e6])


def curvature(each, residuals, mode="exact_GGN", weights=1.0, for_steps=True):
    """The mean `G` of a linear layer, whose one row of outputs has these `residuals`."""

    def loss(w, x, y):
        return jnp.sum(weights * each(x @ w, y))

    def estimate(key):
        passes = Passes(options, plan, key)
        if for_steps:
            passes.directions = stand_ins.directions(passes, key, any_scale=True)
        return passes.statistics()

    options = Options(loss, mode)
    args = jnp.ones((1, 2)), -residuals[None]
    plan = options.plan(jnp.zeros((2, len(residuals))), args)
    estimates = jax.jit(jax.vmap(estimate))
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


@pytest.mark.parametrize(("unit", "constant"), [(1e-4, 0.0), (1e4, 0.0), (1.0, 10.0)])
def test_squares_marked_as_any_loss_get_about_their_hessian(unit, constant):
    r = np.float32(unit * np.random.default_rng(0).normal(size=64))
    found = curvature(lambda z, y: identity_loss((z - y) ** 2 + constant), r, "empirical")
    np.testing.assert_allclose(np.diag(found).mean(), 2, rtol=0.15)


def test_the_spread_leaves_out_padding_and_has_a_size_for_one_loss():
    spread = stand_ins.spread
    assert spread(jnp.array([1.0, 5.0, jnp.nan]), jnp.array([0.5, 0.5, 0.0]), None) == 2
    assert spread(jnp.array([-7.0]), jnp.ones(1), None) == 7
