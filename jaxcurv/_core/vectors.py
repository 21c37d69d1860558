"""A list of arrays of any floating-point dtypes as one vector."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._core.sharding import replicated, sharded_like

Leaves = list[Array]


def ravel(leaves: Leaves) -> Array:
    """Their entries as one replicated vector, in float32 at least."""
    dtype = linalg.statistics_dtype(*(x.dtype for x in leaves))
    return replicated(lambda own: jnp.concatenate([x.astype(dtype).ravel() for x in own]))(leaves)


def unravel(x: Array, like: Leaves) -> Leaves:
    """The inverse of `ravel(like)`."""
    parts = trees.unravel(x, {str(i): y.shape for i, y in enumerate(like)}).values()
    pairs = zip(parts, map(jax.typeof, like), strict=True)
    return [sharded_like(y.astype(own.dtype), own) for y, own in pairs]
