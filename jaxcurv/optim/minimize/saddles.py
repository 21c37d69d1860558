"""Leaves a saddle, such as that of two peaks with one start, where no gradient tells them apart.

The Jacobian has lost rank there. So the search starts again from a nudge along what it has lost.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, trees
from jaxcurv.optim.minimize import result
from jaxcurv.optim.minimize.point import Box, Point
from jaxcurv.optim.minimize.search import Solution, search
from jaxcurv.optim.objective import Objective

# A nudge, in the units of a `Point`; for an entry with no effect, as a share of its size or of 1.
NUDGE = 0.1
_SEARCHES = 8


class _Searches(NamedTuple):
    number: Array
    next_start: Array
    best: Solution
    goes_on: Array


def _nudged(point: Point, box: Box) -> Array:
    x, idle = point.x, point.lengths == 0
    along = linalg.ratio(point.flat * point.free, jnp.linalg.norm(point.flat))
    step = jnp.where(idle, jnp.where(x == 0, 1, x), linalg.ratio(point.size * along, point.lengths))
    if box is None:
        return x + NUDGE * step
    forward, back = (
        (x + sign * NUDGE * step).clip((x + box[0]) / 2, (x + box[1]) / 2) for sign in (1, -1)
    )
    return jnp.where(forward == x, back, forward)


def search_past_saddles(
    around: Callable[[Array], Objective], start: Array, box: Box, max_steps: int
) -> Solution:
    """`search`, again for as long as a nudge leads to a lower loss."""
    share = jnp.finfo(start.dtype).eps ** 0.5

    def again(done: _Searches) -> _Searches:
        count, old = done.number, done.best
        new = search(around, done.next_start, box, max_steps - old.steps)
        (before, after), steps = (old.point, new.point), old.steps + new.steps
        # The size still tells where the loss is out of range.
        lower = (after.loss <= before.loss) & (after.size < (1 - share) * before.size)
        lower |= after.loss < before.loss - share * abs(before.loss)
        better = (count == 0) | (lower & (new.reason < result.BAD_LOSS))
        x = _nudged(after, box)
        goes_on = better & (new.reason < result.BAD_LOSS) & (after.size > 0) & (x != after.x).any()
        goes_on &= (steps < max_steps) & (count + 1 < _SEARCHES)
        best = trees.keep_unless(better, new._replace(steps=steps), old)
        return _Searches(count + 1, x, best, goes_on)

    # JAX 0.10 cannot map a loop over a mesh if it starts from an array of NumPy's, which has none.
    start += jnp.zeros(start.shape, start.dtype)
    zero = jnp.zeros_like(start[0], jnp.int32)
    blank = Solution(Point.blank(start), zero, zero, jnp.zeros_like(start, bool))
    return lax.while_loop(lambda x: x.goes_on, again, _Searches(zero, start, blank, zero == 0)).best
