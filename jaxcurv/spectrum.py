"""Eigenpairs, traces, diagonals, densities and solves, of any symmetric matrix.

The matrix is an operator, factors, or a plain function `v ↦ Av`. For a function, pass `like=`, an
array or pytree that is shaped like `v`.

All of them jit.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxcurv._core.checks import positive_integer
from jaxcurv._core.trees import PyTree
from jaxcurv._matrices import lanczos
from jaxcurv._matrices.base import Matrix
from jaxcurv._matrices.display import shown
from jaxcurv._matrices.function import as_matrix
from jaxcurv._matrices.inverses.iterative import Solution, precise, solve, tolerance, unit_of, warn

__all__ = [
    "Density",
    "Eigenpairs",
    "Mean",
    "Solution",
    "density",
    "diagonal",
    "eigenpairs",
    "solve",
    "trace",
]


@shown
class Eigenpairs(NamedTuple):
    """`k` values, unit vectors stacked along a leading axis, each `‖Av - λv‖`, and the verdict."""

    values: Array
    vectors: PyTree
    residuals: Array
    converged: Array


@shown
class Mean(NamedTuple):
    """A Monte Carlo estimate and its standard error."""

    value: PyTree
    error: PyTree


@shown
class Density(NamedTuple):
    """A share `weights[i]` of the eigenvalues lies near `nodes[i]`. The weights add up to 1."""

    nodes: Array
    weights: Array


def eigenpairs(
    matrix: Matrix | Callable,
    key: Array,
    k: int = 1,
    *,
    which: str = "largest",
    tol: float | None = None,
    num_steps: int = 24,
    max_restarts: int = 200,
    like: PyTree = None,
) -> Eigenpairs:
    """The `k` "largest" or "smallest" eigenvalues, by sign and with repeats, outermost first.

    Each comes from runs of Lanczos's method (1950), of `num_steps` products, on what the earlier
    ones leave. They restart until the residual, which bounds the value's error, is within `tol` (by
    default `√eps`) of the matrix's norm, and within `√tol` of the value or at the rounding of a
    product. If `max_restarts` do not suffice, `converged` is false, and outside `jit` it warns.

    >>> import jax, jax.numpy as jnp, jaxcurv
    >>> op = jaxcurv.hessian(lambda w: w**2 @ jnp.array([1.0, 2.0, 2.0, -3.0]), jnp.ones(4))
    >>> jaxcurv.spectrum.eigenpairs(op, jax.random.key(0), 3).values.round(3).tolist()
    [4.0, 4.0, 2.0]
    """
    matrix = as_matrix(matrix, like)
    size = matrix.space.size_of(matrix.space.floats)
    if which not in ("largest", "smallest"):
        raise ValueError(f'which={which!r} is not known. Use "largest" or "smallest".')
    if positive_integer("k", k) > size:
        raise ValueError(f"k={k}, but the matrix has {size} eigenvalues. Ask for fewer.")
    steps = min(positive_integer("num_steps", num_steps), size)
    sign, tol = 1 if which == "largest" else -1, tolerance(matrix, tol)
    result = _eigenpairs(matrix, key, sign, tol, max_restarts, k=k, steps=steps)
    warn(result.converged, result.residuals, "eigenpairs", "Raise num_steps, max_restarts or tol.")
    return result


def trace(
    matrix: Matrix | Callable, key: Array, num_samples: int = 64, *, like: PyTree = None
) -> Mean:
    """Hutchinson's estimate (1989) of the trace, from `num_samples` products with random signs."""
    return _hutchinson(as_matrix(matrix, like), key, kind="trace", count=_samples(num_samples))


def diagonal(
    matrix: Matrix | Callable, key: Array, num_samples: int = 64, *, like: PyTree = None
) -> Mean:
    """The diagonal, shaped like the parameters, from random signs (Bekas and others, 2007)."""
    return _hutchinson(as_matrix(matrix, like), key, kind="diagonal", count=_samples(num_samples))


def density(
    matrix: Matrix | Callable,
    key: Array,
    num_samples: int = 4,
    *,
    num_steps: int = 64,
    like: PyTree = None,
) -> Density:
    """The distribution of the eigenvalues, by Lanczos quadrature from `num_samples` vectors.

    `weights @ f(nodes)` estimates the mean of `f` over the eigenvalues; `plot.spectrum` draws it.
    See Ghorbani, Krishnan and Xiao (2019), "An investigation into neural net optimization via
    Hessian eigenvalue density".
    """
    matrix = as_matrix(matrix, like)
    steps = min(positive_integer("num_steps", num_steps), matrix.space.size_of(matrix.space.floats))
    return _density(matrix, key, count=positive_integer("num_samples", num_samples), steps=steps)


def _samples(count: int) -> int:
    if positive_integer("num_samples", count) < 2:
        raise ValueError("num_samples=1 gives no standard error. Pass at least 2.")
    return count


def _flatten(matrix: Matrix, key: Array) -> tuple[Callable, Array, Array, Callable]:
    """The product on flat vectors in a unit that suits the matrix, that unit, a zero vector, and
    the map from a vector to its pytree."""
    space, product = matrix.space, matrix.prepare()
    zero, unravel = ravel_pytree(
        {k: jnp.zeros(x.shape, space.dtype) for k, x in space.floats.items()}
    )

    def matvec(x: Array) -> Array:
        return ravel_pytree(product(unravel(x)))[0]

    unit = unit_of(matvec(jax.random.normal(key, zero.shape, zero.dtype)))
    return lambda x: matvec(x) / unit, unit, zero, lambda x: space.write(unravel(x))


@precise("k", "steps")
def _eigenpairs(
    matrix: Matrix, key: Array, sign: int, tol: float, restarts: int, k: int, steps: int
) -> Eigenpairs:
    matvec, unit, zero, as_tree = _flatten(matrix, key)

    def find(i: Array, state: tuple) -> tuple:
        found, norm = state

        def outside(x: Array) -> Array:
            return x - (found @ x) @ found

        def deflated(x: Array) -> Array:
            # What is found moves to the far end of the spectrum, where it cannot be found again.
            rest = outside(x)
            return outside(sign * matvec(rest)) - norm * (x - rest)

        first, later = jax.random.split(jax.random.fold_in(key, i))
        start = lanczos.Basis.of(
            outside(jax.random.normal(first, zero.shape, zero.dtype)), steps, norm
        )
        # Each vector's error leaks into the later ones, so each gets a share of what is allowed.
        x, larger = lanczos.largest(deflated, start, later, tol, 1 / k, restarts)
        x = outside(x)
        return found.at[i].set(x / jnp.linalg.norm(x)), larger

    def measure(x: Array) -> tuple[Array, Array]:
        y = matvec(x)
        return x @ y, jnp.linalg.norm(y - (x @ y) * x)

    # Not `jnp.zeros`: JAX 0.10.2 on a CPU can miscompile a product with a filled array.
    blank = 0 * jax.random.normal(key, (k, zero.size), zero.dtype)
    found, norm = lax.fori_loop(0, k, find, (blank, zero[0]))
    values, residuals = lax.map(measure, found)
    order = jnp.argsort(-sign * values)
    vectors = jax.vmap(as_tree)(found[order])
    converged = jnp.all(residuals <= lanczos.allowed(values, norm, tol)) & jnp.isfinite(unit * norm)
    return Eigenpairs(unit * values[order], vectors, unit * residuals[order], converged)


@precise("kind", "count")
def _hutchinson(matrix: Matrix, key: Array, kind: str, count: int) -> Mean:
    matvec, unit, zero, as_tree = _flatten(matrix, key)

    # One probe at a time keeps the memory at one product's; Welford's update does not cancel.
    def add(i: Array, moments: tuple) -> tuple:
        mean, spread = moments
        signs = jax.random.rademacher(jax.random.fold_in(key, i), zero.shape, zero.dtype)
        sample = signs * matvec(signs)
        step = (sample.sum() if kind == "trace" else sample) - mean
        return mean + step / (i + 1), spread + step**2 * i / (i + 1)

    mean, spread = lax.fori_loop(0, count, add, (zero[0] if kind == "trace" else zero,) * 2)
    result = unit * mean, unit * jnp.sqrt(spread / (count * (count - 1.0)))
    return Mean(*(result if kind == "trace" else map(as_tree, result)))


@precise("count", "steps")
def _density(matrix: Matrix, key: Array, count: int, steps: int) -> Density:
    matvec, unit, zero, _ = _flatten(matrix, key)

    def quadrature(key: Array) -> tuple[Array, Array]:
        start = lanczos.Basis.of(jax.random.normal(key, zero.shape, zero.dtype), steps, 0.0)
        values, vectors = start.filled(matvec, 0, key).ritz_pairs()
        return unit * values, vectors[0] ** 2 / count

    return Density(*map(jnp.ravel, lax.map(quadrature, jax.random.split(key, count))))
