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

# A singular value `σ` becomes `σ p(2σ² - 1)`. `p` is the minimax polynomial of degree 8 that brings
# the range from 0.035 to 1.02 within 41% of 1. A higher degree costs more time than it saves steps.
# In this form it takes three products: with `z = y²(y² + c₀y)`,
# `p(y) = c₁((z + c₂y + c₃y²)(z + c₄ + c₅y²) + c₆ + c₇y + c₈y²)`.
_C = (
    *(-0.47182647458935, 81.996955639141, 0.50535028723306),
    *(-0.8805783133196, 0.2003513075691, -0.90338962967463),
    *(0.01971118350797, -0.05662354291369, 0.0710324253518),
)
# Matrices of this width stay apart, as they may be sharded.
_APART = 128
# The work that padding may add to a product of small matrices, which then compile once.
_SLACK = 48**3

# These products need full precision, since `p` magnifies an eigenvalue that rounding made negative.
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
    roots: dict[int, tuple[Array, Array]] = {}
    for group in kernels.groups(products, 3, _SLACK, lambda n: n < _APART or object()):
        own = [products[i] for i in group]
        root, scale = _inverse_root(kernels.together(own))
        scales = kernels.apart(scale, [x[:, 0, 0] for x in own])
        roots.update(zip(group, zip(kernels.apart(root, own), scales, strict=True), strict=True))
    results = []
    for i, (d, wide) in enumerate(parts):
        root, scale = roots[i]
        x = linalg.on_rows(root, d, transpose=True) if wide else _times(d, root)
        x = jnp.where(scale[:, None, None] > 0, linalg.scale(x, scale), d)
        shape = blocks[i][0].shape
        x = jnp.moveaxis(x.reshape(shape[0], -1, *x.shape[1:]), 1, 2 - wide)
        results.append(linalg.join(x, 2 - wide, shape[2 - wide]))
    return results


def _parts(x: Array, axis: int, size: int) -> Array:
    """The matrices of a stack, cut along `axis` into parts of `size`, as one longer stack."""
    return lax.collapse(jnp.moveaxis(linalg.cut(x, axis, size), axis, 1), 0, 2)


def _inverse_root(s: Array) -> tuple[Array, Array]:
    """`Q ∝ S^(-1/2)`, and the `c` with `c² tr(SQ²) = tr S`, or 0 where rounding has spoilt `Q`."""
    identity = jnp.eye(s.shape[1], dtype=s.dtype)[None]
    # Dividing by the trace first keeps the squares within the dtype's range.
    s = linalg.scale(s, linalg.ratio(1, linalg.trace(s)))
    square = _times(s, s)
    scale = linalg.ratio(1, jnp.sqrt(linalg.trace(square)))[:, None, None]
    y = 2 * scale * s - identity
    y2 = 4 * scale**2 * square - 2 * y - identity
    # Each operand of a product is a pass over memory, and a square has only one.
    root = y2 + _C[0] / 2 * y
    z = _times(root, root) - _C[0] ** 2 / 4 * y2
    high = _times(z + _C[2] * y + _C[3] * y2, z + _C[4] * identity + _C[5] * y2)
    q = high + _C[6] * identity + _C[7] * y + _C[8] * y2
    half = _times(s, q)
    total = jnp.sum(half * q.mT, (1, 2))
    bounded = _C[1] ** 2 * scale[:, 0, 0] * total < 2 * s.shape[1]
    sound = (total > 0) & bounded & (linalg.trace(half) > 0)
    return q, sound * lax.rsqrt(jnp.where(sound, total, 1))
