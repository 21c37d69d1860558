"""A weight is taken for itself only through what rearranges or rescales it, derivative and all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcurv import fisher_estimator, losses
from tests.dense_answers import assert_close, blocks_of, dense_factors, l2, normal
from tests.programs import frozen

pytestmark = pytest.mark.usefixtures("x64")

W, X = normal(3, 3), normal(3, 3)


def frozen_for_some_examples(w):
    return jax.vmap(lambda x: x @ frozen(w, x.argmax() == 0))(X)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda w: X @ frozen(w, np.eye(3, dtype=bool)), "select_n"),
        (frozen_for_some_examples, "select_n"),
        (lambda w: X @ jax.scipy.linalg.expm(w), "multiplied by itself"),
        (lambda w: X @ jnp.linalg.matrix_power(w, 3), "multiplied by itself"),
        (lambda w: X @ (w + w.T), "more than once"),
        (lambda w: X[:1] @ jnp.tanh(w + X), "tanh"),
    ],
)
def test_transformed_weight_falls_back_with_its_reason(model, reason):
    row = blocks_of(l2(model), W)["params"]
    assert row["block"] == "diagonal" and reason in row["reason"]


def test_frozen_entries_have_no_curvature_and_the_others_their_own_in_a_batch_of_64():
    x, trainable = normal(64, 3), np.arange(3)[:, None] < 2
    actual = dense_factors(l2(lambda w: x @ frozen(w, trainable)), W[:, :1])
    assert_close(actual, np.diag((x**2).sum(0) * [1, 1, 0]))


def test_flag_that_freezes_a_whole_weight_scales_its_block():
    def model(w, frozen_now):
        return X @ jnp.where(frozen_now, lax.stop_gradient(w), w)

    estimate = fisher_estimator(l2(model), "exact", strict=True)
    dense = jax.jit(lambda flag: estimate(W, flag).factors.to_dense())
    assert_close([dense(False), dense(True)], [np.kron(X.T @ X, np.eye(3)), np.zeros((9, 9))])


def test_column_that_a_flag_freezes_keeps_its_block():
    rows = blocks_of(l2(lambda w, flag: X @ frozen(w, flag)), W[:, :1], np.array(True))
    assert rows["params"]["block"] == "Kronecker dense"


def test_weight_plus_noise_is_a_weight_beside_a_loss_of_one_example():
    def loss_fn(w):
        y = X @ (w + W)
        return losses.l2_loss(y).sum() + losses.l2_loss(y[2:]).sum()

    assert blocks_of(loss_fn, W)["params"]["block"] == "Kronecker dense"


def test_slices_of_one_table_that_meet_in_one_operation_are_two_uses():
    model = l2(lambda t: np.ones((4, 3, 3)) + jnp.concatenate([t[:1], t[1:]]))
    assert_close(dense_factors(model, W, strict=True), 4 * np.eye(9))
