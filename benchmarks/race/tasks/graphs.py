"""A network that passes messages along the edges of a graph."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Task, in_batches
from jaxcurv import losses

NODES, WIDTH = 5, 48
SENDERS, RECEIVERS = np.nonzero(1 - np.eye(NODES))


def graph() -> Task:
    """An interaction network (Battaglia and others, 2016) predicts the forces on five charges."""
    rng = np.random.default_rng(0)

    def draw(count: int) -> Batch:
        places = rng.standard_normal((count, NODES, 2), np.float32)
        charges = rng.uniform(-1, 1, (count, NODES, 1)).astype(np.float32)
        apart = places[:, :, None] - places[:, None]
        fields = charges[:, None] * apart / (np.square(apart).sum(-1, keepdims=True) + 0.25) ** 1.5
        return np.concatenate([places, charges], -1), charges * fields.sum(2)

    def init(key: Array) -> Params:
        nodes, edges, rest = jax.random.split(key, 3)
        return layers.init_mlp(rest, (2 * WIDTH, WIDTH, 2)) | {
            "nodes": layers.init_dense(nodes, 3, WIDTH),
            "edges": layers.init_mlp(edges, (2 * WIDTH, WIDTH, WIDTH, WIDTH)),
        }

    def forces(params: Params, nodes: Array) -> Array:
        h = layers.dense(params["nodes"], nodes)
        pairs = jnp.concatenate([h[SENDERS], h[RECEIVERS]], -1)
        messages = layers.mlp(params["edges"], pairs, jax.nn.silu)
        received = jax.ops.segment_sum(messages, RECEIVERS, NODES)
        return layers.mlp(params, jnp.concatenate([h, received], -1), jax.nn.silu)

    def loss_fn(params: Params, nodes: Array, targets: Array) -> Array:
        return losses.squared_error(jax.vmap(forces, (None, 0))(params, nodes), targets).mean()

    return Task("graph", init, loss_fn, draw(2**15), in_batches(draw(2**12), 16, 256), 32, 600)


TASKS = {"graph": graph}
