"""Many products with a matrix that is restricted to some parameters, on flat vectors."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._matrices.base import Matrix, Product, Space

# How many products run at once.
_GROUP = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restricted(Matrix):
    """`matrix`, with zeros in the rows and columns of all parameters but `names`."""

    matrix: Matrix
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @property
    def space(self) -> Space:  # type: ignore[override]
        return self.matrix.space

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
        product, size = self.prepare(), size_of(self.space, self.names)
        count = size if rows is None else len(rows)

        def one(index: Array) -> Array:
            v = jax.nn.one_hot(index, size, dtype=self.space.dtype) if rows is None else rows[index]
            result = product(split(v, self.space, self.names))
            return jnp.concatenate([result[name].ravel() for name in self.names])

        # Equal groups compile once.
        groups = math.ceil(count / _GROUP)
        group = math.ceil(count / groups)
        indices = jnp.arange(groups * group) % count
        return jax.lax.map(one, indices, batch_size=group)[:count]


def size_of(space: Space, names: tuple[str, ...]) -> int:
    """How many entries the parameters `names` have."""
    sizes = space.sizes
    return sum(sizes[name] for name in names)


def split(flat: Array, space: Space, names: tuple[str, ...]) -> dict[str, Array]:
    """Each parameter's part of the last axis."""
    ends = np.cumsum([space.sizes[name] for name in names])
    return dict(zip(names, jnp.split(flat, ends[:-1].tolist(), -1), strict=True))
