"""The size that scales `kfac`'s bounds is the same however a loss is spelled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from scipy.special import kl_div, log_softmax

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac.sizes import sizes
from tests.optim.problems import stepper

RNG = np.random.default_rng(0)
X, W = np.float32(RNG.normal(size=(40, 4))), np.float32(RNG.normal(size=(4, 3)))
COUNTS = np.float32(RNG.poisson(np.exp(X @ W)))
LABELS = COUNTS.argmax(1)
# A spelling of the outputs `z`, and its usual form.
SPELLINGS = {
    "offset": (lambda z: (z - COUNTS) ** 2 + 1e3, lambda z: (z - COUNTS) ** 2),
    "normal": (lambda z: -stats.norm.logpdf(COUNTS, z, 0.1), lambda z: 50 * (z - COUNTS) ** 2),
    "bare_poisson": (lambda z: jnp.exp(z) - COUNTS * z, lambda z: kl_div(COUNTS, np.exp(z))),
    "cross_entropy": (
        lambda z: optax.softmax_cross_entropy_with_integer_labels(z, LABELS) - np.log(3),
        lambda z: -log_softmax(z, 1)[np.arange(40), LABELS],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_size_is_that_of_the_usual_form_and_the_penalty(name):
    each, usual = SPELLINGS[name]

    def loss(w, x):
        return each(x @ w).mean() + 0.5 * jnp.sum(w**2)

    found = sizes(Options(loss).plan(W, (X,)).model, (), {"params": -W / 2}, None)
    expected = [usual(X @ w).mean() + 0.5 * np.sum(w**2) for w in (W, W / 2)]
    np.testing.assert_allclose(found.compared, expected, rtol=1e-4)
    np.testing.assert_allclose(found.losses, [loss(w, X) for w in (W, W / 2)], rtol=1e-5)


def test_beside_a_term_of_no_known_kind_it_is_the_losss_magnitude():
    def loss(w, x):
        return jnp.mean((x @ w) ** 2) - 100 * jnp.cos(x @ w).mean()

    found = sizes(Options(loss).plan(W / 10, (X,)).model, (), {"params": 0 * W}, None)
    np.testing.assert_allclose(found.plain, -loss(W / 10, X), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("constant", [1e3, -2.0])
def test_a_constant_changes_no_step(constant):
    def trained(constant):
        def loss(params, x, y):
            return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - y) ** 2) + constant

        params, tx = (W, jnp.eye(3)), jaxcurv.kfac(loss, (X, X[:, :3]))
        batches = np.stack([X] * 60), np.stack([X[:, :3]] * 60)
        return jax.lax.scan(stepper(tx, loss), (params, tx.init(params)), batches)[0][0]

    for found, expected in zip(trained(constant), trained(0.0), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-2)
