"""Many products with a matrix that is restricted to some parameters, on flat vectors."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import trees
from jaxcurv._matrices.base import Matrix, Product, Space, map_products


@trees.record
class Restricted(Matrix):
    """`matrix`, with zeros in the rows and columns of all parameters but `names`."""

    matrix: Matrix
    names: tuple[str, ...] = jax.tree.static()

    @property
    def space(self) -> Space:  # type: ignore[override]
        return self.matrix.space

    @property
    def streams(self) -> bool:
        return self.matrix.streams

    def pad(self, v: dict[str, Array]) -> dict[str, Array]:
        """`v` at `names`, and zeros at the other parameters."""
        return {
            k: v[k].reshape(x.shape) if k in self.names else jnp.zeros(x.shape, self.space.dtype)
            for k, x in self.space.floats.items()
        }

    def prepare(self) -> Product:
        product = self.matrix.prepare()
        return lambda v: self.pad(product(self.pad(v)))

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        return self.prepare()(v)

    def products(self, rows: Array | None = None) -> Array:
        """`rows @ matrix` over the entries of `names`; by default the dense matrix itself."""
        product, size = self.prepare(), self.space.size_of(self.names)

        def one(index: Array) -> Array:
            v = jax.nn.one_hot(index, size, dtype=self.space.dtype) if rows is None else rows[index]
            return trees.ravel(product(self.space.split(v, self.names)), self.names)

        return map_products(one, size if rows is None else len(rows), 16)
