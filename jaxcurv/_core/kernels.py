"""Spellings that compile quickly. XLA's time goes by the number of kernels and their length."""

from collections.abc import Iterable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

# XLA's CPU sums an array of this size by a library call, and a smaller one by two or three kernels.
LARGE = 4096


def once(x: ArrayLike) -> Array:
    """`x`, in one kernel. XLA copies cheap arithmetic into all that use it, but no division."""
    return x / lax.optimization_barrier(jnp.ones_like(x))


def total(arrays: Iterable[Array], power: int = 1) -> Array:
    """`Σ|x|ᵖ` over the entries of all arrays, of which the small ones are summed as one."""
    arrays = list(arrays)
    parts = [x for x in arrays if x.size >= LARGE]
    if small := [x.ravel() for x in arrays if x.size < LARGE]:
        parts.append(jnp.concatenate(small))
    return once(sum(jnp.sum(abs(x) ** power) for x in parts))
