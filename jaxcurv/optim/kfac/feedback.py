"""What the optimizer measures as it goes: the loss, and how long a step the gradients bear out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import kernels, linalg
from jaxcurv.optim.kfac.damping import DECADE

# The gain starts here, since the model may be trained already, and is never below its square.
FIRST_GAIN = 0.06
# A gain above 1 grows only while gradients agree more than this, as those of a full batch do.
STEADY = 0.7


class Feedback(NamedTuple):
    """What measured steps have shown.

    Attributes:
        first_loss: The loss's size at the start, up to a ceiling; zero until it is measured.
        recent_loss: Its size lately.
        gain: The multiple of the usual step that is taken.
    """

    first_loss: Array
    recent_loss: Array
    gain: Array

    @property
    def remaining(self) -> Array:
        """`min(10 · recent_loss / first_loss, 1)`, which falls as a fit becomes exact."""
        found = linalg.ratio(DECADE * self.recent_loss, self.first_loss, 1.0)
        return jnp.clip(found, jnp.finfo(found.dtype).eps ** 2, 1)

    @property
    def scale(self) -> Array:
        """The larger of the two losses."""
        return jnp.maximum(self.first_loss, self.recent_loss)

    @property
    def risen(self) -> Array:
        """Whether the loss is over ten times its first."""
        return self.recent_loss > DECADE * self.first_loss

    def next_gain(self, agreement: Array, share: Array, most: Array) -> Array:
        """`min(gain · exp(s), 1)` for the `agreement` `s` of successive gradients, or more.

        Up to `most`, the gain is at least `gain · exp((share · s - 0.7) / 2)`. The schedule's
        `share` keeps that from undoing the schedule.
        """
        s = jnp.clip(agreement, 0, 1)
        usual = jnp.minimum(self.gain * jnp.exp(s), 1)
        steady = jnp.minimum(self.gain * jnp.exp((share * s - STEADY) / 2), most)
        return jnp.maximum(usual, steady).astype(self.gain.dtype)

    def halved(self) -> "Feedback":
        return self._replace(gain=jnp.maximum(self.gain / 2, FIRST_GAIN**2))

    def refuses(self, size: Array, rise: Array) -> Array:
        """Whether a step whose batch shows this `rise` costs a whole loss, and can be halved."""
        ruins = jnp.isfinite(size) & ~(rise <= jnp.maximum(self.scale, size))
        return ruins & (self.gain > FIRST_GAIN**2)

    def after_loss(
        self, loss: Array, ratio: Array, scale: Array, curvature_left: Any, picked: Any = False
    ) -> "Feedback":
        """Takes in a batch's loss, its step's reduction ratio, and its `scale` as a first loss.

        A rise, from the last batch or by the step, counts only by the `curvature_left`. It may be
        one rare mistake, or the price of a step that serves such mistakes. A batch that was
        `picked` for its gradient is no sample of the recent loss.
        """
        scale = scale.astype(self.first_loss.dtype)
        # The targets may grow, and a loss that can be negative may start near zero. One batch may
        # be odd, so a rise counts once two measurements show it.
        first = jnp.maximum(self.first_loss, jnp.minimum(scale, self.recent_loss))
        seen = jnp.maximum(abs(loss), self.recent_loss / DECADE)
        rise = curvature_left * (seen - self.recent_loss)
        recent = jnp.minimum(seen, self.recent_loss + rise.clip(0)).astype(seen.dtype)
        recent = jnp.where(picked, self.recent_loss, recent)
        return Feedback(
            jnp.where(self.first_loss > 0, first, scale),
            jnp.where(self.first_loss > 0, recent, seen),
            # A rise of less than the predicted change says little: momentum serves other batches.
            jnp.where(curvature_left * ratio < -1, self.halved().gain, self.gain),
        )


@jax.jit
def first_gain(inner_matrices: list[Array]) -> Array:
    """The gain to start with, for the weights of the layers that are not linear in the outputs."""
    blank = kernels.row_sums([abs(x[None]) for x in inner_matrices]) == 0
    # A matrix of zeros, such as a new adapter's, is not trained and needs no caution. But if all
    # are zeros, they may only stand in for the weights' shapes.
    return jnp.where(blank.any() & ~blank.all(), 1.0, FIRST_GAIN)
