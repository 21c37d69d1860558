"""A click model: large tables of ids, most of them rare, feed a small network."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Task, in_batches
from jaxcurv import losses

SIZES, WIDTH = (20_000, 20_000, 5_000, 2_000, 500, 100), 16


def clicks() -> Task:
    """The ids follow Zipf's law, and the clicks a factorisation machine (Rendle, 2010)."""
    rng = np.random.default_rng(0)
    effects = [rng.standard_normal((n, 5), np.float32) for n in SIZES]

    def draw(count: int) -> Batch:
        odds = (np.arange(1, n + 1) ** -1.1 for n in SIZES)
        ids = [rng.choice(len(p), count, p=p / p.sum()) for p in odds]
        own = np.stack([table[i] for table, i in zip(effects, ids, strict=True)])
        pairs = (own[..., 1:].sum(0) ** 2 - (own[..., 1:] ** 2).sum(0)).sum(1) / 2
        logits = own[..., 0].sum(0) / 2 + pairs / 6 - 1
        return np.stack(ids, 1).astype(np.int32), np.float32(logits > rng.logistic(size=count))

    def init(key: Array) -> Params:
        key, *keys = jax.random.split(key, 1 + len(SIZES))
        pairs = zip(keys, SIZES, strict=True)
        tables = [0.05 * jax.random.normal(k, (n, WIDTH)) for k, n in pairs]
        return layers.init_mlp(key, (len(SIZES) * WIDTH, 64, 32, 1)) | {"embedding": tables}

    def loss_fn(params: Params, ids: Array, clicked: Array) -> Array:
        x = jnp.concatenate([table[ids[:, i]] for i, table in enumerate(params["embedding"])], 1)
        logits = layers.mlp(params, x, jax.nn.relu)[:, 0]
        return losses.sigmoid_binary_cross_entropy(logits, clicked).mean()

    return Task("clicks", init, loss_fn, draw(2**19), in_batches(draw(2**15), 16, 2048), 512, 600)


TASKS = {"clicks": clicks}
