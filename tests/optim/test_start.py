"""`kfac` scales down an output layer that starts far worse than zeros, and no other."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim import tasks
from tests.optim.problems import assert_identical, stepper

_rng = np.random.default_rng(0)
X = np.float32(_rng.normal(size=(300, 16, 4)))
Y = X[..., 0] - X[..., 1]
START = {"inner": np.float32(_rng.normal(size=(4, 8)) / 2), "head": np.ones(8, np.float32)}


def squares(p, x, y):
    return optax.l2_loss(jnp.tanh(x @ p["inner"]) @ p["head"], y).mean()


def path(tx, loss, start, *batches):
    """The parameters and the state after each step, and each batch's loss before it."""

    def step(carry, batch):
        carry, value = stepper(tx, loss)(carry, batch)
        return carry, (*carry, value)

    return jax.tree.map(np.asarray, jax.lax.scan(step, (start, tx.init(start)), batches)[1])


def test_only_the_output_layer_moves_until_zeros_are_no_longer_far_better():
    y = 1e-4 * Y
    params, state, losses = path(jaxcurv.kfac(squares, (X[0], y[0])), squares, START, X, y)
    end = np.argmax(losses <= 10 * np.mean(y**2 / 2, 1))
    assert 5 < end < 30
    assert (params["inner"][:end] == START["inner"]).all()
    assert (np.ptp(params["head"][:end], axis=1) == 0).all()
    assert not state.momentum["head"][:end].any() and state.skipped[-1] == 0
    np.testing.assert_allclose(state.feedback.first_loss[end], losses[end], rtol=1e-4)
    assert losses[-50:].mean() < 0.01 * np.mean(y**2 / 2)


def test_a_log_rate_that_overflows_at_the_start_is_fitted():
    def poisson(w, x, y):
        return (jnp.exp(x @ w) - y * (x @ w)).mean()

    x, y = 1000 * X, np.float32(np.random.default_rng(1).poisson(np.exp(Y / 2)))
    params, _, losses = path(jaxcurv.kfac(poisson, (x[0], y[0])), poisson, jnp.ones(4), x, y)
    assert losses[0] == np.inf
    np.testing.assert_allclose(1000 * params[-50:].mean(0), [0.5, -0.5, 0, 0], atol=0.05)


@pytest.mark.slow
def test_one_odd_batch_costs_a_trained_model_little():
    def loss(w, x, y):
        return optax.l2_loss(x @ w, y).mean()

    w, tx = jnp.array([1.0, -1, 0, 0]), jaxcurv.kfac(loss, (X[0], Y[0]))
    run = jax.jit(lambda y: jax.lax.scan(stepper(tx, loss), (w, tx.init(w)), (X, y))[1])
    for scale in 0, 0.1:
        y = Y + 0.1 * np.random.default_rng(1).normal(size=Y.shape)
        y[0] *= scale
        assert run(y)[1:].max() < 0.05 * np.mean(Y**2 / 2)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "given", [{"trust_radius": 0.01}, {"norm_constraint": 1e-4}, {"learning_rate": 1e-3}]
)
def test_a_given_bound_holds_from_the_first_step(given):
    y = 1e-4 * Y[:3]
    params, _, _ = path(jaxcurv.kfac(squares, (X[0], y[0]), **given), squares, START, X[:3], y)
    assert 0 < np.linalg.norm(params["head"][-1] - 1) < 0.05 * np.sqrt(8)


@pytest.mark.slow
def test_a_batch_with_a_nan_is_skipped_at_the_start_too():
    x = X[:1].copy()
    x[0, 0, 0] = np.nan
    params, state, _ = path(jaxcurv.kfac(squares, (X[0], Y[0])), squares, START, x, Y[:1])
    assert_identical(jax.tree.map(lambda x: x[0], params), START)
    assert state.skipped[0] == 1 and state.count[0] == 0


@pytest.mark.slow
def test_the_rest_learns_if_a_chain_freezes_the_output_layer():
    y = 0.1 * Y
    frozen = optax.freeze({"inner": False, "head": True})
    tx = optax.chain(jaxcurv.kfac(squares, (X[0], y[0])), frozen)
    _, _, losses = path(tx, squares, START, X, y)
    assert losses[-20:].mean() < 0.01 * losses[:20].mean()


@pytest.mark.slow_after(0)
@pytest.mark.parametrize(
    ("seed", "shape"),
    [
        *((seed, tasks.Shape(("huber",), jax.nn.relu, 4)) for seed in (6, 36, 10536)),
        (641, tasks.Shape(("softmax",), None, 32)),
        (669, tasks.Shape(("poisson",), jax.nn.relu, 256)),
    ],
)
def test_generated_tasks_that_start_far_out_end_near_adam(seed, shape):
    assert not any(tasks.check(seed, shape).values())


@pytest.mark.slow
def test_the_layer_is_still_scaled_down_after_a_lucky_first_row():
    outcome = tasks.check(36, tasks.Shape(("poisson",), jax.nn.relu, 1))
    assert not outcome["blows up"] and not outcome["ends high"]


@pytest.mark.cpu
@pytest.mark.slow
def test_replicas_scale_the_layer_as_one_device_does():
    x, y = X[:30], 1e-4 * Y[:30]
    tx = jaxcurv.kfac(squares, (x[0, :8], y[0, :8]), mode="exact", axis_name="data")

    def step(carry, batch):
        grads = jax.lax.pmean(jax.grad(squares)(carry[0], *batch), "data")
        updates, state = tx.update(grads, carry[1], carry[0], loss_args=batch)
        return (optax.apply_updates(carry[0], updates), state), None

    def run(*batches):
        return jax.lax.scan(step, (START, tx.init(START)), batches)[0][0]["head"]

    found = jax.pmap(run, "data")(*(np.stack(np.split(z, 2, 1)) for z in (x, y)))
    alone, _, _ = path(jaxcurv.kfac(squares, (x[0], y[0]), mode="exact"), squares, START, x, y)
    assert abs(found).max() < 1e-3
    np.testing.assert_allclose(found, [alone["head"][-1]] * 2, rtol=1e-2, atol=1e-7)
