"""The running factors: a debiased average of the batches' statistics."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks, kernels, linalg, replicas
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import closed_over
from jaxcurv._core.trees import keep_unless
from jaxcurv._matrices import sums
from jaxcurv._matrices.sums import Statistics


class Average(NamedTuple):
    """The average of `Factors.blocks`, and the sum of the decayed weights of its batches."""

    statistics: Statistics
    weight: Array


@dataclasses.dataclass(frozen=True)
class RunningFactors:
    """Averages batches, keeping `decay` of the old weight at each whole one."""

    decay: Any
    axis_name: AxisName = None

    def __post_init__(self) -> None:
        checks.check("decay", self.decay, checks.FRACTION, optional=False)

    def init(self, outline: Statistics, dtype: Any) -> Average:
        """The average of no batch, for statistics of these shapes."""
        zeros = jax.tree.map(lambda x: kernels.zeros(x.shape, x.dtype), outline)
        return Average(zeros, jnp.zeros((), dtype))

    def update(
        self, state: Average, batch: Statistics, slope: Array, part: Any = 1
    ) -> tuple[Average, Array, Array, Array]:
        """The new average, and three facts about `batch`.

        They are whether it and its gradient are finite, whether it counts as an estimate, and its
        curvature over the old average's.

        `slope` is the gradient's length, and `part` is how much of a whole batch this one is.
        One without curvature leaves the average as it is, unless there is no curvature to lose. It
        still counts as an estimate if it has a gradient, as Huber's loss has far from its targets.
        """
        # Inputs are kept as totals over the replicas, so that a run can resume on another number.
        times = replicas.replica_count(self.axis_name)
        batch = sums.map_part(lambda x: times * x, sums.of_inputs, batch)
        inputs, curvature = (_total(part(batch)) for part in (sums.of_inputs, sums.of_cotangents))
        # Reading the weight makes the flag vary over replicas just as the state does.
        sound = jnp.isfinite(inputs + curvature + slope) & (state.weight >= 0)
        # Dividing by the sum of the weights leaves no bias toward the zeros that it starts from.
        weight = closed_over(self.decay) ** part * state.weight + 1
        before = _total(sums.of_cotangents(state.statistics))
        taken = sound & ((curvature > 0) | ((slope > 0) & (before == 0)))
        share = jnp.where(taken, 1 / weight, 0)
        mean = jax.tree.map(lambda x, y: (1 - share) * x + share * y, state.statistics, batch)
        counts = (share > 0) | (sound & (slope > 0))
        rise = linalg.ratio(curvature, before, 1.0)
        return keep_unless(share > 0, Average(mean, weight), state), sound, counts, rise


def _total(statistics: Statistics) -> Array:
    return kernels.total(jax.tree.leaves(statistics))
