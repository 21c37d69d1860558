"""Scales down an output layer that starts far worse than zeros would.

Random weights on unscaled features, or beside tiny targets, give outputs that are too large by
powers of ten. Steps within a trust region come down from there slowly: a logit's or Huber's loss
has no curvature so far out, and a log rate's changes by `e` for each unit. But the outputs are
affine in those weights and the loss is convex in the outputs, so smaller weights are better.
With a learned variance or one of the `links` that holds only in part, and the same is done.
"""

import math
from collections.abc import Collection

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import FIRST_GAIN, Feedback
from jaxcurv.optim.kfac.stacks import Named


def is_open(count: Array, feedback: Feedback) -> Array:
    """Whether no step has been measured, or the loss shows that the first batch was a lucky one.

    It ends in any case, as a chain may freeze the layer.
    """
    return ((feedback.first_loss == 0) | feedback.risen) & (count < DECADE**2)


def excess(loss: Array, at_zero: Array, rectified: bool = False) -> Array:
    """The powers of ten by which `loss` exceeds that of zero weights, if large, and else 0.

    A batch whose targets are all zero tells nothing. A loss that has overflowed exceeds any.
    Large is tenfold, or twofold if `rectified`, since steps from there overshoot the bend.
    """
    loss, at_zero = lax.stop_gradient((loss, at_zero))
    powers = jnp.log10(jnp.where(jnp.isnan(loss), jnp.inf, loss) / abs(at_zero))
    return jnp.where((at_zero != 0) & (powers > math.log10(2 if rectified else DECADE)), powers, 0)


def share(count: Array, excess: Array) -> Array:
    """What a step takes of the weights. It starts small, since one batch may be odd."""
    return jnp.minimum(FIRST_GAIN * (count + 1) * excess, 1 / 2)


def scaled(
    flag: Array, share: Array | float, linear: Collection[str], weights: Named, steps: Named
) -> Named:
    """`steps`, or on this `flag` the step that only takes a share of the `linear` weights away."""
    return {
        k: jnp.where(flag, -share * weights[k] if k in linear else 0, x).astype(x.dtype)
        for k, x in steps.items()
    }
