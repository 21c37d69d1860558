"""The algebra of estimated factors, against NumPy on the matrix that they stand for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxcurv import fisher_estimator
from tests.dense_answers import arrays, assert_close, l2, normal

pytestmark = pytest.mark.usefixtures("x64")

PARAMS = arrays(table=(4, 3), stack=(2, 3, 3), shifts=(2, 3), scale=(3,), unused=(2,))
V = jax.tree.map(np.cos, PARAMS)
FLAT = np.concatenate([x.ravel() for x in jax.tree.leaves(V)])


def model(p):
    h = p["table"][np.array([0, 1, 1, 3, 2])]
    for w, b in zip(p["stack"], p["shifts"], strict=True):
        h = jnp.tanh(h @ w + b)
    return (h * p["scale"]) @ p["table"].T


@functools.cache
def estimated(cap):
    estimate = fisher_estimator(l2(model), "exact", allow_unused=True, max_factor_size=cap)
    factors = estimate(PARAMS).factors
    return factors, np.asarray(jax.jit(lambda f: f.to_dense())(factors))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("cap", [100, 3])
def test_algebra_is_that_of_the_dense_matrix(cap):
    factors, dense = estimated(cap)
    damped = dense + 0.1 * np.eye(len(dense))

    @jax.jit
    def algebra(f):
        tripled = jax.tree.map(lambda x: 3 * x, f)
        return f @ V, tripled(V), f.solve(V, 0.1), f.trace(), f.logdet(0.1)

    expected = [dense @ FLAT, 3 * dense @ FLAT, np.linalg.solve(damped, FLAT)]
    expected += [np.trace(dense), np.linalg.slogdet(damped)[1]]
    assert_close(dense, dense.T)
    for result, answer in zip(algebra(factors), expected, strict=True):
        assert_close(result, answer)


@pytest.mark.slow
def test_samples_have_the_damped_matrix_as_precision():
    factors, dense = estimated(100)
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = jax.jit(jax.vmap(lambda key: ravel_pytree(factors.sample(key, 0.1))[0]))(keys)
    white = np.asarray(draws) @ np.linalg.cholesky(dense + 0.1 * np.eye(len(dense)))
    assert_close(white.T @ white / len(white), np.eye(len(dense)), tolerance=0.04)


def test_factored_damping_is_shared_by_mean_eigenvalue():
    x, w, mix = normal(6, 3), normal(3, 2), normal(2, 4)
    factors = fisher_estimator(l2(lambda w: x @ w @ mix), "exact")(w).factors
    a, g = x.T @ x / 6, 6 * mix @ mix.T
    pi = np.sqrt((np.trace(a) / 3) / (np.trace(g) / 2))
    damped = np.kron(a + pi * 0.5 * np.eye(3), g + 0.5 / pi * np.eye(2))
    actual = jax.jit(lambda f: f.solve(w, 0.25, factored=True))(factors)
    assert_close(actual, np.linalg.solve(damped, w.ravel()))


def test_mismatched_vector_and_negative_damping_are_refused():
    factors, _ = estimated(100)
    with pytest.raises(ValueError, match=r"scale has shape \(2,\), not \(3,\)"):
        factors @ (V | {"scale": np.ones(2)})
    for damping in -1, None:
        with pytest.raises(ValueError, match=f"damping={damping}"):
            factors.solve(V, damping)
