"""The trust region's state, and what each trial does to it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import trees
from jaxcurv.optim.minimize import result
from jaxcurv.optim.minimize.point import Box, Point
from jaxcurv.optim.minimize.step import Step

# A step is taken if it gains this share of its promise, and is poor below the next. The radius aims
# at the last, where the model's error grows as the square of a step's length.
ACCEPTED, POOR, AIM = 1e-4, 0.25, 0.5
# The most by which the radius grows in a step, and by how much it shrinks after a poor one.
GROWTH, SHRINKAGE = 2.0, 0.35
# What is left of a column's length in a parameter's scale, one step later.
MEMORY = 0.9
# A parameter that hardly affects the loss moves by at most this many times its own size in a step.
REACH = 1.0
# A step after which a parameter has less than this share of its effect has run onto a plateau.
COLLAPSE = 1e-3
# The loss's error in a step of this share of the parameters' size is its noise.
TINY = 1e-5
# The most steps that are tried from one point.
_TRIALS = 80
# The rounding of a loss, in `eps`.
_ROUNDING = 4
RUNNING = -1


class State(NamedTuple):
    """The `radius` and the `noise` are in the units of the `point`.

    Attributes:
        scales: The columns' recent lengths, in which the radius is measured.
        typical: Each entry's largest magnitude so far; infinite if it started at 0.
        failures: The steps that were tried from this point, and not taken.
        corrected: How many times the step that is being tried has been.
        broken: The entries whose slope was not finite in a recent trial, though the loss was.
        steep: Those of which that was ever so.
    """

    point: Point
    step: Step
    scales: Array
    typical: Array
    radius: Array
    noise: Array
    failures: Array
    broken: Array
    steep: Array
    steps: Array
    reason: Array
    corrected: Array

    @classmethod
    def of(cls, start: Array) -> "State":
        """Before the `start` is tried."""
        zeros = jnp.zeros_like(start)
        zero, count = zeros[0], zeros[0].astype(jnp.int32)
        return cls(
            point=Point.blank(start),
            step=Step(start, zero, zero, zero > 0),
            scales=zeros,
            typical=jnp.where(start == 0, jnp.inf, abs(start)),
            radius=zero,
            noise=zero,
            failures=count,
            broken=zeros > 0,
            steep=zeros > 0,
            steps=count,
            reason=count + RUNNING,
            corrected=count,
        )

    def weights(self, eps: float) -> Array:
        """Each entry's scale over its column's length."""
        point = self.point
        reach = jnp.maximum(self.radius, point.reach)
        scales = jnp.maximum(self.scales, point.size * reach / (REACH * self.typical))
        return jnp.where(point.free, scales / point.lengths, 1).clip(1, eps**-1.5)


def _on_bound(x: Array, box: Box) -> Array:
    return jnp.zeros_like(x, bool) if box is None else (x == box[0]) | (x == box[1])


def _collapses(point: Point, new: Point, box: Box) -> Array:
    """Whether a parameter has lost its effect, other than by a step onto a bound."""
    lands = jnp.any((new.x != point.x) & _on_bound(new.x, box))
    faded = new.lengths < COLLAPSE * (new.size / point.size) * point.lengths
    return jnp.any(point.free & faded) & ~lands


def _is_masked(point: Point, box: Box) -> Array:
    """Whether an entry on its bound may be what keeps another from having any effect."""
    alive, moves = point.lengths > 0, box is None or box[0] < box[1]
    return (alive & _on_bound(point.x, box)).any() & (moves & ~alive).any() & (point.size > 0)


def _helps_unseen(old: State, new: Point, fall: Array, eps: float) -> Array:
    """Where the loss's rounding hides a step's effect, the gradient may still show it."""
    step, harmless = old.step, fall >= -_ROUNDING * eps
    left = new.gain * (new.size / old.point.size) ** 2 / old.point.gain
    nears = ((fall >= -(eps**0.5)) & (left < 0.5)) | (harmless & (left < 0.99))
    # A radius that is too small to tell must get the chance to grow.
    timid = (step.promise <= _ROUNDING * eps) & step.limited & (step.length > 0)
    return nears | (timid & harmless & (old.failures == 0))


def _radius(old: State, ratio: Array, taken: Array) -> Array:
    """The next, in the old point's units, after a step that kept this `ratio` of its promise."""
    length = jnp.where(old.step.length > 0, old.step.length, old.radius)
    longer = length * jnp.sqrt((1 - AIM) / (1 - ratio).clip(min=0)).clip(max=GROWTH)
    longer = jnp.maximum(longer, (ratio > AIM) * old.radius)
    shorter = SHRINKAGE * jnp.minimum(old.radius, 2 * length)
    return jnp.where(taken & (ratio >= POOR), longer, shorter)


def _is_spent(old: State, fall: Array, eps: float) -> Array:
    """Whether, after this step has failed, no shorter one could show a gain."""
    step, rounding = old.step, _ROUNDING * eps
    # With no step at all, the wrong entries were fixed at bounds, and a smaller radius mends that.
    moves = step.length > 0
    last = moves | ~step.limited | (old.radius * jnp.sqrt(2 * old.point.gain) <= rounding)
    return ((step.promise <= rounding) & last) | (moves & (fall == 0)) | (old.failures >= _TRIALS)


def judged(old: State, new: Point, fall: Array, eps: float, height: int, box: Box) -> State:
    """The state after a step to `new`, which lowered the loss of `height` rows by `fall`."""
    step, first = old.step, old.steps == 0
    sound = new.is_finite & jnp.isfinite(fall) & ~_collapses(old.point, new, box)
    gains = (step.promise > _ROUNDING * eps) & (fall / step.promise > ACCEPTED)
    taken = first | (sound & (gains | _helps_unseen(old, new, fall, eps)))
    point = trees.keep_unless(taken, new, old.point)
    radius = _radius(old, jnp.where(gains, fall / step.promise, 1), taken)

    # How far the rounding of the parameters moves the residuals, in units of `eps`.
    extent = jnp.linalg.norm(jnp.where(point.free, point.lengths * point.x / point.size, 0))
    tiny, blur = sound & (step.length <= TINY * extent), eps * extent
    noise = jnp.maximum(old.noise, jnp.where(tiny, abs(fall - step.promise), 0))
    near = point.gain <= 2 * _ROUNDING * eps + 8 * noise + 4 * blur / height**0.5 + (2 * blur) ** 2
    stuck = ~taken & _is_spent(old, fall, eps)
    ends = (point.gain <= 1e-3 * eps) | (stuck & near)
    broken = jnp.isfinite(new.size) & ~jnp.isfinite(new.lengths)
    broken |= old.broken & ~(taken & ~tiny)
    cases = {
        result.OUTSIDE: first
        & (box is not None and ~jnp.all((box[0] <= new.x) & (new.x <= box[1]))),
        result.BAD_LOSS: first & (~jnp.isfinite(new.size) | jnp.isnan(new.loss)),
        result.BAD_GRADIENT: (first & ~new.is_finite) | (stuck & ~near & broken.any()),
        result.MASKED: ends & _is_masked(point, box),
        result.CONVERGED: ends,
        result.STALLED: stuck,
    }
    reason = jnp.int32(RUNNING)
    for code, holds in reversed(cases.items()):
        reason = jnp.where(holds, code, reason)
    return old._replace(
        point=point,
        scales=jnp.where(taken, jnp.maximum(MEMORY * old.scales, new.lengths), old.scales),
        typical=jnp.maximum(old.typical, abs(point.x)),
        radius=jnp.where(first, new.reach, radius * (old.point.size / point.size)),
        noise=jnp.where(taken, 0, noise),
        failures=jnp.where(taken, 0, old.failures + 1),
        broken=broken,
        steep=old.steep | broken,
        steps=old.steps + taken,
        reason=reason,
    )
