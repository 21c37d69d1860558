"""Steps from point to point until none helps, and says whether that is a minimum."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._tracing.graph import walk
from jaxcurv.optim.minimize import result
from jaxcurv.optim.minimize.point import Box, Point
from jaxcurv.optim.minimize.step import Step, within
from jaxcurv.optim.objective import Objective

# A step is taken if it gains this share of its promise, and is poor below the next. The radius aims
# at the last, where the model's error grows as the square of a step's length.
ACCEPTED, POOR, AIM = 1e-4, 0.25, 0.5
# The most by which the radius grows in a step, and by how much it shrinks after a poor one.
GROWTH, SHRINKAGE = 2.0, 0.35
# How many times a step that misses the aim is corrected, and by at most what share of its length.
CORRECTIONS, CORRECTION = 2, 0.1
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
_RUNNING = -1


class Solution(NamedTuple):
    """Where a search ended, with the reason's code and the entries whose slope was not finite."""

    point: Point
    steps: Array
    reason: Array
    broken: Array


class _State(NamedTuple):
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
    corrected: Any = 0


def search(
    around: Callable[[Array], Objective], start: Array, box: Box, max_steps: Any
) -> Solution:
    """The descent from `start`.

    Each round evaluates the loss and its Jacobian together, so the model is compiled once.
    """

    def advance(old: _State) -> _State:
        objective = around(old.step.x)
        _check(objective)
        new, point = Point.of(objective, old.step.x, box), old.point
        if objective.is_least_squares:
            fall = (point.size - new.size) / point.size * (1 + new.size / point.size) / 2
        else:
            loss = around(point.x).at(new.x)[0] if objective.held else new.loss
            fall = (point.loss - loss.astype(start.dtype)) / point.size / point.size
        state = _judged(old, new, fall, objective.eps, objective.height, box)
        late = (state.reason == _RUNNING) & (state.steps > max_steps)
        state = state._replace(reason=jnp.where(late, result.OUT_OF_STEPS, state.reason))
        # A long step leaves the floor of a curved valley. A short one from its end goes back there,
        # and the two are judged as one.
        corrects = (
            old.step.limited & (old.corrected < CORRECTIONS) & (fall < AIM * old.step.promise)
        )
        corrects &= _is_finite(new) & (old.step.promise > objective.eps**0.5)
        back = CORRECTION * old.step.length * point.size / new.size
        base = either(corrects, old._replace(point=new, radius=back), state)
        step = within(base.point, _weights(base, objective.eps), base.radius, box, state.steep)
        again = old._replace(step=old.step._replace(x=step.x))
        return either(corrects, again, state._replace(step=step))._replace(
            corrected=corrects * (old.corrected + 1)
        )

    zeros = jnp.zeros_like(start)
    zero, point = zeros[0], Point.blank(start)
    count = zero.astype(jnp.int32)
    typical = jnp.where(start == 0, jnp.inf, abs(start))
    step = Step(start, zero, zero, zero > 0)
    first = _State(
        point,
        step,
        zeros,
        typical,
        zero,
        zero,
        count,
        zeros > 0,
        zeros > 0,
        count,
        count + _RUNNING,
        count,
    )
    end = lax.while_loop(lambda x: x.reason == _RUNNING, advance, first)
    return Solution(end.point, end.steps - 1, end.reason, end.broken)


def either(condition: Array, x: Any, y: Any) -> Any:
    """The pytree `x` if the condition holds, and else `y`."""
    return jax.tree.map(functools.partial(jnp.where, condition), x, y)


def _check(objective: Objective) -> None:
    if any(mark.loss.scored for mark in objective.marks):
        raise ValueError("A score_function has no minimum on one batch. Use natural_gradient.")
    sums = (op for op in walk(objective.model.program.ops) if op.name.startswith("psum"))
    for axis in (x for op in sums for x in op.params["axes"] if not isinstance(x, int)):
        raise ValueError(
            f"The loss sums over the mapped axis {axis!r}, along which each replica has a fit of "
            "its own. For one fit of sharded data, call it under plain jax.jit."
        )


def _weights(state: _State, eps: float) -> Array:
    point = state.point
    reach = jnp.maximum(state.radius, jnp.sqrt(2 * point.gain).clip(max=1))
    scales = jnp.maximum(state.scales, point.size * reach / (REACH * state.typical))
    return jnp.where(point.free, scales / point.lengths, 1).clip(1, eps**-1.5)


def _is_finite(point: Point) -> Array:
    return jnp.isfinite(point.size) & jnp.isfinite(point.lengths).all() & jnp.isfinite(point.gain)


def _is_masked(point: Point, box: Box) -> Array | bool:
    """Whether an entry on its bound may be what keeps another from having any effect."""
    if box is None:
        return False
    moves, bound = box[0] < box[1], (point.x == box[0]) | (point.x == box[1])
    alive = point.lengths > 0
    return (moves & bound & alive).any() & (moves & ~alive).any() & (point.size > 0)


def _judged(old: _State, new: Point, fall: Array, eps: float, height: int, box: Box) -> _State:
    """The state after a step to `new`, which lowered the loss by `fall`."""
    point, step, first, rounding = old.point, old.step, old.steps == 0, 4 * eps
    shrink = new.size / point.size
    lands = (
        False
        if box is None
        else jnp.any((new.x != point.x) & ((new.x == box[0]) | (new.x == box[1])))
    )
    collapses = jnp.any(
        point.free & (new.lengths < COLLAPSE * shrink * point.lengths)
    ) & ~jnp.array(lands)
    sound = _is_finite(new) & jnp.isfinite(fall) & ~collapses
    hidden, ratio = step.promise <= rounding, fall / step.promise
    gains = ~hidden & (ratio > ACCEPTED)
    # Where the loss's rounding hides a step's effect, the gradient still shows it.
    left = new.gain * shrink**2 / point.gain
    nears = ((fall >= -(eps**0.5)) & (left < 0.5)) | ((fall >= -rounding) & (left < 0.99))
    timid = hidden & step.limited & (old.failures == 0) & (fall >= -rounding) & (step.length > 0)
    taken = first | (sound & (gains | nears | timid))

    length = jnp.where(step.length > 0, step.length, old.radius)
    shorter = SHRINKAGE * jnp.minimum(old.radius, 2 * length)
    ratio = jnp.where(gains, ratio, 1)
    longer = length * jnp.sqrt((1 - AIM) / (1 - ratio).clip(min=0)).clip(max=GROWTH)
    longer = jnp.maximum(longer, (ratio > AIM) * old.radius)
    radius = jnp.where(taken & (ratio >= POOR), longer, shorter) / jnp.where(taken, shrink, 1)
    radius = jnp.where(first, jnp.sqrt(2 * new.gain).clip(max=1), radius)

    point = either(taken, new, point)
    # How far the rounding of the parameters moves the residuals, in units of `eps`.
    extent = jnp.linalg.norm(jnp.where(point.free, point.lengths * point.x / point.size, 0))
    tiny = sound & (step.length <= TINY * extent)
    noise = jnp.maximum(old.noise, jnp.where(tiny, abs(fall - step.promise), 0))
    noise, failures = jnp.where(taken, 0, noise), jnp.where(taken, 0, old.failures + 1)
    # With no step at all, the wrong entries were fixed at bounds, and a smaller radius mends that.
    moves = step.length > 0
    spent = hidden & (moves | ~step.limited | (old.radius * jnp.sqrt(2 * point.gain) <= rounding))
    stuck = ~taken & (spent | (moves & (fall == 0)) | (failures >= _TRIALS))
    blur = eps * extent
    near = point.gain <= 2 * rounding + 8 * noise + 4 * blur / height**0.5 + (2 * blur) ** 2
    outside = False if box is None else ~jnp.all((box[0] <= new.x) & (new.x <= box[1]))
    broken = jnp.isfinite(new.size) & ~jnp.isfinite(new.lengths)
    broken |= old.broken & ~(taken & ~tiny)
    ends = (point.gain <= 1e-3 * eps) | (stuck & near)
    cases = {
        result.OUTSIDE: first & outside,
        result.BAD_LOSS: first & (~jnp.isfinite(new.size) | jnp.isnan(new.loss)),
        result.BAD_GRADIENT: (first & ~_is_finite(new)) | (stuck & ~near & broken.any()),
        result.MASKED: ends & _is_masked(point, box),
        result.CONVERGED: ends,
        result.STALLED: stuck,
    }
    reason = jnp.int32(_RUNNING)
    for code, holds in reversed(cases.items()):
        reason = jnp.where(holds, code, reason)
    scales = jnp.where(taken, jnp.maximum(MEMORY * old.scales, new.lengths), old.scales)
    typical = jnp.maximum(old.typical, abs(point.x))
    return _State(
        point,
        step,
        scales,
        typical,
        radius,
        noise,
        failures,
        broken,
        old.steep | broken,
        old.steps + taken,
        reason,
    )
