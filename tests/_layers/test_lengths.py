"""A parameter that is cut to the batch's length has one block for all lengths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcurv
from jaxcurv._estimation.options import Options
from tests.dense_answers import (
    arrays,
    assert_close,
    blocks_of,
    dense_factors,
    gauss_newton,
    l2,
    normal,
)

pytestmark = pytest.mark.usefixtures("x64")

MODELS = {
    "attention bias": (lambda p, x, t: x @ x.mT + p["w"][:t, :t], {"w": (4, 4)}),
    "bias of each head": (
        lambda p, x, t: (x @ x.mT)[:, None] + p["w"][:, -t:, -t:],
        {"w": (2, 4, 4)},
    ),
    "token mixing": (
        lambda p, x, t: x.mT @ p["w"][:t, :t].T + p["b"][:t],
        {"w": (4, 4), "b": (4,)},
    ),
    "projected keys": (lambda p, x, t: x.mT @ p["w"][:t] + p["b"], {"w": (4, 2), "b": (2,)}),
    "a matrix for each position": (
        lambda p, x, t: jnp.einsum("nti,tio->nto", x, p["w"][:t]) + p["b"][:t],
        {"w": (4, 2, 2), "b": (4, 2)},
    ),
    "cut table": (lambda p, x, t: x + p["w"][:t][jnp.arange(t)[::-1]], {"w": (4, 2)}),
}


def problem(name):
    model, shapes = MODELS[name]
    return lambda p, x: model(p, x, x.shape[1]), arrays(**shapes)


@pytest.mark.parametrize("name", MODELS)
def test_layout_is_the_same_at_every_length(name):
    model, params = problem(name)
    options = Options(l2(model), strict=True)
    shapes = (3, 4, 2), (2, 2, 2), (1, 3, 2), (3, 2 if "position" in name else 1, 2)
    assert len({options.plan(params, (np.ones(shape),)).layout for shape in shapes}) == 1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["attention bias", "token mixing", "a matrix for each position"])
def test_short_batch_fills_its_part_of_the_block(name):
    # With a linear model and a squared loss, K-FAC is exact.
    (model, params), x = problem(name), normal(2, 3, 2)
    assert_close(dense_factors(l2(model), params, x), gauss_newton(model, params, x))


def test_fixed_slice_keeps_a_block_of_its_own_size():
    rows = blocks_of(l2(lambda w, x: x @ w[:2, :3]), np.ones((2, 5)), np.ones((3, 3, 2)))
    assert rows["params"]["factors"] == "2×2 ⊗ 3×3"


def test_fixed_slice_is_not_taken_to_move_because_a_width_of_one_would_broadcast():
    loss_fn = l2(lambda w, x: jnp.einsum("io,ni->no", w[1:], x))
    assert blocks_of(loss_fn, np.ones((3, 2)), np.ones((5, 2)))["params"]["factors"] == "2×2 ⊗ 2×2"


def test_one_state_serves_a_shorter_batch():
    model, params = problem("attention bias")
    tx = jaxcurv.scale_by_kfac(l2(model), (np.ones((3, 4, 2)),))
    state = jax.eval_shape(tx.init, params)
    new = jax.eval_shape(
        lambda s: tx.update(params, s, params, loss_args=(np.ones((3, 2, 2)),))[1], state
    )
    assert jax.tree.map(np.shape, new) == jax.tree.map(np.shape, state)
