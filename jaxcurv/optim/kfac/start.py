"""Scales down weights that start far too large, in place of the first steps.

Some are those that `features` finds. The others are an output layer's: random weights on unscaled
features, or beside tiny targets, give outputs that are too large by powers of ten. Steps within a
trust region come down from there slowly: a logit's or Huber's loss has no curvature so far out, and
a log rate's changes by `e` for each unit. But the outputs are affine in those weights and the loss
is convex in the outputs, so smaller weights are better. With a learned variance or one of the
`links` that holds only in part, and the same is done. So it is for the other `Roles.last`, if the
gradient agrees: normalised outputs gain nothing from smaller weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.kfac import features
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import FIRST_GAIN
from jaxcurv.optim.kfac.stacks import Named
from jaxcurv.optim.kfac.stepper import Point, Stepper


class Shares(NamedTuple):
    """What weights lose: `heads` for output layers, and `inner · rows` for `features.Layers`."""

    heads: Array
    inner: Array
    rows: Array

    @property
    def any(self) -> Array:
        return jnp.logical_or(self.heads, self.inner)

    @property
    def whole(self) -> "Shares":
        """All of each matrix of which these are a part."""
        rows = self.rows.max(1, keepdims=True, initial=0) > 0
        return Shares(*(x.astype(self.rows.dtype) for x in (self.heads, self.inner, rows)))


@dataclasses.dataclass(frozen=True)
class Start:
    """For one model's `weights`.

    Attributes:
        heads: The names of its output layers' parameters.
        convex: Whether the loss is taken to be so in those.
        offsets: The names of those that `offsets` searches along.
        layers: Those whose weights may be too large for its features.
        weights: The trained parameters.
        part: How much of a whole batch the terms of its loss count for.
        tolerance: How many times the loss of zeros an output layer may have.
        unseen: Whether no gradient has yet reached a layer that reads the features, as none does
            under an output layer of zeros. It is searched when one first does.
    """

    heads: frozenset[str]
    convex: bool
    offsets: frozenset[str]
    layers: features.Layers
    weights: Named
    part: Array | float
    tolerance: Array | float
    unseen: Any

    @classmethod
    def of(cls, stepper: Stepper, weights: Named, before: Statistics) -> "Start":
        """With the statistics `before` this step. It scales nothing unless the rule guards."""
        roles, rule = stepper.roles, stepper.rule
        heads = roles.last.intersection(weights if rule.guards else ())
        # Steps from far out overshoot a rectifier's bend, and a guarded cross-entropy is bounded.
        tolerance = 2 if roles.rectified else DECADE + (2 - DECADE) * roles.saturating
        part = rule.batch_part(jnp.asarray(roles.terms))
        layers = stepper.layers
        unseen = not layers.squashed and sum(before[x.name]["rows"].sum() for x in layers.all) == 0
        convex, own = heads <= roles.linear, heads & roles.offsets
        return cls(heads, convex, own, layers, weights, part, tolerance, unseen)

    def nothing(self, zero: Array) -> Shares:
        """That `zero` for each share."""
        return Shares(zero, zero, jnp.broadcast_to(zero, self.layers.shape))

    def suspected(
        self, at: Point, statistics: Statistics, every_row: Callable[[], Statistics], none: Shares
    ) -> Shares:
        """The `features.excess`, or else all of the output layers, until a step has been measured.

        The output layers are suspected again if the loss shows that its batch was a lucky one. It
        ends in any case, as a chain may freeze the layers.
        """
        early, unmeasured = at.count < DECADE**2, at.feedback.first_loss == 0

        def search() -> Array:
            excess = replicated(functools.partial(features.excess, self.layers))
            # No gradient passes a saturated unit, so the running factors may lack its inputs.
            own = every_row() if self.layers.squashed else statistics
            found = lax.stop_gradient(excess(own, self.weights, self.part))
            return typed_like(found, none.rows)

        rows = none.rows
        if self.layers.all:
            rows = lax.cond(early & (unmeasured | self.unseen), search, lambda: none.rows)
        inner = rows.max(initial=0) > 0
        heads = early & (unmeasured | at.feedback.risen) & bool(self.heads)
        return Shares(heads & ~inner, inner, rows)

    def judged(self, suspected: Shares, losses: Iterable[Array], at: Point) -> Shares:
        """What to take, given the `losses` with and without the `whole` of what is `suspected`.

        Inner layers are trained, and stay, if they take a tenth off the loss. Where saturation may
        leave them stuck for good they must halve it, and a `part` of a batch must show more.
        Shares start small, since one batch may be odd. Targets that are all zero tell nothing of
        an output layer, and a loss that has overflowed exceeds any.
        """
        (own, at_zero), count = losses, at.count
        left = 1 / 2 if self.layers.squashed else 1 - 1 / DECADE
        trained = at_zero - own > (1 - left * jnp.sqrt(self.part)) * abs(at_zero)
        inner = jnp.where(suspected.inner & ~trained, jnp.where(count > 0, 1, FIRST_GAIN), 0)
        powers = jnp.log10(jnp.where(jnp.isnan(own), jnp.inf, own) / abs(at_zero))
        share = jnp.minimum(FIRST_GAIN * (count + 1) * powers, 1 / 2)
        large = suspected.heads & (at_zero != 0) & (powers > jnp.log10(self.tolerance))
        if not self.convex:
            # A convex loss would have `gᵀW ≥ own - at_zero`.
            slope = sum(jnp.sum(at.grads[k] * self.weights[k]) for k in sorted(self.heads))
            large &= ~(DECADE * slope < own - at_zero) | jnp.isinf(own)
        heads, rows = jnp.where(large, share, 0), suspected.rows
        return Shares(heads.astype(rows.dtype), inner.astype(rows.dtype), rows)

    def scaled(self, flag: Array, shares: Shares, shifts: Named, steps: Named) -> Named:
        """`steps`, or on this `flag` one that only takes those `shares` and adds those `shifts`."""

        def by_entry(rows: Array, weights: Named) -> Named:
            found = {k: jnp.zeros_like(x) for k, x in weights.items()}
            for place in self.layers.all:
                name, shape = place.weight.name, place.weight.shape
                own, rows = rows[: shape[0], : shape[1], None], rows[shape[0] :]
                own = jnp.broadcast_to(own, shape)
                found[name] = place.weight.put(found[name], own.astype(found[name].dtype))
            return found

        inner = {x.weight.name: self.weights[x.weight.name] for x in self.layers.all}
        taken = dict.fromkeys(self.heads, shares.heads)
        taken |= replicated(by_entry, inner)(shares.inner * shares.rows, inner)
        own = {k: -x * self.weights[k] for k, x in taken.items()}
        own |= {k: own.get(k, 0) + x for k, x in shifts.items()}
        return {k: jnp.where(flag, own.get(k, 0), x).astype(x.dtype) for k, x in steps.items()}
