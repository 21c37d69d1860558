"""The least shift at which a decomposition is accurate, from the errors that it really has."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg

# The relative error of a variance, or of a correlation, at which a posterior warns.
TOLERANCE = 0.05


def least_shift(values: Array, errors: Array) -> Array:
    """The least `λ ≥ 0` with `|errors[i, j]| ≤ TOLERANCE · √((values[i] + λ)(values[j] + λ))`."""
    x, y, bound = values[..., :, None], values[..., None, :], abs(errors) / TOLERANCE
    # The quadratic's larger root, in a form that neither cancels nor overflows.
    mean, product = (x + y) / 2, jnp.sqrt(x) * jnp.sqrt(y)
    roots = (bound - product) * linalg.ratio(bound + product, mean + jnp.hypot((x - y) / 2, bound))
    return jnp.maximum(roots.max((-2, -1)), 0)


@jax.jit
def of_eigenpairs(matrices: Array, values: Array, vectors: Array) -> Array:
    """That for a stack of Gram matrices, whose eigenvectors are the columns of `vectors`."""
    rotated = linalg.einsum("sji,sjk,skl->sil", vectors, matrices, vectors)
    # Rounding has moved each entry by a share of its row's and its column's scale.
    scales = jnp.sum(vectors**2 * linalg.diagonal(matrices)[:, :, None], 1)
    errors = linalg.add(abs(linalg.add(rotated, -values)), jnp.finfo(values.dtype).eps / 4 * scales)
    return least_shift(values, errors)
