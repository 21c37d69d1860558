"""Keeps the curvature fresh: when the running factors, the damping and the inverses are renewed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import checks, kernels, linalg
from jaxcurv._core.sharding import replicated
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.kfac import stand_ins
from jaxcurv.optim.kfac.damping import Damping, Evidence
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.preconditioner import FactorInverses, Inverses, decoupled
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.running import Average, RunningFactors
from jaxcurv.optim.kfac.sources import Source
from jaxcurv.optim.kfac.stacks import Named, Stacks

# A chosen period stops growing when `√count` reaches this.
MAX_PERIOD = 50
# Copying an array of fewer numbers costs less than the kernel that would prevent it.
_CHEAP_TO_COPY = 2**14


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

    def due_if(self, flag: Array, count: Array) -> "Curvature":
        """On this `flag`, an estimate and an inversion are both due at `count`."""
        return self._replace(
            statistics_due=jnp.where(flag, count, self.statistics_due),
            inverses_due=jnp.where(flag, count, self.inverses_due),
        )


class Occasion(NamedTuple):
    """The step at which the curvature is asked for.

    Attributes:
        count: The steps taken.
        key: The data of the random key.
        grads: The gradient.
        roles: Those of the parameters. With no step rule, only what is looked up is named.
        damping_scale: The step rule's multiplier of a chosen damping.
        part: How much of a whole batch this one counts for. Chosen periods shrink by its root.
        feedback: The measured losses, if the curvature and the damping are to go by them.
    """

    count: Array  # type: ignore[assignment]
    key: Array
    grads: Named
    roles: Roles
    damping_scale: Any = 1.0
    part: Any = 1
    feedback: Feedback | None = None


@dataclasses.dataclass(frozen=True)
class Refresher:
    """Runs three parts, each on its period; `scale_by_kfac` explains the periods.

    The two periods that are left out are these `multiples` of `√count`.
    """

    running: RunningFactors
    damping: Damping
    preconditioner: FactorInverses
    statistics_period: Any
    inverse_period: Any
    multiples: tuple[int, int]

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

    def is_recent(self, state: Curvature, now: Occasion) -> Array:
        """Whether less than a quarter of a chosen period has passed since the last estimate."""
        period = _next(now, None, self.multiples[0]) - now.count
        return state.statistics_due - now.count > period - period // 4

    def hurried(self, state: Curvature, stale: Array, count: Array) -> Curvature:
        """`state`, with a refresh due at `count` if it is `stale` and no period is given."""
        if self.statistics_period is not None or self.inverse_period is not None:
            return state
        return state.due_if(stale, count)

    def update(
        self,
        state: Curvature,
        source: Source,
        now: Occasion,
        then: Callable[[Curvature, Array, Array | None], Any],
    ) -> Any:
        """Does what is due `now`, and returns `then(curvature, finite, inverted)`.

        The flags tell whether the batch's factors were finite, and whether they were inverted.
        `then` runs inside the one branch that a step takes, with `inverted=None` if nothing is due.

        Ready factors cost nothing and are always due. Work that a bad or an empty batch prevents
        stays due.
        """
        count, average = now.count, functools.partial(self._averaged, source, now)

        def leave(state: Curvature, *_: Any) -> tuple[Curvature, Array]:
            # This is true, and varies over replicas just as the flag of `_averaged` does.
            return state, state.weight >= 0

        def renew(
            old: Statistics, state: Curvature, count: Array, later: Array, known: dict
        ) -> Curvature:
            stacks = source.stacks
            factors, rows = stacks.factors(state.statistics), stacks.rows(state.statistics)
            factors = decoupled(stacks, factors, now.roles.separate)
            evidence = Evidence(before=stacks.factors(old), rows=rows, roles=now.roles, **known)
            shifts, damping = self.damping.choose(stacks, factors, count, evidence)
            return state._replace(
                inverses=self.preconditioner.refresh(stacks, state.inverses, factors, shifts),
                damping=damping.astype(state.damping.dtype),
                inverses_due=later,
            )

        def work(state: Curvature) -> Any:
            slope = replicated(kernels.length)(now.grads)
            if source.ready or self.inverse_period is None:
                new, sound = average(state, slope)
            else:
                new, sound = lax.cond(count >= state.statistics_due, average, leave, state, slope)
            fresh = new.statistics_due != state.statistics_due
            due = (count >= new.inverses_due) & sound & (new.weight > 0) & jnp.isfinite(slope)
            later = _next(now, self.inverse_period, self.multiples[1])
            if not source.ready and self.inverse_period is None:
                # Left to itself, the optimizer inverts only right after it has new statistics, and
                # as much sooner as the next estimate comes.
                due &= fresh
                later += new.statistics_due - _next(now, self.statistics_period, self.multiples[0])
            known = {
                "weight": jnp.where(fresh | source.ready, new.weight, jnp.inf),
                "scale": now.damping_scale,
                "slope": slope,
                "loss": now.feedback and now.feedback.scale,
                # It is told from the factors, so it is unknown before the first.
                "part": jnp.where(state.weight > 0, now.part, 1),
                "penalty": source.penalty() if self.damping.given is None else {},
                "outer": source.outer() if self.damping.given is None else {},
                # A rare target's curvature is small too, and its log variance would overshoot.
                "observed": source.observed(now.roles.separate if now.roles.variances else ()),
            }
            operands = state.statistics, new, count, later, known
            inverted = functools.partial(replicated(renew, like=new), *operands)
            if source.ready:
                return lax.cond(
                    due, lambda: then(inverted(), sound, due), lambda: then(new, sound, None)
                )
            return then(_in_place(lax.cond(due, inverted, lambda: new), state), sound, due)

        if source.ready:
            return work(state)
        due = count >= state.statistics_due
        if self.inverse_period is not None:
            due |= count >= state.inverses_due
        return lax.cond(due, work, lambda state: then(*leave(state), None), state)

    def _averaged(
        self, source: Source, now: Occasion, state: Curvature, slope: Array
    ) -> tuple[Curvature, Array]:
        """`state` with this batch's factors taken in, and whether they were finite."""
        count = now.count
        key = jax.random.fold_in(jax.random.wrap_key_data(now.key, impl="threefry2x32"), count)
        old, batch = Average(state.statistics, state.weight), source.estimate(key, count)
        if now.feedback and now.roles.partial and source.plan and self.damping.given is None:
            loss = jnp.maximum(abs(source.loss()), now.feedback.recent_loss)
            raised = functools.partial(stand_ins.raised, source.stacks)
            batch = replicated(raised, like=batch)(batch, slope, loss)
        update = replicated(self.running.update, like=(old, count, count, count))
        new, sound, counts, rise = update(old, batch, slope, self._part(source, now))
        # A part of a batch enters the average slowly, so the next one comes sooner while it rises.
        sooner = rise.clip(1) ** (1 - now.part)
        later = _next(now, self.statistics_period, self.multiples[0], sooner)
        due = jnp.where(counts, later, state.statistics_due)
        return state._replace(**new._asdict(), statistics_due=due), sound

    def _part(self, source: Source, now: Occasion) -> Any:
        """What an estimate counts for: less if it comes sooner than any chosen period has it.

        Else the factors of a task that pauses would vanish faster than its momentum, and its steps
        would grow without bound.
        """
        period = 1 if source.ready else self.statistics_period
        if period is None or self.multiples[0] == 1:
            return now.part
        return jnp.minimum(now.part, period / self.multiples[0])


def _in_place(new: Curvature, old: Curvature) -> Curvature:
    """`new`, whose large arrays are written over those of `old` once the inversion has read them.

    Otherwise JAX 0.10 copies the factors and their inverses twice in each step between refreshes.
    """
    done = new.inverses_due >= 0
    return jax.tree.map(
        lambda x, y: x if x.size < _CHEAP_TO_COPY else jnp.where(done, x, y), new, old
    )


def _next(now: Occasion, period: Any, multiple: int, sooner: Any = 1) -> Array:
    """When work is due again. Steps shrink as `1/√count`, so periods grow as `√count`."""
    if period is None:
        usual = multiple * jnp.minimum(jnp.sqrt(now.part * now.count), MAX_PERIOD)
        period = jnp.maximum(usual / sooner, 1)
    return now.count + jnp.asarray(period).astype(now.count.dtype)
