import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcurv
from jaxcurv.losses import l2_loss, score_function, squared_error
from tests.dense_answers import arrays, assert_close, jacobian, normal
from tests.optim import problems
from tests.optim.problems import PARAMS, X, Y, assert_identical, flat, stepper, train

NET = arrays(b=(3,), v=(3, 2), w=(2, 3))
GRADS = jax.tree.map(np.cos, NET)


def net(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["v"]


def wave(p, x):
    return net(p, x)[:, 0] + 1j * net(p, x)[:, 1]


def two_losses(p, x, z):
    """A centred complex score with uneven weights, and a squared error on other points."""
    scores = score_function(wave(p, x), x[:, 0], 0.0, centered=True)
    return (x[:, 1] ** 2 * scores).mean() + l2_loss(net(p, z)[:, 0]).mean()


def dense_step(x, z, rate, damping):
    w, scores = x[:, 1] ** 2 / len(x), jacobian(lambda p: net(p, x), NET)
    rows = (scores - np.tensordot(w, scores, 1) / w.sum()) * np.sqrt(w)[:, None, None]
    rows = np.vstack([*rows, jacobian(lambda p: net(p, z)[:, 0], NET) / np.sqrt(len(z))])
    return -rate * np.linalg.solve(rows.T @ rows + damping * np.eye(15), flat(GRADS))


# Ten rows are fewer than the 15 parameters, and 18 are more.
@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("examples", "max_size", "how"),
    [
        (4, None, "explicit"),
        (4, None, "shard_map"),
        (8, None, "shard_map"),
        (4, 1, "shard_map"),
    ],
    ids=["batch-sharded", "batch", "parameters", "matrix-free"],
)
def test_an_update_on_two_devices_is_the_dense_solve(x64, examples, max_size, how):
    x, z = normal(examples, 2), normal(2, 2)
    given = {"learning_rate": 0.3, "damping": 0.01, "momentum": 0, "max_size": max_size}
    axis_name = "data" if how == "shard_map" else None
    tx = jaxcurv.natural_gradient(two_losses, (x, z), axis_name=axis_name, **given)

    def update(state, *args):
        return tx.update(GRADS, state, NET, loss_args=args)

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices()[:2])
    if how == "shard_map":
        update = jax.shard_map(
            update, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P()
        )
    state = tx.init(NET)
    with jax.set_mesh(mesh):
        updates, _ = jax.jit(update)(state, *jax.device_put((x, z), NamedSharding(mesh, P("data"))))
    assert_close(updates, dense_step(x, z, 0.3, 0.01), 1e-8)


def test_momentum_is_springs_and_frozen_parameters_are_constants(x64):
    x, frozen = normal(3, 2), {"b": True, "v": False, "w": False}
    given = {"learning_rate": 0.5, "damping": 0.1, "momentum": 0.7, "frozen": frozen}
    tx = jaxcurv.natural_gradient(lambda p: l2_loss(net(p, x)).sum(), (), **given)
    rows = jacobian(lambda p: net(p, x), NET).reshape(6, 15)[:, 3:]
    state, direction = tx.init(NET), np.zeros(12)
    for _ in range(2):
        updates, state = tx.update(GRADS, state, NET, loss_args=())
        pulled = flat(GRADS)[3:] + 0.1 * 0.7 * direction
        direction = np.linalg.solve(rows.T @ rows + 0.1 * np.eye(12), pulled)
        assert_close(updates, np.r_[0, 0, 0, -0.5 * direction])


def test_defaults_fit_features_of_very_different_scales_in_float32():
    x = (normal(32, 3) * [1e-3, 1, 1e3]).astype(np.float32)
    solution = np.float32([1e3, -1, 1e-3])

    def loss_fn(w, x, y):
        return squared_error(x @ w, y).mean()

    args = x, x @ solution
    w, state, _ = train(jaxcurv.natural_gradient(loss_fn, args), 60, loss_fn, jnp.zeros(3), args)
    np.testing.assert_allclose(w, solution, 1e-4)
    assert state.skipped == 0


def test_a_bad_batch_is_skipped_and_leaves_no_trace():
    batch = X[:8], Y[:8]
    tx = jaxcurv.natural_gradient(problems.loss_fn, batch)
    step = jax.jit(stepper(tx))
    (params, state), first = step((PARAMS, tx.init(PARAMS)), batch)
    carry, _ = step((params, state), (np.where(np.eye(8, 4), np.nan, X[:8]), Y[:8]))
    assert_identical(carry, (params, state._replace(skipped=state.skipped + 1)))
    for _ in range(15):
        carry, loss = step(carry, batch)
    assert loss < 1e-3 * first


def test_padding_leaves_the_damping_alone_and_rounding_does_not_raise_it():
    x = np.linspace(-1, 1, 16, dtype=np.float32)[:, None] ** np.arange(6, dtype=np.float32)

    def loss_fn(w, mask, offset):
        # The offset makes the loss's rounding far larger than its last place.
        return (mask * squared_error(x @ w, np.exp(x[:, 1]) + offset)).mean()

    tx, w = jaxcurv.natural_gradient(loss_fn, (np.ones(16), 100.0)), jnp.zeros(6)
    step = jax.jit(stepper(tx, loss_fn))
    first, _ = step((w, tx.init(w)), (np.zeros(16), 100.0))
    assert first[1].damping == 0 and not first[0].any()
    # Few offsets round in a way that could hold a run in place.
    for offset in range(50, 200):
        carry = first
        for _ in range(60):
            carry, loss = step(carry, (np.ones(16), float(offset)))
        assert loss < 3e-9 and carry[1].damping < 1e-3


def test_steps_on_a_score_are_bounded_whatever_the_costs_unit(x64):
    x, cost = normal(6, 2), normal(6)

    def loss_fn(w, cost):
        return score_function(x @ w, cost).mean()

    tx, w = jaxcurv.natural_gradient(loss_fn, (cost,)), np.zeros(2)
    step = jax.jit(stepper(tx, loss_fn))
    small, large = (step((w, tx.init(w)), (unit * cost,))[0][0] for unit in (1e-6, 1e6))
    assert_close(small, large)
    assert np.mean((x @ small) ** 2) + 0.1 * small @ small == pytest.approx(0.1)
    idle, state = step((w, tx.init(w)), (0 * cost,))[0]
    assert not idle.any() and state.skipped == 0


def test_optax_finds_the_parameters_in_the_state():
    tx = jaxcurv.natural_gradient(problems.loss_fn, (X, Y))
    state = optax.tree_map_params(tx, lambda x: x + 1, tx.init(PARAMS))
    assert_identical(state.momentum, jax.tree.map(np.ones_like, PARAMS))
    assert state.damping == 0
    outline = jax.eval_shape(tx.init, PARAMS)
    assert isinstance(outline, jaxcurv.NaturalGradientState)
    assert jax.tree.structure(tx.init(jax.eval_shape(lambda: PARAMS))) == jax.tree.structure(
        outline
    )


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({"momentum": 1.0}, {}, "momentum=1.0 is out of range"),
        ({"max_size": 0}, {}, "max_size=0 is out of range"),
        ({"frozen": True}, {}, "frozen selects every parameter"),
        ({}, {}, "needs the batch itself"),
        ({"damping": 0.0}, {"loss_args": (X[:2], Y[:2])}, "6 outputs cannot determine 54"),
    ],
)
def test_mistakes_are_named(options, given, message):
    with pytest.raises(ValueError, match=message):
        tx = jaxcurv.natural_gradient(problems.loss_fn, (X, Y), **options)
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, **given)
