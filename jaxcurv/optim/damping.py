"""The damping: how much of the identity each block gets before it is inverted."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.stacks import Named

# The damping that the optimizer chooses for a block, as a share of its mean eigenvalue.
RELATIVE_DAMPING = 0.05


@dataclasses.dataclass(frozen=True)
class Damping:
    """The number or schedule that was `given`, or else a share of each block's mean eigenvalue."""

    given: Any

    def __post_init__(self) -> None:
        checks.check("damping", self.given, checks.NON_NEGATIVE, schedule=True)

    def choose(self, factors: dict[str, Kronecker], count: Array) -> tuple[Named, Array]:
        """The damping of each matrix after `count` steps, and its mean over all entries."""
        if self.given is not None:
            damping = jnp.asarray(checks.at_step(self.given, count)) * 1.0
            return dict.fromkeys(factors, damping), damping
        traces = {name: x.traces() for name, x in factors.items()}
        sizes = {name: float(math.prod(x.shape[1:])) for name, x in factors.items()}
        known = sum(sizes[k] * jnp.sum(x > 0) for k, x in traces.items())
        mean = jnp.asarray(sum(x.sum() for x in traces.values()) / known)
        # Where nothing is known of the curvature, the model's mean is the cautious guess.
        own = {
            k: jnp.where(x > 0, RELATIVE_DAMPING * x / sizes[k], mean) for k, x in traces.items()
        }
        return own, RELATIVE_DAMPING * mean
