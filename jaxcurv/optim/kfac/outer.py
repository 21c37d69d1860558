"""Searches along the `Plan.outer` parameters, on which no example's loss depends.

A second derivative would not do for them. That of `L / σ² + log σ²` passes through zero on the way
to the minimum, and that of `L e⁻ˢ + s` vanishes above it. Only what follows the sums over the
examples is computed again, so a search costs little.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import replicas, vectors
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.offsets import Section, first_share
from jaxcurv.optim.kfac.stacks import Named
from jaxcurv.optim.kfac.steps import GROWN


class _Search(NamedTuple):
    """The loss and gradient at the start, each entry's last move, whether the loss still falls
    there, and the next power of two."""

    loss: Array
    slope: Array
    move: Array
    falls: Array
    power: Array


def curvature(model: Model, names: Collection[str], axis_name: replicas.AxisName) -> Named:
    """`|g| / d` for each entry, with its gradient `g` and the distance `d` to its minimum.

    That distance is at most the entry's size in the trust region.
    """
    # The model has each replica's own copy, and the result must be of none.
    start = replicas.pmean({k: model.param_values[k] for k in names}, axis_name)
    section = Section(model, start, axis_name)
    found = _search(section, 0)
    return section.unravel(lax.stop_gradient(abs(found.slope / found.move)))


def shifts(section: Section, wanted: Array, count: Array, terms: int) -> Named:
    """If `wanted`, moves toward its minimum each entry that starts on a steep wall of the loss.

    A noise level far below the residuals does. The factors of its first steps would be too large by
    powers of ten, and linger. A prior's scale that slopes toward zero does not, and is left alone.
    """
    most = 2 * jnp.finfo(section.origin.dtype).nmant
    loss, slope, past, falls, _ = _search(section, most, wanted)
    move = jnp.where(wanted & ~falls, past / 2, 0)
    # On a quadratic, over half of the slope is left halfway there.
    steep = section.measure(move / 2)[1] / slope < 1 / 2 - 1 / DECADE
    move = jnp.where(steep, first_share(count, terms) * move, 0)
    # The search may have crossed a pole.
    return section.unravel(jnp.where(section.measure(move)[0] < loss, move, 0))


def left_to_gain(grads: Named, weights: Named, divisors: Mapping[str, Any]) -> Array:
    """`Σ |g| · size`, which a loss can still fall by even if its other terms are nearly zero."""
    sizes = {
        k: jnp.where(divisors.get(k, False), abs(weights[k]), _size(weights[k])) for k in grads
    }
    return vectors.ravel([abs(x) * sizes[k] for k, x in grads.items()]).sum()


def _size(weights: Array) -> Array:
    """That of each entry in the trust region."""
    return jnp.maximum(abs(weights) / GROWN, 1)


def _search(section: Section, most: int, wanted: Array | bool = True) -> _Search:
    """Doubles each entry's move downhill until its gradient turns, up to `2ᵐᵒˢᵗ` times its size."""
    loss, slope = section.measure(0 * section.origin)
    unit = jnp.where(slope > 0, -1, 1) * _size(section.origin)

    def farther(x: _Search) -> _Search:
        move = jnp.where(x.falls, jnp.ldexp(unit, x.power), x.move)
        # An entry that has turned goes back, so that it does not mislead the others.
        along = unit * section.measure(x.falls * move)[1]
        return _Search(loss, slope, move, x.falls & (along <= 0), x.power + 1)

    least = jnp.int32(-jnp.finfo(slope.dtype).nmant)
    first = _Search(loss, slope, unit, jnp.isfinite(slope), least)
    return lax.while_loop(lambda x: wanted & x.falls.any() & (x.power <= most), farther, first)
