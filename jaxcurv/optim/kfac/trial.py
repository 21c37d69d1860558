"""Tries a step on its own batch, and compares the loss with what the quadratic model predicted."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import replicas
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import keep_unless
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim import inputs
from jaxcurv.optim.kfac import offsets, outer
from jaxcurv.optim.kfac.curvature import Curvature
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.sizes import sizes
from jaxcurv.optim.kfac.sources import Source
from jaxcurv.optim.kfac.stacks import Named, Stacks
from jaxcurv.optim.kfac.start import Shares, Start
from jaxcurv.optim.kfac.stepper import Point, Step
from jaxcurv.optim.kfac.steps import StepRule


class Measured(NamedTuple):
    """What a trial has shown.

    Attributes:
        ratio: The reduction ratio.
        feedback: What follows from it.
        shares: What the `Start` takes away from the weights.
        shifts: What it adds to the `offsets` and the `outer` parameters.
        replaced: Whether the step is not to be taken: for those shares, or as it ruins the batch.
        outdated: Whether the running factors are of another scale: for those shares, as the loss
            has grown tenfold beyond its first and a robust one's curvature has fallen as much, or
            as the rule takes it for `far_off`.
        lags: Whether the recent loss has taken in so little of a rise that it is to be measured
            again at once. That tells a change of the labels from a rare mistake.
    """

    ratio: Array
    feedback: Feedback
    shares: Shares
    shifts: Named
    replaced: Array
    outdated: Array
    lags: Array

    def applied(self, curvature: Curvature, count: Array) -> Curvature:
        """Forgets outdated factors. After a replaced step, the next is tried too."""
        weight = jnp.where(self.outdated, 0, curvature.weight)
        return curvature._replace(weight=weight).due_if(self.replaced, count)


@dataclasses.dataclass(frozen=True)
class Trial:
    """For steps that start `at` a point, whose gradient is that of the source's batch.

    That batch is `picked` if only its gradient made the trial due.
    """

    source: Source
    stacks: Stacks
    roles: Roles
    rule: StepRule
    start: Start
    at: Point
    picked: Array

    def run(
        self, step: Step, statistics: Statistics, ratio: Array, inverted: Array | None
    ) -> Measured:
        """Keeps the last `ratio` unless the factors were just `inverted`.

        A trial costs two forward passes, so it is not worth more often.
        """
        before = self.at.feedback
        feedback = keep_unless(step.good, before._replace(gain=step.gain), before)
        no = step.good & False
        still = {
            k: jnp.zeros_like(self.at.weights[k])
            for names in self._searched.values()
            for k in names
        }
        none = self.start.nothing(jnp.zeros_like(ratio))
        kept = Measured(ratio, feedback, none, still, no, no, no)
        if self.source.plan is None or inverted is None:
            return kept
        if self.roles.scored:
            return lax.cond(step.good & inverted, lambda: self._of_scores(kept), lambda: kept)
        assert self.source.every_row is not None
        suspected = self.start.suspected(self.at, statistics, self.source.every_row, kept.shares)
        first = suspected.any
        measure = functools.partial(self._of_loss, step, statistics, kept, suspected, first)
        return lax.cond((step.good & inverted) | first, measure, lambda: kept)

    @property
    def _searched(self) -> dict[Callable[..., Named], Collection[str]]:
        """The searches of the first steps, each with the parameters that it moves."""
        own = self.source.plan.outer if self.source.plan and self.rule.guards else ()
        searches = {offsets.shifts: self.start.offsets, outer.shifts: own}
        return {search: names for search, names in searches.items() if names}

    def _of_scores(self, old: Measured) -> Measured:
        """A cost says nothing about a step. The scores' weights are the Fisher metric's unit."""
        assert self.source.plan is not None
        model, axis_name = self.source.plan.model, self.source.axis_name
        unit = sum(abs(w).sum() for w in inputs.scored_weights(model, axis_name))
        unit = replicas.pmean(unit, axis_name)
        return self._taken_in(old, unit, unit, old.ratio, True)

    def _of_loss(
        self, step: Step, statistics: Statistics, old: Measured, suspected: Shares, first: Array
    ) -> Measured:
        """The `first` trials are of zeros for what is `suspected`. Their ratio counts as 1."""
        assert self.source.plan is not None
        model, axis_name = self.source.plan.model, self.source.axis_name
        before, grads = self.at.feedback, self.at.grads
        fall = abs(replicated(self._predicted)(statistics, grads, step.stacked))
        steps = self.stacks.by_parameter(step.stacked, grads)
        steps = self.start.scaled(first, suspected.whole, {}, steps)
        slopes = {k: grads[k] for k in self.source.plan.outer}
        found = sizes(model, self.roles.variances, steps, axis_name, bool(slopes))
        loss, after = found.losses.astype(fall.dtype)
        size = (found.plain + found.chi_square).astype(fall.dtype)
        scale = self.rule.loss_scale(found.plain, self.roles, found.even_odds)
        if slopes:
            left = outer.left_to_gain(slopes, self.at.weights, self.roles.divisors)
            size, scale = size + left.astype(size.dtype), scale + left
        ratio = jnp.where(first, fall, loss - after) / fall
        new = self._taken_in(old, size, scale + found.unit, ratio, step.good)
        if not self.rule.guards:
            return new
        shares = self.start.judged(suspected, found.compared, self.at)
        shifts, reset = dict(old.shifts), shares.any
        for search, names in self._searched.items():
            own, wanted = {k: self.at.weights[k] for k in sorted(names)}, first & ~reset
            section = offsets.Section(model, own, axis_name)
            shifts |= search(section, wanted, self.at.count, self.roles.terms)
            reset |= jnp.stack([shifts[k].any() for k in own]).any()
        refused = step.good & ~first & before.refuses(size, after - loss)
        feedback = keep_unless(refused, before.halved(), new.feedback)
        feedback = keep_unless(reset, before, feedback)
        grown = (before.first_loss > 0) & (feedback.first_loss > DECADE * before.first_loss)
        grown |= self.rule.far_off(self.roles, feedback)
        lags = ~self.picked & (feedback.recent_loss > 0) & (size > DECADE * feedback.recent_loss)
        return Measured(new.ratio, feedback, shares, shifts, refused | reset, grown | reset, lags)

    def _taken_in(
        self, old: Measured, loss: Array, scale: Array, ratio: Array, good: Array | bool
    ) -> Measured:
        """`old` after `Feedback.after_loss`, if its arguments are finite and the step is `good`."""
        left = self.rule.curvature_left(self.roles, old.feedback)
        feedback = old.feedback.after_loss(loss, ratio, scale, left, self.picked)
        new = old._replace(ratio=ratio, feedback=feedback)
        return keep_unless(good & jnp.isfinite(ratio + loss), new, old)

    def _predicted(self, statistics: Statistics, grads: Named, step: Named) -> Array:
        """`gᵀΔ + ΔᵀFΔ / 2` for the stacked step `Δ`."""
        factors, slopes = self.stacks.factors(statistics), self.stacks.gather(grads)
        means = {k: slopes[k] + x.multiply(step[k]) / 2 for k, x in factors.items()}
        return self.stacks.inner(step, means).sum()
