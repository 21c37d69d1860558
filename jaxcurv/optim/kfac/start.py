"""Scales down weights that start far too large, in place of the first steps.

Some are those that `squashing` finds. The others are an output layer's: random weights on unscaled
features, or beside tiny targets, give outputs that are too large by powers of ten. Steps within a
trust region come down from there slowly: a logit's or Huber's loss has no curvature so far out, and
a log rate's changes by `e` for each unit. But the outputs are affine in those weights and the loss
is convex in the outputs, so smaller weights are better. With a learned variance or one of the
`links` that holds only in part, and the same is done.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.kfac import squashing
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import FIRST_GAIN, Feedback
from jaxcurv.optim.kfac.stacks import Named
from jaxcurv.optim.kfac.stepper import Stepper


class Shares(NamedTuple):
    """What is taken away from the output layers' weights, and from each squashed block's rows."""

    heads: Array
    rows: Named

    @property
    def saturates(self) -> Any:
        """Whether any row has one."""
        return sum(x.sum() for x in self.rows.values()) > 0

    @property
    def any(self) -> Array:
        return (self.heads > 0) | self.saturates

    @property
    def whole(self) -> "Shares":
        """All of each matrix of which these are a part."""
        rows = {k: jnp.sign(x.max(1, keepdims=True)) for k, x in self.rows.items()}
        return Shares(self.heads, rows)


@dataclasses.dataclass(frozen=True)
class Start:
    """For one model's `weights`.

    Attributes:
        heads: The names of its output layers' parameters.
        layers: Those that its features may saturate.
        weights: The trained parameters.
        part: How much of a whole batch the terms of its loss count for.
        tolerance: How many times the loss of zeros an output layer may have.
    """

    heads: frozenset[str]
    layers: squashing.Layers
    weights: Named
    part: Array | float
    tolerance: Array | float

    @classmethod
    def of(cls, stepper: Stepper, weights: Named) -> "Start":
        """It scales nothing unless the rule guards."""
        roles, rule = stepper.roles, stepper.rule
        heads = roles.linear.intersection(weights if rule.guards else ())
        # Steps from far out overshoot a rectifier's bend, and a guarded cross-entropy is bounded.
        tolerance = 2 if roles.rectified else DECADE + (2 - DECADE) * roles.saturating
        part = rule.batch_part(jnp.asarray(roles.terms))
        return cls(heads, stepper.layers, weights, part, tolerance)

    def nothing(self, zero: Array) -> Shares:
        """That `zero` for each share."""
        shapes = {x.name: x.weight.shape[:2] for x in self.layers.squashed}
        return Shares(zero, {k: jnp.broadcast_to(zero, x) for k, x in shapes.items()})

    def suspected(
        self, count: Array, feedback: Feedback, every_row: Callable[[], Statistics], none: Shares
    ) -> Shares:
        """The excess of saturated layers, or else all of the output layers; later, `none`.

        That is once a step has been measured, unless the loss shows that its batch was a lucky one.
        It ends in any case, as a chain may freeze the layers.
        """
        early = ((feedback.first_loss == 0) | feedback.risen) & (count < DECADE**2)

        def search() -> Named:
            excess = replicated(functools.partial(squashing.excess, self.layers))
            found = lax.stop_gradient(excess(every_row(), self.weights, self.part))
            return jax.tree.map(typed_like, found, none.rows)

        if none.rows:
            none = none._replace(rows=lax.cond(early, search, lambda: none.rows))
        tried = early & jnp.logical_not(none.saturates) & bool(self.heads)
        return none._replace(heads=tried.astype(none.heads.dtype))

    def judged(self, suspected: Shares, losses: Iterable[Array], count: Array) -> Shares:
        """What to take, given the `losses` with and without the `whole` of what is `suspected`.

        Saturated layers are trained, and stay, if they have halved the loss; a `part` of a batch
        must show more. An output layer's share starts small, since one batch may be odd. Targets
        that are all zero tell nothing, and a loss that has overflowed exceeds any.
        """
        own, at_zero = losses
        trained = at_zero - own > (1 - jnp.sqrt(self.part) / 2) * abs(at_zero)
        powers = jnp.log10(jnp.where(jnp.isnan(own), jnp.inf, own) / abs(at_zero))
        share = jnp.minimum(FIRST_GAIN * (count + 1) * powers, 1 / 2).astype(suspected.heads.dtype)
        large = (at_zero != 0) & (powers > jnp.log10(self.tolerance))
        heads = jnp.where(large, share * suspected.heads, 0)
        return Shares(heads, {k: ~trained * x for k, x in suspected.rows.items()})

    def scaled(self, flag: Array, shares: Shares, steps: Named) -> Named:
        """`steps`, or on this `flag` the step that only takes those `shares` of the weights."""

        def by_entry(rows: Named, weights: Named) -> Named:
            found = {k: jnp.zeros_like(x) for k, x in weights.items()}
            for place in self.layers.squashed:
                name, shape = place.weight.name, place.weight.shape
                own = jnp.broadcast_to(rows[place.name][:, :, None], shape)
                found[name] = place.weight.put(found[name], own.astype(found[name].dtype))
            return found

        squashed = {x.weight.name: self.weights[x.weight.name] for x in self.layers.squashed}
        taken = dict.fromkeys(self.heads, shares.heads)
        taken |= replicated(by_entry, squashed)(shares.rows, squashed)
        return {
            k: jnp.where(flag, -taken[k] * self.weights[k] if k in taken else 0, x).astype(x.dtype)
            for k, x in steps.items()
        }
