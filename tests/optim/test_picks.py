"""On its defaults, `kfac` fits a vector with an entry for each id, as it does a table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import roles
from tests.optim.problems import trainer


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("repeats", "pad"), [(32, 0), (4, 0), (32, 1)])
def test_the_effects_of_users_and_items_are_fitted_to_the_noise(repeats, pad):
    def loss(p, user, item, y):
        users = jnp.pad(p["user"], (0, pad)) if pad else p["user"]
        return jnp.mean((p["mean"] + users[user] + p["item"][item] - y) ** 2)

    rng = np.random.default_rng(0)
    user = rng.integers(200, size=(1000, 128 // repeats)).repeat(repeats, 1)
    item, noise = rng.integers(100, size=user.shape), rng.normal(0, 0.2, user.shape)
    y = np.float32(3.5 + rng.normal(0, 0.5, 200)[user] + rng.normal(0, 0.5, 100)[item] + noise)
    start = {"mean": jnp.zeros(()), "user": jnp.zeros(200), "item": jnp.zeros(100)}
    _, losses = trainer(loss)(start, user, item, y)
    assert losses[-100:].mean() < 1.1 * noise.var()


@pytest.mark.parametrize(
    ("pick", "count"),
    [
        (lambda b, ids: b[ids], 6),
        (lambda b, ids: jnp.take(b, ids) - b[ids + 1], 12),
        (lambda b, ids: jax.vmap(lambda i: b[i])(ids), 6),
        (lambda b, ids: jax.lax.map(lambda i: b[i], ids), 6),
        (lambda b, ids: b.reshape(3, 3)[ids // 3, ids % 3], 6),
        (lambda b, ids: (2 * b - b.mean()).at[0].set(0)[ids], 6),
        (lambda b, ids: jnp.tanh(b).reshape(3, 3)[ids // 3].sum(1), 18),
        (lambda b, ids: b[np.arange(6)[::-1]] * ids, 0),
        (lambda b, ids: b[0] * ids, 0),
    ],
)
def test_only_entries_that_the_batch_picks_are_counted(pick, count):
    options = Options(lambda p, ids: jnp.mean((pick(p["b"], ids) - ids) ** 2))
    plan = options.plan({"b": jnp.ones(9)}, (jnp.arange(6),))
    assert roles.picks(plan, None) == ({"b": count} if count else {})
