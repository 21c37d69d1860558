"""From normal logits to class probabilities.

The logits have a `mean` with the classes last, and a `covariance` of shape
`mean.shape + mean.shape[1:]`. Where they are `binary`, each logit is a label of its own.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._estimation.passes import sum_over


def _link(logits: Array, binary: bool) -> Array:
    alone = logits.ndim == 1 or logits.shape[-1] == 1
    return jax.nn.sigmoid(logits) if binary or alone else jax.nn.softmax(logits)


def _matrices(mean: Array, covariance: Array) -> Array:
    return covariance.reshape(len(mean), *[math.prod(mean.shape[1:])] * 2)


@functools.partial(jax.jit, static_argnums=2)
def probit(mean: Array, covariance: Array, binary: bool) -> Array:
    """The link of `mean / √(1 + π variance / 8)` (Spiegelhalter and Lauritzen, 1990)."""
    variance = jnp.diagonal(_matrices(mean, covariance), axis1=1, axis2=2).reshape(mean.shape)
    return _link(mean.astype(variance.dtype) / jnp.sqrt(1 + math.pi / 8 * variance), binary)


@functools.partial(jax.jit, static_argnums=(3, 4))
def sampled(key: Array, mean: Array, covariance: Array, binary: bool, count: int) -> Array:
    """The mean of the link over `count` draws of the logits."""
    # A covariance may be singular, which Cholesky's factorisation does not allow.
    values, vectors = linalg.eigh(_matrices(mean, covariance))

    def one(index: Array) -> Array:
        noise = jax.random.normal(jax.random.fold_in(key, index), values.shape, values.dtype)
        offsets = jnp.sum(vectors * (jnp.sqrt(values) * noise)[:, None], 2)
        return _link(mean + offsets.reshape(mean.shape), binary)

    return sum_over(count, one) / count
