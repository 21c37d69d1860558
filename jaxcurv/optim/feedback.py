"""What the optimizer measures as it goes: the loss, and how long a step the gradients bear out."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.stacks import Named, Stacks, inner

# Steps start at this share of their usual length, since the model may be trained already.
FIRST_GAIN = 0.06
# A gain beyond 1 needs more signal than this, which only a batch with little noise gives.
STEADY = 0.7
# One batch may be odd, so one measurement changes nothing by more than this factor.
CHANGE = 2


class Feedback(NamedTuple):
    """What measured steps have shown.

    Attributes:
        first_loss: The magnitude of the loss at the start; zero until it is measured.
        recent_loss: Its magnitude lately.
        gain: The multiple of the usual step that is taken.
    """

    first_loss: Array
    recent_loss: Array
    gain: Array

    def after_signal(self, signal: Array, share: Array, most: Array) -> "Feedback":
        """Lengthens steps while gradients agree, up to a gain of `most`.

        A gain up to 1 is kept once it is earned. More lasts only while the signal does, and does
        not undo a schedule that takes a `share` of each step.
        """
        signal = jnp.clip(signal, 0, 1)
        earned = jnp.minimum(self.gain * jnp.exp(signal), 1)
        lent = jnp.minimum(self.gain * jnp.exp((share * signal - STEADY) / CHANGE), most)
        return self._replace(gain=jnp.maximum(earned, lent).astype(self.gain.dtype))

    def after_loss(self, loss: Array, ratio: Array) -> "Feedback":
        """Takes in a batch's loss, and the reduction ratio of the step on it."""
        # A loss that can be negative may start near zero, so its scale can grow.
        first = jnp.clip(abs(loss), self.first_loss, CHANGE * self.first_loss)
        # A slight rise says nothing where the gradients come from more than this batch.
        gain = jnp.where(ratio < -1 / CHANGE, self.gain / CHANGE, self.gain)
        return Feedback(
            jnp.where(self.first_loss > 0, first, abs(loss)),
            jnp.maximum(abs(loss), self.recent_loss / CHANGE**2),
            jnp.maximum(gain, FIRST_GAIN**2),
        )


def first_gain(inner_matrices: list[Array]) -> Array:
    """The gain to start with, for the weights of the layers that are not linear in the outputs."""
    blank = jnp.array([~x.any() for x in inner_matrices], bool)
    # A matrix of zeros, such as a new adapter's, is not trained and needs no caution. But if all
    # are zeros, they may only stand in for the weights' shapes.
    return jnp.where(blank.any() & ~blank.all(), 1.0, FIRST_GAIN)


def reduction(loss: Callable[[Named], Array], step: Named, predicted: Array) -> tuple[Array, Array]:
    """The loss before `step`, and its fall over the `predicted` change."""
    before, after = lax.map(
        lambda t: loss(jax.tree.map(lambda x: t.astype(x.dtype) * x, step)), jnp.arange(2)
    ).astype(predicted.dtype)
    return before, (before - after) / abs(predicted)


def predicted_change(stacks: Stacks, statistics: Statistics, grads: Named, step: Named) -> Array:
    """`gᵀΔ + ΔᵀFΔ / 2` for the step `Δ`."""
    grads, step = stacks.gather(grads), stacks.gather(step)
    bent = {name: x.multiply(step[name]) for name, x in stacks.factors(statistics).items()}
    return inner(step, {name: grads[name] + x / 2 for name, x in bent.items()})
