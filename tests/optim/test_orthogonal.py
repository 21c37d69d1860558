"""The orthogonalised step, against the singular value decomposition of the whitened momentum."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcurv
from jaxcurv.optim.kfac.orthogonal import applies, orthogonalized
from tests.optim.problems import PARAMS, X, Y, assert_identical, flat, loss_fn, train

compiled = jax.jit(lambda *block: orthogonalized([block])[0])


def factor(rng, n, condition=100.0):
    basis = np.linalg.qr(rng.normal(size=(n, n)))[0]
    return basis * np.geomspace(1, 1 / condition, n) @ basis.T


def powers(x):
    return x[:, None] * (2 * x[:, None] ** 2 - 1) ** np.arange(9)


@functools.cache
def minimax():
    """The odd polynomial of degree 17 that is nearest to 1 from 0.035 to 1.02."""
    basis, ones = powers(np.linspace(0.035, 1.02, 4000)), np.ones((4000, 1))
    limits = np.block([[basis, -ones], [-basis, -ones]]), np.r_[ones, -ones]
    return scipy.optimize.linprog(np.eye(10)[9], *limits, bounds=(None, None)).x[:9]


def by_svd(u, a, g):
    """That polynomial of the singular values, at the same length."""
    left, right = (np.linalg.inv(scipy.linalg.sqrtm(x).real) for x in (a, g))
    p, values, q = np.linalg.svd(left @ u @ right, full_matrices=False)
    x = powers(values / np.sum(values**4) ** 0.25) @ minimax()
    return left @ (p * x * np.linalg.norm(values) / np.linalg.norm(x)) @ q @ right


def natural(u, a, g):
    return np.linalg.inv(a) @ u @ np.linalg.inv(g)


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.integers(0, 2**16), st.sampled_from([(7, 4), (3, 6), (5, 5)]), st.integers(1, 5))
def test_the_step_matches_the_decomposition_at_any_rank(seed, shape, rank):
    rng = np.random.default_rng(seed)
    a, g = (factor(rng, n) for n in shape)
    u = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    with jax.enable_x64():
        found = np.asarray(compiled(*(x[None] for x in (natural(u, a, g), u, a, g))))[0]
    np.testing.assert_allclose(found, by_svd(u, a, g), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("width", [16, 128])
def test_singular_values_within_a_factor_of_20_end_within_one_of_two_and_a_half(x64, width):
    values, eye = np.r_[1, np.geomspace(0.05, 0.3, width - 1)], np.eye(width)[None]
    found = np.diag(compiled(*[np.diag(values)[None]] * 2, eye, eye)[0])
    assert found.max() < 2.5 * found.min()
    np.testing.assert_allclose(np.linalg.norm(found), np.linalg.norm(values))


@pytest.mark.parametrize("scale", [0.0, 1e-15, 1.0, 1e14])
@pytest.mark.parametrize("width", [24, 128])
def test_float32_holds_at_any_scale(scale, width):
    rng = np.random.default_rng(0)
    a, g, u = factor(rng, width + 16), factor(rng, width), rng.normal(size=(width + 16, width))
    arrays = (np.float32(x[None]) for x in (scale * natural(u, a, g), scale * u, a, g))
    expected = scale * by_svd(u, a, g)
    np.testing.assert_allclose(compiled(*arrays)[0], expected, atol=1e-3 * abs(expected).max())


def test_each_diagonal_block_of_the_short_side_is_a_matrix_of_its_own(x64):
    rng = np.random.default_rng(0)
    a, gs, u = factor(rng, 9), [factor(rng, n) for n in (3, 3, 2)], rng.normal(size=(9, 8))
    direction = natural(u, a, scipy.linalg.block_diag(*gs))
    found = compiled(direction[None], u[None], a[None], np.zeros((1, 8, 3)))[0]
    expected = [by_svd(x, a, g) for x, g in zip(np.split(u, [3, 6], 1), gs, strict=True)]
    np.testing.assert_allclose(found, np.hstack(expected), rtol=1e-7, atol=1e-7)


def test_a_product_with_a_negative_eigenvalue_leaves_the_direction_as_it_is():
    eye, direction = np.eye(3, dtype=np.float32)[None], np.float32(np.diag([1, 0.5, -0.01]))[None]
    np.testing.assert_array_equal(compiled(direction, eye, eye, eye), direction)


def test_a_short_side_that_is_a_diagonal_or_one_wide_is_left_out():
    shapes = [
        ((1, 9, 9), (1, 4, 4)),
        ((1, 9), (1, 4, 4)),
        ((1, 4), (1, 9, 9)),
        ((1, 9, 9), (1, 1, 1)),
    ]
    assert [applies(*map(np.zeros, x)) for x in shapes] == [True, True, False, False]


def test_kfac_orthogonalises_inner_layers_and_leaves_the_others(x64):
    params = jax.tree.map(np.float64, PARAMS)
    out = jaxcurv.fisher_estimator(loss_fn, "exact")(params, X, Y)

    def update(orthogonalize):
        options = {"learning_rate": 1.0, "damping": 0.01, "trust_radius": math.inf}
        tx = jaxcurv.kfac(loss_fn, (X, Y), orthogonalize=orthogonalize, **options)
        found, state = tx.update(out.grads, tx.init(params), params, factors=out.factors)
        return found, state.curvature.inverses["w"]

    (plain, _), (found, inverses) = update(False), update(True)
    a, g = (np.linalg.inv(inverses[name][0]) for name in "ag")
    expected = -by_svd(np.vstack([out.grads["w"], out.grads["b"]]), a, g)
    expected = plain | {"w": expected[:-1], "b": expected[-1]}
    assert np.abs(flat(expected) - flat(plain)).max() > 0.01
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "default"), [(None, True), (0.01, False)])
def test_it_is_the_default_only_where_the_rate_is_chosen(rate, default):
    left_out, same, other = (
        train(jaxcurv.kfac(loss_fn, (X, Y), learning_rate=rate, orthogonalize=x), 2)[0]
        for x in (None, default, not default)
    )
    assert_identical(left_out, same)
    assert np.abs(left_out["w"] - other["w"]).max() > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("mantissa", [10, 7], ids=["tf32", "bfloat16"])
def test_training_survives_an_accelerators_rounding(round_products, mantissa):
    rng = np.random.default_rng(1)
    x = np.float32(rng.normal(size=(16, 48)) * np.geomspace(1, 0.01, 48))
    shapes = (48, 32), (32, 32), (32, 2)
    start = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]

    def loss(p, x):
        outputs = jnp.tanh(jnp.tanh(x @ p[0]) @ p[1]) @ p[2]
        return jaxcurv.losses.squared_error(outputs, jnp.sin(2 * x[:, :2])).mean()

    exact = x @ start[0]
    round_products(mantissa)
    assert np.abs(jnp.matmul(x, start[0]) - exact).max() > 2.0 ** (-mantissa - 3)
    _, state, history = train(jaxcurv.kfac(loss, (x,)), 150, loss, start, (x,))
    assert state.skipped == 0
    assert history[-20:].max() < 1e-3 * history[0]
