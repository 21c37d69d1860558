"""A matrix known by its leading eigenpairs, or by all of them."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import kernels, linalg, trees
from jaxcurv._matrices.base import Solvable, Space
from jaxcurv._matrices.inverses import Definite, Shift, shift_of
from jaxcurv._matrices.inverses.low_rank import FullRank, Woodbury


@trees.record
class LowRank(Solvable):
    """`U diag(values) Uᵀ`, for orthonormal columns `U`.

    Attributes:
        vectors: `Uᵀ`, as `(rank, size)` for each parameter that has curvature.
        values: The eigenvalues, largest first.
    """

    vectors: dict[str, Array]
    values: Array
    space: Space = jax.tree.static()

    @property
    def covered(self) -> Collection[str]:
        return self.vectors

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        along = sum(linalg.einsum("rp,p->r", u, v[k].ravel()) for k, u in self.vectors.items())
        own = {k: linalg.einsum("rp,r->p", u, self.values * along) for k, u in self.vectors.items()}
        return {k: own[k].reshape(x.shape) if k in own else 0 * x for k, x in v.items()}

    def inverse(self, shift: Shift, names: tuple[str, ...], solver: Any = None) -> Definite:
        return _inverse(self, shift, names)

    def __repr__(self) -> str:
        size = self.space.size_of(tuple(self.vectors))
        rank = f"all {size:,}" if len(self.values) >= size else f"{len(self.values):,} of {size:,}"
        return f"A matrix of {rank} eigenpairs"


@trees.record
class Gram(LowRank):
    """The same for any columns `U`."""

    def inverse(self, shift: Shift, names: tuple[str, ...], solver: Any = None) -> Definite:
        # Only a shift that is one number is solved by the eigenvectors.
        return _inverse(self, {name: shift_of(shift, name) for name in names}, names)


@kernels.jit(static_argnums=2)
def _inverse(matrix: LowRank, shift: Shift, names: tuple[str, ...]) -> Definite:
    values, space = matrix.values, matrix.space
    blank = {k: jnp.zeros((len(values), space.sizes[k]), values.dtype) for k in names}
    vectors = jnp.concatenate([matrix.vectors.get(k, x) for k, x in blank.items()], 1)
    plain = Woodbury.of(vectors, values, shift, names, space, matrix.vectors.keys() <= set(names))
    full = len(values) >= vectors.shape[1] and set(names) <= matrix.vectors.keys()
    return FullRank.of(vectors, values, shift, plain) if full else plain
