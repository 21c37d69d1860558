"""Large matrices leave their stacks for parts of a step, which must not change it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim.problems import stepper


def loss_fn(p, ids, y):
    x = jnp.concatenate([table[ids[:, i]] for i, table in enumerate(p["tables"])], 1)
    for w, b in p["layers"]:
        x = jnp.tanh(x @ w + b)
    return optax.l2_loss(x @ p["head"], y).mean()


@pytest.mark.slow
def test_the_steps_and_the_state_are_those_of_stacked_matrices(monkeypatch, x64):
    rng = np.random.default_rng(0)
    params = {
        "tables": [rng.normal(size=(rows, 2)) for rows in (9, 5, 9)],
        "layers": [(3 * rng.normal(size=(6, 6)), rng.normal(size=6)) for _ in range(2)],
        "head": rng.normal(size=6),
    }
    ids, y = rng.integers(5, size=(8, 16, 3)), rng.normal(size=(8, 16))

    def train():
        tx = jaxcurv.kfac(loss_fn, (ids[0], y[0]))
        return jax.lax.scan(stepper(tx, loss_fn), (params, tx.init(params)), (ids, y))[0]

    stacked = train()
    monkeypatch.setattr("jaxcurv.optim.kfac.stacks._LARGE", 18)
    chex.assert_trees_all_close(train(), stacked, rtol=1e-6, atol=1e-9)
