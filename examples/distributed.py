"""Trains with K-FAC on all the devices of several processes, and resumes from a checkpoint.

Start one copy for each process. On one machine, for instance:

    for i in 0 1; do
        python -m examples.distributed --checkpoints runs \\
            --coordinator 127.0.0.1:9911 --processes 2 --process $i &
    done

Run it again with more --steps, on any number of processes or devices, and it goes on from there.
"""

import argparse
import pathlib

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import jaxcurv
from examples.processes import add_process_arguments, join_processes
from examples.training import init_mlp, mlp

BATCH_SIZE = 128


def loss_fn(params, x, y):
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(mlp(params, x), y).mean()


def train(steps: int, checkpoints: pathlib.Path, devices: list) -> float:
    """Trains until `steps` steps are done in all, saves the result, and gives its loss."""
    images, labels = load_digits(return_X_y=True)
    data = images.astype(np.float32) / 16, labels.astype(np.int32)
    mesh = jax.make_mesh((len(devices),), ("batch",), devices=devices)
    # A random mode would train as well, but its draws depend on the number of replicas.
    tx = jaxcurv.kfac(loss_fn, example_args=data, mode="exact", axis_name="batch")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    def step(carry, batch):
        params, state = carry
        grads = jax.grad(lambda p: jax.lax.pmean(loss_fn(p, *batch), "batch"))(params)
        updates, state = tx.update(grads, state, params, loss_args=batch)
        return optax.apply_updates(params, updates), state

    def start():
        params = init_mlp(jax.random.key(0), (64, 32, 10))
        return params, tx.init(params)

    def shard(x):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("batch")), x.__getitem__)

    carry = jax.jit(start, out_shardings=NamedSharding(mesh, P()))()
    with ocp.CheckpointManager(checkpoints.absolute()) as manager:
        done = manager.latest_step() or 0
        if done:
            carry = manager.restore(done, args=ocp.args.StandardRestore(carry))
        for i in range(done, steps):
            rows = np.random.default_rng(i).integers(len(labels), size=BATCH_SIZE)
            carry = jax.block_until_ready(step(carry, [shard(x[rows]) for x in data]))
        if steps > done:
            manager.save(steps, args=ocp.args.StandardSave(carry))
    return float(loss_fn(jax.device_get(carry[0]), *data))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--checkpoints", type=pathlib.Path, required=True, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=50, help="in all (default: 50)")
    add_process_arguments(parser)
    args = parser.parse_args()
    join_processes(parser, args)
    loss = train(args.steps, args.checkpoints, jax.devices())
    print(f"Process {jax.process_index()} of {jax.process_count()}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
