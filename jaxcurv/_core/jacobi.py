"""Singular vectors that are accurate however the lengths of a matrix's rows differ."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import linalg

_SWEEPS = 30


def left_vectors(matrix: Array) -> tuple[Array, Array]:
    """`U` and `σ`, falling, of a square matrix, by one-sided Jacobi (Demmel and Veselić, 1992).

    Rotations make the columns orthogonal, and never mix a long row into a short one.
    """
    size, half = len(matrix), (len(matrix) + 1) // 2
    limit = jnp.finfo(matrix.dtype).eps * size**0.5
    # As in a round-robin tournament, one column stays and the others move round it.
    ring = np.r_[1:half, 2 * half - 1 : half - 1 : -1]
    order = np.arange(2 * half)
    order[ring] = np.roll(ring, 1)

    def rotate(_: int, carry: tuple) -> tuple:
        x, y = jnp.split(carry[0], 2)
        a, b, c = (jnp.sum(z, 1, keepdims=True) for z in (x * x, y * y, x * y))
        turns = (abs(c) > limit * jnp.sqrt(a) * jnp.sqrt(b)) & (a > 0) & (b > 0)
        cotangent = (b - a) / jnp.where(turns, 2 * c, 1)
        tangent = turns * jnp.copysign(1 / (abs(cotangent) + jnp.hypot(1, cotangent)), cotangent)
        cosine = lax.rsqrt(1 + tangent**2)
        columns = jnp.vstack([cosine * (x - tangent * y), cosine * (y + tangent * x)])
        return columns[order], carry[1] | turns.any()

    def sweep(carry: tuple) -> tuple:
        return carry[0] + 1, *lax.fori_loop(1, 2 * half, rotate, (carry[1], False))

    first = 0, jnp.pad(matrix.T, [(0, 2 * half - size), (0, 0)]), True
    columns = lax.while_loop(lambda x: x[2] & (x[0] < _SWEEPS), sweep, first)[1]
    values, places = lax.top_k(jnp.linalg.norm(columns, axis=1), size)
    vectors = linalg.ratio(columns[places], values[:, None]).T
    # The tiny entries of later vectors are below the rotations' limit. Orthogonality gives them.
    for _ in range(2):
        overlaps = jnp.triu(linalg.einsum("ki,kj->ij", vectors, vectors), 1)
        vectors -= linalg.einsum("ki,ij->kj", vectors, overlaps)
    return jnp.where(values[None] > 0, vectors, jnp.linalg.qr(vectors)[0]), values
