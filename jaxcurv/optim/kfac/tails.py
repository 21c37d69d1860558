"""How a loss's curvature changes far from zero, where a quadratic model of it stops holding."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas
from jaxcurv._tracing.families import BY_NAME, POISSON
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Mark


class Tails(NamedTuple):
    """Each is a share of the losses' weights.

    Attributes:
        saturating: Of those whose curvature vanishes as they fall, as a cross-entropy's does.
        exponential: Of those whose curvature changes by a factor for each unit of their outputs,
            as that of a logit or a log rate does.
    """

    saturating: Any
    exponential: Any


def shares(model: Model, weighed: bool, axis_name: replicas.AxisName) -> Tails:
    """Unless the losses are `weighed` on the model's batch, each mark counts alike."""
    each = list(map(_of_mark, model.marks))
    if len(set(each)) == 1 or not weighed:
        return Tails(*(sum(flags) / len(each) for flags in zip(*each, strict=True)))
    sums = jnp.stack([abs(w).sum().astype(jnp.float32) for w in model.weights(axis_name)])
    sums = replicas.pmean(sums, axis_name)
    return Tails(*linalg.ratio(jnp.sum(sums[:, None] * jnp.array(each), 0), sums.sum()))


def even_odds(model: Model, axis_name: replicas.AxisName) -> Array:
    """`Σ w log(classes)`: what cross-entropies would be at outputs of zero."""
    classes = (x.emit.inputs[0].size / max(x.op.outputs[0].size, 1) for x in model.marks)
    pairs = zip(classes, model.weights(axis_name), strict=True)
    return replicas.pmean(sum(math.log(max(n, 2)) * abs(w).sum() for n, w in pairs), axis_name)


def _of_mark(mark: Mark) -> Tails:
    """A loss of the user's own is told by its slope at outputs of 0, ±10 and ±20."""
    loss = mark.loss
    if loss.name in BY_NAME or loss.link or loss.scored:
        return Tails(loss.saturates, loss.saturates or loss is POISSON)

    @jax.jit
    def probe() -> tuple[Array, Array]:
        z, *others = (jnp.zeros(x.shape, x.aval.dtype) for x in mark.emit.inputs)
        # These are hard labels, whether they are classes, signs or one-hot rows.
        labels = [x.at[..., 0].set(1) if x.shape == z.shape else jnp.ones_like(x) for x in others]

        def slope(outputs: Array) -> Array:
            return abs(loss.gradient(outputs.astype(z.dtype), *labels)).max()

        saturates = 1000 * slope(-20 * jnp.sign(loss.gradient(z, *labels))) < slope(z)
        steepens = [slope(z + 2 * x) > 1000 * slope(z + x) for x in (-10, 10)]
        return saturates, saturates | steepens[0] | steepens[1]

    with jax.core.eval_context():
        return Tails(*map(bool, probe()))
