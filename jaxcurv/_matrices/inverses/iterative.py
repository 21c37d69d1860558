"""Solves with a matrix that is known only by its products."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxcurv._core import trees
from jaxcurv._core.checks import positive_integer
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._matrices import health
from jaxcurv._matrices.base import Matrix, check_damping, iterating
from jaxcurv._matrices.display import shown
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._matrices.function import as_matrix
from jaxcurv._matrices.inverses import Inverse, Vectors, krylov
from jaxcurv._matrices.restricted import Restricted

_METHODS = {"cg": krylov.conjugate_gradients, "gmres": krylov.gmres}


@shown
class Solution(NamedTuple):
    """`x`, its residual's norm relative to that of the right-hand side, and the verdict."""

    x: PyTree
    residual: Array
    converged: Array


def solve(
    matrix: Matrix | Callable,
    v: PyTree,
    damping: ArrayLike,
    *,
    preconditioner: Factors | Eigenfactors | None = None,
    method: str = "cg",
    tol: float | None = None,
    max_steps: int = 1000,
) -> Solution:
    """The `x` with `matrix @ x + damping * x == v`, in about `max_steps` products at most.

    `method` is "cg" if the damped matrix is positive definite, and "gmres" if it may not be, as for
    a Hessian. `preconditioner` gets the same damping; pass `factors.eigh()` to share one
    decomposition among solves.

    It aims at a relative error of `tol`, by default `√eps`, in both `x` and the residual. Rounding
    may leave `x` further off. If its error exceeds `√tol` or is unknown, or the residual exceeds
    `tol`, `converged` is false, and outside `jit` it warns.

    The methods are those of Hestenes and Stiefel (1952), and of Saad and Schultz (1986).
    """
    if method not in _METHODS:
        raise ValueError(f'method={method!r} is not known. Use "cg" or "gmres".')
    matrix = as_matrix(matrix, v)
    check_damping(damping)
    if not isinstance(preconditioner, Factors | Eigenfactors | None):
        raise TypeError(
            f"preconditioner is a {type(preconditioner).__name__}. Pass an estimate's factors, or "
            "the result of ekfac."
        )
    if preconditioner is not None:
        matrix.space.check_same(preconditioner.space, "preconditioner", "matrix")
    tol, steps = tolerance(matrix, tol), positive_integer("max_steps", max_steps)
    leaves = matrix.space.read(v)
    x, residual, converged = _solve(matrix, leaves, damping, preconditioner, tol, method, steps)
    remedy = 'Raise max_steps or damping, pass a preconditioner or method="gmres", or use float64.'
    if not trees.is_traced(residual) and not np.isfinite(residual):
        remedy = _cause(matrix, preconditioner, x, leaves) or remedy
    warn(converged, residual, "solve", remedy)
    return Solution(matrix.space.write(x, v), residual, converged)


def tolerance(matrix: Matrix, tol: float | None) -> float:
    return float(np.finfo(matrix.space.dtype).eps) ** 0.5 if tol is None else tol


def warn(converged: Array, residual: Array, name: str, remedy: str) -> None:
    if not trees.is_traced(converged) and not converged:
        message = f"{name} did not converge: the residual is {residual.max():.1e}. {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _cause(matrix: Matrix, preconditioner: Any, x: dict, v: dict) -> str:
    """Where a solve that is not finite went wrong."""
    for factors in matrix, preconditioner:
        if cause := health.about_blocks(getattr(factors, "blocks", {})):
            return cause
    ones = {name: jnp.ones_like(y) for name, y in v.items()}
    return health.about_product(matrix.multiply(ones)) or health.about_solution(x, v, {})


def precise(*static: str) -> Callable:
    """`iterating`, at full precision: TF32 and bfloat16 would ruin the vectors' orthogonality."""
    return lambda f: iterating(jax.default_matmul_precision("highest")(f), *static)


def unit_of(x: Array) -> Array:
    """A power of two near the largest entry of `x`. Dividing by it is exact, and keeps squares and
    the solvers' fixed thresholds within the dtype's range."""
    largest, limit = lax.stop_gradient(abs(x).max()), jnp.finfo(x.dtype).maxexp - 2
    exponent = jnp.where(jnp.isfinite(largest), jnp.frexp(largest)[1], 0)
    return jnp.ldexp(jnp.ones_like(largest), jnp.clip(exponent, -limit, limit))


@precise("method", "steps")
def _solve(
    matrix: Matrix, v: dict, damping: Any, preconditioner: Any, tol: float, method: str, steps: int
) -> tuple[dict, Array, Array]:
    product = matrix.prepare()
    basis = preconditioner and preconditioner._decompose()
    whole = replicated(lambda v: {name: x.astype(matrix.space.dtype) for name, x in v.items()})
    b, unravel = ravel_pytree(whole(v))

    def product_of(x: Array) -> Array:
        return (ravel_pytree(product(unravel(x)))[0] + damping * x).astype(x.dtype)

    def inverse_of(x: Array) -> Array:
        return ravel_pytree(basis._solve(unravel(x), damping))[0].astype(x.dtype)

    unit = unit_of(product_of(b / unit_of(b)))

    def damped(x: Array) -> Array:
        return product_of(x) / unit

    own = unit_of(inverse_of(b / unit_of(b))) if basis else 1

    def solver(damped: Callable, b: Array) -> tuple[Array, Array]:
        """Derivatives come here too, each with a right-hand side of its own size."""
        size, least = unit_of(b), jnp.asarray(damping / unit, b.dtype)
        inverse = (lambda x: inverse_of(x) / own) if basis else lambda x: x
        x, error = krylov.solve(_METHODS[method], damped, inverse, b / size, least, tol, steps)
        return x * size, error

    size = unit_of(b)
    b = b / size
    if matrix.streams and not trees.is_traced(unit):
        x, error = solver(damped, b)
    else:
        x, error = lax.custom_linear_solve(
            damped, b, solver, solver, symmetric=method == "cg", has_aux=True
        )
    # The residual is that of what is returned, which may lie beyond the dtype's range.
    ratio = lax.optimization_barrier(size / unit)
    x = lax.optimization_barrier(x * ratio)
    left = jnp.linalg.norm(damped(jnp.where(x == 0, 0, x / ratio)) - b)
    residual = jnp.where(left == 0, 0, left / jnp.linalg.norm(b))
    return unravel(x), residual, (residual <= tol) & (error <= tol**0.5)


@dataclasses.dataclass(frozen=True, eq=False)
class Iterative(Inverse):
    """Runs `solve` for each vector, with these `options`."""

    matrix: Restricted
    damping: Array
    options: dict[str, Any]

    def solve(self, vectors: Vectors) -> Vectors:
        x, residuals, converged = _each(self.matrix, self.damping, Bundle.of(self.options), vectors)
        remedy = 'Raise damping, or pass solver= with a "preconditioner", more "max_steps" or '
        remedy += '"method": "gmres".'
        warn(converged.all(), residuals, "A solve", remedy)
        if "max_steps" in self.options or not trees.is_traced(converged):
            return x
        return jax.tree.map(lambda y: jnp.where(converged.all(), y, jnp.nan), x)


@iterating
def _each(matrix: Restricted, damping: Array, options: Bundle, vectors: Vectors) -> tuple:
    def one(v: dict[str, Array]) -> tuple:
        x, *verdict = solve(matrix, matrix.space.write(matrix.pad(v)), damping, **options.open())
        return {k: y for k, y in matrix.space.read(x).items() if k in v}, *verdict

    return lax.map(one, vectors)
