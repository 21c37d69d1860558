"""Members of an ensemble that are trained side by side take the steps that each would alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxcurv
from tests.dense_answers import arrays, assert_close

pytestmark = pytest.mark.usefixtures("x64")

MEMBERS = arrays(w=(2, 4, 8), v=(2, 8, 2), b=(2, 2), x=(2, 32, 4), y=(2, 32, 2))


def loss_fn(params, x, y):
    return ((jnp.tanh(x @ params["w"]) @ params["v"] + params["b"] - y) ** 2).mean()


def trained(optimizer, member):
    params, batch = {name: member[name] for name in "wvb"}, (member["x"], member["y"])
    tx = optimizer(loss_fn, batch)

    def step(carry, _):
        params, state = carry
        grads = jax.grad(loss_fn)(params, *batch)
        updates, state = tx.update(grads, state, params, loss_args=batch)
        return (optax.apply_updates(params, updates), state), None

    return lax.scan(step, (params, tx.init(params)), length=3)[0][0]


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [jaxcurv.kfac, jaxcurv.natural_gradient])
def test_each_device_trains_a_member_of_its_own(optimizer):
    train = functools.partial(trained, optimizer)
    mesh = jax.make_mesh((2,), ("member",), devices=jax.devices()[:2])

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("member"), out_specs=P("member"))
    def side_by_side(members):
        return jax.tree.map(lambda x: x[None], train({k: x[0] for k, x in members.items()}))

    found = jax.device_get(
        side_by_side(jax.device_put(MEMBERS, jax.NamedSharding(mesh, P("member"))))
    )
    alone = jax.jit(train)
    for i in range(2):
        expected = alone({k: x[i] for k, x in MEMBERS.items()})
        assert np.abs(expected["w"] - MEMBERS["w"][i]).max() > 1e-4
        assert_close({k: x[i] for k, x in found.items()}, expected)
