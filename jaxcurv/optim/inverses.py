"""Inverts damped factors: equal sizes in one batch, and each batch shared out among replicas."""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import linalg, replicas
from jaxcurv._core.replicas import AxisName


def shifted(factor: Array, shift: Array) -> Array:
    """Each matrix plus `shift` times the identity, or plus its rounding error if that is more."""
    # Rounding leaves a singular Gram matrix indefinite by a few units of its trace's last place.
    floor = 4 * jnp.finfo(factor.dtype).eps * linalg.trace(factor) if factor.ndim == 3 else 0
    shift = jnp.maximum(shift, floor).astype(factor.dtype)
    return linalg.add(factor, jnp.broadcast_to(shift[:, None], factor.shape[:2]))


def invert(factors: list[Array], axis_name: AxisName) -> list[Array]:
    """The inverses of stacks of positive definite matrices; NaN for any that is not."""
    given, factors = factors, list(map(linalg.to_squares, factors))
    inverses = {i: linalg.ratio(1, x) for i, x in enumerate(factors) if x.ndim == 2}
    groups = defaultdict(list)
    for i, x in enumerate(factors):
        if x.ndim == 3:
            groups[x.shape[1], x.dtype.name].append(i)
    first = 0
    for _, members in sorted(groups.items(), reverse=True):
        batch, first = _share(jnp.concatenate([factors[i] for i in members]), first, axis_name)
        ends = np.cumsum([len(factors[i]) for i in members])[:-1].tolist()
        inverses.update(zip(members, jnp.split(batch, ends), strict=True))
    return [linalg.from_squares(inverses[i], x) for i, x in enumerate(given)]


def _share(batch: Array, first: int, axis_name: AxisName) -> tuple[Array, int]:
    """Inverts `batch` on the replicas from number `first` on, and gives the next idle one."""
    count = replicas.replica_count(axis_name)
    if count == 1:
        return _cholesky_inverse(batch), first
    each = math.ceil(len(batch) / count)
    workers = math.ceil(len(batch) / each)
    turn = (replicas.replica_index(axis_name) - first) % count
    padded = jnp.pad(batch, [(0, workers * each - len(batch)), (0, 0), (0, 0)], mode="edge")
    own = lax.dynamic_slice_in_dim(padded, turn * each, each)
    own = lax.cond(turn < workers, _cholesky_inverse, jnp.zeros_like, own)
    zeros = replicas.vary(jnp.zeros_like(padded), axis_name)
    placed = lax.dynamic_update_slice_in_dim(zeros, own, turn * each, 0)
    return lax.psum(placed[: len(batch)], replicas.axis_names(axis_name)), first + workers


def _cholesky_inverse(matrices: Array) -> Array:
    def inverse(matrix: Array) -> Array:
        lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
        identity = jnp.zeros_like(lower) + jnp.eye(len(lower), dtype=lower.dtype)
        root = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
        return linalg.einsum("ki,kj->ij", root, root)

    return linalg.each(inverse, matrices)
