"""Where χ², minimised over the other parameters, has risen by a given amount."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._analysis.curves.chi_square import HalfChiSquare
from jaxcurv._analysis.curves.spread import Spread
from jaxcurv._core import kernels, linalg
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv.optim.minimize import result
from jaxcurv.optim.minimize.implicit import solve

# The most fits for one end. Until the end is passed, each goes at most this many times as far.
_FITS, _GROWTH = 100, 1.5


class _Search(NamedTuple):
    """Distances from the minimum. `x` is the fit at `inner`; `rise` is `√Δχ²` at `last`."""

    fits: Array
    trial: Array
    inner: Array
    outer: Array
    last: Array
    rise: Array
    x: Array
    done: Array


@kernels.jit(static_argnames="max_steps")
def ends(
    loss: HalfChiSquare,
    leaves: Leaves,
    box: tuple[Array, Array],
    spread: Spread,
    size: Array,
    indices: Array,
    sigmas: Array,
    max_steps: int,
) -> tuple[Array, Array]:
    """The low and the high ends for the entries at `indices`. `size` is `√χ²` at the `leaves`.

    `√Δχ²` is nearly linear in the distance, so the secant method finds them, inside a bracket.
    """
    best = ravel(leaves)
    eps, errors = jnp.finfo(best.dtype).eps, spread.errors(jnp.diag(spread.units))

    def end(task: tuple[Array, Array]) -> Array:
        index, sign = task
        own, centre = jnp.arange(len(best)) == index, best[index]
        bound = jnp.where(sign > 0, box[1][index], box[0][index])
        room = abs(bound - centre)

        def place(distance: Array) -> Array:
            return jnp.where(distance >= room, bound, centre + sign * distance)

        def improve(old: _Search) -> _Search:
            trial, value = old.trial, place(old.trial)
            start, lower, upper = (jnp.where(own, value, x) for x in (old.x, *box))
            point, _, reason, _ = solve(loss, unravel(start, leaves), (lower, upper), max_steps)
            squares = (point.size - size) / spread.scale * ((point.size + size) / spread.scale)
            rise = jnp.where(reason >= result.BAD_LOSS, jnp.inf, jnp.sqrt(squares.clip(min=0)))
            within = rise < sigmas
            inner, outer = jnp.where(within, trial, old.inner), jnp.where(within, old.outer, trial)
            secant = trial + (sigmas - rise) * linalg.ratio(
                1, (rise - old.rise) / (trial - old.last), jnp.inf
            )
            # A pole or a barrier may lie ahead, most of all at 0, so the search walks there.
            stride = jnp.maximum(abs(value) / 2, jnp.maximum(guess / 20, 2 * eps * abs(centre)))
            far = jnp.minimum(jnp.minimum(_GROWTH * trial, trial + stride), room)
            otherwise = jnp.where(jnp.isinf(outer), far, (inner + outer) / 2)
            usable = (inner < secant) & (secant < jnp.where(jnp.isinf(outer), far, outer))
            found = abs(rise - sigmas) <= eps**0.5 * sigmas
            following = jnp.where(found, trial, jnp.where(usable, secant, otherwise))
            done = (
                (place(following) == value) & (found | (trial >= room) | jnp.isfinite(outer))
            ) | (outer - inner <= eps**0.5 * inner)
            x = jnp.where(within, point.x, old.x)
            return _Search(
                old.fits + 1, following, inner, outer, last=trial, rise=rise, x=x, done=done
            )

        zero = jnp.zeros_like(centre)
        guess = jnp.where(jnp.isinf(errors[index]), abs(centre) + (centre == 0), errors[index])
        trial = jnp.minimum(
            jnp.maximum(jnp.minimum(sigmas, 1 / 4) * guess, 4 * eps * abs(centre)), room
        )
        still = (guess == 0) | (room == 0) | ~jnp.isfinite(spread.scale)
        first = _Search(
            fits=zero,
            trial=trial * (guess != 0),
            inner=zero,
            outer=zero + jnp.inf,
            last=zero,
            rise=zero,
            x=best,
            done=still,
        )
        found = lax.while_loop(lambda x: ~x.done & (x.fits < _FITS), improve, first)
        # Past its first guess by `1/√eps`, an entry has no digits left to be fitted against.
        endless = jnp.isinf(spread.scale) | (found.inner * eps**0.5 > trial)
        endless |= ~found.done & jnp.isinf(found.outer)
        return jnp.where(endless, bound, place(found.trial))

    signs = jnp.repeat(jnp.array([-1, 1], best.dtype), len(indices))
    low, high = jnp.split(jax.lax.map(end, (jnp.tile(indices, 2), signs)), 2)
    return low, high
