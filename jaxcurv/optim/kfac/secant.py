"""The curvature to step by for a robust loss, whose own vanishes on both sides of its minimum.

Huber's loss has none beyond `delta`, so Newton's step on unscaled targets has no scale. Along its
gradient `g`, such a loss gets the curvature `‖g‖ / d` of the secant to its own minimum, at the
distance `d`. Those are the weights of reweighted least squares. A loss keeps its own curvature if
that is more, at its outputs or as far beyond the minimum, and so does one that falls without end.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, replicas
from jaxcurv._tracing.families import POISSON, random_signs
from jaxcurv._tracing.marks import Loss, Noise

# Distances from `2 ** -_RANGE` to `2 ** _RANGE` are found, to about 2%.
_RANGE, _BISECTIONS = 60.0, 12


def applies(loss: Loss) -> bool:
    """Whether it may be robust. The kinds that are known not to be need no search."""
    return loss.hessian_root is not None and not (loss.link or loss.scored or loss is POISSON)


def replacement(
    loss: Loss, outputs: Array, targets: Sequence[Array], weights: Array, axes: replicas.AxisName
) -> Callable[[Array, Noise, float], Array]:
    """The map that gives a pass's cotangents a `share` of the secant's curvature along `g`."""
    outputs = outputs.astype(linalg.statistics_dtype(outputs.dtype))
    outputs, targets = lax.stop_gradient((outputs, targets))

    def gradient(x: Array) -> Array:
        return loss.gradient(x, *targets)

    g = gradient(outputs)
    slope = linalg.norm(g, -1)[..., None]
    unit = linalg.ratio(g, slope).astype(outputs.dtype)

    def along(x: Array) -> Array:
        return jnp.sum(unit * x, -1, keepdims=True)

    # A gradient that overflows to NaN counts as one beyond the minimum.
    power = _least_power(lambda d: ~(along(gradient(outputs - d * unit)) >= 0), along(unit))
    flat = (power < _RANGE) & (weights[..., None] > 0) & (slope > 0)
    counted = jnp.where(flat, weights[..., None], 0).astype(power.dtype)
    total, count = replicas.pmean((jnp.sum(counted * power), counted.sum()), axes)
    # At a kink, `‖g‖ / d` would have no mean. So `d` is at least the batch's geometric mean.
    secant = slope / 2 ** jnp.maximum(power, linalg.ratio(total, count))
    for x in outputs, outputs - 2 ** (power + 1) * unit:
        flat &= secant > along(jax.jvp(gradient, (x,), (unit,))[1])

    def replaced(s: Array, noise: Noise, share: float) -> Array:
        own = jnp.sqrt(share * secant) * noise.draw(random_signs, secant)
        return jnp.where(flat, s - unit * along(s) + unit * own, s)

    return replaced


def _least_power(beyond: Callable[[Array], Array], like: Array) -> Array:
    """The least `p` at which each entry of `beyond(2ᵖ)` is true, rounded up; else `_RANGE`."""

    def halve(high: Array, width: Array) -> tuple[Array, None]:
        return jnp.where(beyond(2 ** (high - width)), high - width, high), None

    widths = _RANGE / 2 ** jnp.arange(_BISECTIONS, dtype=like.dtype)
    return lax.scan(halve, jnp.zeros_like(like) + _RANGE, widths)[0]
