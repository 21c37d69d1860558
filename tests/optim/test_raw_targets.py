"""On its defaults, `kfac` fits targets in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from jaxcurv.losses import convex
from tests.optim.problems import mlp, new_layers, stepper, trainer

UNITS = np.float32([1, 1e2, 1e4])
GGN = {"mode": "curvature_prop_GGN"}


def unexplained(each, units, batch, hidden=(), **options):
    """The share of each target's mean square that 1,000 steps leave. The noise is about 1%."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, batch, 8))
    z = (np.tanh(x) if hidden else x) @ rng.normal(size=(8, 3)) / 2
    y = np.array(units) * (z + 0.1 * rng.normal(size=z.shape))
    x, y = np.float32(x), np.float32(y)
    run = trainer(lambda params, x, y: each(mlp(params, x), y).mean(), **options)
    params, _ = run(new_layers(rng, 8, *hidden, 3), x, y)
    x, y = x.reshape(-1, 8), y.reshape(-1, 3)
    return np.mean((mlp(params, x) - y) ** 2, 0) / np.mean(y**2, 0)


def _cauchy(key, z):
    return z + jnp.arcsinh(jax.random.cauchy(key, z.shape, z.dtype))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("each", "units", "options"),
    [
        (optax.huber_loss, 1e5, {}),
        (convex(optax.log_cosh, sampler=_cauchy), 1e5, {}),
        (convex(lambda z, y: optax.huber_loss(z, y).sum(-1)), 1e5, GGN),
        (convex(lambda z, y: abs(z - y)), 1e5, GGN),
        (convex(lambda z, y: abs(z - y)), 1e-3, GGN),
    ],
)
def test_a_robust_loss_is_fitted_to_its_noise(each, units, options):
    assert unexplained(each, units, 4, **options).max() < 0.02


def chi_square(z, y):
    return ((z - y) / UNITS[None]) ** 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("batch", [32, 4])
def test_each_target_of_a_chi_square_is_fitted(batch):
    assert unexplained(chi_square, UNITS, batch).max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("each", "units"), [(optax.huber_loss, 1e5), (chi_square, UNITS)])
def test_a_network_fits_them_nearly_as_well_as_standardized_ones(each, units):
    standardized = unexplained(optax.l2_loss, 1, 32, (16, 16))
    assert np.all(unexplained(each, units, 32, (16, 16)) < 2 * standardized)


@pytest.mark.slow
@pytest.mark.parametrize("each", [optax.l2_loss, optax.huber_loss])
def test_a_large_target_does_not_disturb_a_small_one(each):
    assert unexplained(each, UNITS, 4).max() < 0.02


@pytest.mark.slow
def test_replicas_give_hubers_loss_the_factors_that_one_device_does():
    def loss(w, x, y):
        return optax.huber_loss(x @ w, y).mean()

    def factors(axis_name, x, y):
        w = jnp.zeros((4, 3))
        tx = jaxcurv.scale_by_kfac(loss, (x, y), axis_name=axis_name)
        return tx.update(w + 1, tx.init(w), w, loss_args=(x, y))[1].curvature.statistics

    x = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
    y = x[..., :3] * np.float32([1e2, 1e5])[:, None, None]
    shared = jax.jit(jax.vmap(lambda *xy: factors("data", *xy), axis_name="data"))(x, y)
    whole = jax.jit(lambda *xy: factors(None, *xy))(x.reshape(16, 4), y.reshape(16, 3))
    assert whole["params"]["g"].any()
    np.testing.assert_allclose(shared["params"]["g"][0], whole["params"]["g"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("units", [1e-2, 1e3])
def test_a_network_explains_most_of_such_targets_through_a_loss_of_any_kind(units):
    """No output layer is known behind it, so it does less well than on recognised squares."""

    def each(z, y):
        return jaxcurv.identity_loss((z - y) ** 2)

    assert unexplained(each, units, 32, (16, 16), mode="empirical").max() < 0.2


@pytest.mark.slow
def test_hubers_loss_follows_targets_that_grow_a_thousandfold():
    def loss(w, x, y):
        return optax.huber_loss(x @ w, y).mean()

    x, w = np.random.default_rng(0).normal(size=(1000, 32, 8)), jnp.zeros(8)
    y = (x[..., 0] + 0.1 * x[::-1, :, 1]) * np.where(np.arange(1000) < 300, 1e2, 1e5)[:, None]
    tx = jaxcurv.kfac(loss, (x[0], y[0]))
    (w, _), _ = jax.lax.scan(stepper(tx, loss), (w, tx.init(w)), (x, y))
    np.testing.assert_allclose(w / 1e5, np.eye(8)[0], atol=0.02)


@pytest.mark.slow
def test_one_corrupt_target_does_not_steer_the_steps_that_follow():
    def loss(params, x, y):
        return optax.l2_loss(jax.nn.relu(x @ params[0]) @ params[1], y).mean()

    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(450, 32, 8)))
    y = np.float32(x @ rng.normal(size=(8, 3)) / 2 + 0.1 * rng.normal(size=(450, 32, 3)))
    params = [np.float32(rng.normal(size=(m, n)) / m**0.5) for m, n in [(8, 32), (32, 3)]]
    run = trainer(loss)

    def final(targets):
        fitted, _ = run(params, x, targets)
        return loss(fitted, x.reshape(-1, 8), y.reshape(-1, 3))

    assert final(jnp.array(y).at[350, 0, 0].set(1e8)) < 1.2 * final(y)
