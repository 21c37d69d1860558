"""Wrote the files beside it, with release 0.1 (5da47bb) on JAX 0.10.2. Never rewrite them.

The tests take the model and the options from here.
"""

import dataclasses
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import jaxcurv

FOLDER = pathlib.Path(__file__).resolve().parent


def numbers(phase, *shape):
    return np.sin(phase + np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


SHAPES = {"b": (2,), "c": (2,), "gain": (3,), "tied": (3, 2), "w": (3, 2)}
PARAMS = {name: numbers(i, *shape) for i, (name, shape) in enumerate(SHAPES.items())}
X, Y = numbers(5, 8, 3), numbers(6, 8, 2)
# Nothing that shapes a step is left to its default.
SCALE = {"damping": 0.1, "decay": 0.8, "statistics_period": 2, "inverse_period": 4, "mode": "exact"}
STEP = {"learning_rate": 0.1, "momentum": 0.8, "trust_radius": 0.25, "norm_constraint": 0.01}


def features(p, x):
    return jnp.tanh(x @ p["tied"] + p["b"]) @ p["tied"].T * jnp.cos(p["gain"])


def loss_fn(p, x, y):
    return jaxcurv.losses.l2_loss(features(p, x) @ p["w"] + p["c"], y).sum(-1).mean()


def optimizer(name):
    """The transformation, and the multiple of its updates to add to the parameters."""
    if name == "kfac":
        return jaxcurv.kfac(loss_fn, (X, Y), **SCALE, **STEP), 1.0
    return jaxcurv.scale_by_kfac(loss_fn, (X, Y), **SCALE), -0.1


def stepper(name):
    tx, rate = optimizer(name)

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss_fn)(params, X, Y), state, params, loss_args=(X, Y))
        return optax.apply_updates(params, optax.tree.scale(rate, updates)), state

    return step


def beginnings():
    """Trees of the structure that is stored."""
    estimate = jaxcurv.fisher_estimator(loss_fn, "exact")(PARAMS, X, Y)
    return {
        **{name: (PARAMS, optimizer(name)[0].init(PARAMS)) for name in ("kfac", "scale_by_kfac")},
        "estimate": estimate,
        "factors": estimate.factors,
        "eigenfactors": estimate.factors.eigh(),
        "gru": jaxcurv.gru.init(jax.random.key(0), 3, 2, 2, bidirectional=True),
        "batch_norm": jaxcurv.batch_norm.init(3),
    }


def is_matrix(x):
    return isinstance(x, jaxcurv.Factors | jaxcurv.Eigenfactors)


def to_blocks(tree):
    """`flax.serialization` takes a matrix's `blocks`, and not the matrix."""
    return jax.tree.map(lambda x: x.blocks if is_matrix(x) else x, tree, is_leaf=is_matrix)


def from_blocks(like, tree):
    def restore(x, stored):
        return dataclasses.replace(x, blocks=stored) if is_matrix(x) else stored

    return jax.tree.map(restore, like, tree, is_leaf=is_matrix)


def main():
    trees = beginnings()
    answers = {"dense": trees["factors"].to_dense()}
    for name in "kfac", "scale_by_kfac":
        step, carry = stepper(name), trees[name]
        for _ in range(3):
            carry = step(*carry)
        trees[name] = carry
        for _ in range(6):
            carry = step(*carry)
        answers |= {f"{name}/{key}": x for key, x in carry[0].items()}
    params, stats = trees["batch_norm"]
    trees["batch_norm"] = params, jaxcurv.batch_norm.apply(params, stats, X, momentum=1.0)[1]

    np.savez(FOLDER / "answers.npz", **answers)
    (FOLDER / "trees.msgpack").write_bytes(serialization.to_bytes(to_blocks(trees)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "orbax", trees)
    (FOLDER / "trees.pickle").write_bytes(pickle.dumps(trees))
    (FOLDER / "table.pickle").write_bytes(pickle.dumps(jaxcurv.describe(loss_fn, PARAMS, X, Y)))


if __name__ == "__main__":
    main()
