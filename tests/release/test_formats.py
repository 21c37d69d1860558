"""What a release stored must open in every later one. Never rewrite the files; add a new format."""

import pathlib

import chex
import jax
import numpy as np
import pytest

import jaxcurv
from tests.optim.problems import PARAMS, X, Y, loss_fn, stepper

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "format_1"
SEQUENCES = X.reshape(4, 8, 4)


def named_leaves(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def opened(name, like):
    """The stored tree, which must have the names, shapes and dtypes of a new one."""
    stored, leaves = dict(np.load(FOLDER / f"{name}.npz")), named_leaves(like)
    assert {k: (x.shape, x.dtype) for k, x in stored.items()} == {
        k: (x.shape, x.dtype) for k, x in leaves.items()
    }
    return jax.tree.unflatten(jax.tree.structure(like), [stored[k] for k in leaves])


@pytest.mark.slow
def test_kfac_state_opens_and_trains_on():
    tx = jaxcurv.kfac(loss_fn, (X, Y))
    carry = start = opened("kfac", (PARAMS, tx.init(PARAMS)))
    step = jax.jit(stepper(tx))
    for _ in range(10):
        carry, _ = step(carry, (X, Y))
    assert (carry[1].count, carry[1].skipped) == (15, 0)
    assert loss_fn(carry[0], X, Y) < loss_fn(start[0], X, Y) < loss_fn(PARAMS, X, Y)


def test_natural_gradient_state_opens_and_takes_the_stored_next_step():
    # With every choice given, the step depends on the state's count and momentum alone.
    given = {"learning_rate": lambda count: 1 / (1 + count), "damping": 0.1, "momentum": 0.9}
    tx = jaxcurv.natural_gradient(loss_fn, (X, Y), **given)
    params, state, expected = opened("natural_gradient", (PARAMS, tx.init(PARAMS), PARAMS))
    (params, state), _ = jax.jit(stepper(tx))((params, state), (X, Y))
    chex.assert_trees_all_close(params, expected, atol=1e-4)
    assert (state.count, state.skipped) == (6, 0)


def test_factors_and_stored_inverses_keep_their_meaning():
    fresh = jaxcurv.fisher_estimator(loss_fn, "exact")(PARAMS, X, Y).factors
    factors = opened("factors", fresh)
    chex.assert_trees_all_close(factors, fresh, atol=1e-5)
    basis = opened("eigenfactors", jax.eval_shape(jaxcurv.Factors.eigh, fresh))
    chex.assert_trees_all_close(basis @ PARAMS, fresh @ PARAMS, atol=1e-4)

    # No refresh is due, so the update comes from the stored inverses.
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, Y), statistics_period=9, inverse_period=9)
    state = opened("scale_by_kfac", tx.init(PARAMS))
    updates, _ = tx.update(PARAMS, state, PARAMS, loss_args=(0 * X, Y))
    expected = jax.jit(lambda f: f.solve(PARAMS, 0.1, factored=True))(fresh)
    chex.assert_trees_all_close(updates, expected, atol=1e-4)


def test_gru_parameters_give_the_stored_outputs():
    params = jaxcurv.gru.init(jax.random.key(0), 4, 3, 2, bidirectional=True)
    params, outputs = opened("gru", (params, np.zeros((4, 8, 6), np.float32)))
    np.testing.assert_allclose(jaxcurv.gru.apply(params, SEQUENCES)[0], outputs, atol=1e-5)


def test_batch_norm_statistics_normalise_and_go_on():
    params, stats = opened("batch_norm", jaxcurv.batch_norm.init(4))
    y, _ = jaxcurv.batch_norm.apply(params, stats, X, train=False)
    np.testing.assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0, ddof=1) + 1e-5), atol=1e-5)
    _, stats = jaxcurv.batch_norm.apply(params, stats, X + 1)
    np.testing.assert_allclose(stats.mean, X.mean(0) + 0.1, atol=1e-5)
