"""How `natural_gradient` chooses its damping and its step, for two kinds of loss.

An ordinary loss can be evaluated along the direction, so its steps are searched for and its damping
follows Levenberg and Marquardt. A score function's value does not change with the parameters, so
its steps are bounded in the Fisher metric, and shortened while each undoes the last.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import checks, linalg
from jaxcurv.optim.natural_gradient.local import Direction, Path

# Momentum remembers this many steps at first, and at most. A long memory slows the first steps, but
# later it reaches the directions whose curvature is below the least damping.
MEMORY = 10, 100
# The first damping, as a share of the matrix's trace.
FIRST_DAMPING = 1e-4
# The shares of the full step that are tried, and what each does to the damping if it is the best.
SHARES, DAMPING_FACTORS = (0.0, 1.0, 0.5, 0.25, 0.1), (4.0, 0.5, 1.0, 2.0, 4.0)
# What the gain is multiplied by when the last step proves to help on the next batch, or to harm.
HELPED, HARMED = 1.08, 0.88
LEAST_GAIN = 0.01
# With no schedule, the full step is at most `1 / (1 + count / HALF_STEPS)`, which averages batches.
HALF_STEPS = 50

# For scores, and for each unit of weight: the bound on a step's squared length, and the damping
# after a step of that length. Shorter steps need less of it, down to the last.
SCORE_BOUND, SCORE_DAMPING, LEAST_SCORE_DAMPING = 0.1, 0.1, 1e-3
# By how much the logarithm of the rate follows the cosine between successive directions.
AGILITY = 0.1


class Choice(NamedTuple):
    """The step is `bend - rate · φ`, and the next momentum `kept · φ`. The rest is state."""

    rate: Array
    kept: Array
    damping: Array
    gain: Array
    finite: Any = True
    bend: Any = 0.0


@dataclasses.dataclass(frozen=True)
class Settings:
    """The user's choices at one step; `None` leaves one to the rule."""

    learning_rate: Any
    schedule: Any
    damping: Any
    norm_constraint: Any

    def __post_init__(self) -> None:
        for name in ("learning_rate", "damping"):
            checks.check(name, getattr(self, name), checks.NON_NEGATIVE, schedule=True)
        checks.multiplier(self.schedule)
        checks.check("norm_constraint", self.norm_constraint, checks.LIMIT, schedule=True)

    def at(self, name: str, count: Array, default: Any) -> Any:
        value = getattr(self, name)
        return default if value is None else checks.at_step(value, count)


def _longest(bound: Any, size: Array) -> Array:
    return jnp.sqrt(linalg.ratio(bound, size, jnp.inf))


@dataclasses.dataclass(frozen=True)
class Search:
    """The rule for ordinary losses."""

    settings: Settings
    count: Array

    def momentum(self) -> Any:
        return 1 - 1 / jnp.minimum(MEMORY[0] + self.count / 2, MEMORY[1])

    def damping(self, last: Array, magnitude: Array) -> Array:
        return jnp.where(last > 0, last, FIRST_DAMPING * magnitude)

    def choose(self, found: Direction, damping: Array, gain: Array, path: Path) -> Choice:
        settings, count, one = self.settings, self.count, jnp.ones_like(damping)
        share = settings.at("schedule", count, 1)
        gain = jnp.where(gain > 0, gain, 1)
        longest = _longest(settings.at("norm_constraint", count, jnp.inf), found.size)
        falls = settings.schedule is None and settings.damping is None
        rate = jnp.minimum(gain, 1 / (1 + count / HALF_STEPS)) if falls else gain
        full = one * share * jnp.minimum(settings.at("learning_rate", count, rate), longest)
        if settings.learning_rate is not None and settings.damping is not None:
            return Choice(full, kept=one, damping=damping, gain=gain)

        shares = jnp.array(SHARES[: None if settings.learning_rate is None else 2], one.dtype)
        # One jitter may hardly change the loss by chance, and would again while no step is taken.
        jitter = (1 - 2 * (count % 2)).astype(one.dtype)
        trials = jnp.array([(x, 0, 0) for x in shares] + [(0, full, 0), (0, 0, jitter)])
        (*tried, undone, rounded), bend = path.losses(full, trials)
        losses = jnp.stack(tried)
        best = jnp.argmin(jnp.where(jnp.isfinite(losses), losses, jnp.inf))
        # Where the loss's rounding hides both the promise and the result, the model is trusted.
        # Otherwise chance would raise the damping, and shorter steps be hidden all the more.
        rounding = 8 * (jnp.finfo(losses.dtype).eps * abs(losses[0]) + abs(rounded - losses[0]))
        hidden = (abs(full * found.slope) <= rounding) & (losses[1] <= losses[0] + rounding)
        best = jnp.where(hidden, 1, best)
        # One batch cannot show that a step has fitted its noise, but the next one can.
        gain = jnp.clip(
            gain * jnp.where(undone < losses[0] - rounding, HARMED, HELPED), LEAST_GAIN, 1
        )
        damping *= jnp.array(DAMPING_FACTORS, one.dtype)[best]
        # Where steps fit noise, the damping stays near what a step promises, which is that noise.
        damping = jnp.maximum(damping, (1 - found.exact) * (1 - gain) * found.slope)
        # Such steps would wander along directions that no data determine, so they only lower it.
        taken = jnp.where(hidden & found.flat & (settings.damping is None), 0, shares[best])
        finite = jnp.isfinite(losses[0])
        return Choice(taken * full, taken, damping, gain, finite=finite, bend=taken**2 * bend)


@dataclasses.dataclass(frozen=True)
class Bound:
    """The rule for score functions, whose weights add up to `weight`. Its gain is the rate."""

    settings: Settings
    count: Array
    weight: Array

    def momentum(self) -> Any:
        return 1 - 1 / MEMORY[0]

    def damping(self, last: Array, magnitude: Array) -> Array:
        return jnp.where(last > 0, last, SCORE_DAMPING * self.weight)

    def choose(self, found: Direction, damping: Array, gain: Array, path: Path) -> Choice:
        settings, count, one = self.settings, self.count, jnp.ones_like(damping)
        bound = SCORE_BOUND * self.weight if settings.learning_rate is None else jnp.inf
        longest = _longest(settings.at("norm_constraint", count, bound), found.size)
        # The first step is as long as the bound allows, which frees the rate of the cost's unit.
        cosine = linalg.ratio(found.last_slope, jnp.sqrt(found.last_size) * jnp.sqrt(found.size))
        followed = gain * jnp.exp(AGILITY * jnp.clip(cosine, -1, 1))
        # One wild batch must not lower it for good.
        gain = jnp.where(gain > 0, jnp.minimum(followed, jnp.maximum(longest, 0.8 * gain)), longest)
        gain = jnp.where(jnp.isfinite(gain), gain, 0)
        rate = jnp.minimum(settings.at("learning_rate", count, gain), longest)
        rate *= one * settings.at("schedule", count, 1)
        # A long step would follow a batch's noise far into the directions that it hardly samples.
        reach = jnp.sqrt(linalg.ratio(rate**2 * found.size, SCORE_BOUND * self.weight))
        damping = self.weight * jnp.clip(SCORE_DAMPING * reach, LEAST_SCORE_DAMPING, SCORE_DAMPING)
        return Choice(rate, kept=one, damping=damping, gain=gain)


@dataclasses.dataclass(frozen=True)
class Either:
    """`bound` where the batch's weights are `signed`, as returns are, and else `search`.

    A loss with negative weights has no minimum, so a search would run away along it.
    """

    signed: Array
    bound: Bound
    search: Search

    def _pick(self, ask: Callable[[Bound | Search], Any]) -> Any:
        return jax.tree.map(
            lambda x, y: jnp.where(self.signed, x, y), ask(self.bound), ask(self.search)
        )

    def momentum(self) -> Any:
        return self._pick(lambda rule: rule.momentum())

    def damping(self, last: Array, magnitude: Array) -> Array:
        return self._pick(lambda rule: rule.damping(last, magnitude))

    def choose(self, found: Direction, damping: Array, gain: Array, path: Path) -> Choice:
        return self._pick(lambda rule: rule.choose(found, damping, gain, path))
