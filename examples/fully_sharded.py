"""Trains a transformer whose parameters, and with them K-FAC's state, are divided among devices.

On four forced CPU devices:

    JAX_NUM_CPU_DEVICES=4 python -m examples.fully_sharded

On two processes, with a checkpoint that opens on any other number of devices:

    for i in 0 1; do
        JAX_NUM_CPU_DEVICES=2 python -m examples.fully_sharded --checkpoints runs \\
            --coordinator 127.0.0.1:9911 --processes 2 --process $i &
    done
"""

import argparse
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcurv
from examples.processes import add_process_arguments, join_processes

BATCH_SIZE, CONTEXT, HEAD_SIZE = 16, 32, 16


def init(key, width=32, depth=4, vocabulary=128):
    """The layers' parameters are stacked, for `scan`."""
    keys = iter(jax.random.split(key, 6))

    def matrix(*shape, scale=1.0):
        return jax.random.normal(next(keys), shape) * scale * shape[-2] ** -0.5

    branch = (2 * depth) ** -0.5
    layers = {
        "qkv": matrix(depth, width, 3 * width),
        "out": matrix(depth, width, width, scale=branch),
        "up": matrix(depth, width, 4 * width),
        "down": matrix(depth, 4 * width, width, scale=branch),
        "attention_norm": jnp.ones((depth, width)),
        "mlp_norm": jnp.ones((depth, width)),
    }
    table = matrix(vocabulary, width, scale=(vocabulary / width) ** 0.5)
    return {"embedding": table, "layers": layers, "head": matrix(width, vocabulary)}


def shardings(mesh, params):
    """Every parameter is divided along its last axis."""
    return jax.tree.map(lambda x: NamedSharding(mesh, P(*[None] * (x.ndim - 1), "x")), params)


def whole(tree):
    """Gathers parameters just before their use."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return tree
    gather = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return gather(tree, P())


def norm(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


@jax.checkpoint
def layer(x, p):
    p = whole(p)
    qkv = (norm(x) * p["attention_norm"][None, None]) @ p["qkv"]
    q, k, v = (y.reshape(*x.shape[:2], -1, HEAD_SIZE) for y in jnp.split(qkv, 3, -1))
    scores = jnp.einsum("nshd,nthd->nhst", q, k) * HEAD_SIZE**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool)[None, None], scores, -1e9))
    x += jnp.einsum("nhst,nthd->nshd", weights, v).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu((norm(x) * p["mlp_norm"][None, None]) @ p["up"]) @ p["down"], None


def loss_fn(params, text):
    table, head = whole((params["embedding"], params["head"]))
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    x = table.at[text[:, :-1]].get(out_sharding=P("x") if explicit else None)
    x, _ = jax.lax.scan(layer, x, params["layers"])
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(
        norm(x) @ head, text[:, 1:]
    ).mean()


def step(tx, params, state, text):
    loss, grads = jax.value_and_grad(loss_fn)(params, text)
    updates, state = tx.update(grads, state, params, loss_args=(text,))
    return optax.apply_updates(params, updates), state, loss


def share_of_one_device(tree) -> float:
    """The part of these arrays' bytes that each device holds."""
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def train(steps: int, checkpoints: pathlib.Path | None) -> None:
    """Learns the characters of the `argparse` module's source, until `steps` steps are done."""
    source = np.frombuffer(pathlib.Path(argparse.__file__).read_bytes(), np.uint8) % 128
    windows = np.lib.stride_tricks.sliding_window_view(source.astype(np.int32), CONTEXT + 1)

    def batch(i):
        text = windows[np.random.default_rng(i).integers(len(windows), size=BATCH_SIZE)]
        return jax.make_array_from_callback(
            text.shape, NamedSharding(mesh, P("x")), text.__getitem__
        )

    mesh, key = jax.make_mesh((jax.device_count(),), ("x",)), jax.random.key(0)
    with jax.set_mesh(mesh):
        params = jax.jit(init, out_shardings=shardings(mesh, jax.eval_shape(init, key)))(key)
        tx = jaxcurv.kfac(loss_fn, example_args=(batch(0),))
        state = tx.init(params)
        print(f"Each of {mesh.size} devices holds {share_of_one_device(state):.0%} of the state.")
        manager = ocp.CheckpointManager(checkpoints.absolute()) if checkpoints else None
        done = (manager and manager.latest_step()) or 0
        if manager and done:
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
        compiled = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
        for i in range(done, steps):
            params, state, loss = jax.block_until_ready(compiled(params, state, batch(i)))
            if i in (done, steps - 1) or i % 20 == 0:
                print(f"Step {i}: loss {float(loss):.4f}")
    if manager:
        manager.save(steps, args=ocp.args.StandardSave((params, state)))
        manager.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=60, help="in all (default: 60)")
    parser.add_argument("--checkpoints", type=pathlib.Path, metavar="FOLDER")
    add_process_arguments(parser)
    args = parser.parse_args()
    join_processes(parser, args)
    train(args.steps, args.checkpoints)


if __name__ == "__main__":
    main()
