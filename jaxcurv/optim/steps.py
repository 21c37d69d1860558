"""The step rule: how far `kfac` goes along the natural gradient.

Two bounds shorten the Newton step. The norm constraint limits how much the model's predictions
change, but it holds only while the model is linear in the step: a layer whose curvature is still
small, such as attention at the start, would leap far beyond that. So each block also has a trust
region, relative to the size of its weights.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import checks, linalg
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.stacks import Named, Stack, Stacks, inner

MOMENTUM = 0.8
# The chosen norm constraint, as a share of the loss, and the chosen trust radius.
LOSS_SHARE = 0.01
RADIUS = 0.1
# The radius where no norm constraint is known to back it.
CAUTIOUS_RADIUS = 0.05
# The radius with a given learning rate, where it is only to catch runaway steps.
WIDE_RADIUS = 0.25
# After about this many steps, both bounds shorten the step as `1/√count`, to average out noise.
SETTLING = 200
# A schedule does that instead: the norm constraint stays, and the radius keeps this share.
SCHEDULED_RADIUS = 0.6
# Noisy steps that stay long inflate the weights by their squared length, until units saturate.
# A block shrinks by this many times its step's squared relative length, which offsets that.
DEFLATION = 0.25


class Feedback(NamedTuple):
    """What measured steps have shown.

    Attributes:
        first_loss: The magnitude of the loss at the start; zero until it is measured.
        recent_loss: Its magnitude lately, which one easy batch lowers only so far.
        gain: The share of a full step that is taken. It falls while steps raise their batch's loss.
    """

    first_loss: Array
    recent_loss: Array
    gain: Array


@dataclasses.dataclass(frozen=True)
class StepControl:
    """From gradients to a step; `kfac` explains each field."""

    learning_rate: Any
    schedule: Any
    momentum: Any
    trust_radius: Any
    norm_constraint: Any

    def __post_init__(self) -> None:
        checks.check("learning_rate", self.learning_rate, checks.NON_NEGATIVE, schedule=True)
        checks.check("schedule", self.schedule, checks.NON_NEGATIVE, schedule=True)
        checks.check("momentum", self.momentum, checks.FRACTION)
        checks.check("trust_radius", self.trust_radius, checks.LIMIT, schedule=True)
        checks.check("norm_constraint", self.norm_constraint, checks.LIMIT, schedule=True)

    @property
    def beta(self) -> Any:
        return MOMENTUM if self.momentum is None else self.momentum * jnp.float32(1)

    def smooth(self, count: Array, total: Named, grads: Named) -> tuple[Named, Named]:
        """The new sum of gradients, and Nesterov's look ahead from it."""
        beta = self.beta
        total = {name: beta * total[name] + x for name, x in grads.items()}
        # With this share, the first step is that of the gradient itself.
        share = (1 - beta ** (count + 1.0)) / (1 - beta ** (count + 2.0))
        return total, {k: (share * (beta * total[k] + x)).astype(x.dtype) for k, x in grads.items()}

    def step(
        self,
        stacks: Stacks,
        direction: Named,
        size: Array,
        weights: Named,
        count: Array,
        feedback: Feedback,
    ) -> tuple[Named, Array]:
        """The stacked step and its learning rate, for the `direction` `F⁻¹u` of `size` `uᵀF⁻¹u`."""
        rate, *limits = self._bounds(size, count, feedback)
        steps = self._shorten(stacks, direction, stacks.gather(weights), *limits)
        share = jnp.asarray(1 if self.schedule is None else checks.at_step(self.schedule, count))
        return {name: share.astype(x.dtype) * x for name, x in steps.items()}, share * rate

    def _bounds(self, size: Array, count: Array, feedback: Feedback) -> tuple[Any, Any, Any]:
        """The learning rate, what the norm constraint leaves of it, and the trust radius."""
        bound: Any
        radius: Any
        if self.learning_rate is None:
            # Momentum multiplies a steady gradient by `1 / (1 - β)`, so this is the Newton step.
            rate = feedback.gain * (1 - self.beta)
            settled = reach = (1 + count / SETTLING) ** -0.5
            if self.schedule is not None:
                settled, reach = jnp.ones_like(settled), jnp.maximum(reach, SCHEDULED_RADIUS)
            # Once the loss has fallen tenfold, the bound follows it, or steps would undo the fit.
            scale = jnp.minimum(feedback.first_loss, 10 * feedback.recent_loss)
            known = scale > 0
            bound = jnp.where(known, LOSS_SHARE * scale * (feedback.gain * settled) ** 2, jnp.inf)
            radius = jnp.where(known, RADIUS, CAUTIOUS_RADIUS) * feedback.gain * reach
        else:
            rate, bound, radius = checks.at_step(self.learning_rate, count), jnp.inf, WIDE_RADIUS
        if self.norm_constraint is not None:
            bound = checks.at_step(self.norm_constraint, count)
        if self.trust_radius is not None:
            radius = checks.at_step(self.trust_radius, count)
        allowed = jnp.minimum(rate, jnp.sqrt(linalg.ratio(bound, size, jnp.inf)))
        return allowed if self.learning_rate is None else rate, allowed, radius

    def _shorten(
        self, stacks: Stacks, direction: Named, weights: Named, rate: Array, radius: Array
    ) -> Named:
        """`-rate · direction`, shortened to fit the trust regions; all three are stacked."""
        rates, sizes = {}, {}
        for name, x in direction.items():
            # A size that followed the weights from the start would let noise inflate them.
            sizes[name] = jnp.maximum(self._unit(stacks.stacks[name], x), _norm(weights[name]) / 4)
            rates[name] = jnp.minimum(rate, linalg.ratio(radius * sizes[name], _norm(x), jnp.inf))
        if self.learning_rate is not None:
            least = jnp.concatenate(list(rates.values())).min()
            rates = dict.fromkeys(rates, least)
        steps = {name: -rates[name].astype(x.dtype) * x for name, x in direction.items()}
        if self.schedule is not None and self.learning_rate is None and self.trust_radius is None:
            for name in (name for name, x in stacks.stacks.items() if x.kind != "vector"):
                length = rates[name] * _norm(direction[name]) / sizes[name]
                steps[name] -= (DEFLATION * length**2 * weights[name]).astype(steps[name].dtype)
        return steps

    def _unit(self, stack: Stack, matrices: Array) -> float:
        """The size of new weights. The usual initialisations give a matrix columns of length 1."""
        if stack.kind == "table":
            return 2 * math.sqrt(matrices.shape[1])
        # Scales and shifts repeat what the matrix next to them can do, and their steps add to its.
        held_back = stack.kind == "vector" and self.learning_rate is None
        return math.sqrt(stack.width) * (0.1 if held_back else 1)

    def measure(
        self, loss: Callable[[Named], Array], step: Named, predicted: Array, old: Feedback
    ) -> tuple[Array, Feedback]:
        """The reduction ratio of `step` on this batch, and what follows from it."""
        before, after = lax.map(
            lambda t: loss(jax.tree.map(lambda x: t.astype(x.dtype) * x, step)), jnp.arange(2)
        ).astype(predicted.dtype)
        # A loss that can be negative may start near zero, so the scale can grow; but not by much
        # for one odd batch.
        scale = jnp.clip(abs(before), old.first_loss, 1.5 * old.first_loss)
        scale = jnp.where(old.first_loss > 0, scale, abs(before))
        ratio = (before - after) / abs(predicted)
        # A slight rise says nothing where the gradients come from more than this batch.
        gain = jnp.clip(old.gain * jnp.where(ratio < -0.25, 0.7, 1.25), 1e-3, 1)
        return ratio, Feedback(scale, jnp.maximum(abs(before), old.recent_loss / 4), gain)


def predicted_change(stacks: Stacks, statistics: Statistics, grads: Named, step: Named) -> Array:
    """`gᵀΔ + ΔᵀFΔ / 2` for the step `Δ`."""
    grads, step = stacks.gather(grads), stacks.gather(step)
    bent = {name: x.multiply(step[name]) for name, x in stacks.factors(statistics).items()}
    return inner(step, {name: grads[name] + x / 2 for name, x in bent.items()})


def _norm(matrices: Array) -> Array:
    return jnp.sqrt(jnp.sum(matrices**2, (1, 2), keepdims=True))
