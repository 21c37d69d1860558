"""A list of arrays of any floating-point dtypes as one vector."""

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, trees

Leaves = list[Array]


def ravel(leaves: Leaves) -> Array:
    """Their entries as one vector, in float32 at least."""
    dtype = linalg.statistics_dtype(*(x.dtype for x in leaves))
    return jnp.concatenate([x.astype(dtype).ravel() for x in leaves])


def unravel(x: Array, like: Leaves) -> Leaves:
    """The inverse of `ravel(like)`."""
    parts = trees.unravel(x, {str(i): y.shape for i, y in enumerate(like)}).values()
    return [y.astype(own.dtype) for y, own in zip(parts, like, strict=True)]
