"""The covariance of a fit, as a root that keeps the Jacobian's digits and the parameters' units."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis.curves.chi_square import HalfChiSquare
from jaxcurv._core import linalg, trees
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv._tracing import derivatives
from jaxcurv.optim.minimize.point import Point, singular

_times = functools.partial(jnp.matmul, precision="highest")


class Spread(NamedTuple):
    """The covariance of `x / units` is `scale² · root rootᵀ`, and infinite along `unknown`.

    A frozen entry's unit is 0.
    """

    units: Array
    root: Array
    unknown: Array
    scale: Array

    @classmethod
    def of(
        cls, loss: HalfChiSquare, leaves: Leaves, point: Point, frozen: Array, scale: Array
    ) -> "Spread":
        """At the minimum `point`, whose entries are the `leaves`."""
        eps = max(float(jnp.finfo(x.dtype).eps) for x in leaves)
        matrix = jnp.vstack([point.columns, jnp.diag(frozen).astype(point.x.dtype)])
        _, values, right, lost = singular(matrix, eps)
        units = jnp.where(frozen, 0, linalg.ratio(1, point.lengths, 1.0))
        root = right.T * jnp.where(lost, 0, 1 / values)[None]
        return cls(units, _following(loss, leaves, units, root), right.T * lost[None], scale)

    def _is_unknown(self, slopes: Array) -> Array:
        along = linalg.norm(_times(slopes, self.unknown), 1)
        return along > jnp.finfo(along.dtype).eps ** 0.4 * linalg.norm(slopes, 1)

    def errors(self, slopes: Array) -> Array:
        """Those of the quantities whose rows of `slopes` are their derivatives by `x / units`."""
        lengths = linalg.norm(_times(slopes, self.root), 1)
        found = jnp.where(lengths == 0, 0, lengths * self.scale)
        found = jnp.where(self._is_unknown(slopes), jnp.inf, found)
        return jnp.where(jnp.isnan(self.scale), jnp.nan, found)

    def correlation(self) -> Array:
        """The limit under a vanishing prior, which relates unknown entries only to each other."""
        unknown = self._is_unknown(jnp.diag(self.units))[:, None]
        rows = jnp.where(unknown, self.unknown, self.root) * (self.units > 0)[:, None]
        rows = linalg.ratio(rows, linalg.norm(rows, 1)[:, None])
        return jnp.where(jnp.eye(len(rows), dtype=bool), 1, _times(rows, rows.T))


@jax.custom_jvp
def _following(loss: HalfChiSquare, leaves: Leaves, units: Array, root: Array) -> Array:
    """`root`, with the derivative that keeps `rootᵀ G root` at the identity."""
    return root


@functools.partial(_following.defjvp, symbolic_zeros=True)
@trees.promoting
@jax.default_matmul_precision("highest")
def _following_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    loss, leaves, units, _ = primals
    root = _following(*primals)

    def curvature(given: tuple[HalfChiSquare, Leaves]) -> Array:
        loss, leaves = given
        push = derivatives.linearize(
            lambda x: (loss.compare(unravel(x, leaves))[0][0], None), ravel(leaves)
        ).push
        rows = loss.rows(leaves, jax.vmap(push)(root.T * units[None]))
        return rows @ rows.T

    change = derivatives.pushforward(curvature, ((loss, leaves),), tangents[:2])(tangents[:2])
    return root, -root @ change.astype(root.dtype) / 2
