"""Running averages of the factors and their damped inverses, each refreshed on its own period."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv import linalg, replicas, trees
from jaxcurv.layout import Statistics
from jaxcurv.optim import settings
from jaxcurv.optim.inverses import invert, shifted
from jaxcurv.optim.stacks import Named, Stacks
from jaxcurv.replicas import AxisName

# The damping that the optimizer chooses for a block, as a share of its mean eigenvalue.
RELATIVE_DAMPING = 0.05
MAX_PERIOD = 50


class Curvature(NamedTuple):
    """What the preconditioner remembers.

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
    inverses: Statistics
    damping: Array
    statistics_due: Array
    inverses_due: Array


def _finite(arrays: Iterable[Array]) -> Array:
    """Whether no NaN or infinity is in these arrays, or in their sum."""
    return jnp.isfinite(sum(x.sum() for x in arrays))


def keep_unless(condition: Array, new: trees.PyTree, old: trees.PyTree) -> trees.PyTree:
    """`new`, in the dtypes of `old`, if `condition` holds, and otherwise `old`."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y).astype(y.dtype), new, old)


def blank(stacks: Stacks, outline: Statistics, dtype: Any) -> Curvature:
    """The state before any batch, for statistics of these shapes."""
    shapes = outline, jax.eval_shape(stacks.factors, outline)
    statistics, inverses = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    # Each leaf has a buffer of its own, so that a step can donate them all.
    weight, damping, *due = (jnp.zeros((), x) for x in (dtype, dtype, jnp.int32, jnp.int32))
    return Curvature(statistics, weight, inverses, damping, *due)


def multiply(factors: Statistics, v: Named) -> Named:
    """`A ⊗ G`, or its inverse, times the stacked `v`: two matrix products for each stack."""
    return {
        name: linalg.sandwich(factors[name]["a"], x, factors[name]["g"]) for name, x in v.items()
    }


def inner(x: Named, y: Named) -> Array:
    """The inner product of two vectors."""
    return jnp.asarray(sum(jnp.sum(x[name] * y[name]) for name in x))


@dataclasses.dataclass(frozen=True)
class Refresher:
    """When and how a `Curvature` is renewed; `scale_by_kfac` explains each field."""

    damping: Any
    decay: Any
    statistics_period: Any
    inverse_period: Any
    axis_name: AxisName

    def __post_init__(self) -> None:
        settings.check("damping", self.damping, settings.NON_NEGATIVE, schedule=True)
        settings.check("decay", self.decay, settings.FRACTION, optional=False)
        settings.check("statistics_period", self.statistics_period, settings.PERIOD)
        settings.check("inverse_period", self.inverse_period, settings.PERIOD)

    def refresh(
        self,
        stacks: Stacks,
        state: Curvature,
        count: Array,
        grads: Named,
        estimate: Callable[[], Statistics],
        ready: bool,
    ) -> tuple[Curvature, Array]:
        """Does what is due after `count` steps, and tells whether the batch's factors were finite.

        If they are `ready`, `estimate` costs nothing and is always due. Work that a bad or an empty
        batch prevents stays due.
        """

        def average(state: Curvature) -> tuple[Curvature, Array]:
            return self._average(stacks, state, count, grads, estimate())

        def leave(state: Curvature) -> tuple[Curvature, Array]:
            # This is true, and varies over replicas just as the flag of `average` does.
            return state, state.weight >= 0

        def renew(state: Curvature) -> Curvature:
            return keep_unless(_finite(grads.values()), self._invert(stacks, state, count), state)

        due = count >= state.statistics_due
        new, finite = average(state) if ready else lax.cond(due, average, leave, state)
        due = (count >= new.inverses_due) & finite & (new.weight > 0)
        if not ready and self.inverse_period is None:
            # Left to itself, the optimizer inverts only right after it has new statistics.
            due &= new.statistics_due != state.statistics_due
        return lax.cond(due, renew, lambda state: state, new), finite

    def _average(
        self, stacks: Stacks, state: Curvature, count: Array, grads: Named, batch: Statistics
    ) -> tuple[Curvature, Array]:
        # Inputs are kept as totals over the replicas, so that a run can resume on another number.
        times = replicas.replica_count(self.axis_name)
        batch = {
            name: {k: times * x if k.startswith(("a", "rows")) else x for k, x in block.items()}
            for name, block in batch.items()
        }
        # No entry of a Gram matrix exceeds its trace.
        traces = [
            (field, linalg.trace(x))
            for sums in stacks.sums(batch).values()
            for field, x in sums.items()
            if x.ndim > 1
        ]
        finite = _finite([*grads.values(), *(x for _, x in traces)]) & (state.weight >= 0)
        filled = sum(x.sum() for field, x in traces if field.startswith("g")) > 0
        # Dividing by the sum of the weights leaves no bias toward the zeros that it starts from.
        weight = self.decay * state.weight + 1
        new = state._replace(
            statistics=jax.tree.map(lambda x, y: x + (y - x) / weight, state.statistics, batch),
            weight=weight,
            statistics_due=_next(count, self.statistics_period, 1),
        )
        return keep_unless(finite & filled, new, state), finite

    def _invert(self, stacks: Stacks, state: Curvature, count: Array) -> Curvature:
        factors = stacks.factors(state.statistics)
        dampings, damping = self._dampings(factors, count)
        for name, pair in factors.items():
            shifts = linalg.split_damping(pair["a"], pair["g"], dampings[name])
            if stacks.stacks[name].kind == "vector":
                shifts = jnp.zeros_like(shifts[0]), jnp.zeros_like(shifts[1]) + dampings[name]
            factors[name] = {k: shifted(pair[k], x) for k, x in zip("ag", shifts, strict=True)}
        leaves, structure = jax.tree.flatten(factors)
        inverses = jax.tree.unflatten(structure, invert(leaves, self.axis_name))
        return state._replace(
            inverses={k: _where_sound(pair, state.inverses[k]) for k, pair in inverses.items()},
            damping=damping,
            inverses_due=_next(count, self.inverse_period, 2),
        )

    def _dampings(self, factors: Statistics, count: Array) -> tuple[Named, Array]:
        """The damping of each matrix, and its mean over all entries."""
        if self.damping is not None:
            damping = jnp.asarray(settings.at_step(self.damping, count)) * 1.0
            return dict.fromkeys(factors, damping), damping
        traces = {k: linalg.trace(x["a"]) * linalg.trace(x["g"]) for k, x in factors.items()}
        sizes = {k: float(x["a"].shape[1] * x["g"].shape[1]) for k, x in factors.items()}
        known = sum(sizes[k] * jnp.sum(x > 0) for k, x in traces.items())
        mean = jnp.asarray(sum(x.sum() for x in traces.values()) / known)
        # Where nothing is known of the curvature, the model's mean is the cautious guess.
        own = {
            k: jnp.where(x > 0, RELATIVE_DAMPING * x / sizes[k], mean) for k, x in traces.items()
        }
        return own, RELATIVE_DAMPING * mean


def _next(count: Array, period: Any, multiple: int) -> Array:
    """When work is due again. Steps shrink as `1/√count`, so periods grow as `√count`."""
    if period is None:
        period = jnp.clip(multiple * jnp.sqrt(count), 1, multiple * MAX_PERIOD)
    return count + jnp.asarray(period).astype(count.dtype)


def _where_sound(new: Named, old: Named) -> Named:
    """The two factors of a matrix share its damping, so they are kept or replaced together."""
    sound = jnp.isfinite(linalg.trace(new["a"])) & jnp.isfinite(linalg.trace(new["g"]))
    return {k: jnp.where(sound.reshape(-1, *[1] * (x.ndim - 1)), x, old[k]) for k, x in new.items()}
