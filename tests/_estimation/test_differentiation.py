"""`jax.grad` through factors, and through what is built on them, equals finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcurv
from tests.dense_answers import arrays, normal
from tests.programs import with_vjp

pytestmark = pytest.mark.usefixtures("x64")

PARAMS, X = arrays(w=(4, 2), v=(2, 2)), normal(3, 4)
V = jax.tree.map(np.cos, PARAMS)


def loss_fn(p, x, precision):
    # Two live rows leave `A` singular, and the last layer's `G` repeats its eigenvalue.
    y = with_vjp(jnp.matmul)(jnp.tanh(x @ p["w"]), p["v"])
    return jnp.sum(jaxcurv.losses.l2_loss(y) * precision * np.array([[1.0], [1.0], [0.0]]))


@pytest.mark.slow
def test_derivatives_by_parameters_data_loss_weights_and_damping():
    estimate = jaxcurv.fisher_estimator(loss_fn, "exact")

    @jax.jit
    def both(t):
        def results(t):
            params = jax.tree.map(lambda p, v: p + t * v, PARAMS, V)
            args, damping = (X + t * np.sin(X), 1 + t), 0.1 + t
            factors = estimate(params, *args).factors
            trees = [
                factors.solve(V, damping),
                factors.solve(V, damping, factored=True),
                factors.sample(jax.random.key(0), damping),
                jaxcurv.ggn(loss_fn, params, *args) @ V,
            ]
            sums = [sum(jnp.sum(x**2) for x in jax.tree.leaves(tree)) for tree in trees]
            return jnp.stack([factors.logdet(damping), *sums])

        return jax.vjp(results, t)

    pull, step = both(0.0)[1], 1e-6
    derivatives = jax.jit(lambda pull, u: pull(u)[0])
    expected = (both(step)[0] - both(-step)[0]) / (2 * step)
    np.testing.assert_allclose([derivatives(pull, u) for u in np.eye(5)], expected, rtol=1e-5)
