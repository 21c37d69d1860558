"""A stored posterior opens in every later release. Never rewrite the files; add a new format."""

import dataclasses
import pathlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxcurv

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "format_1" / "posterior"
PARAMS = {"b": np.float32([0.5]), "w": np.float32([[1.0], [-2.0]])}
X, Y = np.float32([[1, 0], [2, 1], [0, -1], [1, 3]]), np.float32([[1], [1], [2], [-4]])


def loss_fn(p, x, y):
    return jaxcurv.losses.l2_loss(x @ p["w"] + p["b"][None], y).mean()


def fit(curvature):
    """What was stored, by `StandardCheckpointer().save(FOLDER / curvature, fit(curvature))`."""
    return jaxcurv.laplace(loss_fn, PARAMS, X, Y, curvature=curvature)


@pytest.mark.parametrize("curvature", ["kfac", "full"])
def test_a_stored_posterior_gives_the_evidence_of_its_data(curvature):
    outline = dataclasses.replace(jax.eval_shape(lambda: fit(curvature)), terms=None)
    with ocp.StandardCheckpointer() as checkpointer:
        post = checkpointer.restore(FOLDER / curvature, outline)
    a, theta = np.c_[np.ones(4), X], np.array([0.5, 1.0, -2.0])
    logdet = np.linalg.slogdet(np.eye(3) + a.T @ a / 0.25)[1]
    misfit = np.sum((a @ theta - Y[:, 0]) ** 2) / 0.25 + 4 * np.log(2 * np.pi * 0.25)
    answer = -(misfit + theta @ theta + logdet) / 2
    assert post.log_evidence(1.0, noise=0.5) == pytest.approx(answer, rel=1e-5)
    np.testing.assert_allclose(post.curvature.to_dense(), a.T @ a, atol=1e-4)
    np.testing.assert_array_equal(post.params["w"], PARAMS["w"])
    twice = jaxcurv.laplace(loss_fn, PARAMS, X, Y, previous=post)
    assert twice.loss == pytest.approx(2 * post.loss) and twice.count == 8
