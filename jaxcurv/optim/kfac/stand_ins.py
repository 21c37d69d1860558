"""The curvature to step by, for losses whose own curvature is not in the units of their Hessian."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, replicas
from jaxcurv._estimation.passes import Passes
from jaxcurv._matrices import sums
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.families import OF_LOSSES
from jaxcurv._tracing.marks import Noise
from jaxcurv.optim.kfac import secant
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.stacks import Stacks


def directions(
    passes: Passes, key: Array, any_scale: bool, steps: Any = math.inf
) -> Callable[[Any], list[Array]]:
    """Those of `passes`, with `secant`'s for robust losses.

    Where no given rate or bound relies on its scale, so that `any_scale` will do, the curvature of
    an `identity_loss` is divided by twice its `spread` after this many `steps`.
    """
    axis_name, usual = passes.options.axis_name, passes.directions
    replica, share = replicas.replica_index(axis_name), 1 / passes.count if passes.mode.exact else 1

    def stand_in(number: int) -> Callable[[Array, Any], Array]:
        mark = passes.plan.model.marks[number]
        outputs, weights = passes.outputs[number], passes.weights[number]
        if mark.loss in OF_LOSSES and any_scale:
            scale = lax.rsqrt(2 * spread(outputs[..., 0], weights, axis_name, steps))
            return lambda s, _: scale.astype(s.dtype) * s
        if passes.mode.needs == "gradient" or not secant.applies(mark.loss):
            return lambda s, _: s
        replaced = secant.replacement(
            mark.loss, outputs, passes.targets[number], weights, axis_name
        )
        # The modes' own noise comes from the numbers that are not negative.
        own = jax.random.fold_in(key, jnp.int32(-1 - number))
        return lambda s, index: replaced(
            s, Noise(jax.random.fold_in(own, index), replica, mark.example_axis), share
        )

    rules = [stand_in(number) for number in range(len(passes.outputs))]
    return lambda index: [rule(s, index) for rule, s in zip(rules, usual(index), strict=True)]


def raised(stacks: Stacks, batch: Statistics, slope: Array, loss: Array) -> Statistics:
    """A `batch`'s statistics, with a multiple of `G` in place of the terms that give no curvature.

    A loss that is zero at best has `‖g‖² ≤ 2 · loss · tr H`. The multiple is that by which the
    factors fall short of this, and up to ten times more, since the bound is a loose one.
    """
    trace = jnp.sum(math.prod(stacks.traces(stacks.factors(batch))))
    short = linalg.ratio(slope * linalg.ratio(slope, trace), 2 * loss).clip(1)
    times = short * short.clip(max=DECADE)
    times = jnp.where(jnp.isfinite(times), times, 1)
    return sums.map_part(lambda x: times.astype(x.dtype) * x, sums.of_cotangents, batch)


def spread(
    losses: Array, weights: Array, axis_name: replicas.AxisName, steps: Any = math.inf
) -> Array:
    """The losses' mean absolute deviation, or one loss's share of their size if that is more.

    The empirical Fisher has the units of a squared loss. For squares it is twice the loss times
    the Hessian. Their spread is of the losses' size, and is the same if a constant is added.
    Under a new output layer they may all be equal, and factors that are too large would linger. So
    in the first `steps` that share is at least a tenth, and then falls as `1 / steps²`.
    """
    losses = lax.stop_gradient(losses).astype(linalg.statistics_dtype(losses.dtype))
    live = weights > 0

    def total(x: Any) -> Array:
        return replicas.pmean(jnp.sum(jnp.where(live, x, 0)), axis_name)

    def mean(x: Array) -> Array:
        return linalg.ratio(total(weights * x), total(weights))

    count = replicas.replica_count(axis_name) * total(jnp.ones_like(losses))
    count = count.clip(max=DECADE * jnp.maximum(jnp.asarray(steps, count.dtype) / DECADE, 1) ** 2)
    found = jnp.maximum(mean(abs(losses - mean(losses))), linalg.ratio(mean(abs(losses)), count))
    return jnp.where(found > 0, found, 1)
