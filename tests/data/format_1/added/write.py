"""Wrote the states and results that release 0.2 added. Never run it again; add a new format."""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from jaxcurv import spectrum
from tests.optim.problems import train

FILE = pathlib.Path(__file__).parent / "trees.pickle"
_rng = np.random.default_rng(0)
SHAPES = {"experts": (2, 2, 2), "frozen": (3, 3), "wide": (3, 2)}
PARAMS = {name: _rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
X, IDS = _rng.normal(size=(6, 3)).astype(np.float32), np.int32([0, 1, 1, 0, 1, 1])
W = np.float32([1, -2, 0.5])


def loss_fn(p, x, ids):
    h = jnp.tanh(x @ p["frozen"]) @ p["wide"]
    return jaxcurv.losses.l2_loss(jnp.einsum("bi,bio->bo", h, p["experts"][ids])).mean()


def optimizer():
    frozen = {name: name == "frozen" for name in PARAMS}
    return jaxcurv.kfac(loss_fn, (X, IDS), block_size=2, experts=True, frozen=frozen)


def factors():
    return jaxcurv.fisher_estimator(loss_fn, "exact", block_size=2)(PARAMS, X, IDS).factors


def results():
    """Those of a linear model with outputs `X @ W`, targets of zero and a summed loss."""

    def each(w, x):
        return jaxcurv.losses.l2_loss(x @ w)

    def total(w, x):
        return each(w, x).sum()

    op, key = jaxcurv.ggn(total, W, X), jax.random.key(0)
    return {
        "prediction": jaxcurv.laplace(total, W, X).predict(lambda w, x: x @ w[:, None], X, 1.0),
        "top": jaxcurv.influence(each, W, (X,), (X,), curvature=op, damping=1.0, top_k=2),
        "eigenpairs": spectrum.eigenpairs(op, key),
        "density": spectrum.density(op, key),
        "mean": spectrum.trace(op, key),
        "solution": spectrum.solve(op, W, 1.0),
    }


if __name__ == "__main__":
    trees = {"kfac": train(optimizer(), 3, loss_fn, PARAMS, (X, IDS))[:2], "factors": factors()}
    FILE.write_bytes(pickle.dumps(jax.device_get(trees | results())))
