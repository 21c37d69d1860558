"""Takes the caller's gradient apart, so that its rounding is never divided by a tiny damping."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv.optim.natural_gradient.systems import dot, dots

# Two evaluations of a gradient agree if they are within this many times their measured rounding.
_MARGIN = 8


class Chain(NamedTuple):
    """`grads = scale · ∇loss + added`, as earlier links of a chain or the caller have left them.

    Attributes:
        scale: Positive, and other than 1 only if nothing was added.
        added: Exactly zero where it is within rounding.
        curvature: `‖added‖ / ‖params‖`, which it has if it is weight decay.
    """

    scale: Array
    added: Array
    curvature: Array

    @classmethod
    def of(cls, grads: Array, own: Array, exact: Array, params: Array) -> "Chain":
        """`own` is `∇loss` as the caller would compute it, and `exact` at full precision."""

        lost, apart = own - exact, grads - own
        length, rounding, along = dots((own, own), (lost, lost), (grads, own))
        bound = _MARGIN**2 * (rounding + jnp.finfo(length.dtype).eps ** 2 * length)
        scale = linalg.ratio(along, length)
        across, reached = grads - scale * own, jnp.where(apart != 0, params, 0)
        far, left, size = dots((apart, apart), (across, across), (reached, reached))
        same, scaled = far <= bound, (scale > 0) & (left <= scale**2 * bound)
        added = jnp.where(same | scaled, 0, apart)
        curvature = jnp.where(same | scaled, 0, jnp.sqrt(linalg.ratio(far, size)))
        return cls(jnp.where(scaled & ~same, scale, 1), added, curvature)

    def objective(self, loss: Array, step: Array) -> Array:
        """That of which `grads` is the gradient, given the `loss` after a `step`."""
        return self.scale * loss + dot(self.added + self.curvature / 2 * step, step)
