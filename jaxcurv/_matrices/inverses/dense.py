"""A small matrix that is known by its products, made dense and solved exactly."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import lu_factor, lu_solve

from jaxcurv._core import kernels, trees
from jaxcurv._matrices.base import Space, iterating
from jaxcurv._matrices.inverses import Inverse, Vectors
from jaxcurv._matrices.restricted import Restricted


@trees.record
class Dense(Inverse):
    """An LU factorisation, and not Cholesky's, since a Hessian may be indefinite."""

    factors: tuple[Array, Array]
    names: tuple[str, ...] = jax.tree.static()
    space: Space = jax.tree.static()

    @property
    def singular(self) -> Array:
        pivots = abs(jnp.diagonal(self.factors[0]))
        return pivots.min() < jnp.finfo(pivots.dtype).eps * pivots.max()

    @kernels.jit
    def solve(self, vectors: Vectors) -> Vectors:
        flat = jnp.concatenate([vectors[k].reshape(len(vectors[k]), -1) for k in self.names], 1)
        return self.space.split(lu_solve(self.factors, flat.T).T, self.names)


@iterating
def factorized(matrix: Restricted, damping: Array) -> Dense:
    """The inverse of `matrix + damping · I`."""
    with jax.default_matmul_precision("highest"):
        dense = matrix.products()
    damped = dense + damping * jnp.eye(len(dense), dtype=dense.dtype)
    return Dense(lu_factor(damped), matrix.names, matrix.space)
