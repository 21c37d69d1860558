"""The step rule: how far `kfac` goes along the natural gradient.

Two bounds shorten the Newton step. The norm constraint limits how much the model's predictions
change, but it holds only while the model is linear in the step: a layer whose curvature is still
small, such as attention at the start, would leap far beyond that. So each block also has a trust
region, relative to the size of its weights.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv.optim import momentum
from jaxcurv.optim.damping import DECADE
from jaxcurv.optim.feedback import STEADY, Feedback
from jaxcurv.optim.momentum import Momentum
from jaxcurv.optim.roles import Roles
from jaxcurv.optim.stacks import Named, Stack, Stacks

# The chosen norm constraint, as a share of the first loss. It never exceeds the recent loss.
LOSS_SHARE = 0.004
# The chosen trust radius for a batch of one. A batch of `n` has `1/√n` of the noise.
RADIUS = 0.003
# The largest chosen radius, and that with a given learning rate, where it catches runaway steps.
WIDE_RADIUS = 0.25
# A block's size follows its weights once they have grown this much. If it did so from the start,
# noise would inflate the weights, and the steps with them.
GROWN = 4
# Under a schedule, noisy steps stay long and inflate the weights until units saturate. A block
# shrinks by this many times its step's squared relative length, which offsets that. The shrinking
# fades with the noise, or it would bias an exact fit.
DEFLATION = 0.25
# Where gradients agree, steps outgrow the usual radius; but not this one, beyond which the model
# is no longer near its linearisation.
LINEAR_RADIUS = 0.06
# Part of what a given `trust_radius` means: the multiples of a table's and of a vector's size.
GIVEN_UNITS = 2, 0.1


class Proposal(NamedTuple):
    """What the step rule is asked to scale.

    Attributes:
        direction: The stacked `F⁻¹u`.
        sizes: Each matrix's share of `uᵀF⁻¹u`.
        rows: Each matrix's rows in a batch.
        signal: How far successive gradients agree, from 0 to 1.
    """

    direction: Named
    sizes: Named
    rows: Named
    signal: Any = 0.0


@dataclasses.dataclass(frozen=True)
class StepControl:
    """From a direction to a step; `kfac` explains each field."""

    learning_rate: Any
    schedule: Any
    momentum: Momentum
    trust_radius: Any
    norm_constraint: Any

    def __post_init__(self) -> None:
        checks.check("learning_rate", self.learning_rate, checks.NON_NEGATIVE, schedule=True)
        checks.check("schedule", self.schedule, checks.NON_NEGATIVE, schedule=True)
        checks.check("trust_radius", self.trust_radius, checks.LIMIT, schedule=True)
        checks.check("norm_constraint", self.norm_constraint, checks.LIMIT, schedule=True)

    @property
    def _chosen(self) -> bool:
        return self.learning_rate is None and self.trust_radius is None

    def _share(self, count: Array) -> Array:
        return jnp.asarray(1 if self.schedule is None else checks.at_step(self.schedule, count))

    def _decline(self, count: Array) -> Any:
        """With no schedule, steps shorten as `1/√count` to average out noise."""
        start = momentum.MEMORY[0]
        return start / jnp.sqrt(start**2 + count) if self.schedule is None else 1

    def adapt(self, old: Feedback, count: Array, signal: Array) -> Feedback:
        """The feedback after a step with this much `signal`."""
        # At this gain the learning rate is 1, which is the most that momentum leaves stable.
        most = 1 / ((1 - self.momentum.beta(count)) * self._decline(count))
        return old.after_signal(signal, self._share(count), most)

    def need(self, count: Array, feedback: Feedback) -> Array:
        """The share of the usual damping to take.

        Damping holds back noise. There is less of that as a fit becomes exact, and where gradients
        agree although steps are longer than Newton's.
        """
        reach = feedback.gain * self._decline(count) if self.learning_rate is None else 1
        return _left(feedback) / jnp.maximum(reach, 1) ** 2

    def step(
        self,
        stacks: Stacks,
        roles: Roles,
        proposal: Proposal,
        weights: Named,
        count: Array,
        feedback: Feedback,
    ) -> tuple[Named, Array]:
        """The stacked step and its learning rate, for `weights` by parameter."""
        reach, share = kernels.once(feedback.gain * self._decline(count)), self._share(count)
        rate, allowed = self._rates(proposal, count, feedback, reach)
        trust = kernels.once(
            jnp.minimum(feedback.gain, 1) * jnp.clip(proposal.signal / STEADY, 0, 1)
        )
        weights, steps, rates, sizes = stacks.gather(weights), {}, {}, {}
        for name, x in proposal.direction.items():
            stack, rows = stacks.stacks[name], proposal.rows[name]
            sizes[name] = jnp.maximum(self._unit(stack, roles, x), _norm(weights[name]) / GROWN)
            longest = self._radius(count, reach, rows, trust) * sizes[name]
            limit = linalg.ratio(longest, _norm(x), jnp.inf)
            if self._chosen:
                # A linear block needs no trust region. It may promise no more than the first loss,
                # which stops a leap where a saturated loss has lost its curvature.
                promise = (1 - self.momentum.beta(count)) * proposal.sizes[name]
                free = stack.among(roles.linear) & (feedback.first_loss > 0)
                limit = jnp.where(free, linalg.ratio(feedback.first_loss, promise, jnp.inf), limit)
            steps[name], rates[name] = x, jnp.minimum(allowed, limit)
        if self.learning_rate is not None:
            rates = dict.fromkeys(rates, jnp.concatenate(list(rates.values())).min())
        deflate = self.schedule is not None and self._chosen
        for name, x in steps.items():
            steps[name] = kernels.once(-share * rates[name]).astype(x.dtype) * x
            if deflate and stacks.stacks[name].kind != "vector":
                length = rates[name] * _norm(x) / sizes[name]
                shrink = DEFLATION * _left(feedback) * length**2
                shrink = jnp.where(stacks.stacks[name].among(roles.linear), 0, shrink)
                steps[name] -= kernels.once(share * shrink).astype(x.dtype) * weights[name]
        return steps, share * rate

    def _rates(
        self, proposal: Proposal, count: Array, feedback: Feedback, reach: Array
    ) -> tuple[Any, Array]:
        """The learning rate to report, and what the norm constraint leaves of it."""
        bound: Any = jnp.inf
        if self.learning_rate is None:
            # Momentum multiplies a steady gradient by `1 / (1 - β)`, so this is the Newton step.
            rate = reach * (1 - self.momentum.beta(count))
            scale = jnp.minimum(LOSS_SHARE * feedback.first_loss, feedback.recent_loss)
            bound = jnp.where(scale > 0, scale * reach**2, bound)
        else:
            rate = checks.at_step(self.learning_rate, count)
        if self.norm_constraint is not None:
            bound = checks.at_step(self.norm_constraint, count)
        size = jnp.asarray(sum(x.sum() for x in proposal.sizes.values()))
        allowed = kernels.once(jnp.minimum(rate, jnp.sqrt(linalg.ratio(bound, size, jnp.inf))))
        return allowed if self.learning_rate is None else rate, allowed

    def _radius(self, count: Array, reach: Array, rows: Array, trust: Array) -> Any:
        """The radius goes by the batch's size, or by the `trust` that its signal earns."""
        if self.trust_radius is not None:
            return checks.at_step(self.trust_radius, count)
        if self.learning_rate is not None:
            return WIDE_RADIUS
        usual = jnp.minimum(RADIUS * jnp.sqrt(rows), WIDE_RADIUS)
        return jnp.clip(usual * reach, trust * LINEAR_RADIUS, jnp.maximum(usual, LINEAR_RADIUS))

    def _unit(self, stack: Stack, roles: Roles, matrices: Array) -> Any:
        """The size of new weights: columns of length 1, or rows where these are looked up."""
        table, vector = (1, 1) if self._chosen else GIVEN_UNITS
        if stack.kind == "table":
            rows = table * math.sqrt(matrices.shape[1])
            return jnp.where(stack.among(roles.tables), rows, math.sqrt(stack.width))
        held_back = stack.kind == "vector" and self.learning_rate is None
        return math.sqrt(stack.width) * (vector if held_back else 1)


def _left(feedback: Feedback) -> Array:
    """The share of the usual noise that is left: all, until the loss is a tenth of the first."""
    return jnp.minimum(linalg.ratio(DECADE * feedback.recent_loss, feedback.first_loss, 1.0), 1)


def _norm(matrices: Array, axes: int | tuple[int, ...] = (1, 2)) -> Array:
    return jnp.sqrt(jnp.sum(matrices**2, axes, keepdims=True))
