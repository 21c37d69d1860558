"""A trust region for each weight of an input whose scale is far below the others'.

Such an input may be in small units, and need large weights. Or it may be quiet for now, and later
as large as any other. Then weights that had fitted its jitter would ruin the outputs, and a step by
the old factors would overshoot. So its weights move in proportion to their size, and less while
their gradient does not stand out from the other inputs' noise. Signal then grows them
geometrically, and noise hardly does. And the batch in which the input wakes enters the factors.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv._matrices.sums import Statistics
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.preconditioner import Inverses
from jaxcurv.optim.kfac.stacks import Named, Stack, Stacks
from jaxcurv.optim.kfac.steps import RowRegion

# An input is small if its entry on `A⁻¹`'s diagonal is this many times the least.
SMALL = DECADE**2
# An input shows in every column of a gradient, so these few are enough to look at.
_COLUMNS = 8


class Rows(NamedTuple):
    """Squared lengths of the rows of the direction, of `F⁻¹u` itself, and of the weights."""

    moves: Named
    plain: Named
    sizes: Named


def woken(stacks: Stacks, inverses: Inverses, grads: Named, momentum: Named) -> Array:
    """Whether the gradient has moved to rows that the factors take for quiet.

    The test is the mean of `F⁻¹`'s diagonal, weighted by a vector's squares. It must be ten times
    as large for the gradient as for the momentum, so a batch that is merely large does not pass.
    """
    names = [k for k in stacks.stacks if inverses[k]["a"].ndim == 3]
    if not names:
        return jnp.zeros((), bool)

    def flat(stacked: Named) -> Array:
        return jnp.concatenate([stacked[k][:, :, :_COLUMNS].ravel() for k in names])

    diagonal = flat({k: Kronecker(**inverses[k]).entries() for k in names})
    squares = jnp.stack([flat(stacks.gather(x)) for x in (grads, momentum)]) ** 2
    now, usual = jnp.sum(squares * diagonal[None], 1) / squares.sum(1)
    return jnp.isfinite(now) & (now > DECADE * usual)


def shares(stacks: Stacks, inverses: Inverses, rows: Rows, region: RowRegion) -> Named:
    """The share of each row's step to take, in the stacks whose `A` is no diagonal.

    In a part of a batch, noise moves the weights further.
    """
    (radius, part, contrast), moves = region, rows.moves
    names = [k for k in moves if inverses[k]["a"].ndim == 3]
    found: Named = {}
    numbers = stacks.split(np.arange(len(radius)))
    for members in kernels.groups([moves[k] for k in names], 1, 2**18):
        group = [names[i] for i in members]
        which = np.concatenate([numbers[k] for k in group])
        own = kernels.together([linalg.diagonal(inverses[k]["a"]) for k in group])
        move, plain, size = (kernels.together([x[k] for k in group]) for x in rows)
        inputs, outputs = stacks.shapes[which].transpose(2, 0, 1)
        places = np.arange(own.shape[1])[None]
        least = own.min(1, keepdims=True, where=places < inputs, initial=jnp.inf)
        features = places < inputs - stacks.is_biased[which]
        small = features & (own > SMALL * least)
        # Weights no larger than the other inputs' do no harm if their input becomes like those.
        others = features & ~small
        count = others.sum(1, keepdims=True, dtype=size.dtype)
        usual = linalg.ratio(size.sum(1, where=others, keepdims=True), count)
        whole = jnp.where(count > 0, part[which], 1)
        # Where most inputs are small, they are the typical ones, and no quiet exceptions.
        typical = count / features.sum(1, keepdims=True).clip(1).astype(count.dtype)
        # Those of a new layer are larger, and a whole batch may start from them. They are for
        # inputs of variance 1, and an exception may become as large as the others, `1 / least`.
        new = (outputs / inputs).astype(size.dtype) * whole**4 * least.clip(max=1) ** typical
        size = jnp.maximum(size, jnp.maximum(usual, new))
        # Noise moves a row by the root of its entry in `A⁻¹`. Fitted rows show its level.
        white = linalg.ratio(plain, own)
        noise = white.mean(1, keepdims=True, where=(places < inputs) & ~small)
        signal = linalg.ratio(jnp.maximum(white, noise), contrast[which] * noise, 1.0).clip(max=1)
        bound = radius[which] * signal**typical
        share = jnp.where(small & (move > 0), bound * jnp.sqrt(linalg.ratio(size, move)), 1)
        parts = kernels.apart(share.clip(max=1), [moves[k] for k in group])
        found.update(zip(group, parts, strict=True))
    return found


def limited(step: Array, share: Array, stack: Stack, statistics: Statistics) -> Array:
    """That `share` of each row of a `stack`'s `step`."""
    share, inputs = share.astype(step.dtype), [statistics[x.name]["a"] for x in stack.members]
    biased = np.repeat([x.bias is not None for x in stack.members], [len(a) for a in inputs])
    if linalg.is_blocked(inputs[0]) or not biased.any():
        return step * share[:, :, None]
    # The bias was to undo what the whole step does to the inputs' means.
    sums = jnp.concatenate([a[:, -1] for a in inputs])
    undone = linalg.einsum("si,sio->so", linalg.ratio(sums, sums[:, -1:]) * (1 - share), step)
    bias = biased[:, None] & (np.arange(step.shape[1]) == step.shape[1] - 1)[None]
    return step * share[:, :, None] + bias[:, :, None] * undone[:, None]
