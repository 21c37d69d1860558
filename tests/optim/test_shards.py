"""Where the parameters are sharded, so is the optimizer's state, and nothing else changes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcurv
from examples.fully_sharded import share_of_one_device, whole
from jaxcurv.optim.kfac.inverses import invert
from tests.dense_answers import arrays, assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")

# A stack that divides among the devices, a matrix that does by its rows, and a factor of odd size.
PARAMS, X = arrays(stack=(4, 8, 8), w=(8, 4), b=(4,)), normal(16, 8)


def loss_fn(params, x):
    x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ whole(w)), None), x, params["stack"])[0]
    return jaxcurv.losses.l2_loss(x @ whole(params["w"]) + whole(params["b"])).mean()


TX = jaxcurv.kfac(loss_fn, (X,), mode="empirical")


@jax.jit
def step(params, state, x):
    updates, state = TX.update(jax.grad(loss_fn)(params, x), state, params, loss_args=(x,))
    return optax.apply_updates(params, updates), state


def mesh_of(count, kind):
    return jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices()[:count])


def placed(mesh):
    specs = {k: NamedSharding(mesh, P(*[None] * (x.ndim - 1), "x")) for k, x in PARAMS.items()}
    return jax.device_put((PARAMS, X), (specs, NamedSharding(mesh, P("x"))))


@functools.cache
def on_one_device():
    return jax.device_get(step(*step(PARAMS, TX.init(PARAMS), X), X))


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_state_is_divided_and_the_steps_are_one_devices(kind, tmp_path):
    with jax.set_mesh(mesh := mesh_of(4, kind)):
        params, x = placed(mesh)
        start = TX.init(params)
        carry = step(*step(params, start, x), x)
        # Under `jit`, automatic axes show only to the compiler.
        states = start, carry[1], *([jax.jit(TX.init)(params)] if kind == AxisType.Explicit else [])
        program = str(step.trace(params, start, x).jaxpr)
    assert program.count("shard_map") == 1  # For the one size that several factors have.
    assert all(share_of_one_device(state) < 0.35 for state in states)
    for before, after in zip(*map(jax.tree.leaves, (start, carry[1])), strict=True):
        assert before.sharding.is_equivalent_to(after.sharding, before.ndim)
    assert_close(carry[0], on_one_device()[0])
    assert_close(carry[1].curvature.inverses, on_one_device()[1].curvature.inverses)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", carry[1])
        checkpointer.wait_until_finished()
        with jax.set_mesh(mesh := mesh_of(2, kind)):
            restored = checkpointer.restore(tmp_path / "state", TX.init(placed(mesh)[0]))
    assert 0.5 < share_of_one_device(restored) < 0.6
    jax.tree.map(np.testing.assert_array_equal, restored, carry[1])


@pytest.mark.cpu
def test_state_of_replicated_parameters_stays_whole():
    with jax.set_mesh(mesh := mesh_of(4, AxisType.Auto)):
        params = jax.device_put(PARAMS, NamedSharding(mesh, P()))
        start = TX.init(params)
        states = start, jax.jit(TX.init)(params), step(params, start, placed(mesh)[1])[1]
    assert [share_of_one_device(state) for state in states] == [1, 1, 1]


@pytest.mark.cpu
def test_each_device_decomposes_its_share(monkeypatch):
    def whose(matrices):
        return matrices * jax.lax.axis_index("x")

    monkeypatch.setattr("jaxcurv._core.sweeps.inverse", whose)
    batch = jax.device_put(np.ones((7, 2, 2)), NamedSharding(mesh_of(4, AxisType.Auto), P()))
    (found,) = jax.jit(lambda x: invert([x], None))(batch)
    assert np.asarray(found)[:, 0, 0].tolist() == [0, 0, 1, 1, 2, 2, 3]
