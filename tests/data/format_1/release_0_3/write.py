"""Wrote the files beside it, with release 0.3 (0e15fcd) on JAX 0.10.2. Never rewrite them.

These are posteriors of losses that later releases read in another way, or fit by another default.
"""

import pathlib
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxcurv

FOLDER = pathlib.Path(__file__).resolve().parent
X = np.random.default_rng(0).normal(size=(8, 3)).astype("f")


def each(w, x):
    return jaxcurv.losses.l2_loss(x @ w - 1)


# Each loss, its number of outputs, and its options.
CASES = {
    "default": (lambda w, x: each(w, x).mean(), 2, {}),
    "large": (lambda w, x: each(w, x).mean(), 683, {"max_factor_size": 8}),
    "decay": (lambda w, x: each(w, x).mean() + 0.1 * (w**2).sum(), 2, {"curvature": "full"}),
    "scaled": (lambda w, x: 3 * each(w, x).sum(), 2, {"curvature": "ekfac"}),
    "two terms": (
        lambda w, x: each(w, x).sum() + 2 * each(w, x[:3]).sum(),
        2,
        {"curvature": "full", "weighted": True},
    ),
}


def posterior(name, **changes):
    loss_fn, outputs, options = CASES[name]
    return jaxcurv.laplace(loss_fn, np.ones((3, outputs), "f"), X, **options | changes)


def answers(post):
    prediction = post.predict(lambda w, x: x @ w[:, :2], X, 0.5, noise=0.3)
    return post.std(0.0), post.log_evidence(2.0, noise=0.3), prediction.covariance


def main():
    posteriors = {name: posterior(name) for name in CASES}
    expected = jax.tree.map(np.asarray, {name: answers(x) for name, x in posteriors.items()})
    (FOLDER / "posteriors.pickle").write_bytes(pickle.dumps((posteriors, expected)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER / "orbax", posteriors)


if __name__ == "__main__":
    main()
