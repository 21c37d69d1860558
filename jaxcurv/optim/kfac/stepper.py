"""One step by the curvature at hand: its direction, and the length that the step rule gives it."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._core.sharding import closed_over
from jaxcurv._core.shards import Shards, pinned
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.kfac import collapse, orthogonal, small_inputs
from jaxcurv.optim.kfac.curvature import Curvature
from jaxcurv.optim.kfac.features import Layers
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.momentum import Smoothing
from jaxcurv.optim.kfac.preconditioner import (
    FactorInverses,
    Inverses,
    decoupled,
    precondition,
    squared_output_change,
    squared_outputs,
)
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.stacks import Named, Stacks, row_squares
from jaxcurv.optim.kfac.steps import Outputs, Proposal, StepRule, given_or


class Point(NamedTuple):
    """Where a step starts. The last three are by parameter."""

    count: Array  # type: ignore[assignment]
    feedback: Feedback
    last_rate: Array
    smoothing: Smoothing
    momentum: Named
    grads: Named
    weights: Named


class Step(NamedTuple):
    """A step, before any trial.

    Attributes:
        stacked: The change of each stack's matrices.
        learning_rate: The one to report, with the schedule in it.
        decay_rate: The one to decay the weights by, likewise.
        gain: The next `Feedback.gain`.
        good: Whether the step counts. If not, it is zero.
        leaps: Whether the gradient outweighs the momentum, as after steps by stale factors.
        remembered: The share of the gradient that is to enter the momentum.
    """

    stacked: Named
    learning_rate: Array
    decay_rate: Array
    gain: Array
    good: Array
    leaps: Array
    remembered: Array


@dataclasses.dataclass(frozen=True)
class Stepper:
    """The parts of `kfac` that a step needs, for one model. The `masked` parameters may shrink."""

    preconditioner: FactorInverses
    orthogonalize: bool
    rule: StepRule
    schedule: Any
    stacks: Stacks
    roles: Roles
    layers: Layers
    shards: Shards | None
    masked: Collection[str]

    def step(self, at: Point, curvature: Curvature, finite: Array) -> Step:
        """Call it inside `divided`. `finite` tells whether the batch's factors were."""
        roles = dataclasses.replace(self.roles, saturating=closed_over(self.roles.saturating))
        stacks, stored = self.stacks, {k: Kronecker(**x) for k, x in curvature.inverses.items()}
        inverses = {k: vars(x) for k, x in decoupled(stacks, stored, roles.separate).items()}
        curvature = curvature._replace(inverses=inverses)
        smoothed = at.smoothing.smooth(at.momentum, at.grads)
        u, direction, quadratic = precondition(
            self.preconditioner, stacks, inverses, smoothed, self.shards
        )
        overlap = stacks.inner(direction, stacks.gather(at.momentum)).sum()
        plain = direction
        evened, direction = self._orthogonalized(direction, u, inverses)
        moves = row_squares(direction)
        sizes = stacks.weight_squares(at.weights)
        proposal = Proposal(
            count=at.count,
            feedback=at.feedback,
            newton=at.smoothing.newton,
            agreement=at.smoothing.agreement(quadratic.sum(), overlap),
            carried=linalg.ratio(abs(overlap), quadratic.sum(), 1.0),
            last_rate=at.last_rate,
            orthogonal=evened,
            length=self._norms(moves, inverses),
            quadratic=quadratic,
            outputs=functools.partial(self._outputs, at.weights, direction, u, curvature),
            rows=stacks.rows(curvature.statistics, roles.terms),
            weights=self._norms(sizes, inverses),
        )
        rates = self.rule.rates(stacks, roles, proposal)
        if self.rule.guards and collapse.is_possible(stacks, roles):
            factors = stacks.factors(curvature.statistics)
            rates = collapse.restarted(rates, stacks, roles, proposal, factors, at.weights)
        share = given_or(self.schedule, at.count, 1)
        steps = self._times(-share * rates.blocks, direction)
        if rates.small is not None:
            region = rates.small._replace(radius=linalg.ratio(rates.small.radius, rates.blocks))
            squares = small_inputs.Rows(moves, row_squares(plain), sizes)
            for k, x in small_inputs.shares(stacks, inverses, squares, region).items():
                steps[k] = small_inputs.limited(steps[k], x, stacks.stacks[k], curvature.statistics)
            steps |= self._short_of_poles(steps, at.weights, share * rates.small.radius)
        if rates.shrinking is not None:
            own = {k: x if k in self.masked else jnp.zeros_like(x) for k, x in at.weights.items()}
            shrunk = self._times(-share * rates.shrinking, stacks.gather(own))
            steps = jax.tree.map(jnp.add, steps, shrunk)
        good = finite & jnp.isfinite(quadratic.sum())
        reported = rates.learning_rate if rates.held is None else rates.held
        return Step(
            # A direction whose length overflows has no rate, although `uᵀF⁻¹u` may be finite.
            stacked={k: jnp.where(good & jnp.isfinite(x), x, 0) for k, x in steps.items()},
            learning_rate=jnp.asarray(share * reported),
            decay_rate=jnp.asarray(share * rates.learning_rate),
            gain=rates.gain,
            good=good,
            leaps=good & proposal.leaps,
            remembered=self.rule.remembered(roles, proposal),
        )

    def _short_of_poles(self, steps: Named, weights: Named, radius: Array) -> Named:
        """The `steps` of the `divisors`, which lose at most the share `radius`, or half."""
        if not (masks := self.roles.divisors):
            return {}
        stacks, found = self.stacks, {}
        entries = stacks.gather({k: x * masks.get(k, 0) for k, x in weights.items()})
        shares = stacks.split(radius.clip(max=1 / 2))
        for k, own in stacks.split(stacks.among(masks)).items():
            if own.any():
                most = (-shares[k][:, None] * entries[k]).astype(steps[k].dtype)
                found[k] = jnp.where(steps[k] * jnp.sign(most) > abs(most), most, steps[k])
        return found

    def _orthogonalized(
        self, direction: Named, u: Named, inverses: Inverses
    ) -> tuple[np.ndarray, Named]:
        """Which matrices are orthogonalised, and the result. Tables and output layers are not."""
        stacks, roles = self.stacks, self.roles
        able = stacks.each(lambda stack, _: orthogonal.applies(**inverses[stack.members[0].name]))
        evened = able & ~stacks.among(roles.linear | roles.tables) & self.orthogonalize
        flags = {k: x for k, x in stacks.split(evened).items() if x.any()}
        blocks = [(direction[k], u[k], inverses[k]["a"], inverses[k]["g"]) for k in flags]
        pairs = zip(flags, orthogonal.orthogonalized(blocks), strict=True)
        found = {k: jnp.where(flags[k][:, None], x, direction[k]) for k, x in pairs}
        return evened, direction | pinned(found, self.shards)

    def _outputs(self, weights: Named, direction: Named, u: Named, curvature: Curvature) -> Outputs:
        """Zeros for the stacks that hold no output layer."""
        stacks, inverses = self.stacks, curvature.inverses
        factors = stacks.factors(curvature.statistics)
        linear, current = stacks.split(stacks.among(self.roles.linear)), stacks.gather(weights)
        separate = stacks.split(stacks.among(self.roles.separate))
        zeros = {k: jnp.zeros(linear[k].shape, x.dtype) for k, x in direction.items()}
        now, change, diagonal = dict(zeros), dict(zeros), dict(zeros)
        for k in (k for k in direction if linear[k].any()):
            now[k] = squared_outputs(factors[k].a, current[k])
            change[k] = squared_output_change(direction[k], u[k], inverses[k]["g"])
            if separate[k].any():
                # Separate outputs may be in different units, which their damped curvatures tell.
                own = linalg.ratio(1, linalg.diagonal(inverses[k]["g"]))
                own = linalg.ratio(own, own.mean(1, keepdims=True), 1.0)
                shares = jnp.where(separate[k], own, 1)[:, None]
                now[k], change[k] = shares * now[k], shares * change[k]
            diagonal[k] = linalg.diagonal(factors[k].g) / direction[k].shape[2]
        return Outputs(*(jnp.sqrt(abs(stacks.sums(x))) for x in (now, change, diagonal)))

    def _norms(self, squares: Named, inverses: Inverses) -> Array:
        """Each matrix's norm in the trust region, from the `squares` of its rows' lengths."""
        squashed = self.stacks.split(self.stacks.each(lambda _, x: x in self.layers.squashed))
        rows = {k: self.rule.row_weights(inverses[k]["a"], squashed[k]) for k in squares}
        return jnp.sqrt(self.stacks.sums({k: rows[k] * x for k, x in squares.items()}))

    def _times(self, numbers: Array, matrices: Named) -> Named:
        own = self.stacks.split(numbers)
        return {k: own[k][:, None].astype(x.dtype) * x for k, x in matrices.items()}
