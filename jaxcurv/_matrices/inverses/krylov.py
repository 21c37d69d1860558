"""Conjugate gradients and GMRES on flat vectors, which go on until the solution is accurate.

A small residual is not enough: along an eigenvalue `λ`, the error is the residual over `λ`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxcurv._core import linalg

_GMRES_VECTORS = 50
_norm = jnp.linalg.norm


class Run(NamedTuple):
    """A run's solution, its own estimate of the residual's norm, and the products that it took.

    No eigenvalue is known to be below `least`.
    """

    x: Array
    left: Array
    steps: Array
    least: Array


class _Conjugate(NamedTuple):
    """`size` is the residual's inner product with its preconditioned self."""

    run: Run
    residual: Array
    search: Array
    size: Array


def conjugate_gradients(
    product: Callable, inverse: Callable, b: Array, aim: Callable, steps: Any, least: Array
) -> Run:
    """Until the residual is within `aim(run)`."""

    def improve(old: _Conjugate) -> _Conjugate:
        run, residual, search, size = old
        curvature = search @ (image := product(search))
        rate = size / curvature
        residual -= rate * image
        following = residual @ (turned := inverse(residual))
        lowest = jnp.minimum(run.least, curvature / (search @ search))
        run = Run(run.x + rate * search, _norm(residual), run.steps + 1, lowest)
        return _Conjugate(run, residual, turned + following / size * search, following)

    start, turned = Run(0 * b, _norm(b), 0 * steps, least), inverse(b)
    first = _Conjugate(start, residual=b, search=turned, size=b @ turned)
    return lax.while_loop(
        lambda x: (x.run.left > aim(x.run)) & (x.run.steps < steps), improve, first
    ).run


class _Arnoldi(NamedTuple):
    """The Hessenberg matrix's `columns`. The residual lies along its left `null` vector."""

    steps: Array
    basis: Array
    columns: Array
    null: Array


def gmres(
    product: Callable, inverse: Callable, b: Array, aim: Callable, steps: Array, least: Array
) -> Run:
    """One cycle. It is preconditioned on the right, so it minimises the true residual."""
    size, length = min(_GMRES_VECTORS, len(b)), _norm(b)
    start = Run(0 * b, length, 0 * steps, 0 * least)

    def extend(old: _Arnoldi) -> _Arnoldi:
        i, basis, columns, null = old
        overlaps = basis @ (y := product(inverse(basis[i])))
        again = basis @ (y := y - overlaps @ basis)
        beyond = _norm(y := y - again @ basis)
        null = null.at[i + 1].set(-(null @ (overlaps + again)) / beyond)
        columns = columns.at[i].set((overlaps + again).at[i + 1].set(beyond))
        return _Arnoldi(i + 1, basis.at[i + 1].set(linalg.ratio(y, beyond)), columns, null)

    def unfinished(x: _Arnoldi) -> Array:
        return (length / _norm(x.null) > aim(start)) & (x.steps < jnp.minimum(size, steps))

    unit = jnp.eye(1, size + 1, dtype=b.dtype)[0]
    # Columns that are never reached hold unit vectors, which change no other coefficient.
    blank = jnp.eye(size, size + 1, 1, b.dtype)
    first = _Arnoldi(start.steps, jnp.outer(unit, linalg.ratio(b, length)), blank, unit)
    count, basis, columns, null = lax.while_loop(unfinished, extend, first)
    q, r = jnp.linalg.qr(columns.T)
    x = inverse(solve_triangular(r, length * q[0]) @ basis[:-1])
    return Run(x, length / _norm(null), count, start.least)


class _Refinement(NamedTuple):
    """It is `settled` once the residual is mostly rounding. A further change measures `error`."""

    x: Array
    residual: Array
    steps: Array
    error: Array
    settled: Array
    done: Array


def solve(
    method: Callable[..., Run],
    product: Callable,
    inverse: Callable,
    b: Array,
    damping: Array,
    tol: Any,
    max_steps: int,
) -> tuple[Array, Array]:
    """The solution by runs of `method` on each fresh residual, and its relative error.

    That is bounded by way of the `damping`, or else measured by one more run; or else infinite.
    """
    length = _norm(b)
    floor = jnp.maximum(jnp.finfo(b.dtype).eps, tol**2) * length

    def refine(old: _Refinement) -> _Refinement:
        before = _norm(old.residual)

        def aim(run: Run) -> Array:
            bounded = tol / 2 * jnp.minimum(run.least * _norm(old.x + run.x), length)
            return jnp.maximum(bounded, jnp.minimum(floor, before / 100))

        run = method(product, inverse, old.residual, aim, max_steps - old.steps, damping)
        x = old.x + run.x
        left = _norm(residual := b - product(x))
        bound = jnp.where(left == 0, 0, linalg.ratio(left, run.least * _norm(x), jnp.inf))
        error = jnp.minimum(bound, jnp.where(old.settled, _norm(run.x) / _norm(x), jnp.inf))
        steps, settled = old.steps + run.steps + 1, (left > 2 * run.left) | (left <= floor)
        done = ((error <= tol) & (left <= tol * length)) | ~jnp.isfinite(left)
        done |= (old.settled & ~(error < old.error / 2)) | (steps >= max_steps)
        return _Refinement(x, residual, steps, error, settled | old.settled, done)

    first = _Refinement(0 * b, b, jnp.int32(0), length + jnp.inf, length < 0, length < 0)
    found = lax.while_loop(lambda x: ~x.done, refine, first)
    return found.x, found.error
