"""Lanczos's method (1950) on flat vectors, with each new one made orthogonal to all before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg

# A product's rounding may be this many `eps` of the matrix's norm.
ROUNDING = 64


class Basis(NamedTuple):
    """Orthonormal `rows`, the `matrix` between them, and the `next` row, with the `residual` by
    which the last one's product goes beyond them. `norm` is the longest product so far."""

    rows: Array
    matrix: Array
    next: Array
    residual: Array
    norm: Array

    @classmethod
    def of(cls, start: Array, size: int, norm: Any) -> "Basis":
        """With no row yet."""
        rows, zero = jnp.outer(jnp.zeros(size, start.dtype), start), jnp.zeros((), start.dtype)
        matrix = jnp.zeros((size, size), start.dtype)
        return cls(rows, matrix, start / jnp.linalg.norm(start), zero, zero + norm)

    def filled(self, matvec: Callable, first: Any, key: Array) -> "Basis":
        """With the rows from number `first` on."""

        def extend(i: Array, old: Basis) -> Basis:
            rows, y = old.rows.at[i].set(old.next), matvec(old.next)
            overlaps, norm = rows @ y, jnp.maximum(old.norm, jnp.linalg.norm(y))
            y -= overlaps @ rows
            y -= (rows @ y) @ rows  # A second pass keeps the rows orthogonal to within rounding.
            length = jnp.linalg.norm(y)

            def fresh() -> Array:
                z = jax.random.normal(jax.random.fold_in(key, i), y.shape, y.dtype)
                z -= (rows @ z) @ rows
                z -= (rows @ z) @ rows
                return linalg.ratio(z, jnp.linalg.norm(z))

            # A low rank exhausts the Krylov space. A random vector then starts another.
            spent = length <= 16 * jnp.finfo(y.dtype).eps * norm
            following = lax.cond(spent, fresh, lambda: linalg.ratio(y, length))
            matrix = old.matrix.at[i].set(overlaps).at[:, i].set(overlaps)
            return Basis(rows, matrix, following, jnp.where(spent, 0, length), norm)

        return lax.fori_loop(first, len(self.rows), extend, self)

    def ritz_pairs(self) -> tuple[Array, Array]:
        """The values, ascending, and their coordinates as columns."""
        values, vectors = jnp.linalg.eigh(linalg.finite(self.matrix))
        return values + 0 * self.matrix.sum(), vectors


def allowed(value: Array, norm: Array, tol: Any, rounding: float = ROUNDING) -> Array:
    """The residual at which an eigenvalue has converged. It bounds that value's error."""
    floor = jnp.maximum(rounding * jnp.finfo(norm.dtype).eps, tol**2) * norm
    return jnp.minimum(tol * norm, jnp.maximum(tol**0.5 * abs(value), floor))


class _Restart(NamedTuple):
    number: Any
    basis: Basis
    leading: Array
    missed: Any


def largest(
    matvec: Callable, start: Basis, key: Array, tol: Any, share: float, restarts: Any
) -> tuple[Array, Array]:
    """The leading eigenvector, to a `share` of the allowed residual, and the matrix's norm.

    A restart keeps the leading third of the Ritz vectors (Wu and Simon, 2000).
    """
    size = len(start.rows)
    kept = min(max(size // 3, 1), size - 1)
    keeps = jnp.arange(size) < kept

    def run(old: _Restart) -> _Restart:
        first, own_key = kept * (old.number > 0), jax.random.fold_in(key, old.number)
        basis = old.basis.filled(matvec, first, own_key)
        values, vectors = (x[..., ::-1] for x in basis.ritz_pairs())
        rows, norm = vectors.T @ basis.rows, jnp.maximum(basis.norm, abs(values).max())
        missed = basis.residual * abs(vectors[-1, 0]) > share * allowed(values[0], norm, tol, 16)
        following = basis.next if kept else rows[0]
        basis = Basis(
            rows * keeps[:, None], jnp.diag(values * keeps), following, basis.residual, norm
        )
        return _Restart(old.number + 1, basis, rows[0], missed)

    first = _Restart(0, start, start.next, missed=True)
    found = lax.while_loop(lambda x: x.missed & (x.number <= restarts), run, first)
    return found.leading, found.basis.norm
