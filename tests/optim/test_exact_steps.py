"""`natural_gradient`'s steps are exact to rounding, and follow the gradient that they are given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcurv
from examples import equations
from jaxcurv import losses
from tests.dense_answers import assert_close, jacobian, normal
from tests.optim.problems import flat, stepper, train


def one_step(loss_fn, params, *args, conjugate=False, **options):
    tx = jaxcurv.natural_gradient(loss_fn, args, learning_rate=1.0, momentum=0.0, **options)

    @jax.jit
    def step(params):
        grads = jax.tree.map(jnp.conj, jax.grad(loss_fn)(params, *args))
        return tx.update(grads, tx.init(params), params, loss_args=args)[0]

    return step(params)


def line_loss(w, x, y):
    return losses.l2_loss(x @ w, y).mean()


def test_a_tiny_damping_does_not_magnify_rounding_in_float32():
    x, y = np.float32(normal(8, 50)), np.float32(normal(8))
    found = one_step(line_loss, jnp.zeros(50), x, y, damping=1e-12)
    assert_close(found, np.linalg.pinv(np.float64(x)) @ y, 1e-5)


def test_reconfiguration_in_float32_is_as_exact_as_minsr():
    x, cost = np.float32(normal(8, 50) + 300), np.float32(normal(8))

    def loss_fn(w, x, cost):
        return losses.score_function(x @ w, cost, cost.mean(), centered=True).mean()

    o, e = ((v - v.mean(0)) / 8**0.5 for v in (np.float64(x), np.float64(cost)))
    expected = -o.T @ np.linalg.solve(o @ o.T + 1e-4 * np.eye(8), e)
    assert_close(one_step(loss_fn, jnp.zeros(50), x, cost, damping=1e-4), expected, 1e-3)


@pytest.mark.slow
def test_poisson_is_solved_under_an_accelerators_rounding(round_products):
    round_products(10)
    solver = equations.Solver(equations.EQUATIONS["poisson2"], equations.natural_gradient)
    assert solver.run(300).errors[-1] < 3e-5


def test_weights_do_not_wander_along_a_flat_direction():
    x = np.float32(np.c_[np.eye(4)[np.arange(100) % 4], np.ones(100), normal(100)])
    y = np.float32(x @ normal(6) + normal(100, seed=1))
    w = train(jaxcurv.natural_gradient(line_loss, (x, y)), 1000, line_loss, jnp.zeros(6), (x, y))[0]
    assert_close(w, np.linalg.lstsq(np.float64(x), y, rcond=1e-10)[0], 0.05)


@pytest.mark.parametrize("rows", [3, 40])
def test_after_added_decay_it_reaches_the_ridge_fit(rows):
    x, y = np.float32(normal(rows, 5)), np.float32(normal(rows))
    tx = optax.chain(optax.add_decayed_weights(0.5), jaxcurv.natural_gradient(line_loss, (x, y)))
    w = train(tx, 200, line_loss, jnp.ones(5), (x, y))[0]
    assert_close(w, np.linalg.solve(x.T @ x / rows + 0.5 * np.eye(5), x.T @ y / rows), 1e-2)


def test_weight_decay_takes_its_share_of_the_masked_parameters(x64):
    def loss_fn(p, x):
        return losses.l2_loss(x @ p["w"] + p["b"]).mean()

    p, x = {"b": 2.0, "w": normal(3)}, normal(9, 3)
    plain = one_step(loss_fn, p, x, damping=0.1, schedule=0.5)
    found = one_step(
        loss_fn, p, x, damping=0.1, schedule=0.5, weight_decay=0.2, mask={"b": False, "w": True}
    )
    assert_close(found, {"b": plain["b"], "w": plain["w"] - 0.1 * p["w"]})


@pytest.mark.parametrize("scanned", [False, True])
def test_weights_under_stop_gradient_train_as_those_that_are_passed_in(x64, scanned):
    x, y = normal(12, 3), 3 * normal(12)

    def errors(w):
        return losses.squared_error(jnp.sinh(x @ w), y)

    def weights(w):
        if not scanned:
            return jax.lax.stop_gradient(jnp.exp(errors(w) - jnp.cumsum(errors(w))))
        return jax.lax.scan(
            lambda c, e: (c + e, jax.lax.stop_gradient(jnp.exp(-c))), 0.0, errors(w)
        )[1]

    def run(loss_fn):
        step = stepper(tx := jaxcurv.natural_gradient(loss_fn, (y,)), loss_fn)
        start = jnp.zeros(3), tx.init(jnp.zeros(3))
        return jax.lax.scan(lambda c, _: step(c, (weights(c[0]),)), start, length=6)[0][0]

    assert_close(
        run(lambda w, _: weights(w) @ errors(w)), run(lambda w, given: given @ errors(w)), 1e-7
    )


@pytest.mark.parametrize("rows", [1, 9])
def test_a_complex_parameter_counts_as_two_real_ones(x64, rows):
    x, y = normal(rows, 2) + 1j * normal(rows, 2, seed=1), normal(rows) + 1j * normal(rows, seed=1)
    found = one_step(line_loss, jnp.zeros(2, complex), x, y, damping=0.1)
    expected = np.linalg.solve(x.conj().T @ x / rows + 0.1 * np.eye(2), x.conj().T @ y / rows)
    np.testing.assert_allclose(found, expected, atol=1e-10)


def mlp(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["u"]


def mlp_loss(p, x, y):
    return losses.l2_loss(mlp(p, x), y).sum()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("shape", [(1, 6), (2, 3), (1, 40), (2, 20)])
def test_points_on_any_axis_give_the_dense_step(x64, shape):
    p, x, y = (
        {"b": normal(4), "u": normal(4, 1), "w": normal(2, 4)},
        normal(*shape, 2),
        normal(*shape, 1),
    )
    j = jacobian(lambda p: mlp(p, x).ravel(), p)
    expected = np.linalg.solve(j.T @ j + 0.1 * np.eye(16), j.T @ np.ravel(y - mlp(p, x)))
    assert_close(one_step(mlp_loss, p, x, y, damping=0.1), expected)


def compiled(loss_fn, params, *args):
    step = stepper(tx := jaxcurv.natural_gradient(loss_fn, args), loss_fn)
    return jax.jit(step).lower((params, tx.init(params)), args).compile()


def test_points_in_one_example_cost_what_separate_examples_do():
    p = {"b": jnp.ones(100), "u": jnp.ones((100, 1)), "w": jnp.ones((2, 100))}
    one, many = (
        compiled(mlp_loss, p, jnp.ones((*shape, 2)), jnp.ones((*shape, 1))).cost_analysis()["flops"]
        for shape in [(1, 200), (200,)]
    )
    assert one < 1.2 * many


def test_memory_is_not_quadratic_in_an_examples_outputs():
    def loss_fn(p, x):
        return losses.l2_loss(jnp.tanh(jax.lax.conv(x, p, (1, 1), "SAME")).sum(1)).mean()

    program = compiled(loss_fn, jnp.ones((8, 1, 3, 3)), jnp.ones((8, 1, 48, 48)))
    assert program.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.slow
def test_past_max_size_the_error_is_near_that_of_the_factorised_step():
    rng = np.random.default_rng(0)
    p = {
        "b": np.float32(rng.normal(size=60)),
        "u": jnp.zeros((60, 1)),
        "w": np.float32(rng.normal(size=(2, 60))),
    }
    x = np.float32(rng.uniform(-1, 1, (230, 2)))
    args = x, np.sin(3 * x[:, :1]) * x[:, 1:]
    exact, swept = (
        train(jaxcurv.natural_gradient(mlp_loss, args, max_size=size), 60, mlp_loss, p, args)[2][-1]
        for size in (230, 200)
    )
    assert flat([exact]) < 1e-4 and swept < 30 * exact
