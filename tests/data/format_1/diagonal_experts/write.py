"""Wrote the files beside it, with release 0.3 (0e15fcd) on JAX 0.10.2. Never rewrite them.

They hold states with diagonal blocks for routed experts and for a normalised weight.
"""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import jaxcurv

FOLDER = pathlib.Path(__file__).resolve().parent
_rng = np.random.default_rng(0)
SHAPES = {"experts": (2, 4, 2), "normed": (3, 4), "plain": (3, 3)}
PARAMS = {name: _rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
ARGS = _rng.normal(size=(16, 3)).astype(np.float32), np.arange(16, dtype=np.int32) % 2


def loss_fn(p, x, ids):
    h = jnp.tanh(x @ p["plain"]) @ (p["normed"] / jnp.linalg.norm(p["normed"], axis=0)[None])
    return jaxcurv.losses.l2_loss(jnp.einsum("bi,bio->bo", h, p["experts"][ids]) - x[:, :2]).mean()


def trained(tx, carry, steps):
    def step(carry, _):
        updates, state = tx.update(jax.grad(loss_fn)(carry[0], *ARGS), *carry[::-1], loss_args=ARGS)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, carry, length=steps)[0]


if __name__ == "__main__":
    tx = jaxcurv.kfac(loss_fn, ARGS)
    carry = jax.device_get(trained(tx, (PARAMS, tx.init(PARAMS)), 5))
    (FOLDER / "kfac.pickle").write_bytes(pickle.dumps(carry))
    (FOLDER / "kfac.msgpack").write_bytes(serialization.to_bytes(carry))
