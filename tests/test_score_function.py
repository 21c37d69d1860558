import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcurv
from jaxcurv.losses import score_function
from tests.dense_answers import assert_close, dense_factors, jacobian, normal

pytestmark = pytest.mark.usefixtures("x64")
W, X, COST = normal(3), normal(6, 2, 3), normal(6, 2) - 5 + 1j * normal(6, 2, seed=1)
WEIGHTS = np.abs(normal(6, 2, seed=2))
KEY = jax.random.key(0)


def log_density(w, x):
    return jnp.tanh(x @ w) + 1j * jnp.sin(x @ w**2)


def loss_of(centered):
    def loss_fn(w, x, cost, weights):
        return (weights * score_function(log_density(w, x), cost, 0.5, centered=centered)).sum()

    return loss_fn


def scores():
    real, imaginary = (
        jacobian(lambda w, f=f: f(log_density(w, X)), W) for f in (jnp.real, jnp.imag)
    )
    return (real + 1j * imaginary).reshape(-1, 3)


def curvature(centered):
    s, w = scores(), WEIGHTS.ravel()
    s = s - centered * (w @ s) / w.sum()
    return (s.conj().T * w @ s).real


def test_value_is_the_cost_and_gradient_its_product_with_the_score():
    value, grads = jax.jit(jax.value_and_grad(loss_of(True), (0, 2)))(W, X, COST, WEIGHTS)
    assert_close(value, (WEIGHTS * COST.real).sum())
    assert_close(grads[0], ((WEIGHTS * (COST - 0.5).conj()).ravel() @ scores()).real)
    assert not grads[1].any()
    assert score_function([-np.inf, 0.0], [1, 2]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("mode", "centered"), [("exact_GGN", True), ("empirical", True), ("gradients", False)]
)
def test_operators_give_the_scores_outer_products_in_every_mode(mode, centered):
    op = jaxcurv.fisher(loss_of(centered), W, X, COST, WEIGHTS, mode=mode, key=KEY)
    assert_close(op.to_dense(), curvature(centered))


def test_a_data_set_is_centred_as_a_whole():
    batches = [(X[i : i + 3], COST[i : i + 3], WEIGHTS[i : i + 3]) for i in (0, 3)]
    op = jaxcurv.ggn(loss_of(True), W, jaxcurv.Dataset(batches, reduction="sum"))
    assert_close(op @ W, curvature(True) @ W)


@pytest.mark.parametrize("mode", ["gradients", "empirical"])
def test_factors_ignore_the_cost_and_do_not_centre(mode):
    x = X[:, 0]

    def loss_fn(w):
        return score_function((1 + 2j) * (x @ w), COST[:, 0], 0.0, centered=True).mean()

    assert_close(dense_factors(loss_fn, W, mode=mode, key=KEY), 5 * x.T @ x / len(x))


def test_likely_mistakes_are_named():
    with pytest.raises(ValueError, match=r"cost has shape \(3, 1\)"):
        score_function(np.zeros(3), np.zeros((3, 1)))
    with pytest.raises(TypeError, match=r"baseline=cost\.mean"):
        score_function(np.zeros(3), np.ones(3), centered=True)


@pytest.mark.slow_after(0)
@pytest.mark.parametrize("layer", [False, True])
def test_kfac_finds_a_ground_state_whatever_its_normalisation(layer):
    def loss_fn(p, x, energy):
        features = 300 - x[:, None] ** 2
        log_density = (features @ p)[:, 0] if layer else features[:, 0] * p[0, 0]
        return jaxcurv.losses.score_function(
            log_density, energy, energy.mean(), centered=True
        ).mean()

    def step(carry, key):
        """The oscillator's local energy, for `|ψ|² ∝ exp(−a x²)`. It is least at `a = 1`."""
        p, state = carry
        x = jax.random.normal(key, 256) / jnp.sqrt(2 * (a := p[0, 0]))
        args = x, (a + (1 - a**2) * x**2) / 2
        updates, state = tx.update(jax.grad(loss_fn)(p, *args), state, p, loss_args=args)
        return (p + updates, state), None

    tx, start = jaxcurv.kfac(loss_fn, (np.ones(256),) * 2), jnp.full((1, 1), 3.0)
    (found, _), _ = jax.lax.scan(
        step, (start, tx.init(start)), jax.random.split(jax.random.key(0), 100)
    )
    assert found[0, 0] == pytest.approx(1, abs=0.01)
