"""Nesterov's momentum, and what it shows of how far successive gradients agree."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv._core.sharding import replicated
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.stacks import Named

# The chosen momentum remembers `1 / (1 - β) = √count` steps, up to this many. At the start
# gradients go stale quickly, and later there is more noise to average out.
MEMORY = 10


class Smoothing(NamedTuple):
    """How the step after `count` others renews the sum `m` of gradients: `m ← βm + weight · g`."""

    count: Array  # type: ignore[assignment]
    beta: Array
    weight: Array

    @property
    def newton(self) -> Array:
        """The rate that takes Newton's step on a steady gradient."""
        return (1 - self.beta) / self.weight

    @property
    def _share(self) -> Array:
        """With this share of the look ahead, the first step is that of the gradient itself."""
        return (1 - self.beta ** (self.count + 1.0)) / (1 - self.beta ** (self.count + 2.0))

    def add(self, total: Named, grads: Named, good: Any = True, share: Any = 1) -> Named:
        """The sum with a `share` of `grads`; the old one, unless the step is `good`."""
        beta = jnp.where(good, self.beta, 1)
        added = {k: jnp.where(good, share * self.weight * grads[k], 0) for k in total}
        return {k: (beta * x + added[k]).astype(x.dtype) for k, x in total.items()}

    def smooth(self, total: Named, grads: Named) -> Named:
        """The look ahead `u` from the new sum."""
        ahead = self.add(self.add(total, grads), grads)
        return {k: (self._share * ahead[k]).astype(x.dtype) for k, x in grads.items()}

    def agreement(self, quadratic: Array, overlap: Array) -> Array:
        """About 1 where successive gradients are equal, and 0 where they are independent.

        `quadratic` is `uᵀF⁻¹u`, and `overlap` is `mᵀF⁻¹u` for the sum `m` before this step. Their
        ratio has a known value in either case. Steps that overshoot make the result negative.
        """
        beta, count = self.beta, self.count
        steady, power = ((1 - b**count) / (1 - b) for b in (beta, beta**2))
        if_equal = steady / (1 + beta + beta**2 * steady)
        if_noise = beta**2 * power / ((1 + beta) ** 2 + beta**4 * power)
        found = self._share * linalg.ratio(overlap, quadratic)
        # After one huge gradient the sum outweighs those that follow, which is no agreement.
        newest = (1 - beta**2 * found) / (1 - beta**2 * if_equal)
        return jnp.minimum(linalg.ratio(found - if_noise, if_equal - if_noise), newest)


@dataclasses.dataclass(frozen=True)
class Momentum:
    """A sum of gradients whose decay `β` was `given`, or else grows with the count of steps.

    The chosen one remembers at least `first_memory` steps.
    """

    given: Any
    first_memory: int

    def __post_init__(self) -> None:
        checks.check("momentum", self.given, checks.FRACTION)

    def at(self, count: Array, curvature_left: Array | float = 1) -> Smoothing:
        """The chosen memory is divided by `curvature_left`, up to a tenth of the steps so far.

        A classifier with little curvature left learns from rare mistakes. Were they forgotten
        between batches, the bounds would shorten their steps alone, and so bias the predictions.
        """
        if self.given is not None:
            return Smoothing(count, self.given * jnp.float32(1), jnp.float32(1))
        steps = count.astype(jnp.float32)
        usual = jnp.clip(jnp.sqrt(steps), self.first_memory, MEMORY)
        memory = jnp.maximum(usual, jnp.minimum(usual / curvature_left, steps / DECADE))
        return Smoothing(count, 1 - 1 / memory, usual / memory)

    def shortened(self, usual: Smoothing, flag: Any, total: Named, grads: Named) -> Smoothing:
        """On this `flag`, the chosen sum forgets what exceeds that of gradients as long as these.

        Gradients that fall faster than it decays would else carry the steps past the minimum.
        """
        if self.given is not None or flag is False:
            return usual
        now, before = map(replicated(kernels.length), (grads, total))
        share = linalg.ratio(now, usual.newton * before, 1.0).astype(usual.beta.dtype)
        beta = jnp.clip(share * usual.beta, 1 / 2, usual.beta)
        return usual._replace(beta=jnp.where(flag, beta, usual.beta))
