"""Inverts positive definite matrices by the sweep operator (Goodnight, 1979), a block at a time.

To sweep the pivots `k` of `M`, with `Mₖₖ = LLᵀ`, take its rows `k` with `-I` in place of `Mₖₖ`, and
let `W` be `L⁻¹` times these. Then clear the rows and columns `k`, and subtract `WᵀW`. Once all are
swept `M` is `-M⁻¹`, as a sum of Gram matrices, which rounding leaves as definite as Cholesky's.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg

# OpenBLAS solves a wider triangle on threads of its own. These spin for a tenth of a second
# afterwards, on the cores that XLA needs for the steps that follow.
_PIVOTS = 31
# From this width on, the work outlasts the spinning, and a sweep's matrix leaves the cache.
_AT_ONCE = 2048


def inverse(matrices: Array) -> Array:
    """That of each matrix of a stack. All its entries are NaN if it is not positive definite."""
    width = matrices.shape[1]
    at_once = functools.partial(_swept, sweeps=1)
    in_blocks = functools.partial(_swept, sweeps=math.ceil(width / _PIVOTS))
    if not _PIVOTS < width < _AT_ONCE:
        return linalg.each(at_once, matrices)
    on_cpu = functools.partial(linalg.each, in_blocks)
    return lax.platform_dependent(matrices, cpu=on_cpu, default=jax.vmap(at_once))


def _swept(matrix: Array, sweeps: int) -> Array:
    width = len(matrix)
    size = math.ceil(width / sweeps)
    places = jnp.arange(size * sweeps)

    def sweep(k: Array | int, matrix: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(matrix, k * size, size)
        pivots = lax.dynamic_slice_in_dim(rows, k * size, size, 1)
        lower = lax.linalg.cholesky(pivots, symmetrize_input=False)
        identity = jnp.zeros_like(lower) + jnp.eye(size, dtype=lower.dtype)
        w = jax.scipy.linalg.solve_triangular(lower, identity, lower=True)
        if sweeps > 1:
            rows = lax.dynamic_update_slice_in_dim(rows, -identity, k * size, 1)
            w = linalg.einsum("ik,kj->ij", w, rows)
        own = places // size == k
        # An overflow anywhere reaches every entry.
        kept = jnp.where(own[:, None] | own[None], 0, matrix) + 0 * jnp.sum(w**2)
        return kept - linalg.einsum("ki,kj->ij", w, w)

    if sweeps == 1:
        return -sweep(0, matrix)
    padded = jnp.pad(matrix, (0, len(places) - width))
    padded += jnp.diag(places >= width).astype(matrix.dtype)
    return -lax.fori_loop(0, sweeps, sweep, padded)[:width, :width]
