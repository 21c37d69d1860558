"""Results are the same with and without jit, on a device, under pmap, and from NumPy arrays."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from tests.dense_answers import assert_close, normal

X, W = normal(8, 3).astype(np.float32), np.float32([1, -2, 3])
CURVATURE = X.T @ X / len(X)


def loss_fn(w, x):
    return jaxcurv.losses.l2_loss(x @ w).mean()


class TestVariants(chex.TestCase):
    @chex.all_variants
    def test_factors_and_operators_multiply_by_the_inputs_second_moment(self):
        @self.variant
        def products(w, x):
            factors = jaxcurv.fisher_estimator(loss_fn, "exact")(w, x).factors
            return factors @ w, jaxcurv.ggn(loss_fn, w, x) @ w, jaxcurv.hessian(loss_fn, w, x) @ w

        assert_close(jnp.stack(products(W, X)), np.tile(CURVATURE @ W, (3, 1)), 1e-5)

    @chex.variants(with_jit=True, without_jit=True, with_pmap=True)
    def test_an_undamped_step_on_a_quadratic_is_newtons(self):
        tx = jaxcurv.scale_by_kfac(loss_fn, (X,), mode="exact", damping=0.0)

        @self.variant
        def direction(w, x):
            return tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, loss_args=(x,))[0]

        assert_close(direction(W, X), W, 1e-4)
