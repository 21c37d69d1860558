"""What release 0.1 stored by pickle, `flax.serialization` and orbax opens, and work goes on."""

import functools
import pickle

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.flatten_util import ravel_pytree

import jaxcurv
from jaxcurv import Estimate, Table
from tests.data.format_1.stored import write
from tests.data.format_1.stored.write import FOLDER, PARAMS, X, Y, loss_fn

ANSWERS = dict(np.load(FOLDER / "answers.npz"))
beginnings, stepper = functools.cache(write.beginnings), functools.cache(write.stepper)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0])


@pytest.fixture(scope="module", params=["pickle", "flax", "orbax"])
def stored(request):
    if request.param == "pickle":
        return pickle.loads((FOLDER / "trees.pickle").read_bytes())
    like = jax.tree.map(np.zeros_like, beginnings())
    if request.param == "flax":
        data = (FOLDER / "trees.msgpack").read_bytes()
        return write.from_blocks(like, serialization.from_bytes(write.to_blocks(like), data))
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / "orbax", like)


def test_stored_trees_have_the_classes_shapes_and_dtypes_of_new_ones(stored):
    assert jax.tree.structure(stored) == jax.tree.structure(beginnings())
    chex.assert_trees_all_equal_shapes_and_dtypes(stored, beginnings())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["kfac", "scale_by_kfac"])
def test_training_goes_on_as_it_did_in_the_release(stored, name):
    params, state = stored[name]
    for _ in range(6):
        params, state = stepper(name)(params, state)
    assert (state.count, state.skipped) == (9, 0)
    for key, x in params.items():
        assert_close(x, ANSWERS[f"{name}/{key}"])
    assert loss_fn(params, X, Y) < loss_fn(stored[name][0], X, Y)


@pytest.mark.parametrize("name", ["factors", "eigenfactors"])
def test_matrices_keep_their_algebra(stored, name):
    matrix, dense, v = stored[name], ANSWERS["dense"].astype(float), flat(PARAMS)
    damped = dense + 0.1 * np.eye(len(v))
    assert_close(matrix.to_dense(), dense)
    assert_close(flat(matrix @ PARAMS), dense @ v)
    assert_close(flat(matrix.solve(PARAMS, 0.1)), np.linalg.solve(damped, v), atol=1e-4)
    assert_close(matrix.logdet(0.1), np.linalg.slogdet(damped)[1])
    assert_close(matrix.trace(), np.trace(dense))
    assert "tied" in repr(matrix)


def test_factors_keep_their_meaning_and_pool_with_new_ones(stored):
    factors = stored["factors"]
    assert "a_transposed" in factors.blocks["tied"]
    assert "diagonal" in factors.blocks["gain"]
    pooled = jax.tree.map(np.add, factors, beginnings()["factors"])
    assert_close(pooled.to_dense(), 2 * ANSWERS["dense"])
    rows = np.c_[write.features(PARAMS, X), np.ones(len(X))]
    assert_close(
        np.kron(*(x[0] for x in factors.kronecker("w"))), np.kron(rows.T @ rows / 8, np.eye(2))
    )


def test_estimate_holds_the_loss_its_gradient_and_the_factors(stored):
    estimate = stored["estimate"]
    assert isinstance(estimate, Estimate)
    loss, grads = jax.jit(jax.value_and_grad(loss_fn))(PARAMS, X, Y)
    assert_close(estimate.loss, loss)
    assert_close(flat(estimate.grads), flat(grads))
    assert_close(estimate.factors.to_dense(), ANSWERS["dense"])


def test_gru_parameters_give_the_outputs_of_pytorchs_equations(stored):
    weights = jaxcurv.gru.to_torch(stored["gru"])

    def run(suffix, xs):
        h = np.zeros(2)
        for x in xs:
            i, s = (
                (weights[f"weight_{k}_{suffix}"] @ v + weights[f"bias_{k}_{suffix}"]).reshape(3, 2)
                for k, v in (("ih", x), ("hh", h))
            )
            r, z = 1 / (1 + np.exp(-i[:2] - s[:2]))
            h = (1 - z) * np.tanh(i[2] + r * s[2]) + z * h
            yield h

    ys = X
    for layer in "l0", "l1":
        ys = np.c_[list(run(layer, ys)), list(run(f"{layer}_reverse", ys[::-1]))[::-1]]
    assert np.abs(ys).max() > 0.1
    assert_close(jaxcurv.gru.apply(stored["gru"], X[None])[0][0], ys)


def test_batch_norm_statistics_normalise_and_go_on(stored):
    params, stats = stored["batch_norm"]
    y, _ = jaxcurv.batch_norm.apply(params, stats, X, train=False)
    assert_close(y, (X - X.mean(0)) / np.sqrt(X.var(0, ddof=1) + 1e-5))
    _, stats = jaxcurv.batch_norm.apply(params, stats, X + 1)
    assert_close(stats.mean, X.mean(0) + 0.1)


def test_pickled_table_prints():
    table = pickle.loads((FOLDER / "table.pickle").read_bytes())
    assert isinstance(table, Table)
    assert [row["parameter"] for row in table.rows] == sorted(PARAMS)
    assert "Kronecker, in tied" in repr(table)
    assert "4×4 ⊗ 2×2" in table._repr_html_()
