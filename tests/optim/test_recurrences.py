"""On its defaults, `kfac` keeps a recurrence with no bounded function from exploding."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import recurrences
from tests.optim.problems import trainer

X = np.ones((7, 3, 4), "f")


def scanned(cell, w, x):
    return jax.lax.scan(lambda h, x: (cell(w, h) + x, None), x[0], x)[0]


def unrolled(cell, w, x):
    h = x[0]
    for own in x:
        h = cell(w, h) + own
    return h


def depths(model, params):
    traced = Options(lambda p, x: jnp.mean(model(p, x) ** 2)).trace(params, (X,))
    return recurrences.depths(traced)


@pytest.mark.parametrize("loop", [scanned, unrolled])
@pytest.mark.parametrize(
    ("cell", "explodes"),
    [
        (lambda w, h: jax.nn.relu(h @ w), True),
        (lambda w, h: h + 0.1 * jax.nn.gelu(h @ w.T), True),
        (lambda w, h: h @ (jnp.eye(4) + 0.1 * jnp.tril(w)), True),
        (lambda w, h: jnp.tanh(h @ w), False),
        (lambda w, h: h * jax.nn.sigmoid(h @ w), False),
        (lambda w, h: h + X[0] @ w, False),
    ],
)
def test_each_use_counts_unless_a_bounded_function_follows(loop, cell, explodes):
    found = depths(lambda p, x: loop(cell, p["w"], x), {"w": jnp.eye(4)})
    assert found == ({"w": len(X)} if explodes else {})


def test_stacked_layers_are_no_recurrence():
    def in_turn(w, x):
        for i in range(len(w)):
            x = jax.nn.relu(x @ w[i])
        return x

    def scan(w, x):
        return jax.lax.scan(lambda x, w: (jax.nn.relu(x @ w), None), x, w)[0]

    assert depths(in_turn, jnp.ones((9, 4, 4))) == depths(scan, jnp.ones((9, 4, 4))) == {}


def test_only_the_recurrent_kernel_of_a_flax_cell_counts():
    model = nn.RNN(nn.SimpleCell(4, activation_fn=nn.relu), time_major=True)
    assert depths(model.apply, model.init(jax.random.key(0), X)) == {"params/cell/h/kernel": 7}


def runs(loss, start, length, steps, seeds):
    """Each seed's losses on a target that is a fading sum of its sequence."""
    run = trainer(loss)

    def one(rng):
        x = np.float32(rng.normal(size=(steps, length, 32, 2)))
        y = np.float32(np.einsum("stb,t->sb", x[..., 0], 0.9 ** np.arange(length)[::-1]))
        return run(jax.tree.map(np.float32, start(rng)), x, y)[1]

    return np.array([one(np.random.default_rng(seed)) for seed in range(seeds)])


@pytest.mark.slow
def test_a_relu_recurrence_stays_fitted():
    def loss(p, x, y):
        def cell(h, x):
            return jax.nn.relu(h @ p["h"] + x @ p["x"] + p["b"][None]), None

        return jnp.mean((jax.lax.scan(cell, jnp.zeros((32, 16)), x)[0] @ p["out"] - y) ** 2)

    def start(rng):
        drawn = {"x": rng.normal(0, 0.007, (2, 16)), "out": rng.normal(0, 0.25, 16)}
        return drawn | {"h": 0.9 * np.eye(16), "b": np.zeros(16)}

    losses = runs(loss, start, 50, 500, 12)
    assert (losses < 10 * losses[:, :1]).all() and losses[:, -50:].mean() < 0.01


@pytest.mark.slow
def test_the_decays_of_a_linear_recurrence_do_not_leap_past_one():
    def loss(p, x, y):
        last, _ = jax.lax.scan(
            lambda h, x: (p["a"][None] * h + x, None), 0 * x[0] @ p["b"], x @ p["b"]
        )
        return jnp.mean((last @ p["c"] - y) ** 2)

    def start(rng):
        drawn = {"b": rng.normal(size=(2, 8)), "c": rng.normal(size=8) / 3}
        return drawn | {"a": rng.uniform(0.5, 0.8, 8)}

    losses = runs(loss, start, 40, 300, 12)
    assert (losses < 10 * losses[:, :1]).all() and losses[:, -50:].mean() < 0.01
