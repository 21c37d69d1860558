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

from jaxcurv._core import checks, linalg
from jaxcurv.optim.kfac import hold, steps
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import STEADY, Feedback
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.small_inputs import SMALL
from jaxcurv.optim.kfac.stacks import Stacks
from jaxcurv.optim.kfac.steps import Proposal, Rates, RowRegion, given_or

# An orthogonalised step may be this many times Newton's. Little of it lies along the leading
# singular directions, which are where Kronecker factors understate the curvature. So may a score
# function's step, since its Fisher matrix is only a metric, and no Hessian.
OVERSTEP = 4
# The norm constraint `c`, as a share of the loss at the start; less in a part of a batch. It never
# exceeds the recent loss, or `√(rows / ENOUGH_ROWS)` of that in a smaller batch.
LOSS_SHARE = 0.016
# The radius is `RADIUS · √(min(rows / ENOUGH_ROWS, 1) / layers)`. A batch has `1/√rows` of one
# row's noise, and the layers' changes to the outputs add up as independent ones do.
RADIUS, ENOUGH_ROWS = 0.14, 400
# A batch of fewer rows counts as a part of one. Otherwise the running factors would hold only a
# few examples, and noise would carry the weights of small inputs far.
WHOLE_BATCH = 32
# The radius of the model's outputs, over that of weights.
OUTPUT_RADIUS = 2
# With no schedule, the decline is `1 / √(1 + count / DECLINE_STEPS)`, to average out noise.
DECLINE_STEPS = 25


@dataclasses.dataclass(frozen=True)
class ChosenRate(steps.StepRule):
    """`kfac` explains each field. A bound that was given replaces the chosen one."""

    schedule: Any
    trust_radius: Any
    norm_constraint: Any

    orthogonalizes = True

    @property
    def guards(self) -> bool:
        return self.trust_radius is None and self.norm_constraint is None

    def for_roles(self, roles: Roles) -> "ChosenRate":
        return ScoredRate(**vars(self)) if roles.scored else self

    def batch_part(self, rows: Array) -> Array:
        return jnp.minimum(rows / WHOLE_BATCH, 1)

    def curvature_left(self, roles: Roles, feedback: Feedback) -> Array:
        """It holds back noise, of which steady gradients have little. They show in a gain above 1.

        A small batch's are also steady between rare events, so they count for less.
        """
        steady = jnp.sqrt(feedback.gain * min(roles.terms / ENOUGH_ROWS, 1)).clip(1)
        return jnp.minimum(steady * feedback.remaining, 1) ** roles.saturating

    def far_off(self, roles: Roles, feedback: Feedback) -> Array | bool:
        """True while a learned variance is far too small. Other losses rise tenfold by chance."""
        return bool(roles.variances) and feedback.risen

    def remembered(self, roles: Roles, proposal: Proposal) -> Array:
        """Clips an outlier's gradient to one whose Newton step promises a hundred times the loss.

        The bounds fix each step's length, so a larger one would steer them until it had decayed.
        """
        promised = proposal.newton**2 * proposal.quadratic.sum()
        share = jnp.sqrt(linalg.ratio(DECADE**2 * proposal.feedback.scale, promised))
        odd = proposal.leaps & jnp.logical_not(self.far_off(roles, proposal.feedback))
        return jnp.where(odd & (share > 0), share.clip(max=1), 1)

    def damping_scale(self, roles: Roles, feedback: Feedback) -> Array:
        """An exact fit has little noise to hold back, so the damping falls with the loss.

        Where the curvature falls with the loss too, it would take the damping down with it and
        let single examples' noise be fitted. There the multiplier undoes that fall.
        """
        return feedback.remaining / self.curvature_left(roles, feedback) ** 2

    def loss_scale(self, loss: Array, roles: Roles, even_odds: Array) -> Array:
        """Unscaled features start far above even odds, and that fall is no sign of a fit."""
        return loss * jnp.minimum(linalg.ratio(even_odds, loss), 1) ** roles.saturating

    def row_weights(self, inverse: Array, squashed: np.ndarray) -> Array | float:
        """An input in small units needs large weights, which must not use up the radius.

        One in large units counts by its variance if it could saturate the units.
        """
        if self.trust_radius is not None or inverse.ndim == 2:
            return 1
        own = linalg.diagonal(inverse)
        usual = jnp.minimum(linalg.ratio(SMALL * own.min(1, keepdims=True), own), 1)
        if not squashed.any():
            return usual
        return jnp.where(squashed & (DECADE * own < 1), linalg.ratio(1, own), usual)

    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        count, feedback, newton = proposal.count, proposal.feedback, proposal.newton
        decline = 1 / jnp.sqrt(1 + count / DECLINE_STEPS) if self.schedule is None else 1
        # A rate of 1 is the most that momentum leaves stable.
        most, share = 1 / (newton * decline), given_or(self.schedule, count, 1)
        gain = feedback.next_gain(proposal.agreement, share, most)
        stride = gain * decline
        left = feedback.recent_loss * jnp.sqrt(_fullness(proposal).max())
        part = self.batch_part(proposal.rows.max())
        chosen = jnp.minimum(LOSS_SHARE * part**0.25 * feedback.scale, left)
        chosen = jnp.where(chosen > 0, chosen, jnp.inf)
        bound = given_or(self.norm_constraint, count, chosen * stride**2)
        constrained = steps.constraint_limit(bound, proposal.quadratic.sum())
        # A variance that is far too small would use up the constraint, and leave the mean none.
        alone = steps.constraint_limit(bound, proposal.quadratic)
        apart = self.norm_constraint is None and self.far_off(roles, feedback)
        each = jnp.where(apart, alone, constrained)
        longest = stride * newton * self._over_newton(stacks, roles, proposal)
        rates = Rates(
            blocks=jnp.minimum(longest, each),
            learning_rate=jnp.minimum(stride * newton, constrained),
            gain=gain,
        )
        per_size = proposal.length / steps.sizes(stacks, roles, proposal)
        if self.trust_radius is not None:
            trusted = linalg.ratio(checks.at_step(self.trust_radius, count), per_size, jnp.inf)
            return rates._replace(blocks=jnp.minimum(rates.blocks, trusted))
        radius = self._radius(stacks, roles, proposal, gain, stride)
        trusted = linalg.ratio(radius, per_size, jnp.inf)
        own = jnp.where(feedback.scale > 0, self._output_limit(roles, proposal, radius), trusted)
        blocks = jnp.minimum(rates.blocks, jnp.where(stacks.among(roles.linear), own, trusted))
        rates = rates._replace(blocks=blocks)
        if self.guards:
            before = jnp.asarray(given_or(self.schedule, jnp.maximum(count - 1, 0), 1))
            last = linalg.ratio(proposal.last_rate, before)
            limits = hold.Hold(last, stride * newton, self._quiet(stacks, proposal), part)
            rates = hold.applied(rates, limits, stacks, roles, proposal)
        shrinking = self._shrinking(stacks, roles, proposal, rates.blocks * per_size)
        contrast = self._contrast(stacks, roles, proposal, gain)
        small = RowRegion(radius, self.batch_part(proposal.rows), contrast)
        return rates._replace(shrinking=shrinking, small=small)

    def _over_newton(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Array:
        """Each matrix's longest step, over Newton's."""
        # The gradients of a few rows often agree by chance, hence the high power.
        quiet = jnp.maximum(self._quiet(stacks, proposal), _steadiness(proposal) ** 8)
        usual = jnp.where(stacks.among(roles.linear - roles.tables), quiet, 1)
        return jnp.where(proposal.orthogonal, OVERSTEP, usual)

    def _quiet(self, stacks: Stacks, proposal: Proposal) -> Array:
        """An output layer's share of Newton's step, which would fit a few rows, noise and all."""
        inputs = np.maximum(stacks.shapes[:, 0], ENOUGH_ROWS)
        return jnp.sqrt(proposal.rows * self.batch_part(proposal.rows) / inputs).clip(max=1)

    def _radius(
        self, stacks: Stacks, roles: Roles, proposal: Proposal, gain: Array, stride: Array
    ) -> Array:
        """The radius of each matrix's trust region."""
        # Inner matrices count as layers by their rows, so experts add up to one. A thin one, such
        # as an adapter, changes few directions.
        rows = proposal.rows * ~(stacks.among(roles.linear | roles.tables) | stacks.is_vector)
        parts = np.minimum(DECADE * stacks.shapes.min(1) / stacks.shapes.max(1), 1)
        layers = jnp.maximum(linalg.ratio(jnp.sum(rows * parts), rows.max()), 1)
        # Only the rows that have curvature count. Else Newton's step would widen the margins of
        # separated data at a constant pace.
        left = self.curvature_left(roles, proposal.feedback)
        # Steady gradients have little noise, but those of a few such rows often agree by chance.
        least = jnp.minimum(gain, 1) * _steadiness(proposal)
        least *= jnp.sqrt(self.batch_part(proposal.rows * left))
        quiet = jnp.clip(stride * jnp.sqrt(_fullness(proposal)), least, 1)
        radius = RADIUS * quiet * jnp.sqrt(left / layers)
        if not roles.depths:
            return radius
        # Each use counts as a layer. Near an exact fit, hardly any damping would keep the weights
        # of idle units from drifting until they explode.
        depths = stacks.each(lambda _, x: roles.depths.get(x.weight.name, 1)).astype(radius.dtype)
        exact = jnp.where(depths > 1, proposal.feedback.remaining**0.25, 1)
        return radius * exact / np.sqrt(depths)

    def _contrast(self, stacks: Stacks, roles: Roles, proposal: Proposal, gain: Array) -> Array:
        """An output layer's row whose gradient is only noise gets the radius of a batch of one.

        An inner layer's signal is weak until its weights have grown, so it is held back only in
        large batches. Long steady gradients, as a gain above 1 shows, are no noise.
        """
        rows = jnp.minimum(proposal.rows, ENOUGH_ROWS)
        usual = jnp.where(stacks.among(roles.linear), jnp.sqrt(rows), rows / WHOLE_BATCH)
        return usual / gain.clip(1) ** 2

    def _output_limit(self, roles: Roles, proposal: Proposal, radius: Array) -> Array:
        """The largest rate of an output layer, once a loss is measured.

        Its trust region is one of the outputs themselves. They are linear in its step, so their
        inputs' units play no part. Their own unit is `√(loss / curvature)` as both were at the
        start: the first residuals' length for squares, and a few units for each logit.
        """
        outputs, feedback = proposal.outputs(), proposal.feedback
        # Less than a whole batch already takes less of Newton's step, and is not held back twice.
        wider = 1 / jnp.sqrt(self.batch_part(proposal.rows))
        loss = jnp.minimum(feedback.scale, DECADE * feedback.first_loss)
        loss *= self.curvature_left(roles, feedback)
        unit = wider * linalg.ratio(jnp.sqrt(loss), outputs.root_curvature, jnp.inf)
        size = jnp.maximum(unit, OUTPUT_RADIUS * outputs.size / steps.GROWN)
        trusted = linalg.ratio(radius * size, outputs.change, jnp.inf)
        # Far below its counts, a rate has hardly any curvature. So the fall that the gradient
        # predicts is at most a like share of the loss. Only a classifier's bounded gradient may
        # widen it. A loss that is far off outweighs a small batch's noise.
        quiet = jnp.where(self.far_off(roles, feedback), 1, jnp.sqrt(_fullness(proposal)))
        share = wider**roles.saturating * OUTPUT_RADIUS * RADIUS * quiet
        fall = jnp.minimum(share * feedback.gain.clip(1), 1) * feedback.scale
        falls = linalg.ratio(fall, proposal.newton * proposal.quadratic, jnp.inf)
        return jnp.minimum(trusted, falls)

    def _shrinking(
        self, stacks: Stacks, roles: Roles, proposal: Proposal, moved: Array
    ) -> Array | None:
        """Noisy steps inflate inner weights until units saturate. This offsets them.

        `moved` is each step's length over its matrix's size. Where no output layer can set the
        outputs' scale, other weights may have far to grow. A gain above 1 shows that, and no noise.
        """
        # A label is noisy even in a large batch, unless there is one for each of the weights.
        of_labels = roles.saturating * (1 - roles.terms / stacks.shapes.prod(1))
        noise = proposal.feedback.remaining * jnp.maximum(1 - _fullness(proposal), of_labels)
        if roles.variances or not roles.linear:
            noise /= proposal.feedback.gain.clip(1) ** 2
        return jnp.where(stacks.among(roles.linear) | stacks.is_vector, 0, noise * moved**2)


class ScoredRate(ChosenRate):
    """The rule for a score function, whose gradient is mostly noise outside a few directions.

    A policy or a wave function draws its own data, so it has none to overfit.
    """

    orthogonalizes = guards = False

    def _over_newton(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Array:
        return jnp.full_like(proposal.rows, OVERSTEP)

    def _radius(
        self, stacks: Stacks, roles: Roles, proposal: Proposal, gain: Array, stride: Array
    ) -> Array:
        return jnp.full_like(proposal.rows, steps.RUNAWAY_RADIUS) * stride

    def _contrast(self, stacks: Stacks, roles: Roles, proposal: Proposal, gain: Array) -> Array:
        """No row needs to stand out: each gets the whole radius."""
        return jnp.zeros_like(proposal.rows)

    def _shrinking(self, stacks: Stacks, roles: Roles, proposal: Proposal, moved: Array) -> None:
        return None


def _fullness(proposal: Proposal) -> Array:
    """Each matrix's rows, as a share of those beyond which a batch's noise hardly matters."""
    return jnp.minimum(proposal.rows / ENOUGH_ROWS, 1)


def _steadiness(proposal: Proposal) -> Array:
    """Up to 1 as gradients agree. Then they have little noise, whatever the batch's size."""
    return jnp.clip(proposal.agreement / STEADY, 0, 1)
