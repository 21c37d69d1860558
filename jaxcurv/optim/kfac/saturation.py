"""How far a loss *saturates*: its curvature vanishes as it falls, as a cross-entropy's does."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas
from jaxcurv._tracing.families import BY_NAME
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Mark


def share(model: Model, weighed: bool, axis_name: replicas.AxisName) -> Any:
    """The share of the weights on losses that saturate.

    Unless the losses are `weighed` on the model's batch, each mark counts alike.
    """
    each = list(map(saturates, model.marks))
    if len(set(each)) == 1 or not weighed:
        return sum(each) / len(each)
    sums = jnp.stack([abs(w).sum().astype(jnp.float32) for w in model.weights(axis_name)])
    sums = replicas.pmean(sums, axis_name)
    return linalg.ratio(jnp.sum(sums * jnp.array(each)), sums.sum())


def even_odds(marks: Sequence[Mark], weights: Sequence[Array]) -> Array:
    """`Σ w log(classes)`: what cross-entropies would be at outputs of zero."""
    classes = (x.emit.inputs[0].size / max(x.op.outputs[0].size, 1) for x in marks)
    pairs = zip(classes, weights, strict=True)
    return sum((math.log(max(n, 2)) * abs(w).sum() for n, w in pairs), jnp.zeros(()))


def saturates(mark: Mark) -> bool:
    """A loss of the user's own does if its slope has all but vanished 20 units downhill from 0."""
    loss = mark.loss
    if loss.name in BY_NAME or loss.link or loss.scored:
        return loss.saturates

    @jax.jit
    def probe() -> Array:
        z, *others = (jnp.zeros(x.shape, x.aval.dtype) for x in mark.emit.inputs)
        # These are hard labels, whether they are classes, signs or one-hot rows.
        labels = [x.at[..., 0].set(1) if x.shape == z.shape else jnp.ones_like(x) for x in others]
        near = loss.gradient(z, *labels)
        far = loss.gradient((-20 * jnp.sign(near)).astype(z.dtype), *labels)
        return 1000 * abs(far).max() < abs(near).max()

    with jax.core.eval_context():
        return bool(probe())
