"""Small models, and ways to train them, for the optimizers' tests."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcurv
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy

_rng = np.random.default_rng(0)
PARAMS = {
    name: (0.5 * _rng.normal(size=shape)).astype(np.float32)
    for name, shape in {"b": (6,), "scale": (6,), "u": (6, 3), "w": (4, 6)}.items()
}
X = _rng.normal(size=(32, 4)).astype(np.float32)
Y = (X[:, :3] + 0.5 * _rng.normal(size=(32, 3))).argmax(-1).astype(np.int32)


def losses(p, x, y):
    return cross_entropy((jnp.tanh(x @ p["w"] + p["b"]) * (1 + p["scale"])) @ p["u"], y)


def loss_fn(p, x, y):
    return losses(p, x, y).mean()


def masked_loss(p, x, y, mask):
    return jnp.sum(losses(p, x, y) * mask) / jnp.maximum(mask.sum(), 1)


def new_layers(rng, *sizes):
    """Weights and biases between layers of these `sizes`."""
    pairs = itertools.pairwise(sizes)
    return [(np.float32(rng.normal(size=(m, n)) / m**0.5), np.zeros(n, "f")) for m, n in pairs]


def dense(layer, x):
    return x @ layer[0] + layer[1][None]


def mlp(layers, x, hidden=jax.nn.relu):
    for layer in layers[:-1]:
        x = hidden(dense(layer, x))
    return dense(layers[-1], x)


def stepper(tx, loss_fn=loss_fn):
    """`(params, state), batch → (params, state), loss`."""

    def step(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, state = tx.update(grads, state, params, loss_args=batch)
        return (optax.apply_updates(params, updates), state), loss

    return step


def train(tx, steps, loss_fn=loss_fn, params=PARAMS, args=(X, Y)):
    """The parameters, state and losses of a run on one batch, under `lax.scan`."""
    step = stepper(tx, loss_fn)

    def run(params, args):
        return jax.lax.scan(lambda c, _: step(c, args), (params, tx.init(params)), length=steps)

    (params, state), history = jax.jit(run)(params, args)
    return params, state, np.asarray(history, np.float64)


def trainer(loss, **options):
    """`params, *batches →` the last parameters of `kfac`, and each batch's loss before its step."""

    @jax.jit
    def run(params, *batches):
        tx = jaxcurv.kfac(loss, jax.tree.map(lambda x: x[0], batches), **options)
        (params, _), losses = jax.lax.scan(stepper(tx, loss), (params, tx.init(params)), batches)
        return params, losses

    return run


def on_two_devices(how, loss, params, *batches, **options):
    """`trainer`'s last parameters with split batches, by "shard_map" or on an "explicit" mesh."""
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, split = jax.make_mesh((2,), ("data",), (kind,)), PartitionSpec(None, "data")
    run = trainer(loss, **options)
    if how == "shard_map":
        tx = jaxcurv.kfac(loss, tuple(x[0] for x in batches), axis_name="data", **options)
        step = stepper(tx, lambda *x: jax.lax.pmean(loss(*x), "data"))

        def train(params, *batches):
            return jax.lax.scan(step, (params, tx.init(params)), batches)[0]

        specs = PartitionSpec(), *[split] * len(batches)
        run = jax.jit(jax.shard_map(train, mesh=mesh, in_specs=specs, out_specs=PartitionSpec()))
    with jax.set_mesh(mesh):
        return run(params, *jax.device_put(batches, NamedSharding(mesh, split)))[0]


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def assert_identical(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), actual, expected)
