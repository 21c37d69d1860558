"""Restarts a network whose weights a penalty has taken to zero.

The outputs of a deep network are of a high order in its weights and the penalty is quadratic, so
zero is a local minimum. It is reached while targets are tiny, or before the weights of small
features have grown, and Newton's steps never leave it.
"""

import jax.numpy as jnp
import numpy as np

from jaxcurv._core import linalg
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.kfac import steps
from jaxcurv.optim.kfac.chosen_rate import LOSS_SHARE
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.preconditioner import squared_outputs
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.stacks import Named, Stacks
from jaxcurv.optim.kfac.steps import Proposal, Rates


def is_possible(stacks: Stacks, roles: Roles) -> bool:
    """Whether there is a penalty, and both inner and output layers are trained."""
    return roles.penalised and all(x.any() for x in _layers(stacks, roles))


def restarted(
    rates: Rates,
    stacks: Stacks,
    roles: Roles,
    proposal: Proposal,
    factors: dict[str, Kronecker],
    weights: Named,
) -> Rates:
    """`rates`, or those that replace collapsed inner matrices by multiples of their directions.

    Those are as large as new weights, unless that would cost more than a share of the loss. The
    biases go too, or units that have died would stay so.
    """
    (inner, outer), loss = _layers(stacks, roles), proposal.feedback.recent_loss
    heads, weights = stacks.split(outer), _without_biases(stacks, weights)
    norms = jnp.sqrt(stacks.inner(weights, weights))
    squares = {
        k: squared_outputs(factors[k].a, x) if heads[k].any() else jnp.zeros_like(x[:, 0, :1])
        for k, x in weights.items()
    }
    # Neither the old inner weights nor the new ones may matter to the outputs.
    effect = jnp.sum(stacks.sums(squares) * proposal.outputs().root_curvature ** 2, where=outer)
    sizes = steps.sizes(stacks, roles, proposal)
    collapsed = jnp.all(DECADE * norms < sizes, where=~stacks.is_vector)
    collapsed &= effect < LOSS_SHARE * loss
    affordable = jnp.sqrt(linalg.ratio(LOSS_SHARE * loss, inner.sum() * proposal.quadratic))
    rate = jnp.minimum(affordable, linalg.ratio(sizes, proposal.length))
    anew = collapsed & inner & (DECADE * norms < rate * proposal.length)
    assert rates.shrinking is not None
    return rates._replace(
        blocks=jnp.where(anew, rate, rates.blocks), shrinking=jnp.where(anew, 1, rates.shrinking)
    )


def _without_biases(stacks: Stacks, weights: Named) -> Named:
    """The stacked `weights`, with zeros in the rows of biases."""
    kept = stacks.split(~stacks.is_biased)
    stacked = stacks.gather(weights)
    return {k: x.at[:, -1].multiply(kept[k].astype(x.dtype)) for k, x in stacked.items()}


def _layers(stacks: Stacks, roles: Roles) -> tuple[np.ndarray, np.ndarray]:
    """Which matrices are those of inner layers, and which of output layers."""
    dense, linear = ~(stacks.is_vector | stacks.among(roles.tables)), stacks.among(roles.linear)
    return dense & ~linear, dense & linear
