"""Experts that a traced index picks get the Kronecker factors of their own rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcurv
from jaxcurv._matrices.blocks import Kronecker
from tests.dense_answers import arrays, assert_close, blocks_of, jacobian, l2, normal

pytestmark = pytest.mark.usefixtures("x64")

# Expert 2 gets no row, and expert 0 more than its share.
W, X, IDS = (
    normal(4, 3, 2),
    normal(6, 2, 3),
    np.array([[0, 1], [3, 0], [0, 3], [1, 0], [0, 1], [0, 3]]),
)
GATES = normal(6, 2, 1)


def ragged(w, x, ids):
    order = jnp.argsort(ids.ravel())
    y = lax.ragged_dot(x.reshape(12, 3)[order], w, jnp.bincount(ids.ravel(), length=4))
    return y[jnp.argsort(order)].reshape(6, 2, 2)


def in_a_loop(w, x, ids):
    return lax.map(lambda pair: pair[0] @ w[pair[1]], (x.reshape(12, 3), ids.ravel())).reshape(
        6, 2, 2
    )


def gated(y):
    return (GATES * y).sum(1)


# Each gives `Σₖ GATES[t, k] · x[t, k] @ w[ids[t, k]]`, with the inputs that the experts then see.
SPELLINGS = {
    "batched": (lambda w, x, ids: gated(jnp.einsum("tki,tkio->tko", x, w[ids])), X),
    "one_input": (
        lambda w, x, ids: gated(jnp.einsum("tkio,ti->tko", w[ids], x[:, 0])),
        X[:, [0, 0]],
    ),
    "summed": (lambda w, x, ids: jnp.einsum("tki,tkio->to", GATES * x, w[ids]), GATES * X),
    "vmapped": (lambda w, x, ids: gated(jax.vmap(jax.vmap(lambda x, i: x @ w[i]))(x, ids)), X),
    "sliced": (
        lambda w, x, ids: sum(
            GATES[:, k] * (x[:, k, None] @ jnp.take(w, ids, axis=0)[:, k])[:, 0] for k in (0, 1)
        ),
        X,
    ),
    "loop": (lambda *args: gated(in_a_loop(*args)), X),
    "ragged": (lambda *args: gated(ragged(*args)), X),
}


def factors_by_hand(inputs, gates):
    """For a squared error on the layer itself, a row's cotangent is its gate times a unit."""
    own = IDS[..., None] == np.arange(4)
    a = (
        np.einsum("tke,tki,tkj->eij", own, inputs, inputs)
        / np.maximum(own.sum((0, 1)), 1)[:, None, None]
    )
    return a, np.einsum("tke,tk,op->eop", own, gates[..., 0] ** 2, np.eye(2))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_expert_has_the_factors_of_its_rows(name):
    layer, inputs = SPELLINGS[name]
    estimate = jaxcurv.fisher_estimator(l2(layer), "exact", strict=True)
    found = jax.jit(lambda *args: estimate(*args).factors.kronecker("params"))(W, X, IDS)
    assert_close(found, factors_by_hand(inputs, np.ones_like(GATES) if name == "summed" else GATES))


def test_experts_among_other_layers_rebuild_the_gradient():
    def model(p, x):
        x = jnp.tanh(x @ p["first"])
        ids = lax.top_k(x[:, 0] @ p["router"], 2)[1]
        return gated(ragged(p["w"], x, ids)) * x[:, 0, :2] + SPELLINGS["summed"][0](p["v"], x, ids)

    params = arrays(first=(3, 3), router=(3, 4), v=W.shape, w=W.shape)
    rows = blocks_of(l2(model), params, X, verify=True)
    assert rows["v"]["block"] == rows["w"]["block"] == "Kronecker experts"


def test_rows_of_the_jacobian():
    layer = SPELLINGS["summed"][0]
    rows = jax.jit(lambda: jaxcurv.jacobian(layer, W, X, IDS).rows())()
    assert_close(rows, jacobian(lambda w: layer(w, X, IDS), W))


def test_optimizers_keep_a_diagonal_only_if_asked():
    loss_fn = l2(SPELLINGS["batched"][0])
    usual = jax.eval_shape(jaxcurv.kfac(loss_fn, (X, IDS)).init, W)
    assert usual.curvature.statistics["params"]["a"].shape == (4, 3, 3)
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, IDS), experts=False, fallback="diagonal")

    @jax.jit
    def statistics():
        factors = jaxcurv.fisher_estimator(loss_fn, "exact")(W, X, IDS).factors
        return tx.update(W, tx.init(W), W, factors=factors)[1].curvature.statistics["params"][
            "diagonal"
        ]

    assert_close(statistics(), np.einsum("eii,eoo->eio", *factors_by_hand(X, GATES)))


@pytest.mark.parametrize(
    "given", [{}, {"experts": False, "fallback": "diagonal"}, {"experts": True}]
)
def test_describe_tells_the_blocks_and_the_state_that_kfac_has(given):
    loss_fn = l2(SPELLINGS["batched"][0])
    w, x = np.ones((4, 300, 200), np.float32), np.ones((*IDS.shape, 300), np.float32)
    table = jaxcurv.describe(loss_fn, w, x, IDS, **given)
    state = jax.eval_shape(jaxcurv.kfac(loss_fn, (x, IDS), **given).init, w)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert f"would take {size / 2**20:.1f} MiB" in table.note
    (row,) = table.rows
    diagonal = "diagonal" in state.curvature.statistics["params"]
    assert ("diagonal" in row["block"] + row["reason"]) == diagonal


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"block_size": 2}, {"max_factor_size": 2}])
def test_a_ready_diagonal_of_a_transformed_weight_keeps_its_row_and_column_sums(options):
    loss_fn, w, x = l2(lambda w, x: x @ jnp.sin(w)), W[0], X[:, 0]
    tx = jaxcurv.scale_by_kfac(loss_fn, (x,), **options)

    @jax.jit
    def entries():
        factors = jaxcurv.fisher_estimator(loss_fn, "exact", **options)(w, x).factors
        state = tx.update(w, tx.init(w), factors=factors)[1]
        return Kronecker.load(state.curvature.statistics["params"]).entries()[0]

    found, hessian = entries(), np.sum(x**2, 0)[:, None] * np.cos(w) ** 2
    for axis in 0, 1:
        assert_close(found.sum(axis), hessian.sum(axis))
