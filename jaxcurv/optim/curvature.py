"""Keeps the curvature fresh: when the running factors, the damping and the inverses are renewed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import checks, linalg
from jaxcurv._core.trees import keep_unless
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.damping import Damping
from jaxcurv.optim.inputs import Source, check_state
from jaxcurv.optim.preconditioner import FactorInverses, Inverses
from jaxcurv.optim.running import Average, RunningFactors, finite
from jaxcurv.optim.stacks import Named, Stacks

MAX_PERIOD = 50


class Curvature(NamedTuple):
    """What the optimizer remembers of the curvature.

    Attributes:
        statistics: The running average of `Factors.blocks`.
        weight: The sum of the decayed weights of the batches in that average.
        inverses: For each stack of like blocks, the damped inverses of `"a"` and `"g"`.
        damping: That of `inverses`; its mean over all entries, where each block has its own.
        statistics_due: The count of steps at which to estimate factors next.
        inverses_due: The same for inverting them.
    """

    statistics: Statistics
    weight: Array
    inverses: Inverses
    damping: Array
    statistics_due: Array
    inverses_due: Array


@dataclasses.dataclass(frozen=True)
class Refresher:
    """Runs three parts, each on its period; `scale_by_kfac` explains the periods."""

    running: RunningFactors
    damping: Damping
    preconditioner: FactorInverses
    statistics_period: Any
    inverse_period: Any

    def __post_init__(self) -> None:
        checks.check("statistics_period", self.statistics_period, checks.PERIOD)
        checks.check("inverse_period", self.inverse_period, checks.PERIOD)

    def init(self, stacks: Stacks, outline: Statistics) -> Curvature:
        """The state before any batch, for statistics of these shapes."""
        dtype = linalg.statistics_dtype(*(x.dtype for x in jax.tree.leaves(outline)))
        inverses = self.preconditioner.init(jax.eval_shape(stacks.factors, outline))
        # Each leaf has a buffer of its own, so that a step can donate them all.
        damping, *due = (jnp.zeros((), x) for x in (dtype, jnp.int32, jnp.int32))
        return Curvature(*self.running.init(outline, dtype), inverses, damping, *due)

    def update(
        self, state: Curvature, source: Source, count: Array, key: Array, grads: Named
    ) -> tuple[Curvature, Array]:
        """Does what is due after `count` steps, and tells whether the batch's factors were finite.

        Ready factors cost nothing and are always due. Work that a bad or an empty batch prevents
        stays due. `key` is the data of a random key.
        """
        check_state(state.statistics, source.outline)

        def average(state: Curvature) -> tuple[Curvature, Array]:
            own_key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), count)
            old, batch = Average(state.statistics, state.weight), source.estimate(own_key)
            new, sound, taken = self.running.update(old, batch, finite(grads.values()))
            due = jnp.where(taken, _next(count, self.statistics_period, 1), state.statistics_due)
            return state._replace(**new._asdict(), statistics_due=due), sound

        def leave(state: Curvature) -> tuple[Curvature, Array]:
            # This is true, and varies over replicas just as the flag of `average` does.
            return state, state.weight >= 0

        def renew(state: Curvature) -> Curvature:
            factors, vectors = source.stacks.factors(state.statistics), source.stacks.vectors
            dampings, damping = self.damping.choose(factors, count)
            new = state._replace(
                inverses=self.preconditioner.refresh(state.inverses, factors, dampings, vectors),
                damping=damping,
                inverses_due=_next(count, self.inverse_period, 2),
            )
            return keep_unless(finite(grads.values()), new, state)

        due = count >= state.statistics_due
        new, sound = average(state) if source.ready else lax.cond(due, average, leave, state)
        due = (count >= new.inverses_due) & sound & (new.weight > 0)
        if not source.ready and self.inverse_period is None:
            # Left to itself, the optimizer inverts only right after it has new statistics.
            due &= new.statistics_due != state.statistics_due
        return lax.cond(due, renew, lambda state: state, new), sound


def _next(count: Array, period: Any, multiple: int) -> Array:
    """When work is due again. Steps shrink as `1/√count`, so periods grow as `√count`."""
    if period is None:
        period = jnp.clip(multiple * jnp.sqrt(count), 1, multiple * MAX_PERIOD)
    return count + jnp.asarray(period).astype(count.dtype)
