"""Tries a step on its own batch, and compares the loss with what the quadratic model predicted."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import replicas
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import keep_unless
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim import inputs
from jaxcurv.optim.kfac import start
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.sources import Source
from jaxcurv.optim.kfac.stacks import Named, Stacks
from jaxcurv.optim.kfac.steps import StepRule
from jaxcurv.optim.kfac.tails import even_odds


class Measured(NamedTuple):
    """What a trial has shown.

    Attributes:
        ratio: The reduction ratio.
        feedback: What follows from it.
        excess: The output layer's `start.excess`.
        replaced: Whether the step is not to be taken: for that excess, or as it ruins the batch.
    """

    ratio: Array
    feedback: Feedback
    excess: Array
    replaced: Array


@dataclasses.dataclass(frozen=True)
class Trial:
    """A stacked `step` from `weights`, which have the gradients `grads` on the source's batch.

    `before` is the feedback before that step.
    """

    source: Source
    stacks: Stacks
    roles: Roles
    rule: StepRule
    before: Feedback
    weights: Named
    grads: Named
    step: Named

    def is_first(self, count: Array) -> Array:
        """Whether to try an output layer of zeros in place of the step."""
        able = self.rule.guards and not self.roles.linear.isdisjoint(self.grads)
        return start.is_open(count, self.before) & able

    def measure(self, statistics: Statistics, old: Measured, good: Array, first: Array) -> Measured:
        """Keeps the `old` results unless the step is `good`. The `first` ratio counts as 1."""
        assert self.source.loss is not None and self.source.plan is not None
        model, axis_name = self.source.plan.model, self.source.axis_name
        if self.roles.scored:
            # A cost says nothing about a step. The scores' weights are the Fisher metric's unit.
            unit = sum(abs(w).sum() for w in inputs.scored_weights(model, axis_name))
            loss, ratio = replicas.pmean(unit, axis_name), old.ratio
        else:
            fall = abs(replicated(self._predicted)(statistics, self.grads, self.step))
            steps = self.stacks.by_parameter(self.step, self.grads)
            steps = start.scaled(first, 1, self.roles.linear, self.weights, steps)
            loss, after = self.source.loss(steps).astype(fall.dtype)
            ratio = jnp.where(first, fall, loss - after) / fall
        scale = self.rule.loss_scale(abs(loss), self.roles, even_odds(model, axis_name))
        new = old._replace(ratio=ratio, feedback=old.feedback.after_loss(loss, ratio, scale))
        new = keep_unless(good & jnp.isfinite(ratio + loss), new, old)
        if not self.rule.guards:
            return new
        excess = jnp.where(first, start.excess(loss, after), 0).astype(old.excess.dtype)
        refused = good & ~first & self.before.refuses(loss, after)
        feedback = keep_unless(refused, self.before.halved(), new.feedback)
        feedback = keep_unless(excess > 0, self.before, feedback)
        return Measured(new.ratio, feedback, excess, refused | (excess > 0))

    def _predicted(self, statistics: Statistics, grads: Named, step: Named) -> Array:
        """`gᵀΔ + ΔᵀFΔ / 2` for the stacked step `Δ`."""
        factors, slopes = self.stacks.factors(statistics), self.stacks.gather(grads)
        means = {k: slopes[k] + x.multiply(step[k]) / 2 for k, x in factors.items()}
        return self.stacks.inner(step, means).sum()
