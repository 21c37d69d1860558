"""Stacks of factors: `(stack, n, n)` where they are dense and `(stack, n)` where diagonal.

Accelerators multiply in TF32 or bfloat16 unless told otherwise, which can make a Gram matrix
indefinite. So every product here asks for full precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def statistics_dtype(*dtypes: DTypeLike) -> jnp.dtype:
    """The dtype for statistics of values of these dtypes: float32 at least."""
    return jnp.result_type(functools.reduce(jnp.promote_types, dtypes, jnp.dtype("float32")))


def gram(rows: Array, dense: bool) -> Array:
    """`Σxxᵀ`, or its diagonal, over rows of shape `(rows, stack, n)`."""
    if not dense:
        return jnp.sum(rows**2, 0)
    if rows.shape[1] == 1:
        return einsum("ri,rj->ij", rows[:, 0], rows[:, 0])[None]
    return einsum("rsi,rsj->sij", rows, rows)


def trace(factor: Array) -> Array:
    """The trace of each matrix."""
    # `jnp.trace` masks and sums all entries.
    stride = factor.shape[1] + 1 if factor.ndim == 3 else 1
    rows = factor.reshape(len(factor), -1)
    return lax.slice_in_dim(rows, 0, rows.shape[1], stride, axis=1).sum(1)


def scale(factor: Array, by: Array) -> Array:
    """Each matrix times its own number."""
    return factor * by.reshape(-1, *[1] * (factor.ndim - 1))


def add(x: Array, y: Array) -> Array:
    """The sum of two factors, dense if either is."""
    if x.ndim == y.ndim:
        return x + y
    dense, diagonal = (x, y) if x.ndim == 3 else (y, x)
    return dense + diagonal[:, None] * jnp.eye(dense.shape[-1], dtype=dense.dtype)


def ratio(x: ArrayLike, y: Array, otherwise: float = 0.0) -> Array:
    """`x / y` where `y` is positive."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), otherwise)


def sandwich(left: Array, x: Array, right: Array, transpose: bool = False) -> Array:
    """`L X Rᵀ` for each matrix `X` of the stack, or `Lᵀ X R`."""
    if left.ndim == 2:
        x = left[:, :, None] * x
    else:
        x = einsum("sji,sjo->sio" if transpose else "sij,sjo->sio", left, x)
    if right.ndim == 2:
        return x * right[:, None]
    return einsum("sip,spo->sio" if transpose else "sip,sop->sio", x, right)


def each(f: Callable[[Array], Any], matrices: Array) -> Any:
    """A decomposition `f` of every matrix of a stack: in one batch, except on a CPU.

    There jaxlib splits a batch over XLA's threads and blocks one of them to wait. As many batches
    at once as there are threads then wait for ever.
    """
    one_by_one = functools.partial(lax.map, f)
    return lax.platform_dependent(matrices, cpu=one_by_one, default=jax.vmap(f))


def eigh(factor: Array) -> tuple[Array, Array]:
    """Eigenvalues, which rounding must not leave negative, and eigenvectors."""
    if factor.ndim == 2:
        return factor, jnp.ones_like(factor)
    values, vectors = each(jnp.linalg.eigh, factor)
    return jnp.maximum(values, 0), vectors


def split_damping(a: Array, g: Array, damping: ArrayLike) -> tuple[Array, Array]:
    """Shares `damping` between two factors in proportion to their mean eigenvalues."""
    mean_a, mean_g = trace(a) / a.shape[1], trace(g) / g.shape[1]
    # A layer that no gradient reached has a zero factor; an even split keeps it finite.
    pi = jnp.where(mean_a > 0, ratio(jnp.sqrt(mean_a), jnp.sqrt(mean_g), 1.0), 1.0)
    return jnp.sqrt(damping) * pi, jnp.sqrt(damping) / pi
