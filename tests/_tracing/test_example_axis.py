"""Where the examples are, with a batch, a length and a width that are all equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from jaxcurv.losses import l2_loss
from tests.dense_answers import assert_close, blocks_of, dense_factors, gauss_newton, l2, normal
from tests.programs import MIXERS

pytestmark = pytest.mark.usefixtures("x64")

S, X = normal(3), normal(3, 3, 3)
# These keep the examples apart along the first axis too, or only give them another axis.
APART = {"pick", "put", "regroup", "swap"}


def reason(loss_fn):
    return blocks_of(loss_fn, S)["params"]["reason"]


@pytest.mark.parametrize("name", sorted(MIXERS.keys() - {"standardize"}))
def test_examples_pass_an_operation_only_along_an_axis_that_it_keeps(name):
    def along(axis):
        return reason(l2(lambda s: MIXERS[name](X * s, axis)))

    assert ("cannot be kept apart" in along(0)) == (name not in APART)
    assert name in APART | {"pick elsewhere"} or not along(2)


def test_batch_norm_keeps_its_rows_and_the_table_says_that_it_mixes_them():
    table = jaxcurv.describe(l2(lambda s: jax.nn.standardize(jnp.tanh(X * s), 0)), S, strict=True)
    assert "batch norm mixes" in table.caption
    assert "batch norm" not in jaxcurv.describe(l2(lambda s: jax.nn.standardize(X * s)), S).caption


def unsorted(s):
    h = jnp.asarray(X).reshape(-1, 3)
    order = jnp.argsort(h[:, 0])
    return [jnp.zeros_like(h).at[order].set(jnp.tanh(h[order] * s)).reshape(X.shape).sum(1)]


OUTPUTS = {
    "tokens put back by a scatter": unsorted,
    "a sequence's loss and its tokens'": lambda s: [(X * s)[:, 0], (X * s).reshape(-1, 3)],
    "a penalty on the batch's mean": lambda s: [X[0] * s, (X[0] * s).mean()],
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_diagonal_is_exact_where_rows_and_examples_do_not_line_up(name):
    expected = gauss_newton(lambda s: jnp.hstack([y.ravel() for y in OUTPUTS[name](s)]), S)
    actual = dense_factors(lambda s: sum(l2_loss(y).sum() for y in OUTPUTS[name](s)), S)
    assert_close(actual, np.diag(np.diag(expected)))


def test_empirical_diagonal_does_not_pair_the_examples_of_unrelated_losses():
    def loss_fn(s):
        return l2_loss(X[0] * s).sum() + l2_loss(X[1, :2] * s).sum()

    gradients = np.vstack([X[0], X[1, :2]]) ** 2 * S
    assert_close(dense_factors(loss_fn, S, mode="empirical"), np.diag((gradients**2).sum(0)))


@pytest.mark.parametrize(("axis", "where"), [(1, None), (None, None), (0, normal(3, 3) > -0.5)])
def test_labels_of_higher_rank_than_the_logits_give_the_hessian_of_optaxs_loss(axis, where):
    def total(loss):
        return lambda z: jnp.sum(abs(normal(3))[0] * loss(z, abs(X), axis, where))

    ours, theirs = (total(x.softmax_cross_entropy) for x in (jaxcurv.losses, optax))

    @jax.jit
    def both(z):
        expected = theirs(z), jnp.tensordot(jax.hessian(theirs)(z), X[1])
        return (ours(z), jaxcurv.ggn(ours, z) @ X[1]), expected

    assert_close(*both(X[0]))
