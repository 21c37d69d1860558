"""On its defaults, `kfac` copes with raw features, flat losses and trained models."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from jaxcurv import losses
from tests.optim.problems import PARAMS, X, Y, assert_identical, flat, loss_fn, stepper, train

FEATURES, NOISE = (np.random.default_rng(i).normal(size=(512, 5)) for i in (0, 1))
TARGETS = (FEATURES @ [0.3, -1.2, 0.8, 2.0, -0.5] + 1 + 0.1 * NOISE[:, 0]).astype(np.float32)


def squares(p, x):
    return losses.squared_error(x @ p["w"] + p["b"], TARGETS).mean()


@jax.jit
def least_squares(x):
    tx, start = jaxcurv.kfac(squares, (x,)), {"w": jnp.zeros(5), "b": jnp.zeros(())}
    step = stepper(tx, squares)
    params, _ = jax.lax.scan(lambda c, _: step(c, (x,)), (start, tx.init(start)), length=200)[0]
    return squares(params, x)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [
        (1e-3, 0),
        (1e6, 0),
        ([1e6, 1, 1, 1, 1], 0),
        ([1e-3, 1, 1e3, 1e6, 0.1], 0),
        (1, 10),
        (1, [1e3, 0, 0, 0, 0]),
        (1e-3, 0.1),
        (1e4, 1e6),
    ],
)
def test_least_squares_is_solved_whatever_the_features_scale_and_shift(scale, shift):
    x = (FEATURES * scale + shift).astype(np.float32)
    standard = (x - x.mean(0, np.float64)) / x.std(0, np.float64)
    best = np.linalg.lstsq(np.c_[standard, np.ones(len(x))], TARGETS)[1][0] / len(x)
    assert least_squares(x) < 1.01 * best


def hinge(w, x):
    signs = 2.0 * jax.nn.one_hot(Y, 3) - 1
    return losses.convex(optax.losses.hinge_loss)(x @ w, signs).mean()


def negative_weights(w, x):
    return -losses.softmax_cross_entropy_with_integer_labels(x @ w, Y).mean()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss", [hinge, negative_weights])
def test_a_loss_without_curvature_falls(loss):
    tx = jaxcurv.kfac(loss, (X,), mode="exact_GGN")
    _, state, history = train(tx, 60, loss, np.zeros((4, 3), np.float32), (X,))
    assert history[-1] < history[0] - 0.1
    assert state.skipped == 0


def fit(tx, loss, params, batches):
    step = stepper(optax.with_extra_args_support(tx), loss)
    return jax.jit(lambda p, b: jax.lax.scan(step, (p, tx.init(p)), b)[0][0])(params, batches)


def test_rare_rows_of_a_table_do_not_grow():
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.zipf(1.3, (600, 64)), 2000) - 1
    y = rng.normal(size=2000).astype(np.float32)[ids]
    start = jax.tree.map(np.float32, (0.02 * rng.normal(size=(2000, 8)), 0.3 * rng.normal(size=8)))

    def loss(p, ids, y):
        return losses.squared_error(jnp.tanh(p[0][ids]) @ p[1], y).mean()

    optimizers = jaxcurv.kfac(loss, (ids[0], y[0])), optax.adam(1e-2)
    ours, adams = (fit(tx, loss, start, (ids, y)) for tx in optimizers)
    assert abs(ours[0]).max() < 2 * abs(adams[0]).max()
    assert loss(ours, ids, y) < 0.1 * loss(start, ids, y)


def test_a_capped_factor_does_not_make_a_dense_layer_a_table():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(128, 64)), 100 * rng.normal(size=(128, 2))

    def loss(w, x, y):
        return losses.l2_loss(jnp.tanh(x @ w), y).mean()

    def first_step(cap):
        tx = jaxcurv.kfac(loss, (x, y), max_factor_size=cap)
        return np.linalg.norm(train(tx, 1, loss, np.zeros((64, 2), np.float32), (x, y))[0])

    np.testing.assert_allclose(first_step(63), first_step(64), rtol=1e-3)


def regression(p, x, y):
    hidden = x @ p["w"] + x @ p["down"] @ p["up"] + p["b"][None]
    return losses.squared_error(jnp.tanh(hidden) @ p["head"], y).mean()


@functools.cache
def pretrained():
    """A network that has learnt a noisy task, and a maker of batches of that task or a near one."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return (rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)

    teacher, change, head = draw(16, 8), draw(16, 1) @ draw(1, 8), draw(8, 4)

    def batches(shape, moved):
        x, noise = (
            np.random.default_rng([len(shape), n]).normal(size=(*shape, n)) for n in (16, 4)
        )
        y = np.tanh(x @ (teacher + moved * change)) @ head + 0.3 * noise
        return x.astype(np.float32), y.astype(np.float32)

    start = {"w": draw(16, 32), "b": np.zeros(32, np.float32), "head": draw(32, 4)}
    start |= {"down": draw(16, 2), "up": np.zeros((2, 32), np.float32)}
    base = {name: name not in ("down", "up") for name in start}
    adam = optax.selective_transform(
        optax.adam(optax.linear_schedule(1e-2, 0, 1500)),
        freeze_mask={name: not x for name, x in base.items()},
    )
    return fit(adam, regression, start, batches((1500, 64), 0)), base, batches


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("adapters", [False, True])
def test_fine_tuning_learns_a_new_task_and_does_not_forget_an_old_one(adapters):
    start, base, batches = pretrained()
    frozen = base if adapters else {name: not x for name, x in base.items()}
    tx = jaxcurv.kfac(regression, batches((64,), 0), frozen=frozen)

    def adam(rate, data):
        tx = optax.selective_transform(optax.adam(rate), freeze_mask=frozen)
        return fit(tx, regression, start, data)

    @jax.jit
    def race(data, test):
        adams = jax.vmap(lambda rate: regression(adam(rate, data), *test))(
            1e-3 * 2 ** jnp.arange(8)
        )
        ours = regression(fit(tx, regression, start, data), *test)
        return regression(start, *test), ours, adams.min()

    before, after, _ = race(batches((30, 64), 0), batches((4096,), 0))
    assert after < 1.01 * before
    before, after, best_adam = race(batches((30, 64), 0.5), batches((4096,), 0.5))
    assert after < 1.01 * best_adam < 0.9 * before


def test_frozen_parameters_have_no_update_no_state_and_no_part_in_the_step():
    def head_loss(u, x, y):
        return loss_fn(PARAMS | {"u": u}, x, y)

    options = {"mode": "exact", "weight_decay": 0.1}
    tx = jaxcurv.kfac(loss_fn, (X, Y), frozen=lambda p: {k: k != "u" for k in p}, **options)
    params, state, _ = train(tx, 5)
    head, own, _ = train(jaxcurv.kfac(head_loss, (X, Y), **options), 5, head_loss, PARAMS["u"])
    assert_identical(params | {"u": PARAMS["u"]}, PARAMS)
    np.testing.assert_allclose(params["u"], head, atol=1e-6)
    assert flat(state).size == flat(own).size


@pytest.mark.parametrize(
    ("frozen", "message"), [(True, "do not freeze"), ({"w": True}, "frozen does not fit params")]
)
def test_a_bad_frozen_mask_is_named(frozen, message):
    with pytest.raises(ValueError, match=message):
        jaxcurv.kfac(loss_fn, (X, Y), frozen=frozen).init(PARAMS)


@pytest.mark.slow
def test_under_multi_steps_only_real_steps_run_the_model():
    runs = []

    def counted(p, x, y):
        x = jax.pure_callback(lambda x: runs.append(None) or x, jax.typeof(x), x)
        return loss_fn(p, x, y)

    def run(micro_steps):
        tx = optax.MultiSteps(jaxcurv.kfac(counted, (X, Y), mode="exact"), micro_steps)

        def step(carry, _):
            params, state = carry
            grads, real = jax.grad(loss_fn)(params, X, Y), state.mini_step == micro_steps - 1
            updates, state = tx.update(grads, state, params, loss_args=(X, Y), real_step=real)
            return (optax.apply_updates(params, updates), state), None

        runs.clear()
        params = jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), length=3 * micro_steps)[0][0]
        jax.effects_barrier()
        return params, len(runs)

    (plain, once), (accumulated, eightfold) = run(1), run(8)
    assert eightfold == once > 0
    chex.assert_trees_all_close(accumulated, plain, atol=1e-5)
