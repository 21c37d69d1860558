"""A trust region for each weight of an input whose scale is far below the others'.

Such an input may be in small units, and need large weights. Or it may be quiet for now, and later
as large as any other. Then weights that had fitted its jitter would ruin the outputs, and a step by
the old factors would overshoot. So its weights move in proportion to their size: a steady gradient
grows them geometrically, and noise hardly does.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import linalg

# An input is small if its entry on `A⁻¹`'s diagonal is this many times the least.
SMALL = 100


def limited(
    step: Array, weights: Array, factor: Array, inverse: Array, radius: Array, biased: np.ndarray
) -> Array:
    """A stack's `step`, with each small input's row within `radius` of that row's size.

    `factor` and `inverse` are `A` and its damped inverse. The last two are `(stack, 1)`.
    """
    own, (_, inputs, outputs) = linalg.diagonal(inverse), step.shape
    bias = biased & (np.arange(inputs) == inputs - 1)[None]
    small = ~bias & (own > SMALL * own.min(1, keepdims=True))
    moves, sizes = jnp.sum(step**2, 2), jnp.sum(weights**2, 2)
    usual = jnp.mean(sizes, 1, where=~small, keepdims=True).clip(min=outputs / inputs)
    shares = jnp.sqrt(linalg.ratio(radius**2 * jnp.maximum(sizes, usual), moves, 1.0))
    kept = jnp.where(small, shares.clip(max=1), 1)
    if linalg.is_blocked(factor) or not biased.any():
        return step * kept[:, :, None]
    # The bias was to undo what the whole step does to the inputs' means.
    means = linalg.ratio(factor[:, -1], factor[:, -1, -1:])
    undone = jnp.sum((means * (1 - kept))[:, :, None] * step, 1, keepdims=True)
    return step * kept[:, :, None] + bias[:, :, None] * undone
