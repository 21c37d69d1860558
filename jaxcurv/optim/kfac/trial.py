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
    """The reduction ratio, what follows from it, and the output layer's `start.excess`."""

    ratio: Array
    feedback: Feedback
    excess: Array


@dataclasses.dataclass(frozen=True)
class Trial:
    """A stacked `step` from `weights`, which have the gradients `grads` on the source's batch."""

    source: Source
    stacks: Stacks
    roles: Roles
    rule: StepRule
    weights: Named
    grads: Named
    step: Named

    def measure(self, statistics: Statistics, old: Measured, good: Array, first: Array) -> Measured:
        """Keeps the `old` ratio and feedback unless the step is `good`.

        The `first` trial is of an output layer of zeros instead, and its ratio counts as 1.
        """
        assert self.source.loss is not None and self.source.plan is not None
        model, axis_name, excess = self.source.plan.model, self.source.axis_name, old.excess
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
            excess = jnp.where(first, start.excess(loss, after), excess).astype(excess.dtype)
        scale = self.rule.loss_scale(abs(loss), self.roles, even_odds(model, axis_name))
        new = ratio, old.feedback.after_loss(loss, ratio, scale)
        ratio, feedback = keep_unless(good & jnp.isfinite(ratio + loss), new, old[:2])
        return Measured(ratio, feedback, excess)

    def _predicted(self, statistics: Statistics, grads: Named, step: Named) -> Array:
        """`gᵀΔ + ΔᵀFΔ / 2` for the stacked step `Δ`."""
        factors, slopes = self.stacks.factors(statistics), self.stacks.gather(grads)
        means = {k: slopes[k] + x.multiply(step[k]) / 2 for k, x in factors.items()}
        return self.stacks.inner(step, means).sum()
