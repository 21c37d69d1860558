"""Singular vectors that are accurate however the lengths of a matrix's rows differ."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import linalg

_SWEEPS = 30


class _Sweep(NamedTuple):
    number: Any
    columns: Array
    turned: Any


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

    def rotate(_: int, old: _Sweep) -> _Sweep:
        x, y = jnp.split(old.columns, 2)
        a, b, c = (jnp.sum(z, 1, keepdims=True) for z in (x * x, y * y, x * y))
        turns = (abs(c) > limit * jnp.sqrt(a) * jnp.sqrt(b)) & (a > 0) & (b > 0)
        cotangent = (b - a) / jnp.where(turns, 2 * c, 1)
        tangent = turns * jnp.copysign(1 / (abs(cotangent) + jnp.hypot(1, cotangent)), cotangent)
        cosine = lax.rsqrt(1 + tangent**2)
        columns = jnp.vstack([cosine * (x - tangent * y), cosine * (y + tangent * x)])
        return old._replace(columns=columns[order], turned=old.turned | turns.any())

    def sweep(old: _Sweep) -> _Sweep:
        return lax.fori_loop(1, 2 * half, rotate, _Sweep(old.number + 1, old.columns, turned=False))

    first = _Sweep(0, jnp.pad(matrix.T, [(0, 2 * half - size), (0, 0)]), turned=True)
    columns = lax.while_loop(lambda x: x.turned & (x.number < _SWEEPS), sweep, first).columns
    values, places = lax.top_k(jnp.linalg.norm(columns, axis=1), size)
    vectors = linalg.ratio(columns[places], values[:, None]).T
    # The tiny entries of later vectors are below the rotations' limit. Orthogonality gives them.
    for _ in range(2):
        overlaps = jnp.triu(linalg.einsum("ki,kj->ij", vectors, vectors), 1)
        vectors -= linalg.einsum("ki,ij->kj", vectors, overlaps)
    return jnp.where(values[None] > 0, vectors, jnp.linalg.qr(vectors)[0]), values
