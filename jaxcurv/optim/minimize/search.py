"""Steps from point to point until none helps, and says whether that is a minimum."""

import functools
from collections.abc import Callable
from typing import NamedTuple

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
# The most by which the radius grows in a step.
GROWTH = 4.0
# What is left of a column's length in a parameter's scale, one step later.
MEMORY = 0.9
# A parameter that hardly affects the loss moves by at most this many times its own size in a step.
REACH = 2.0
# A step after which a parameter has less than this share of its effect has run onto a plateau.
COLLAPSE = 1e-3
# The loss's error in a step of this share of the parameters' size is its noise.
TINY = 1e-5
# The most steps that are tried from one point. Each failure at least halves the radius.
_TRIALS = 80
_RUNNING = -1


class _State(NamedTuple):
    """The `radius` and the `noise` are in the units of the `point`.

    Attributes:
        scales: The columns' recent lengths, in which the radius is measured.
        typical: Each entry's largest magnitude so far; infinite if it started at 0.
        failures: The steps that were tried from this point, and not taken.
        broken: The entries whose slope was not finite in a recent trial, though the loss was.
    """

    point: Point
    step: Step
    scales: Array
    typical: Array
    radius: Array
    noise: Array
    failures: Array
    broken: Array
    steps: Array
    reason: Array


def search(
    around: Callable[[Array], Objective], start: Array, box: Box, max_steps: int
) -> tuple[Point, Array, Array, Array]:
    """The last point, the number of steps, the reason's code, and the entries that are `broken`.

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
        weights = _weights(state, objective.eps)
        return state._replace(step=within(state.point, weights, state.radius, box))

    zeros = jnp.zeros_like(start)
    zero, square = zeros[0], jnp.diag(zeros)
    count = zero.astype(jnp.int32)
    point = Point(start, zero, zero, zeros, zeros > 0, square, zeros, square)
    typical = jnp.where(start == 0, jnp.inf, abs(start))
    step = Step(start, zero, zero, zero, zero > 0)
    first = _State(
        point, step, zeros, typical, zero, zero, count, zeros > 0, count, count + _RUNNING
    )
    end = lax.while_loop(lambda x: x.reason == _RUNNING, advance, first)
    return end.point, end.steps - 1, end.reason, end.broken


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
    nears = (fall >= -(eps**0.5)) & (new.gain * shrink**2 < point.gain / 2)
    timid = hidden & step.limited & (old.failures == 0) & (fall >= -rounding) & (step.length > 0)
    taken = first | (sound & (gains | nears | timid))

    # The parabola through the two losses and the slope has its minimum at this share.
    share = jnp.nan_to_num(step.slope / (2 * (step.slope - fall)), nan=0.1).clip(0.1, 0.5)
    length = jnp.where(step.length > 0, step.length, old.radius)
    shorter = jnp.where(sound, share, 0.25) * jnp.minimum(old.radius, 4 * length)
    ratio = jnp.where(gains, ratio, 1)
    longer = length * jnp.sqrt((1 - AIM) / (1 - ratio).clip(min=0)).clip(max=GROWTH)
    longer = jnp.maximum(longer, (ratio > AIM) * old.radius)
    radius = jnp.where(taken & (ratio >= POOR), longer, shorter) / jnp.where(taken, shrink, 1)
    radius = jnp.where(first, jnp.sqrt(2 * new.gain).clip(max=1), radius)

    point = jax.tree.map(functools.partial(jnp.where, taken), new, point)
    # How far the rounding of the parameters moves the residuals, in units of `eps`.
    extent = jnp.linalg.norm(jnp.where(point.free, point.lengths * point.x / point.size, 0))
    tiny = sound & (step.length <= TINY * extent)
    noise = jnp.maximum(old.noise, jnp.where(tiny, abs(fall - step.promise), 0))
    noise, failures = jnp.where(taken, 0, noise), jnp.where(taken, 0, old.failures + 1)
    spent = hidden & (
        ~step.limited | (old.radius * jnp.sqrt(2 * point.gain) <= rounding) | (step.length > 0)
    )
    stuck = ~taken & (spent | (fall == 0) | (failures >= _TRIALS))
    blur = eps * extent
    near = point.gain <= 2 * rounding + 8 * noise + 4 * blur / height**0.5 + (2 * blur) ** 2
    outside = False if box is None else ~jnp.all((box[0] <= new.x) & (new.x <= box[1]))
    broken = jnp.isfinite(new.size) & ~jnp.isfinite(new.lengths)
    broken |= old.broken & ~(taken & ~tiny)
    cases = {
        result.OUTSIDE: first & outside,
        result.BAD_LOSS: first & (~jnp.isfinite(new.size) | jnp.isnan(new.loss)),
        result.BAD_GRADIENT: (first & ~_is_finite(new)) | (stuck & ~near & broken.any()),
        result.CONVERGED: (point.gain <= 1e-3 * eps) | (stuck & near),
        result.STALLED: stuck,
    }
    reason = jnp.int32(_RUNNING)
    for code, holds in reversed(cases.items()):
        reason = jnp.where(holds, code, reason)
    scales = jnp.where(taken, jnp.maximum(MEMORY * old.scales, new.lengths), old.scales)
    typical = jnp.maximum(old.typical, abs(point.x))
    return _State(
        point, step, scales, typical, radius, noise, failures, broken, old.steps + taken, reason
    )
