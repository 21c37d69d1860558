"""Searches along the *offsets*: the last layers' biases, where the loss is exponential in them.

A log rate or a log variance starts near 0, whatever the targets' units. Its curvature changes by
`e` for each unit, so the quadratic model says nothing about a minimum that is many units away.
On the way there, the weights would take steps that only the bias should.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import replicas, vectors
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import FIRST_GAIN
from jaxcurv.optim.kfac.stacks import Named

# The distances to try. Short ones need no precision.
_DISTANCES = 2 ** np.concatenate([np.arange(-32, -2, 3), np.arange(-2, 6.1, 1 / 3)])


class Section:
    """The batch's loss as a function of a few parameters, whose values at the `start` it ravels."""

    def __init__(self, model: Model, start: Named, axis_name: replicas.AxisName) -> None:
        self.total, self.start, self.axis_name = model.of_only(start), start, axis_name
        self.origin = vectors.ravel(list(start.values()))

    def unravel(self, x: Array) -> Named:
        return dict(zip(self.start, vectors.unravel(x, list(self.start.values())), strict=True))

    def measure(self, move: Array) -> tuple[Array, Array]:
        """The loss and its gradient after this `move`, averaged over the replicas."""
        own = replicas.vary(self.origin + move, self.axis_name)
        found = jax.value_and_grad(lambda x: self.total(self.unravel(x)))(own)
        return replicas.pmean(found, self.axis_name)


class _Search(NamedTuple):
    tried: Array
    searching: Array
    found: Array


def shifts(section: Section, wanted: Array, count: Array, terms: int) -> Named:
    """From the offsets' start toward the batch's least loss, if that is `wanted` and far.

    It is far unless the slope halfway there is 10% to 90% of the first. A quadratic's is half.
    """
    loss, slope = section.measure(0 * section.origin)
    move = _minima(lambda x: section.measure(x)[1], slope, wanted)
    lower, halfway = section.measure(move / 2)
    left = (halfway @ move) / (slope @ move)
    far = (lower < loss) & (abs(left - 1 / 2) > 1 / 2 - 1 / DECADE)
    far &= jnp.mean(move != 0) >= 1 / 2
    share = first_share(count, terms / max(x.size for x in section.start.values()))
    return section.unravel(jnp.where(far, share * move, 0))


def first_share(count: Array, n: float) -> Array:
    """How much to take of the way to a minimum of `n` terms, after this `count` of steps.

    That minimum is noisy, so it is `n / (n + 1)`. One batch may be odd, so it starts small.
    """
    return jnp.minimum(FIRST_GAIN * (count * n + 1), n / (n + 1))


def _minima(gradient: Callable[[Array], Array], slope: Array, wanted: Array) -> Array:
    """For each entry, the longest move downhill before its `gradient` turns; 0 if it never does.

    An entry goes back to its start once it has turned. If a mean stayed to fit a batch of one, a
    variance would follow it to zero.
    """
    distances, downhill = jnp.asarray(np.append(0, _DISTANCES), slope.dtype), -jnp.sign(slope)

    def step(x: _Search) -> _Search:
        along = downhill * gradient(jnp.where(x.searching, downhill * distances[x.tried + 1], 0))
        found = jnp.where(x.searching & (along > 0), downhill * distances[x.tried], x.found)
        return _Search(x.tried + 1, x.searching & (along < 0), found)

    first = _Search(jnp.int32(0), wanted & (abs(slope) > 0), jnp.zeros_like(slope))
    last = lax.while_loop(lambda x: x.searching.any() & (x.tried < len(_DISTANCES)), step, first)
    return last.found
