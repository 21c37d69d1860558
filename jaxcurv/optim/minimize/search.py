"""Steps from point to point until none helps, and says whether that is a minimum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import trees
from jaxcurv._tracing.graph import walk
from jaxcurv.optim.minimize import result
from jaxcurv.optim.minimize.point import Box, Point
from jaxcurv.optim.minimize.region import AIM, RUNNING, State, judged
from jaxcurv.optim.minimize.step import within
from jaxcurv.optim.objective import Objective

# How many times a step that misses the aim is corrected, and by at most what share of its length.
CORRECTIONS, CORRECTION = 2, 0.1


class Solution(NamedTuple):
    """Where a search ended, with the reason's code and the entries whose slope was not finite."""

    point: Point
    steps: Array
    reason: Array
    broken: Array


def search(
    around: Callable[[Array], Objective], start: Array, box: Box, max_steps: Any
) -> Solution:
    """The descent from `start`.

    Each round evaluates the loss and its Jacobian together, so the model is compiled once.
    """

    def advance(old: State) -> State:
        objective = around(old.step.x)
        _check(objective)
        new, point = Point.of(objective, old.step.x, box), old.point
        if objective.is_least_squares:
            fall = (point.size - new.size) / point.size * (1 + new.size / point.size) / 2
        else:
            loss = around(point.x).at(new.x)[0] if objective.held else new.loss
            fall = (point.loss - loss.astype(start.dtype)) / point.size / point.size
        state = judged(old, new, fall, objective.eps, objective.height, box)
        late = (state.reason == RUNNING) & (state.steps > max_steps)
        state = state._replace(reason=jnp.where(late, result.OUT_OF_STEPS, state.reason))
        # A long step leaves the floor of a curved valley. A short one from its end goes back there,
        # and the two are judged as one.
        misses = (fall < AIM * old.step.promise) & (old.step.promise > objective.eps**0.5)
        corrects = misses & old.step.limited & new.is_finite & (old.corrected < CORRECTIONS)
        back = CORRECTION * old.step.length * point.size / new.size
        base = trees.keep_unless(corrects, old._replace(point=new, radius=back), state)
        step = within(base.point, base.weights(objective.eps), base.radius, box, state.steep)
        again = old._replace(step=old.step._replace(x=step.x), corrected=old.corrected + 1)
        return trees.keep_unless(
            corrects, again, state._replace(step=step, corrected=0 * old.corrected)
        )

    end = lax.while_loop(lambda x: x.reason == RUNNING, advance, State.of(start))
    return Solution(end.point, end.steps - 1, end.reason, end.broken)


def _check(objective: Objective) -> None:
    if any(mark.loss.scored for mark in objective.marks):
        raise ValueError("A score_function has no minimum on one batch. Use natural_gradient.")
    sums = (op for op in walk(objective.model.program.ops) if op.name.startswith("psum"))
    for axis in (x for op in sums for x in op.params["axes"] if not isinstance(x, int)):
        raise ValueError(
            f"The loss sums over the mapped axis {axis!r}, along which each replica has a fit of "
            "its own. For one fit of sharded data, call it under plain jax.jit."
        )
