"""The loss near one point, as a least-squares problem with a row for each parameter.

The Jacobian `J` is factorised with the residuals `ρ` beside it, and `JᵀJ` is never formed. Each
parameter is measured by its column's length and the loss by its own size, so every number that is
squared is near 1, whatever the units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxcurv._core import linalg
from jaxcurv._estimation.row_pieces import sum_over_rows
from jaxcurv._estimation.rows import RowSource
from jaxcurv.optim.objective import Objective

Box = tuple[Array, Array] | None
# With columns of unit length, a singular value below this many `eps` is rounding.
RANK = 8


def triangle(matrix: Array) -> Array:
    """The square `R` of a QR decomposition."""
    padded = jnp.pad(matrix, [(0, max(matrix.shape[1] - len(matrix), 0)), (0, 0)])
    return jnp.triu(jnp.linalg.qr(padded, mode="raw")[0][:, : matrix.shape[1]].T)


def _in_range(columns: Array) -> Array:
    """`triangle(columns.T)`, where squares may be out of range. A NaN stays in its own column."""
    # A CPU's `max` of a long row may pass over a NaN.
    sizes = abs(columns).sum(1, keepdims=True)
    usable = (sizes > 0) & (sizes < jnp.inf)
    return triangle(jnp.where(usable, columns / sizes, 0).T) * sizes.T


def _stacked(*triangles: Array) -> Array:
    return _in_range(jnp.vstack(triangles).T) if triangles[1:] else triangles[0]


def _factorised(source: RowSource) -> Array:
    """The `R` of `[J ρ]`."""

    def piece(rows: Array, entries: list[Array]) -> Array:
        columns, residuals = rows.T, entries[0][None].astype(rows.dtype)
        # A point with no weight or no residual adds nothing to the gradient, whatever its slope.
        columns = jnp.where((residuals == 0) & ~jnp.isfinite(columns), 0, columns)
        return _in_range(jnp.vstack([columns, residuals]))

    return sum_over_rows(piece, source, [source.residuals()], add=_stacked)


def singular(matrix: Array, eps: float) -> tuple[Array, Array, Array, Array]:
    """`U`, `σ` and `Vᵀ` of a matrix whose columns are at most 1 long, and where `σ` is rounding."""
    left, values, right = jnp.linalg.svd(linalg.finite(matrix), full_matrices=False)
    return left, values, right, values <= RANK * eps * jnp.maximum(values[0], 1)


def _with_hessian(root: Array, hessian: Array, eps: float) -> Array:
    """A root of `RᵀR + H`, with the eigenvalues' magnitudes, and the digits that `R` has."""
    _, values, right, _ = singular(root, eps)
    turned = right @ hessian @ right.T
    sizes = jnp.sqrt(values**2 + abs(jnp.diagonal(turned)) + eps * abs(hessian).max() + eps**2)
    matrix = (jnp.diag(values**2) + turned) / sizes[:, None] / sizes[None]
    values, vectors = jnp.linalg.eigh(linalg.finite(matrix))
    return triangle((jnp.sqrt(abs(values))[:, None] * vectors.T * sizes[None]) @ right)


class _Model(NamedTuple):
    """The fields of a `Point`, and whether `root` may yet have directions that are rounding."""

    root: Array
    misfit: Array
    flat: Array
    ill: Array


def _determined(root: Array, misfit: Array, rest: Array | None, eps: float) -> _Model:
    """`(S, c)` for which `‖c + Sy‖² / 2` is `‖misfit + Ry‖² / 2 + restᵀy` but for a constant.

    Along a direction in which `R` is rounding and the loss has no slope, `S` forbids a step.
    `flat` is a mixture of those directions.
    """

    def by_svd(old: _Model) -> _Model:
        # Of a matrix that the loop does not carry, XLA would take the SVD beforehand.
        left, values, right, lost = singular(old.root, eps)
        others = 0 * values if rest is None else right @ rest
        if rest is not None:
            # A Hessian is rounded in `σ²`. A slope that is rounding too would step anywhere.
            lost |= values**2 + abs(others) + abs(misfit @ left) <= RANK * eps
        flat = lost & (abs(others) <= eps ** (2 / 3))
        values = jnp.where(flat, 1, jnp.maximum(values, eps))
        along = jnp.where(lost, 0, misfit @ left) + jnp.where(flat, 0, others / values)
        mixture = right.T @ (
            flat * (right @ np.cos(np.arange(1, len(root) + 1) ** 2).astype(root.dtype))
        )
        return _Model(values[:, None] * right, along, mixture, ill=ill & False)

    ill = abs(jnp.diagonal(root)).min() < eps**0.5
    plain = misfit if rest is None else misfit + solve_triangular(root, rest, trans=1)
    # Under `vmap` a `cond` runs both branches, but a loop only runs if some fit needs it.
    return lax.while_loop(lambda x: x.ill, by_svd, _Model(root, plain, jnp.zeros_like(plain), ill))


class Point(NamedTuple):
    """A step `Δx = size · y / lengths` changes the loss by `size² (‖c + Sy‖² − ‖c‖²) / 2`.

    Attributes:
        size: `√(2 |loss|)`.
        lengths: `√diag G`.
        free: The entries that affect the loss, and that no bound holds back.
        root: `S`, which forbids a step in the other entries.
        misfit: `c`.
        flat: A `y` that changes no output to the first order; zero if there is none.
        columns: The `R` of `J / lengths`, over all entries.
    """

    x: Array
    loss: Array
    size: Array
    lengths: Array
    free: Array
    root: Array
    misfit: Array
    flat: Array
    columns: Array

    @classmethod
    def of(cls, objective: Objective, x: Array, box: Box) -> "Point":
        """`objective` is around `x`."""
        sources, eps = objective.sources(), objective.eps
        pinned = jnp.zeros_like(x, bool) if box is None else box[0] == box[1]
        factor = _stacked(*map(_factorised, sources)).astype(x.dtype)
        rows, misfit = jnp.where(pinned[None], 0, factor[:-1, :-1]), factor[:-1, -1]
        norms = linalg.norm(factor, 0)
        lengths, size = jnp.where(pinned, 0, norms[:-1]), norms[-1]
        loss = objective.model.total(objective.values)[0].astype(x.dtype)
        rest, split = objective.beside_residuals()
        if not objective.is_least_squares:
            slopes_alone = (size == 0) & (rest is not None and jnp.any(rest != 0))
            size = jnp.where(loss == 0, size + slopes_alone, jnp.sqrt(2) * jnp.sqrt(abs(loss)))
        hessian = None
        if others := objective.without(objective.marks):
            units = jnp.where(lengths > 0, 1 / lengths, jnp.where(x == 0, 1, abs(x)))
            slopes = jax.grad(lambda z: others(objective.unravel(x + units * z, exactly=True)))
            hessian = jnp.where(pinned[None] | pinned[:, None], 0, jax.jacrev(slopes)(0 * x))
            lengths = jnp.hypot(lengths, jnp.sqrt(abs(jnp.diagonal(hessian))) / units)
        if rest is not None:
            # A slope bounds the curvature of squares from below. This holds other losses to that.
            rest = jnp.where(pinned, 0, rest) / jnp.where(size == 0, 1, size)
            lengths = jnp.maximum(lengths, abs(rest))
            rest = linalg.ratio(rest, lengths)
        columns = linalg.ratio(rows, lengths[None])
        root, misfit = columns, linalg.ratio(jnp.where(split, misfit, 0), size)

        slope = misfit @ root + (0 if rest is None else rest)
        free = lengths > 0
        if box is not None:
            room = jnp.where(slope > 0, x - box[0], box[1] - x)
            free &= (room > 0) & ~(room * lengths < eps * size)
        if hessian is not None:
            scales = linalg.ratio(1, lengths * units)
            root = _with_hessian(root, hessian * scales[None] * scales[:, None], eps)
            misfit, rest = 0 * misfit, slope
        if box is not None:
            root, misfit = restricted(root, misfit, free, 0.0)
        model = _determined(root, misfit, None if rest is None else free * rest, eps)
        return cls(x, loss, size, lengths, free, model.root, model.misfit, model.flat, columns)

    @classmethod
    def blank(cls, x: Array) -> "Point":
        """One that is not evaluated yet."""
        zeros = jnp.zeros_like(x)
        zero, square = zeros[0], jnp.diag(zeros)
        return cls(x, zero, zero, zeros, zeros > 0, square, zeros, zeros, square)

    @property
    def gain(self) -> Array:
        """What Newton's step promises, in units of `size²`."""
        return jnp.sum(self.misfit**2) / 2

    @property
    def reach(self) -> Array:
        """By how much that step moves the residuals, or all of their size if that is less."""
        return jnp.sqrt(2 * self.gain).clip(max=1)

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.size) & jnp.isfinite(self.lengths).all() & jnp.isfinite(self.gain)


def restricted(root: Array, misfit: Array, free: Array, damping: Array | float) -> tuple:
    """The triangular form of `‖misfit + root · y‖² + damping · ‖y‖²` in the `free` entries."""
    own = jnp.hstack([jnp.where(free[None], root, 0), misfit[:, None]])
    weights = jnp.where(free, jnp.sqrt(damping), 1).astype(root.dtype)
    # With a large damping below them, the reflections would lose the small rows by cancellation.
    first = jnp.eye(len(own), len(own) + 1, dtype=root.dtype) * weights[:, None]
    factor = triangle(jnp.vstack([first, own]))
    return factor[:-1, :-1], factor[:-1, -1]
