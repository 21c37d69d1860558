"""Step rules say how far to go along a direction: their interface, and that for a given rate."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import checks, linalg
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.stacks import Stacks

# The trust radius where it is only to catch runaway steps.
RUNAWAY_RADIUS = 0.25
# A block's size follows its weights once they have grown this much. If it did so from the start,
# noise would inflate the weights, and the steps with them.
GROWN = 4


class Outputs(NamedTuple):
    """Root mean squares for each output layer, with the inputs `a`, weights `W` and direction `D`.

    Attributes:
        size: Of `‖aᵀW‖`.
        change: Of `‖aᵀD‖`.
        root_curvature: The root of the loss's mean curvature in one output: `√(tr G / width)`.
    """

    size: Array
    change: Array
    root_curvature: Array


class Proposal(NamedTuple):
    """What a step rule is asked to scale. From `orthogonal` on, each has an entry for each matrix.

    Attributes:
        count: The steps taken.
        feedback: What earlier steps have shown.
        newton: The rate of Newton's step, given the momentum.
        agreement: Of successive gradients: 1 if they are equal, and 0 if they are independent.
        carried: The share of `uᵀF⁻¹u` that the momentum accounts for: `|mᵀF⁻¹u| / uᵀF⁻¹u`.
        last_rate: The one that the last step reported.
        orthogonal: Whether the direction `D` is the orthogonalised form of `F⁻¹u`, or that itself.
        length: `‖D‖`, with the rule's `row_weights`.
        quadratic: The matrix's share of `uᵀF⁻¹u`.
        outputs: Computes what the direction does to the outputs.
        rows: Those in a batch.
        weights: Their norm, likewise.
    """

    count: Array  # type: ignore[assignment]
    feedback: Feedback
    newton: Array
    agreement: Array
    carried: Array
    last_rate: Array
    orthogonal: np.ndarray
    length: Array
    quadratic: Array
    outputs: Callable[[], Outputs]
    rows: Array
    weights: Array

    @property
    def leaps(self) -> Array:
        """Whether the gradient outweighs the momentum."""
        return DECADE * self.carried < 1


class RowRegion(NamedTuple):
    """For each matrix, the trust region of the rows of its small inputs.

    Attributes:
        radius: The longest step of a row, over its weights' size.
        part: How much of a whole batch the matrix has.
        contrast: A row gets the whole radius if its whitened momentum has this many times the
            other rows' mean square, and a share down to `1 / contrast` if it has less.
    """

    radius: Array
    part: Array
    contrast: Array


class Rates(NamedTuple):
    """A step rule's answer, before any schedule.

    Attributes:
        blocks: For each matrix, the multiple of its direction to take.
        learning_rate: The one to decay the weights by, and to report unless another is `held`.
        gain: The next `Feedback.gain`.
        shrinking: For each matrix, the share of its weights to take away; `None` for none at all.
        small: That of the rows of small inputs, if they have one.
        held: The rate to which the output layer is held, if it may be.
    """

    blocks: Array
    learning_rate: Array
    gain: Array
    shrinking: Array | None = None
    small: RowRegion | None = None
    held: Array | None = None


class StepRule(abc.ABC):
    """A rule gives its `rates`, and may change the other answers."""

    # The default of `orthogonalize`.
    orthogonalizes = False

    @property
    def guards(self) -> bool:
        """Whether a trial may refuse a step, or scale down an oversized output layer instead."""
        return False

    def for_roles(self, roles: Roles) -> "StepRule":
        """The rule to follow on such a model."""
        return self

    def batch_part(self, rows: Array) -> Array | float:
        """How much of a whole batch one with these `rows` counts for."""
        return 1

    def curvature_left(self, roles: Roles, feedback: Feedback) -> Array | float:
        """The share of its first curvature that the loss is taken to have still."""
        return 1

    def far_off(self, roles: Roles, feedback: Feedback) -> Array | bool:
        """Whether the loss and its curvature are about to fall by powers of ten."""
        return False

    def remembered(self, roles: Roles, proposal: Proposal) -> Array:
        """The share of the step's gradient that is to enter the momentum."""
        return jnp.ones_like(proposal.carried)

    def damping_scale(self, roles: Roles, feedback: Feedback) -> Array:
        """A multiplier of the chosen damping."""
        return feedback.remaining

    def loss_scale(self, loss: Array, roles: Roles, even_odds: Array) -> Array:
        """What a loss of this size counts for as the first one."""
        return loss

    def row_weights(self, inverse: Array, squashed: np.ndarray) -> Array | float:
        """How much each row of a stack counts in the trust region, given the damped `A⁻¹`."""
        return 1

    @abc.abstractmethod
    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        """How far to go along the proposed direction."""


@dataclasses.dataclass(frozen=True)
class GivenRate(StepRule):
    """The user's learning rate. Either bound shortens the step as a whole."""

    learning_rate: Any
    trust_radius: Any
    norm_constraint: Any

    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        count = proposal.count
        rate = checks.at_step(self.learning_rate, count)
        radius = given_or(self.trust_radius, count, RUNAWAY_RADIUS)
        limits = linalg.ratio(radius * sizes(stacks, roles, proposal), proposal.length, jnp.inf)
        bound = constraint_limit(
            given_or(self.norm_constraint, count, jnp.inf), proposal.quadratic.sum()
        )
        taken = jnp.minimum(jnp.minimum(rate, bound), limits.min())
        return Rates(jnp.full_like(limits, taken), rate, proposal.feedback.gain)


def given_or(option: Any, count: Array, default: Any) -> Any:
    """An option's value after `count` steps, or `default` if it was left out."""
    return default if option is None else checks.at_step(option, count)


def constraint_limit(bound: Any, quadratic: Array) -> Array:
    """The largest `η` with `η² uᵀF⁻¹u ≤ bound`, for this `quadratic` `uᵀF⁻¹u`."""
    return jnp.sqrt(linalg.ratio(bound, quadratic, jnp.inf))


def sizes(stacks: Stacks, roles: Roles, proposal: Proposal) -> Array:
    """`max(‖W‖ / 4, the norm of new weights)` for each matrix `W`.

    New weights have columns of length 1, or such rows where these are looked up, once the model's
    `multipliers` are in them. Where that factor is learned, the weights' own norm tells their unit.
    """
    new = np.sqrt(stacks.each(lambda stack, _: stack.width))
    looked_up = stacks.among(roles.tables) & stacks.each(lambda stack, _: stack.kind == "table")
    new = np.where(looked_up, np.sqrt(stacks.shapes[:, 0]), new)
    factors = stacks.each(lambda _, x: roles.multipliers.get(x.weight.name, 1))
    least: Any = (new / factors).astype(proposal.weights.dtype)
    if (learned := np.isinf(factors)).any():
        own = (proposal.weights / 2).clip(new / DECADE**2, new).astype(least.dtype)
        least = jnp.where(learned, own, least)
    return jnp.maximum(least, proposal.weights / GROWN)
