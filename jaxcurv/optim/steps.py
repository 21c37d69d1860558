"""Step rules say how far to go along a direction: their interface, and that for a given rate."""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv.optim.feedback import Feedback
from jaxcurv.optim.preconditioner import Inverses
from jaxcurv.optim.roles import Roles
from jaxcurv.optim.stacks import Named, Stack, Stacks

# The trust radius where it is only to catch runaway steps.
RUNAWAY_RADIUS = 0.25
# A block's size follows its weights once they have grown this much. If it did so from the start,
# noise would inflate the weights, and the steps with them.
GROWN = 4
# The multiples of a table's size, and of a vector's if only the `trust_radius` is given.
TABLE_UNIT, VECTOR_UNIT = 2, 0.1


class Proposal(NamedTuple):
    """What a step rule is asked to scale. The dictionaries go by stack.

    Attributes:
        count: The steps taken.
        feedback: What earlier steps have shown.
        agreement: Of successive gradients: 1 if they are equal, and 0 if they are independent.
        direction: `F⁻¹u`, or its orthogonalised form.
        orthogonal: For each matrix, whether it has that form.
        quadratic: Each matrix's share of `uᵀF⁻¹u`.
        momentum: `u`.
        inverses: Those of the damped factors.
        rows: Each matrix's rows in a batch.
        weights: The parameters.
    """

    count: Array  # type: ignore[assignment]
    feedback: Feedback
    agreement: Array
    direction: Named
    orthogonal: dict[str, Any]
    quadratic: Named
    momentum: Named
    inverses: Inverses
    rows: Named
    weights: Named


class Rates(NamedTuple):
    """A step rule's answer, before any schedule.

    Attributes:
        blocks: For each stack, the multiples of its directions to take.
        shrinking: For some stacks, the share of each matrix's weights to take away.
        learning_rate: The one to report, and to decay the weights by.
        gain: The next `Feedback.gain`.
    """

    blocks: Named
    shrinking: Named
    learning_rate: Array
    gain: Array


class StepRule(Protocol):
    def orthogonalizes(self, roles: Roles) -> bool:
        """The default of `orthogonalize`."""

    def damping_scale(self, roles: Roles, count: Array, feedback: Feedback) -> Array:
        """A multiplier of the chosen damping, in (0, 1]."""

    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        """How far to go along the proposed direction."""


@dataclasses.dataclass(frozen=True)
class GivenRate:
    """The user's learning rate. Either bound shortens the step as a whole."""

    learning_rate: Any
    trust_radius: Any
    norm_constraint: Any

    def orthogonalizes(self, roles: Roles) -> bool:
        return False

    def damping_scale(self, roles: Roles, count: Array, feedback: Feedback) -> Array:
        return feedback.remaining

    def rates(self, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
        count = proposal.count
        rate = checks.at_step(self.learning_rate, count)
        radius = given_or(self.trust_radius, count, RUNAWAY_RADIUS)
        limits = []
        for name, x in proposal.direction.items():
            size = block_size(stacks.stacks[name], roles, proposal.weights[name])
            limits.append(linalg.ratio(radius * size, norm(x), jnp.inf))
        bound = constraint_limit(given_or(self.norm_constraint, count, jnp.inf), proposal)
        taken = jnp.minimum(jnp.minimum(rate, bound), jnp.concatenate(limits).min())
        return Rates(dict.fromkeys(stacks.stacks, taken), {}, rate, proposal.feedback.gain)


def given_or(option: Any, count: Array, default: Any) -> Any:
    """An option's value after `count` steps, or `default` if it was left out."""
    return default if option is None else checks.at_step(option, count)


def constraint_limit(bound: Any, proposal: Proposal) -> Array:
    """The largest `η` with `η² uᵀF⁻¹u ≤ bound`."""
    quadratic = jnp.asarray(sum(x.sum() for x in proposal.quadratic.values()))
    return kernels.once(jnp.sqrt(linalg.ratio(bound, quadratic, jnp.inf)))


def block_size(stack: Stack, roles: Roles, weights: Array, small_vectors: bool = False) -> Array:
    """`max(‖W‖ / 4, the norm of new weights)` for each matrix `W` of a stack.

    New weights have columns of length 1, or rows of length 2 where these are looked up.
    """
    new: Any = math.sqrt(stack.width)
    if stack.kind == "table":
        new = jnp.where(stack.among(roles.tables), TABLE_UNIT * math.sqrt(weights.shape[1]), new)
    if stack.kind == "vector" and small_vectors:
        new *= VECTOR_UNIT
    return jnp.maximum(new, norm(weights) / GROWN)


def norm(matrices: Array) -> Array:
    """The Frobenius norm of each matrix of a stack, in shape `(stack, 1, 1)`."""
    return jnp.sqrt(jnp.sum(matrices**2, (1, 2), keepdims=True))
