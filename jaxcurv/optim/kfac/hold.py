"""Keeps the steps between rare events from outweighing the events' own, in a small batch.

The bounds shorten the step on a rare count or a large target. The gradients in between are small
and steady, and would get far more of Newton's step. That fits the typical target and not the mean.
So the output layer's rate is held where such a step left it, and may grow only slowly.
Behind a rectifier it is not, since the outputs that are left too low would die.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.stacks import Stacks
from jaxcurv.optim.kfac.steps import Proposal, Rates


class Hold(NamedTuple):
    """The limits of the output layer's rate, before any schedule.

    Attributes:
        last: The last step's `Rates.held`, or zero if it is not known.
        full: The rate with no bound: Newton's, times the stride.
        quiet: For each matrix, the share of that below which it is never held.
        part: How much of a whole batch this one counts for. A whole one is not held.
    """

    last: Array
    full: Array
    quiet: Array
    part: Array


def applied(rates: Rates, hold: Hold, stacks: Stacks, roles: Roles, proposal: Proposal) -> Rates:
    """`rates`, shortened as a whole. The held rate grows by `e` in 5% of the steps so far."""
    heads = stacks.among(roles.linear - roles.tables - roles.rectified)
    if not heads.any():
        return rates
    own, quiet = (x.min(where=heads, initial=jnp.inf) for x in (rates.blocks, hold.quiet))
    least = quiet * hold.full
    growth = 1 + linalg.ratio(2 * DECADE, (1 - hold.part) * proposal.count, jnp.inf)
    most = jnp.maximum(jnp.where(hold.last > 0, hold.last, jnp.inf) * growth, least)
    share = jnp.where(proposal.leaps, 1, jnp.minimum(linalg.ratio(most, own, 1.0), 1))
    # With no inner layer the output layer has the whole way to go, so only a large leap sets it
    # back. A few rows' gradients make smaller ones by chance.
    inner = ~(stacks.among(roles.linear) | stacks.is_vector)
    back = (3 * DECADE * proposal.carried < 1) | inner.any()
    held = jnp.minimum(most, jnp.where(back, jnp.maximum(own, least), jnp.inf)).clip(max=hold.full)
    held = jnp.where(hold.part < 1, held, rates.learning_rate)
    return rates._replace(blocks=share * rates.blocks, held=held)
