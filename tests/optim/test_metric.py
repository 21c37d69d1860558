"""The metric and the bend of `natural_gradient`'s chosen steps."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxcurv
from jaxcurv.optim.natural_gradient import metric
from tests.dense_answers import arrays, assert_close, jacobian, normal
from tests.optim.problems import flat

NET = arrays(b=(3,), gain=(3,), table=(4, 2), v=(3, 2), w=(2, 3))


def net(p, x, ids):
    return (jnp.tanh((x + p["table"][ids]) @ p["w"] + p["b"]) * jnp.exp(p["gain"])) @ p["v"]


def loss_fn(p, x, ids, y):
    return jnp.mean((net(p, x, ids) - y) ** 2)


def nearly_fitted(examples):
    x, ids = normal(examples, 2), np.arange(examples) % 4
    return x, ids, net(jax.tree.map(lambda w: w + 1e-5 * np.cos(7 * w), NET), x, ids)


def first_step(batch, axis_name=None, **options):
    tx = jaxcurv.natural_gradient(loss_fn, batch, axis_name=axis_name, **options)
    grads, state = jax.grad(loss_fn)(NET, *batch), tx.init(NET)

    def update(*batch):
        return tx.update(grads, state, NET, loss_args=batch)[0]

    if axis_name:
        mesh = jax.sharding.Mesh(jax.devices()[:2], (axis_name,))
        update = jax.shard_map(update, mesh=mesh, in_specs=P(axis_name), out_specs=P())
    return jax.jit(update)(*batch)


def test_one_layers_step_is_the_dense_solve_in_the_kronecker_metric(x64):
    x, w = normal(2, 4) * [1, 2, 5, 9], normal(4, 3)
    mix = np.diag([1.0, 3.0, 0.2]) + 0.3
    y = (x @ w) @ mix + 1e-4 * normal(2, 3)

    def linear(w):
        return jnp.sum(((x @ w) @ mix - y) ** 2) / 2

    def root(factor):
        values, vectors = np.linalg.eigh(factor * len(factor) / np.trace(factor))
        return vectors * (values + metric.DAMPING) ** metric.POWER @ vectors.T

    rows = jacobian(lambda w: (x @ w) @ mix, w).reshape(6, 12)
    norm, curvature = np.kron(root(x.T @ x), root(mix @ mix.T)), rows.T @ rows
    damping = 1e-4 * np.trace(np.linalg.solve(norm, curvature))
    tx, grads = jaxcurv.natural_gradient(linear, ()), jax.grad(linear)(w)
    update = jax.jit(lambda grads: tx.update(grads, tx.init(w), w, loss_args=())[0])
    expected = -np.linalg.solve(curvature + damping * norm, flat(grads))
    for rounding in 0.0, 1e-15:
        assert_close(update(grads + rounding * normal(4, 3, seed=1)), expected, 1e-5)


# The 26 parameters are more than the 8 rows of 4 examples, and fewer than the 32 of 16.
@pytest.mark.slow
@pytest.mark.parametrize(("examples", "max_size"), [(4, None), (16, None), (16, 20)])
def test_a_chosen_step_is_the_same_on_two_devices_and_past_max_size(x64, examples, max_size):
    batch = nearly_fitted(examples)
    assert_close(first_step(batch, "data", max_size=max_size), first_step(batch), 1e-5)


def test_the_bend_leaves_a_miss_of_the_third_order(x64):
    def square(w):
        return (w**2 - 1.1) ** 2

    tx, w = jaxcurv.natural_gradient(square, ()), jnp.array(1.0)
    updates, _ = jax.jit(lambda: tx.update(jax.grad(square)(w), tx.init(w), w, loss_args=()))()
    straight = 0.05 / (1 + 1e-4)
    assert_close(updates, straight - straight**2 / 2 / (1 + 1e-4), 1e-8)


@pytest.mark.slow
def test_an_equations_constant_is_found_in_any_unit():
    def u(p, x):
        return jnp.tanh(x * p["w"] + p["b"]) @ p["head"]

    def equation(p, unit, x, y):
        value, slope = jax.vmap(jax.value_and_grad(u, 1), (None, 0))(p, x)
        return jnp.mean((slope + p["k"] / unit * value**2) ** 2) + jnp.mean((value - y)[::4] ** 2)

    @jax.jit
    def found(unit):
        x, (w, b) = jnp.linspace(-1, 1, 32), jax.random.normal(jax.random.key(0), (2, 16))
        params, batch = {"w": 2 * w, "b": b, "head": 0 * b, "k": unit}, (unit, x, 1 / (3 + 2 * x))
        tx = jaxcurv.natural_gradient(equation, batch)

        def step(_, carry):
            params, state = carry
            grads = jax.grad(equation)(params, *batch)
            updates, state = tx.update(grads, state, params, loss_args=batch)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, 200, step, (params, tx.init(params)))[0]["k"] / unit

    for unit in 1.0, 1e8, 1e-6:
        assert found(jnp.float32(unit)) == pytest.approx(2, abs=0.01)
