"""The least value of a point's model within a radius and a box, on the floating-point numbers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxcurv._core import linalg
from jaxcurv.optim.minimize.point import Box, Point, restricted

# The most solves for one step. Each corrects the damping, or fixes some entries.
_ROUNDS = 16
# A slope may be infinite on a bound. So a step leaves this share of the way to one, until that way
# is below the next share of the Newton step.
SHORT, NEAR = 0.1, 0.01


class Step(NamedTuple):
    """The next point to try.

    Attributes:
        promise: The fall in the loss that the model predicts there.
        length: That of the step, as the radius measures it.
        limited: Whether the radius or a bound shortened it.
    """

    x: Array
    promise: Array
    length: Array
    limited: Array


class _Round(NamedTuple):
    number: Array
    damping: Array
    free: Array
    fixed: Array
    best: Step


def _inside(point: Point, x: Array, scales: Array, box: Box, steep: Array) -> Array:
    """`x`, drawn back from the bounds that it crosses."""
    if box is None:
        return x
    # A step that was to end on a bound may miss it by rounding.
    rounding = 8 * jnp.finfo(x.dtype).eps * abs(x - point.x)
    bound = x.clip(*box)
    for edge in box:
        bound = jnp.where(abs(x - edge) < rounding, edge, bound)
    way = bound - point.x
    near = abs(way) * scales <= NEAR * point.reach
    short = bound - SHORT * way
    return jnp.where((bound == x) | (near & ~steep) | (short == point.x), bound, short)


def within(point: Point, weights: Array, radius: Array, box: Box, steep: Array) -> Step:
    """The radius bounds `‖weights · y‖`, as in Moré (1978).

    An entry that crosses a bound, or whose rounding spoils the step, is fixed where it lands. The
    others are then solved again. The `steep` entries stay off their bounds.
    """
    matrix, misfit = point.root / weights[None], point.misfit
    lengths = jnp.where(point.free, point.lengths, 1)
    # The change in each entry for a unit of the scaled step.
    units = point.size / lengths / weights

    def measured(x: Array, limited: Array) -> Step:
        z = jnp.where(x == point.x, 0, (x - point.x) / units)
        image = matrix @ z
        return Step(x, -(misfit + image / 2) @ image, jnp.linalg.norm(z), limited)

    def improve(old: _Round) -> _Round:
        held = jnp.where(old.free | ~point.free, 0, (old.fixed - point.x) / units)
        root, along = restricted(matrix, misfit + matrix @ held, old.free, old.damping)
        z = -solve_triangular(root, along)
        length = jnp.linalg.norm(z)
        long = length > 1.1 * radius
        bend = jnp.sum(solve_triangular(root, z / length, trans=1) ** 2)
        damping = old.damping + jnp.where(long, (length / radius - 1) / bend, 0)

        z *= jnp.where(long, radius / length, 1)
        wanted = jnp.where(old.free, point.x + units * z, old.fixed)
        x = _inside(point, wanted, linalg.ratio(1, units), box, steep)
        crosses = x != wanted
        lost = jnp.where(old.free & ~crosses, abs((x - point.x) / units - z) / weights, 0)
        spoils = (lost == lost.max()) & (4 * lost > jnp.linalg.norm(matrix @ z))
        fixes = (crosses | spoils) & ~long
        step = measured(x, (damping > 0) | crosses.any() | old.best.limited)
        better = step.promise > old.best.promise
        best = Step(*(jnp.where(better, *pair) for pair in zip(step, old.best, strict=True)))
        number = jnp.where(long | fixes.any(), old.number + 1, _ROUNDS)
        return _Round(number, damping, old.free & ~fixes, x, best._replace(limited=step.limited))

    zero = jnp.zeros_like(radius)
    stay = Step(point.x, zero, zero, zero > 0)
    # No smaller damping would keep any one entry within the radius.
    least = jnp.max(abs(misfit @ matrix) / radius - jnp.sum(matrix**2, 0)).clip(min=0)
    first = _Round(zero.astype(jnp.int32), least, point.free, point.x, stay)
    return lax.while_loop(lambda x: x.number < _ROUNDS, improve, first).best
