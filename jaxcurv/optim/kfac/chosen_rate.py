"""The step rule with no learning rate: each block takes the longest step that three bounds allow.

1. Newton's step. A longer one would overshoot the quadratic model's minimum.
2. The norm constraint, `η² uᵀF⁻¹u ≤ c`, limits the change in the model's predictions.
3. The trust region, `‖ΔW‖ ≤ radius · size`. The first two hold only while the model is linear in
   the step, and a layer whose curvature is still small, such as new attention, leaps beyond that.

All three are multiplied by the stride, `gain · decline`.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg, replicas
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac import steps
from jaxcurv.optim.kfac.feedback import STEADY, Feedback
from jaxcurv.optim.kfac.momentum import Momentum
from jaxcurv.optim.kfac.roles import Roles, classes
from jaxcurv.optim.kfac.stacks import Stacks
from jaxcurv.optim.kfac.steps import Proposal, Rates, given_or

# An orthogonalised step may be this many times Newton's. Little of it lies along the leading
# singular directions, which are where Kronecker factors understate the curvature. So may a score
# function's step, since its Fisher matrix is only a metric, and no Hessian.
OVERSTEP = 4
# A table takes this share of Newton's step, which would fit a rare row to its one example.
TABLE_STEP = 1 / 3
# The norm constraint `c`, as a share of the first loss. It never exceeds the recent loss.
LOSS_SHARE = 0.016
# The radius is `RADIUS · √(min(rows / ENOUGH_ROWS, 1) / layers)`. A batch has `1/√rows` of one
# row's noise, and the layers' changes to the outputs add up as independent ones do.
RADIUS, ENOUGH_ROWS = 0.14, 400
# A matrix whose sides are further apart than this ratio counts as a part of a layer.
THIN = 8
# A row counts in full in the radius if its entry on `A⁻¹`'s diagonal is within this of the least.
SPREAD = 1e4
# A row that feeds more losses than this, as in an autoencoder, has less noise to offset.
LOSSES_PER_ROW = 16
# The radius of logits, which count as having size 1 each, over that of weights.
LOGIT_RADIUS = 4
# The radius of a small input's row in an inner layer, over that of the whole matrix.
INNER_ROWS = 4
# With no schedule, the decline is `1 / √(1 + count / DECLINE_STEPS)`, to average out noise.
DECLINE_STEPS = 25


@dataclasses.dataclass(frozen=True)
class ChosenRate(steps.StepRule):
    """`kfac` explains each field. A bound that was given replaces the chosen one."""

    schedule: Any
    momentum: Momentum
    trust_radius: Any
    norm_constraint: Any

    def orthogonalizes(self, roles: Roles) -> bool:
        # A score function's gradient is mostly noise, outside a few singular directions.
        return not roles.scored

    def damping_scale(self, roles: Roles, feedback: Feedback) -> Array:
        """An exact fit has little noise to hold back, so the damping falls with the loss.

        A cross-entropy takes its curvature down with it, and the damping too, which would let it
        fit the noise of single examples. There the multiplier undoes that fall.
        """
        share = 0 if roles.saturating is None else roles.saturating
        return feedback.fall**share * feedback.remaining ** (1 - share)

    def loss_ceiling(self, model: Model, axis_name: replicas.AxisName) -> Array | float:
        """The loss of even odds, `Σ w log(classes)`, if all losses are cross-entropies.

        Unscaled features start far above it, and the fall from there is no sign of a fit.
        """
        if not all(mark.loss.saturates for mark in model.marks):
            return np.inf
        pairs = zip(model.marks, model.weights(axis_name), strict=True)
        chance = sum(np.log(max(classes(mark), 2)) * abs(w).sum() for mark, w in pairs)
        return replicas.pmean(chance, axis_name)

    def row_weights(self, inverse: Array) -> Array | float:
        """An input in small units needs large weights, which must not use up the radius."""
        if self.trust_radius is not None or inverse.ndim == 2:
            return 1
        own = linalg.diagonal(inverse)
        return jnp.minimum(linalg.ratio(SPREAD * own.min(1, keepdims=True), own), 1)

    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        count, feedback = proposal.count, proposal.feedback
        # Momentum multiplies a steady gradient by `1 / (1 - β)`, so Newton's rate is `1 - β`.
        newton = 1 - self.momentum.beta(count)
        decline = 1 / jnp.sqrt(1 + count / DECLINE_STEPS) if self.schedule is None else 1
        # A rate of 1 is the most that momentum leaves stable.
        most, share = 1 / (newton * decline), given_or(self.schedule, count, 1)
        gain = feedback.next_gain(proposal.agreement, share, most)
        stride = kernels.once(gain * decline)
        chosen = jnp.minimum(LOSS_SHARE * feedback.first_loss, feedback.recent_loss)
        chosen = jnp.where(chosen > 0, chosen, jnp.inf)
        bound = given_or(self.norm_constraint, count, chosen * stride**2)
        constrained = steps.constraint_limit(bound, proposal)
        linear, given = stacks.among(roles.linear), self.trust_radius is not None
        radius = given_or(self.trust_radius, count, _radius(stacks, roles, proposal, gain, stride))
        per_size = proposal.length / steps.sizes(stacks, roles, proposal, small_vectors=given)
        trusted = linalg.ratio(radius, per_size, jnp.inf)
        if not given:
            own = _output_limit(stacks, roles, proposal, newton, radius, trusted)
            trusted = jnp.where(linear, own, trusted)
        longest = stride * newton * jnp.where(proposal.orthogonal | roles.scored, OVERSTEP, 1)
        part = jnp.where(stacks.among(roles.tables) & ~linear, TABLE_STEP, 1)
        rates = jnp.minimum(part * jnp.minimum(longest, constrained), trusted)
        shrinking = None
        if roles.saturating is not None and not given:
            # Noisy steps inflate the weights until units saturate. This offsets them.
            noise = roles.saturating * min(LOSSES_PER_ROW / roles.losses_per_row, 1)
            # A direction whose length overflows has a rate of 0, and their product is NaN.
            spared = linear | stacks.is_vector | (rates == 0)
            shrinking = jnp.where(spared, 0, noise * (rates * per_size) ** 2)
        # An output layer's errors reach the loss at once, so its rows are held more tightly.
        of_rows = None if given else radius * np.where(linear, 1, INNER_ROWS)
        return Rates(rates, shrinking, jnp.minimum(stride * newton, constrained), gain, of_rows)


def _radius(stacks: Stacks, roles: Roles, proposal: Proposal, gain: Array, stride: Array) -> Array:
    """The chosen radius of each matrix's trust region."""
    if roles.scored:
        # A policy or a wave function draws its own data, and needs only the other bounds.
        return steps.RUNAWAY_RADIUS * stride
    # Inner matrices count as layers by their rows, so experts add up to one. A thin one, such as
    # an adapter, changes few directions.
    rows = proposal.rows * ~(stacks.among(roles.linear | roles.tables) | stacks.is_vector)
    parts = np.minimum(THIN * stacks.shapes.min(1) / stacks.shapes.max(1), 1)
    scale = RADIUS / jnp.sqrt(jnp.maximum(linalg.ratio(jnp.sum(rows * parts), rows.max()), 1))
    if roles.saturating is not None:
        # Once the data are separated, Newton's step widens the margins at a constant pace.
        scale *= proposal.feedback.remaining**roles.saturating
    # Gradients that agree have little noise, whatever the batch's size.
    least = jnp.minimum(gain, 1) * jnp.clip(proposal.agreement / STEADY, 0, 1)
    quiet = jnp.sqrt(jnp.minimum(proposal.rows / ENOUGH_ROWS, 1))
    return scale * jnp.clip(stride * quiet, least, 1)


def _output_limit(
    stacks: Stacks, roles: Roles, proposal: Proposal, newton: Array, radius: Array, usual: Array
) -> Array:
    """The largest rate of an output layer, which does not depend on its inputs' units.

    The outputs are linear in its step, so only the loss's own curvature can mislead.
    """
    # The fall that the gradient predicts is at most the first loss, once that is measured.
    first_loss, fall = proposal.feedback.first_loss, newton * proposal.quadratic
    limit = jnp.where(first_loss > 0, linalg.ratio(first_loss, fall, jnp.inf), usual)
    if roles.logits is None:
        return limit
    longest = LOGIT_RADIUS * radius * proposal.feedback.excess * np.sqrt(stacks.shapes[:, 1])
    of_logits = linalg.ratio(longest, roles.logits * proposal.output_change(), jnp.inf)
    return jnp.minimum(of_logits, linalg.ratio(limit, jnp.asarray(1 - roles.logits), jnp.inf))
