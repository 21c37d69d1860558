import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxcurv
from tests.optim.problems import (
    PARAMS,
    X,
    Y,
    assert_identical,
    flat,
    loss_fn,
    masked_loss,
    mlp,
    new_layers,
    stepper,
    train,
)

ONES = np.ones(len(X), np.float32)
GOOD = X, Y, ONES
TX = jaxcurv.kfac(masked_loss, GOOD, weight_decay=0.01)
step = jax.jit(stepper(TX, masked_loss))


def run(batches, carry=None):
    carry = carry or (PARAMS, TX.init(PARAMS))
    for batch in batches:
        carry, _ = step(carry, batch)
    return jax.device_get(carry)


def spoilt(value):
    x = X.copy()
    x[3, :2] = value, -value
    return x, Y, ONES


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_bad_batches_leave_nothing_but_a_count(value):
    # Each step is preceded by a bad one, whatever work is due then.
    params, state = run([spoilt(value), GOOD] * 25)
    clean = run([GOOD] * 25)
    assert state.skipped == 25
    assert_identical((params, state._replace(skipped=clean[1].skipped)), clean)


def test_factors_that_overflow_are_refused_although_the_gradient_is_finite():
    x = X.copy()
    x[:, 0] = 1e30
    start = PARAMS | {"w": PARAMS["w"] * np.float32([[0], [1], [1], [1]])}
    assert np.isfinite(flat(jax.grad(loss_fn)(start, x, Y))).all()
    params, state = run([(x, Y, ONES)], (start, TX.init(start)))
    assert_identical(params, start)
    assert (state.skipped, state.curvature.weight) == (1, 0)


@pytest.mark.parametrize("factor", [1e19, 1e22, 1e25, 1e30])
def test_a_direction_whose_square_overflows_leaves_the_weights_finite(factor):
    """A saturated layer has next to no curvature, until one example is not saturated."""
    batch = X * np.float32([1, 1, 1, 1e-4]), Y, ONES
    params, state = run([batch] * 20)
    inverses = state.curvature.inverses
    inverses["w"]["g"] = inverses["w"]["g"] * np.float32(factor)
    curvature = state.curvature._replace(statistics_due=np.int32(99), inverses_due=np.int32(99))
    after, _ = run([batch], (params, state._replace(curvature=curvature)))
    np.testing.assert_allclose(flat(after), flat(params), atol=0.5)


def test_an_empty_batch_does_not_decay_the_statistics():
    empty = X, Y, 0 * ONES
    before = run([empty, GOOD, GOOD])
    after = run([empty] * 5, before)
    assert_identical(after[1].curvature, before[1].curvature)
    assert np.isfinite(flat(after)).all()
    assert masked_loss(before[0], *GOOD) < masked_loss(PARAMS, *GOOD)


@pytest.mark.slow
@pytest.mark.parametrize("ready", [False, True])
def test_a_task_may_pause_while_the_factors_are_renewed_in_every_step(ready):
    rng = np.random.default_rng(0)
    start = [new_layers(rng, 4, 16, 4) for _ in range(2)]

    def loss(nets, x, weight):
        first, second = (jnp.mean((mlp(net, x) - jnp.tanh(x)) ** 2) for net in nets)
        return first + weight * second

    tx = jaxcurv.kfac(loss, (X, 1.0), statistics_period=None if ready else 1)
    estimate = jaxcurv.fisher_estimator(loss, "exact")

    def step(carry, batch):
        nets, state = carry
        factors = estimate(nets, *batch).factors if ready else None
        grads = jax.grad(loss)(nets, *batch)
        updates, state = tx.update(grads, state, nets, loss_args=batch, factors=factors)
        return (optax.apply_updates(nets, updates), state), loss(nets, X, 1.0)

    batches = np.float32(rng.normal(size=(600, 64, 4))), np.repeat([1.0, 0.0, 1.0], [100, 400, 100])
    both = jax.lax.scan(step, (start, tx.init(start)), batches)[1]
    assert both[100:].max() < both[0] / 10


def test_masked_rows_change_nothing_whatever_they_hold():
    mask = np.float32(np.arange(len(X)) < 20)
    junk = np.where(mask[:, None], X, np.float32(1e30))
    assert_identical(run([(junk, Y, mask)] * 5), run([(X, Y, mask)] * 5))


@pytest.mark.slow
def test_longer_padding_gives_the_same_update_and_a_batch_of_one_trains():
    tx = jaxcurv.kfac(masked_loss, GOOD, mode="exact")
    short = train(tx, 4, masked_loss, args=(X[:1], Y[:1], ONES[:1]))
    long = train(tx, 4, masked_loss, args=(X, Y, ONES * (np.arange(len(X)) < 1)))
    chex.assert_trees_all_close(short[0], long[0], atol=1e-4)
    assert short[2][-1] < short[2][0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("damping", [None, 1e-12])
def test_singular_factors_still_train(damping):
    x = np.concatenate([X[:, :3], np.full((len(X), 1), 3, np.float32)], 1)
    # A constant input, two dead units and a head of zeros.
    alive = np.float32([0, 0, 1, 1, 1, 1])
    params = PARAMS | {"u": 0 * PARAMS["u"]}

    def loss(p, x, y):
        return loss_fn(p | {"scale": alive * p["scale"] + alive - 1}, x, y)

    tx = jaxcurv.kfac(loss, (x, Y), damping=damping)
    params, state, history = train(tx, 60, loss, params, (x, Y))
    assert np.isfinite(flat((params, state))).all()
    assert history[-1] < 0.6 * history[0]


def test_a_failed_decomposition_keeps_the_last_good_one():
    out = jaxcurv.fisher_estimator(loss_fn, "empirical")(PARAMS, X, Y)
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, Y), damping=0.01, decay=0.0, inverse_period=1)
    first, state = tx.update(out.grads, tx.init(PARAMS), factors=out.factors)
    broken = jax.tree.map(lambda x: 4 * x, out.factors)
    broken.blocks["u"]["g"] = jnp.array([[[1.0, 9, 0], [9, 1, 0], [0, 0, 1]]])
    second, _ = tx.update(out.grads, state, factors=broken)
    np.testing.assert_array_equal(second["u"], first["u"])
    assert np.linalg.norm(second["w"]) < 0.7 * np.linalg.norm(first["w"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_state_keeps_its_types_and_never_compiles_twice(dtype, x64):
    params, x = jax.tree.map(lambda x: jnp.asarray(x, dtype), (PARAMS, X))
    tx, traces = jaxcurv.kfac(loss_fn, (x, Y), weight_decay=0.01), []

    def counted(*args):
        traces.append(None)
        return stepper(tx)(*args)

    step, start = jax.jit(counted, donate_argnums=0), tx.init(params)
    types = jax.tree.map(jax.typeof, (params, start))
    carry, history = (params, start), []
    for _ in range(30):
        carry, loss = step(carry, (x, Y))
        history.append(float(loss))
    assert len(traces) == 1
    assert jax.tree.map(jax.typeof, carry) == types
    statistics = jax.tree.leaves(carry[1].curvature.statistics)
    assert {x.dtype for x in statistics} == {jnp.promote_types(dtype, "float32")}
    assert history[-1] < 0.6 * history[0]


def test_loss_scaling_in_float16_skips_overflows_and_trains():
    def half(p, x, y):
        return loss_fn(*jax.tree.map(jnp.float16, (p, x)), y).astype(jnp.float32)

    tx = jaxcurv.kfac(half, (X, Y))

    def step(carry, scale):
        params, state = carry
        grads = jax.grad(lambda p: scale * half(p, X, Y))(params)
        grads = jax.tree.map(lambda g: g / scale, grads)
        updates, state = tx.update(grads, state, params, loss_args=(X, Y))
        return (jax.tree.map(jnp.add, params, updates), state), None

    scales = np.float32([2**30] * 3 + [2**10] * 30)
    (params, state), _ = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), scales)
    assert state.skipped == 3
    assert loss_fn(params, X, Y) < 0.6 * loss_fn(PARAMS, X, Y)


def through_orbax(carry, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", jax.device_put(carry))
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", jax.device_put((PARAMS, TX.init(PARAMS))))


def through_flax(carry, folder):
    stored = flax.serialization.to_bytes(carry)
    return flax.serialization.from_bytes((PARAMS, TX.init(PARAMS)), stored)


@pytest.mark.parametrize("through", [through_orbax, through_flax])
def test_a_saved_state_resumes_bit_for_bit(through, tmp_path):
    resumed = run([GOOD] * 13, jax.device_get(through(run([GOOD] * 7), tmp_path)))
    assert_identical(resumed, run([GOOD] * 20))


@pytest.mark.parametrize("build", [jaxcurv.kfac, jaxcurv.scale_by_kfac])
def test_another_models_state_is_refused_by_name(build):
    tx = build(loss_fn, (X, Y))
    other = tx.init(PARAMS | {"u": np.zeros((6, 1), np.float32)})
    with pytest.raises(ValueError, match=r"state does not fit this model:\s+u"):
        tx.update(PARAMS, other, PARAMS, loss_args=(X, Y))
