"""Curvature from dense Jacobians, which knows nothing of jaxcurv's tracer."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxcurv


def normal(*shape, seed=0):
    """Numbers that depend on the shape too, so that different arrays differ by default."""
    return np.random.default_rng([seed, *shape]).normal(size=shape) * 0.7


def arrays(**shapes):
    return {name: normal(*shape, seed=i + 1) for i, (name, shape) in enumerate(shapes.items())}


def jacobian(f, params):
    """The Jacobian of `f`, with the parameters on a last axis in the order of `ravel_pytree`."""

    def compute(params):
        flat, unravel = ravel_pytree(params)
        return jax.jacrev(lambda flat: f(unravel(flat)))(flat)

    return np.asarray(jax.jit(compute)(params))


def gauss_newton(model, params, *args):
    """That of `l2(model)`."""
    j = jacobian(lambda params: model(params, *args), params)
    j = j.reshape(-1, j.shape[-1])
    return j.T @ j


def l2(model):
    return lambda params, *args: jaxcurv.losses.l2_loss(model(params, *args)).sum()


def dense_factors(loss_fn, params, *args, mode="exact", key=None, **options):
    estimate = jaxcurv.fisher_estimator(loss_fn, mode, **options)
    return np.asarray(jax.jit(lambda p: estimate(p, *args, key=key).factors.to_dense())(params))


def blocks_of(loss_fn, params, *args, **options):
    """What `describe` says of each parameter."""
    rows = jaxcurv.describe(loss_fn, params, *args, **options).rows
    return {row["parameter"]: row for row in rows}


def within_blocks(params, *groups):
    """A mask of the diagonal, and of the entries between parameters of the same group."""
    names = np.concatenate([[name] * np.size(x) for name, x in sorted(params.items())])
    mask = np.eye(len(names), dtype=bool)
    for group in groups:
        inside = np.isin(names, group.split())
        mask |= np.outer(inside, inside)
    return mask


def assert_close(actual, expected, tolerance=1e-9):
    """Compares pytrees, relative to the largest expected entry, which must not be zero."""
    actual, expected = (
        np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    scale = np.abs(expected).max()
    assert scale > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)
