"""On explicit axes, each kind of loss and each traced option gives the steps of one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcurv
from tests.dense_answers import arrays, assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")

PARAMS = arrays(w=(4, 8), table=(6, 8), u=(8, 8), v=(8, 4), b=(4,))
BATCH = normal(32, 4), np.arange(32) % 6, np.eye(4)[np.arange(32) % 4]


def squares(z, y):
    return ((z - y) ** 2).mean()


def softmax(z, y):
    return optax.softmax_cross_entropy(z, y).mean()


def marked(z, y):
    return jaxcurv.losses.softmax_cross_entropy(z, y).mean()


def mixed(z, y):
    return squares(z, y) + optax.sigmoid_binary_cross_entropy(z, y).mean()


def trained(optimizer, head, options, own=None):
    """The parameters after three steps, with every matrix of activations sharded as `own`."""

    def loss(p, x, ids, y):
        h = jnp.dot(x, p["w"], out_sharding=own) + p["table"].at[ids].get(out_sharding=own)
        for name in "uv":
            h = jnp.dot(jnp.tanh(h), p[name], out_sharding=own)
        return head(h + p["b"][None], y)

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, *batch), state, params, loss_args=batch)
        return optax.apply_updates(params, updates), state

    params, batch = jax.tree.map(jnp.asarray, (PARAMS, BATCH))
    if own:
        specs = {k: P(*[None] * (x.ndim - 1), "j") for k, x in PARAMS.items()}
        params, batch = jax.device_put((params, batch), (specs, (P("i"), P("i"), own)))
    exact = {} if optimizer is jaxcurv.natural_gradient else {"mode": "exact"}
    build = optax.inject_hyperparams(optimizer, static_args=("loss_fn", "example_args"))
    tx = build(loss, batch, **options, **exact)
    state = tx.init(params)
    for _ in range(3):
        params, state = step(params, state, batch)
    return jax.device_get(params)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "head", "options"),
    [
        (jaxcurv.kfac, softmax, {"learning_rate": 0.1, "damping": 0.1, "trust_radius": 0.5}),
        (jaxcurv.kfac, mixed, {}),
        (jaxcurv.scale_by_kfac, marked, {"damping": 1.0}),
        (jaxcurv.natural_gradient, squares, {"learning_rate": 0.1, "damping": 0.1}),
    ],
)
def test_sharded_columns_and_classes_give_one_devices_steps(optimizer, head, options):
    expected = trained(optimizer, head, options)
    assert abs(expected["u"] - PARAMS["u"]).max() > 1e-5
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2)):
        assert_close(trained(optimizer, head, options, P("i", "j")), expected)
