"""`RᵀR + Λ`, where the rows of `R` are eigenvectors times the roots of their eigenvalues."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxcurv._core import trees
from jaxcurv._core.linalg import einsum
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.inverses import Definite, Shift, Vector, log_of_finite, shift_of


@trees.record
class Woodbury(Definite):
    """`A = Λ^½ (I + BᵀB) Λ^½` with `B = RΛ^-½`, by way of the small matrix `I + BBᵀ = LLᵀ`.

    A root of the middle factor's inverse is `I − Bᵀ L⁻ᵀ (L + I)⁻¹ B` (Andrews, 1968).
    """

    rows: Array
    shift: Array
    lower: Array
    names: tuple[str, ...] = jax.tree.static()
    space: Space = jax.tree.static()

    @classmethod
    def of(
        cls, vectors: Array, values: Array, shift: Shift, names: tuple, space: Space, whole: bool
    ) -> "Woodbury":
        """`vectors` has the columns of `names`. If it is `whole`, its rows are orthonormal."""
        each = {k: jnp.broadcast_to(shift_of(shift, k), space.floats[k].shape) for k in names}
        diagonal = trees.ravel(each, names).astype(values.dtype)
        rows = jnp.sqrt(values)[:, None] * vectors
        if whole and not isinstance(shift, dict):
            return cls(rows, diagonal, jnp.diag(jnp.sqrt(1 + values / shift)), names, space)
        small = einsum("ip,jp->ij", rows / diagonal[None], rows)
        lower = jnp.linalg.cholesky(small + jnp.eye(len(rows), dtype=rows.dtype))
        return cls(rows, diagonal, lower, names, space)

    @property
    def singular(self) -> Array:
        return self.shift.min() <= jnp.finfo(self.rows.dtype).eps / 4 * jnp.sum(self.rows[0] ** 2)

    def root(self, v: Vector) -> Vector:
        x, scale, lower = trees.ravel(v, self.names), jax.lax.rsqrt(self.shift), self.lower
        y = einsum("rp,p->r", self.rows, scale * x)
        y = solve_triangular(lower + jnp.eye(len(lower), dtype=lower.dtype), y, lower=True)
        y = einsum("rp,r->p", self.rows, solve_triangular(lower, y, trans=1, lower=True))
        return self.space.split(scale * (x - scale * y), self.names)

    def diagonal(self) -> Vector:
        explained = jnp.sum(solve_triangular(self.lower, self.rows, lower=True) ** 2, 0)
        return self.space.split(jnp.maximum(1 - explained / self.shift, 0) / self.shift, self.names)

    def log_ratio(self) -> Array:
        return 2 * jnp.log(jnp.diagonal(self.lower)).sum()

    def logdet(self) -> Array:
        return self.log_ratio() + log_of_finite(self.shift)


@trees.record
class FullRank(Definite):
    """With all the eigenpairs, the root is a dense `matrix`. Nothing cancels, however small `Λ`."""

    matrix: Array
    pivots: Array
    plain: Woodbury

    @classmethod
    def of(cls, vectors: Array, values: Array, shift: Shift, plain: Woodbury) -> "FullRank":
        if not isinstance(shift, dict) and len(vectors) == vectors.shape[1]:
            return cls(vectors.T * jax.lax.rsqrt(values + shift)[None], values + shift, plain)
        free = jnp.isfinite(plain.shift)
        prior = jnp.diag(jnp.sqrt(jnp.where(free, plain.shift, 1)))
        upper = jnp.linalg.qr(jnp.concatenate([plain.rows * free[None], prior]), mode="r")
        matrix = solve_triangular(upper, jnp.diag(free.astype(upper.dtype)))
        return cls(
            matrix * free[:, None], jnp.where(free, jnp.diagonal(upper) ** 2, jnp.inf), plain
        )

    @property
    def singular(self) -> Array:
        largest = jnp.sum(self.plain.rows[0] ** 2)
        return self.pivots.min() <= jnp.finfo(largest.dtype).eps / 4 * largest

    def root(self, v: Vector) -> Vector:
        names = self.plain.names
        return self.plain.space.split(einsum("pq,q->p", self.matrix, trees.ravel(v, names)), names)

    def diagonal(self) -> Vector:
        return self.plain.space.split(jnp.sum(self.matrix**2, 1), self.plain.names)

    def log_ratio(self) -> Array:
        return self.plain.log_ratio()

    def logdet(self) -> Array:
        return log_of_finite(self.pivots)
