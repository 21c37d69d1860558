"""`(curvature + damping)⁻¹` over some parameters, applied to many gradients at once."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import lu_factor, lu_solve
from jax.typing import ArrayLike

from jaxcurv import spectrum
from jaxcurv._analysis.columns import Restricted, size_of, split
from jaxcurv._analysis.low_rank import LowRank
from jaxcurv._core import trees
from jaxcurv._matrices import blocks
from jaxcurv._matrices.base import Matrix
from jaxcurv._matrices.factors import Eigenfactors

# An operator over no more parameters than this is made dense, and solved exactly.
MAX_DIRECT_SIZE = 1024

# Each parameter's part of several vectors, which run along a leading axis.
Vectors = dict[str, Array]


def inverse(
    matrix: Matrix, damping: ArrayLike, names: tuple[str, ...], solver: dict[str, Any] | None
) -> Callable[[Vectors], Vectors]:
    """The solve over the parameters `names`. `solver` holds options of `spectrum.solve`."""
    if isinstance(matrix, Eigenfactors):
        return functools.partial(_by_blocks, matrix, damping)
    restricted = Restricted(matrix, names)
    if solver is None and size_of(matrix.space, names) <= MAX_DIRECT_SIZE:
        factorization, singular = _decompose(restricted, damping)
        warn_if_singular(singular)
        return functools.partial(_directly, restricted, factorization)

    def solve(vectors: Vectors) -> Vectors:
        x, residual, converged = _iteratively(
            restricted, jnp.asarray(damping), solver or {}, vectors
        )
        if not isinstance(converged, jax.core.Tracer) and not converged:
            warnings.warn(
                f"A solve did not converge: the residual is {residual:.1e}. Raise damping, or pass "
                'solver= with a "preconditioner", more "max_steps" or "method": "gmres".',
                RuntimeWarning,
                stacklevel=2,
            )
        return x

    return solve


@jax.jit
def rounding_error(matrix: Eigenfactors | LowRank) -> Array:
    """The damping, or prior precision, below which the eigenvalues' rounding errors outweigh it."""
    if isinstance(matrix, LowRank):
        spectra = [matrix.values]
    else:
        own = (blocks.load(matrix.blocks[place.name]) for place in matrix.layout.blocks)
        spectra = [block.eigenbasis().eigenvalues for block in own]
    floors = [jnp.finfo(x.dtype).eps / 4 * x.max() - x.min() for x in spectra]
    return jnp.stack([jnp.zeros((), matrix.space.dtype), *floors]).max()


def warn_if_singular(singular: Array) -> None:
    """Warns if the damped curvature is known now to be `singular`."""
    if not isinstance(singular, jax.core.Tracer) and singular:
        warnings.warn(
            "With this damping the curvature is singular to within rounding, so the scores may be "
            "far off. Raise damping, standardise the inputs, or use float64.",
            RuntimeWarning,
            stacklevel=4,
        )


@jax.jit
def _by_blocks(matrix: Eigenfactors, damping: ArrayLike, vectors: Vectors) -> Vectors:
    places = tuple(place for place in matrix.layout.blocks if place.weight.name in vectors)
    layout = dataclasses.replace(matrix.layout, blocks=places)

    def inside(name: str, x: Array) -> Array:
        return blocks.load(matrix.blocks[name]).solve(x, damping)

    # One at a time keeps a product's operands in the cache, and spares transposing them.
    return jax.lax.map(lambda v: layout.map(v, inside, lambda x: x / damping), vectors)


@jax.jit
def _decompose(matrix: Restricted, damping: ArrayLike) -> tuple[tuple[Array, Array], Array]:
    """The damped matrix's factorisation, and whether a pivot is lost in rounding."""
    dense = matrix.products()
    # Not Cholesky's factorisation, since a Hessian may be indefinite.
    lu, order = lu_factor(dense + damping * jnp.eye(len(dense), dtype=dense.dtype))
    pivots = jnp.abs(jnp.diag(lu))
    return (lu, order), pivots.min() < jnp.finfo(lu.dtype).eps * pivots.max()


@jax.jit
def _directly(matrix: Restricted, factorization: tuple[Array, Array], vectors: Vectors) -> Vectors:
    flat = jnp.concatenate([vectors[k].reshape(len(vectors[k]), -1) for k in matrix.names], 1)
    solved = split(lu_solve(factorization, flat.T).T, matrix.space, matrix.names)
    return {k: x.reshape(vectors[k].shape) for k, x in solved.items()}


@trees.jit_arrays
def _iteratively(matrix: Restricted, damping: ArrayLike, solver: dict, vectors: Vectors) -> tuple:
    space = matrix.space

    def one(v: dict[str, Array]) -> tuple:
        x, *verdict = spectrum.solve(matrix, space.write(matrix.pad(v)), damping, **solver)
        return {k: y for k, y in space.read(x).items() if k in v}, *verdict

    solved, residuals, converged = jax.lax.map(one, vectors)
    return solved, residuals.max(), converged.all()
