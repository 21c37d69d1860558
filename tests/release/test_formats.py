"""The states of 0.1 that `test_stored` lacks: a chosen learning rate's, and `natural_gradient`'s.

Never rewrite the files; add a new format.
"""

import pathlib

import chex
import jax
import numpy as np
import pytest

import jaxcurv
from tests.optim.problems import PARAMS, X, Y, loss_fn, stepper

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "format_1"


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
