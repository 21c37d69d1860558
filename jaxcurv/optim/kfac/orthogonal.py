"""Orthogonalises the whitened momentum, so that its singular directions share a step equally.

For a block's momentum `U`, the natural gradient is `D = A⁻¹UG⁻¹`, and the whitened momentum is
`W = A^(-1/2) U G^(-1/2)`. To set the singular values of `W` to 1 is to take `D S^(-1/2)`, with
`S = UᵀD`. That needs no root of a factor: `S` is not symmetric, but has the eigenvalues of `WᵀW`.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import kernels, linalg

# Newton-Schulz rounds, `σ ← c₀σ + c₁σ³ + c₂σ⁵`, which multiply small singular values by 19. Each is
# the minimax polynomial for what is left of the range from 0.04 to 1.02, as in the Polar Express
# (Amsel and others, 2025). A third round costs more time than it saves steps.
ROUNDS = (6.9295, -18.4579, 12.9008), (2.7152, -2.0211, 0.4575)
# Matrices of this width stay apart, as they may be sharded.
_APART = 128
# The work that padding may add to a product of small matrices, which then compile once.
_SLACK = 48**3

# These products need full precision: the rounds magnify an eigenvalue that rounding made negative.
_times = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def applies(a: Array, g: Array) -> bool:
    """Whether matrices with these factors have a spectrum to even out, at a bearable cost.

    The cost is that of inverting the shorter side's factor, so that must not be a diagonal.
    """
    short = min(g, a, key=lambda x: x.shape[1])
    return short.ndim == 3 and short.shape[2] > 1


def orthogonalized(blocks: Sequence[tuple[Array, Array, Array, Array]]) -> list[Array]:
    """`D S^(-1/2)` for stacks `(D, U, A, G)`, with the length that each `D` has in the metric.

    Only the factors' shapes count. Where the shorter side's is kept in diagonal blocks, the columns
    of each block count as a matrix of their own.
    """
    parts, products = [], []
    for d, u, a, g in blocks:
        wide = a.shape[1] < g.shape[1]
        d, u = (_parts(x, 2 - wide, (a if wide else g).shape[2]) for x in (d, u))
        parts.append((d, wide))
        products.append(linalg.einsum("sji,ski->sjk" if wide else "sij,sik->sjk", u, d))
    roots: dict[int, Array] = {}
    for group in kernels.groups(products, 3, _SLACK, lambda n: n < _APART or object()):
        own = [products[i] for i in group]
        roots.update(
            zip(group, kernels.apart(_inverse_root(kernels.together(own)), own), strict=True)
        )
    results = []
    for i, (d, wide) in enumerate(parts):
        x = linalg.on_rows(roots[i], d, transpose=True) if wide else _times(d, roots[i])
        shape = blocks[i][0].shape
        x = jnp.moveaxis(x.reshape(shape[0], -1, *x.shape[1:]), 1, 2 - wide)
        results.append(linalg.join(x, 2 - wide, shape[2 - wide]))
    return results


def _parts(x: Array, axis: int, size: int) -> Array:
    """The matrices of a stack, cut along `axis` into parts of `size`, as one longer stack."""
    return lax.collapse(jnp.moveaxis(linalg.cut(x, axis, size), axis, 1), 0, 2)


def _inverse_root(s: Array) -> Array:
    """`Q ∝ S^(-1/2)` with `tr(SQ²) = tr S`, or the identity where rounding has spoilt it."""
    identity = jnp.eye(s.shape[1], dtype=s.dtype)[None]
    # Dividing by the trace first keeps the squares within the dtype's range.
    s = linalg.ratio(s, linalg.trace(s)[:, None, None])
    (a0, a1, a2), (b0, b1, b2) = ROUNDS
    square = _times(s, s)
    scale = linalg.ratio(1, jnp.sqrt(linalg.trace(square)))[:, None, None]
    first = a0 * identity + a1 * scale * s + a2 * scale**2 * square
    half = scale * _times(first, s)
    r = _times(half, first)
    second = b0 * identity + b1 * r + b2 * _times(r, r)
    # All of these commute, so up to `scale` they are `tr(SQ²)` and `tr(SQ)`.
    total, descent = (
        jnp.sum(x * second.mT, (1, 2), keepdims=True) for x in (_times(second, r), half)
    )
    sound = (total > 0) & (total < 2 * s.shape[1]) & (descent > 0)
    return jnp.where(sound, _times(first, second) * jnp.sqrt(linalg.ratio(scale, total)), identity)
