"""How far `kfac` goes along the natural gradient.

The Fisher matrix bounds how much a step changes the model's predictions, but only while the model
is linear in it. A layer whose curvature is still small, such as attention at the start, would leap
far beyond that. So each block also has a trust region of its own, relative to its weights' size.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv import linalg
from jaxcurv.layout import Layout
from jaxcurv.optim import curvature, settings
from jaxcurv.optim.curvature import Curvature
from jaxcurv.optim.inputs import Source

Named = dict[str, Array]

MOMENTUM = 0.8
# The trust radius starts here and, after about `SETTLING` steps, falls as `1/√count`.
RADIUS = 0.08
SETTLING = 100
# With a learning rate that the user fixed, the trust region only catches runaway steps.
SAFETY_RADIUS = 0.1


@dataclasses.dataclass(frozen=True)
class StepControl:
    """From gradients to a step; `kfac` explains each field."""

    learning_rate: Any
    momentum: Any
    trust_radius: Any
    norm_constraint: Any

    def __post_init__(self) -> None:
        settings.check("learning_rate", self.learning_rate, settings.NON_NEGATIVE, schedule=True)
        settings.check("momentum", self.momentum, settings.FRACTION)
        settings.check("trust_radius", self.trust_radius, settings.LIMIT, schedule=True)
        settings.check("norm_constraint", self.norm_constraint, settings.LIMIT, schedule=True)
        if self.learning_rate is None and isinstance(self.trust_radius, float):
            settings.check(
                "trust_radius, without a learning_rate", self.trust_radius, settings.NON_NEGATIVE
            )

    @property
    def beta(self) -> Any:
        return MOMENTUM if self.momentum is None else jnp.asarray(self.momentum) * jnp.float32(1)

    def radius(self, count: Array) -> Any:
        """The trust radius after `count` steps."""
        if self.trust_radius is not None:
            return settings.at_step(self.trust_radius, count)
        if self.learning_rate is not None:
            return SAFETY_RADIUS
        return RADIUS * (1 + count / SETTLING) ** -0.5

    def size(self, count: Array) -> Any:
        """The number that sets the length of a step."""
        if self.learning_rate is None:
            return self.radius(count)
        return settings.at_step(self.learning_rate, count)

    def smooth(self, count: Array, total: Named, grads: Named) -> tuple[Named, Named]:
        """The new sum of gradients, and Nesterov's look ahead from it."""
        beta = self.beta
        total = {name: beta * total[name] + x for name, x in grads.items()}
        # With this share, the first step is that of the gradient itself.
        share = (1 - beta ** (count + 1.0)) / (1 - beta ** (count + 2.0))
        return total, {k: (share * (beta * total[k] + x)).astype(x.dtype) for k, x in grads.items()}

    def step(
        self,
        count: Array,
        layout: Layout,
        state: Curvature,
        smoothed: Named,
        direction: Named,
        weights: Named,
    ) -> Named:
        """The step against `direction`, which is `F⁻¹ smoothed`."""
        chosen = self.learning_rate is None
        # Momentum multiplies a steady gradient by `1 / (1 - β)`, so this is the Newton step.
        rate = 1 - self.beta if chosen else self.size(count)
        if self.norm_constraint is not None:
            bound = settings.at_step(self.norm_constraint, count)
            room = linalg.ratio(bound, curvature.inner(smoothed, direction), jnp.inf)
            rate = jnp.minimum(rate, jnp.sqrt(room))

        def allowed(x: Array, weights: Array, unit: float) -> Array:
            # A size that followed the weights from the start would let noise inflate them.
            size = jnp.maximum(unit, _norm(weights) / 4)
            fits = linalg.ratio(self.radius(count) * size, _norm(x), jnp.inf)
            return jnp.minimum(rate, fits).astype(x.dtype)

        # The units are the sizes of the usual initialisations: columns of length 1, or a table's rows.
        rates, loose = {}, dict(direction)
        for block in layout.blocks:
            x = block.take(direction)
            is_table = state.inverses[block.name]["a"].ndim == 2
            unit = 2 * math.sqrt(x.shape[1]) if is_table else math.sqrt(x.shape[2])
            rates[block] = allowed(x, block.take(weights), unit)
            for region in block.regions:
                loose.pop(region.name, None)
        for name, x in loose.items():
            unit = 0.3 * math.sqrt(x.shape[-1] if x.shape else 1)
            rates[name] = allowed(x.reshape(1, 1, -1), weights[name].reshape(1, 1, -1), unit)[
                0, 0, 0
            ]
        least = jnp.min(jnp.concatenate([x.ravel() for x in rates.values()]))
        if not chosen:
            return {name: -least.astype(x.dtype) * x for name, x in direction.items()}
        steps = {k: -rates.get(k, least).astype(x.dtype) * x for k, x in direction.items()}
        for block in layout.blocks:
            block.put(steps, -rates[block] * block.take(direction))
        return steps

    def measure(
        self, source: Source, state: Curvature, grads: Named, step: Named, ratio: Array, gain: Array
    ) -> tuple[Array, Array]:
        """The reduction ratio of `step` on this batch, and the gain that follows from it."""
        loss = source.loss
        assert loss is not None
        before, after = lax.map(lambda t: loss(jax.tree.map(lambda x: t * x, step)), jnp.arange(2))
        bend = curvature.inner(step, curvature.multiply(source.layout, state, step))
        predicted = jnp.abs(curvature.inner(grads, step) + bend / 2)
        found = (before - after) / predicted
        known = jnp.isfinite(found)
        if self.learning_rate is None:
            change = jnp.where(after <= before, 1.25, 0.7)
            gain = jnp.clip(gain * change, 1e-3, 1).astype(gain.dtype)
        return jnp.where(known, found, ratio).astype(ratio.dtype), gain


def _norm(matrices: Array) -> Array:
    return jnp.sqrt(jnp.sum(matrices**2, (1, 2), keepdims=True))
