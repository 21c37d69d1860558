"""Solves with `G + λI` where neither form of it can be factorised."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, replicas
from jaxcurv._core.pieces import total
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._matrices.inverses import krylov
from jaxcurv.optim.natural_gradient.parts import Part
from jaxcurv.optim.natural_gradient.systems import BatchSpace, Gradient, dot


@dataclasses.dataclass(frozen=True)
class MatrixFree:
    """Conjugate gradients, until the residual has shrunk by `tolerance` or for `iterations`.

    Given the `parts`, they start from a sweep over that many `blocks` of rows, which fits each
    exactly with the least change (Kaczmarz's method). That reaches the small eigenvalues at once.
    """

    multiply: Callable[[Array], Array]
    tolerance: float
    iterations: int
    parts: list[Part] = dataclasses.field(default_factory=list)
    blocks: int = 0
    axis_name: AxisName = None
    damping: Any = None

    def damped(self, damping: Array) -> "MatrixFree":
        return dataclasses.replace(self, damping=damping)

    def curvature(self, v: Array) -> Array:
        return dot(v, self.multiply(v))

    def magnitude(self, v: Array) -> Array:
        if not self.parts:
            return linalg.ratio(self.curvature(v), dot(v, v))
        trace = replicated(lambda parts: total(x.rows.squared_norms().sum() for x in parts))
        return replicas.pmean(trace(self.parts), self.axis_name)

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude / max(self.blocks, 1)

    def _sweep(self, start: Array, parts: list[Part], scale: Array, damping: Array) -> Array:
        """The change that it makes to `start`."""
        zeros = jnp.zeros_like(start)

        def fit(index: Array, v: Array) -> Array:
            block = BatchSpace.of([x.block(index, self.blocks) for x in parts], self.axis_name)
            return block.damped(damping).solve(v, Gradient(zeros, scale, zeros))

        change = lax.fori_loop(0, self.blocks, fit, start) - start
        return jnp.where(jnp.isfinite(dot(change, change)), change, 0)

    def solve(self, start: Array, gradient: Gradient) -> Array:
        damping, parts = self.damping, self.parts
        if parts and gradient.residuals:
            parts = [
                x._replace(residuals=y) for x, y in zip(parts, gradient.residuals, strict=True)
            ]

        def damped(v: Array) -> Array:
            return self.multiply(v) + damping * v

        v = gradient.whole - self.multiply(start)
        length = jnp.sqrt(dot(v, v))
        if self.parts:
            change = replicated(self._sweep)(start, parts, gradient.scale, damping)
            share = linalg.ratio(dot(change, v), dot(change, image := damped(change)))
            start, v = start + share * change, v - share * image
        # At unit length, the inner products stay in range whatever the loss's scale.
        found = krylov.conjugate_gradients(
            damped,
            inverse=lambda x: x,
            b=linalg.ratio(v, length),
            aim=lambda _: self.tolerance,
            steps=self.iterations,
            least=damping.astype(v.dtype),
        )
        return start + length * found.x
