"""A matrix known by its leading eigenpairs, or by all of them, and its sum with a prior."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from jaxcurv._analysis.priors import Prior, precision_of
from jaxcurv._core import linalg
from jaxcurv._estimation.rows import Gradients
from jaxcurv._matrices.base import Matrix, Space
from jaxcurv._matrices.outer import map_in_pieces


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LowRank(Matrix):
    """`U diag(values) Uᵀ`, for orthonormal columns `U`.

    Attributes:
        vectors: `Uᵀ`, as `(rank, size)` for each parameter that has curvature.
        values: The eigenvalues, largest first.
    """

    vectors: dict[str, Array]
    values: Array
    space: Space = dataclasses.field(metadata={"static": True})

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        along = self.values * _project(self.vectors, {k: v[k].ravel() for k in self.vectors})
        product = _combine(self.vectors, along)
        return {k: product[k].reshape(x.shape) if k in product else 0 * x for k, x in v.items()}

    def __repr__(self) -> str:
        return f"LowRank: {len(self.values):,} eigenpairs"


def _project(vectors: dict[str, Array], x: dict[str, Array]) -> Array:
    return jnp.asarray(sum(linalg.einsum("rp,...p->...r", u, x[k]) for k, u in vectors.items()))


def _combine(vectors: dict[str, Array], weights: Array) -> dict[str, Array]:
    return {k: linalg.einsum("rp,...r->...p", u, weights) for k, u in vectors.items()}


@jax.jit
def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a positive semi-definite matrix, descending, and its vectors as rows."""
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values[::-1], 0), vectors.T[::-1]


@jax.jit
def orthonormal(rows: Array) -> Array:
    """Orthonormal rows that span `rows`."""
    return jnp.linalg.qr(rows.T)[0].T


@functools.partial(jax.jit, static_argnames="rank")
def nystrom(basis: Array, products: Array, rank: int) -> tuple[Array, Array]:
    """The leading `eigenpairs` of `HQ (QᵀHQ)⁺ QᵀH`, from the rows `Qᵀ` and `QᵀH`.

    That matrix never exceeds `H`, and equals it if `Q` has as many columns as `H` has rank (Halko,
    Martinsson and Tropp, 2011, section 5.4).
    """
    values, vectors = eigenpairs(linalg.einsum("ip,jp->ij", basis, products))
    kept = jnp.where(values > 8 * jnp.finfo(values.dtype).eps * values[0], values, 0)
    root = linalg.einsum("i,ij,jp->ip", linalg.ratio(1, jnp.sqrt(kept)), vectors, products)
    _, singular, rows = jnp.linalg.svd(root, full_matrices=False)
    return singular[:rank] ** 2, rows[:rank]


class LowRankPrecision:
    """`H + Λ = Λ^½ (I + BBᵀ) Λ^½`, where `B = Λ^-½ U diag(values)^½`.

    Everything follows from the small matrix `I + BᵀB`, which is diagonal if `Λ` is one number.
    """

    def __init__(self, matrix: LowRank, prior: Prior) -> None:
        self.vectors, self.roots = matrix.vectors, jnp.sqrt(matrix.values)
        self.scales = {k: jax.lax.rsqrt(precision_of(prior, k)) for k in self.vectors}
        self.solve_small: Callable[[Array], Array]
        if not isinstance(prior, dict):
            self.log_ratio = jnp.log1p(matrix.values / prior).sum()
            self.solve_small = lambda x: x / (1 + matrix.values / prior)
            return
        gram = sum(linalg.einsum("ip,jp->ij", u, u) / prior[k] for k, u in self.vectors.items())
        identity = jnp.eye(len(self.roots), dtype=self.roots.dtype)
        lower = jnp.linalg.cholesky(identity + jnp.outer(self.roots, self.roots) * gram)
        self.log_ratio = 2 * jnp.log(jnp.diag(lower)).sum()
        self.solve_small = lambda x: cho_solve((lower, True), x)

    def _whiten(self, x: dict[str, Array]) -> dict[str, Array]:
        return {k: self.scales[k] * x[k] for k in self.vectors}

    def _regress(self, x: dict[str, Array], target: Array | float) -> tuple[Array, dict]:
        """The `c` that minimises `‖x − Bc‖² + ‖c + target‖²`, and `x − Bc`."""
        c = self.solve_small(self.roots * _project(self.vectors, self._whiten(x)) - target)
        fitted = self._whiten(_combine(self.vectors, self.roots * c))
        return c, {k: x[k] - y for k, y in fitted.items()}

    def draw(self, key: Array, noise: dict[str, Array]) -> dict[str, Array]:
        """A draw of covariance `(H + Λ)⁻¹`, from a key and independent standard normal `noise`."""
        more = jax.random.normal(key, self.roots.shape, self.roots.dtype)
        residual = self._regress({k: x.ravel() for k, x in noise.items()}, more)[1]
        return {k: x.reshape(noise[k].shape) for k, x in self._whiten(residual).items()}

    def covariance(self, rows: Gradients) -> Array:
        """`J (H + Λ)⁻¹ Jᵀ` for each example's rows `J`: `(n, k, k)`."""
        numbers = rows.size[1] * sum(u.shape[1] for u in self.vectors.values())
        return map_in_pieces(self._covariance, rows, numbers)

    def _covariance(self, example: Gradients) -> Array:
        rows = jax.tree.map(lambda x: x[None], example).leaves()
        whitened = self._whiten({k: x.reshape(x.shape[1], -1) for k, x in rows.items()})
        # Woodbury's difference would cancel where the data outweigh the prior. This is a sum.
        c, residual = jax.vmap(self._regress, (0, None))(whitened, 0.0)
        return jnp.asarray(sum(linalg.einsum("kp,lp->kl", x, x) for x in [c, *residual.values()]))
