"""Inverts positive definite matrices by the sweep operator (Goodnight, 1979), a block at a time.

To sweep the pivots `k` of `M`, with `Mₖₖ = LLᵀ`, take its rows `k` with `-I` in place of `Mₖₖ`, and
let `W` be `L⁻¹` times these. Then clear the rows and columns `k`, and subtract `WᵀW`. Once all are
swept `M` is `-M⁻¹`, as a sum of Gram matrices, which rounding leaves as definite as Cholesky's.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import linalg

# OpenBLAS solves a triangle of 32 rows on threads of its own. These spin for a tenth of a second
# afterwards, on the cores that XLA needs for the steps that follow.
_PIVOTS = 26
# From this width on, the work outlasts the spinning, and a sweep's matrix leaves the cache.
_AT_ONCE = 2048


def inverse(matrices: Array) -> Array:
    """That of each matrix of a stack. All its entries are NaN if it is not positive definite."""
    if _PIVOTS < matrices.shape[1] < _AT_ONCE:
        found = lax.platform_dependent(matrices, cpu=_in_blocks, default=jax.vmap(_at_once))
    else:
        found = linalg.each(_at_once, matrices)
    # An overflow anywhere shows on the diagonal, and from there reaches every entry.
    return found + 0 * linalg.trace(found)[:, None, None]


def _inverse_root(matrix: Array) -> Array:
    """`L⁻¹`, where `matrix = LLᵀ`."""
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.zeros_like(lower) + jnp.eye(len(lower), dtype=lower.dtype)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


def _at_once(matrix: Array) -> Array:
    root = _inverse_root(matrix)
    return linalg.einsum("ki,kj->ij", root, root)


def _in_blocks(matrices: Array) -> Array:
    width, dtype = matrices.shape[1], matrices.dtype
    padding = -width % _PIVOTS
    places = np.arange(width + padding, dtype=np.int32)
    blocks, identity = places // _PIVOTS, np.eye(_PIVOTS, dtype=dtype)

    def sweep(k: Array, matrix: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(matrix, k * _PIVOTS, _PIVOTS)
        root = _inverse_root(lax.dynamic_slice_in_dim(rows, k * _PIVOTS, _PIVOTS, 1))
        own = blocks == k
        rows = jnp.where(own[None], -np.tile(identity, blocks[-1] + 1), rows)
        w = linalg.einsum("ik,kj->ij", root, rows)
        return jnp.where(own[:, None] | own[None], 0, matrix) - linalg.einsum("ki,kj->ij", w, w)

    padded = jnp.pad(matrices, [(0, 0), (0, padding), (0, padding)])
    padded = linalg.add(padded, jnp.asarray(places >= width, dtype)[None])
    swept = linalg.each(functools.partial(lax.fori_loop, 0, int(blocks[-1]) + 1, sweep), padded)
    return -swept[:, :width, :width]
