"""The states and results that release 0.2 added open in every later one, with their meaning."""

import functools
import pickle

import chex
import jax
import numpy as np
import pytest
from flax import serialization

import jaxcurv
from jaxcurv import spectrum
from tests.data.format_1.added import write
from tests.data.format_1.added.write import IDS, PARAMS, W, X, loss_fn
from tests.optim.problems import stepper

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
RESULTS = {
    "prediction": jaxcurv.Prediction,
    "top": jaxcurv.TopExamples,
    "eigenpairs": spectrum.Eigenpairs,
    "density": spectrum.Density,
    "mean": spectrum.Mean,
    "solution": spectrum.Solution,
}


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(write.FILE.read_bytes())


def test_a_state_with_blocks_experts_and_a_frozen_weight_trains_on(stored):
    tx, start = write.optimizer(), stored["kfac"]
    chex.assert_trees_all_equal_shapes_and_dtypes(start[1], jax.eval_shape(tx.init, PARAMS))
    (params, state), loss = jax.jit(stepper(tx, loss_fn))(start, (X, IDS))
    assert (state.count, state.skipped) == (4, 0)
    assert loss_fn(params, X, IDS) < loss
    np.testing.assert_array_equal(params["frozen"], PARAMS["frozen"])


def test_blocked_and_routed_factors_hold_their_layers_inputs(stored):
    factors = stored["factors"]
    chex.assert_trees_all_equal_shapes_and_dtypes(factors, jax.eval_shape(write.factors))
    a = X.T @ X / len(X)
    assert_close(factors.kronecker("frozen")[0][0], [*a[:2, :2], [a[2, 2], 0]])
    h = np.tanh(X @ PARAMS["frozen"]) @ PARAMS["wide"]
    for expert, (a, g) in enumerate(zip(*factors.kronecker("experts"), strict=True)):
        rows = h[np.equal(IDS, expert)]
        assert_close(np.kron(a, g), np.kron(rows.T @ rows, np.eye(2)) / (2 * len(X)))


def test_results_keep_their_classes_and_the_meaning_of_their_fields(stored):
    for name, kind in RESULTS.items():
        assert type(stored[name]) is kind
        again = serialization.from_bytes(stored[name], serialization.to_bytes(stored[name]))
        chex.assert_trees_all_equal(again, stored[name])
    inverse, values = np.linalg.inv(X.T @ X + np.eye(3)), np.linalg.eigvalsh(X.T @ X)
    assert_close(stored["prediction"].mean[:, 0], X @ W)
    assert_close(stored["prediction"].covariance[:, 0, 0], np.diag(X @ inverse @ X.T))
    grads = (X @ W)[:, None] * X
    scores = grads @ inverse @ grads.T
    np.testing.assert_array_equal(stored["top"].indices, np.argsort(-scores)[:, :2])
    assert_close(stored["top"].scores, -np.sort(-scores)[:, :2])
    assert_close(stored["eigenpairs"].values, values[-1:])
    assert_close(stored["density"].nodes[:3], values)
    assert abs(stored["mean"].value - values.sum()) < 4 * stored["mean"].error < values.sum()
    assert_close(stored["solution"].x, inverse @ W)
