"""Puts the optimizer's parts together, as a preconditioner alone or with a step rule."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcurv._core import checks, linalg
from jaxcurv._core.sharding import replicated
from jaxcurv._core.shards import Shards, divided, pinned
from jaxcurv._core.trees import PyTree, keep_unless
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options, selection
from jaxcurv._estimation.passes import outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.display import shown
from jaxcurv.optim import inputs
from jaxcurv.optim.kfac import orthogonal, small_inputs, sources, start
from jaxcurv.optim.kfac.curvature import Curvature, Occasion, Refresher
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.feedback import FIRST_GAIN, Feedback, first_gain
from jaxcurv.optim.kfac.momentum import Momentum
from jaxcurv.optim.kfac.preconditioner import Inverses, squared_output_change, squared_outputs
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.sources import Call, Source
from jaxcurv.optim.kfac.stacks import Named, Stacks
from jaxcurv.optim.kfac.steps import Proposal, StepRule, given_or
from jaxcurv.optim.kfac.trial import Measured, Trial


@shown
class ScaleByKfacState(NamedTuple):
    """The state of `scale_by_kfac`.

    Attributes:
        count: The steps taken.
        skipped: The steps left out because a gradient or a factor was not finite.
        damping: That of the inverses in use; its mean over all entries, where it is chosen.
        key: The data of the random key.
        curvature: The running factors and their inverses.
    """

    count: Array  # type: ignore[assignment]
    skipped: Array
    damping: Array
    key: Array
    curvature: Curvature


@shown
class KfacState(NamedTuple):
    """The state of `kfac`: that of `scale_by_kfac`, and these.

    Attributes:
        learning_rate: That of the last step: the one given, or the one chosen.
        reduction_ratio: By how much the last measured step lowered its batch's loss, over what the
            quadratic model predicted. It is 1 until a step has been measured.
        feedback: What else those measurements have shown.
        momentum: The decaying sum of gradients, by parameter.
    """

    count: Array  # type: ignore[assignment]
    skipped: Array
    damping: Array
    key: Array
    curvature: Curvature
    learning_rate: Array
    reduction_ratio: Array
    feedback: Feedback
    momentum: dict[str, Array]


def _advanced(state: Any, curvature: Curvature, good: Array) -> Any:
    """The state after a step, which counts only if it is `good`."""
    return state._replace(
        count=jnp.where(good, optax.safe_increment(state.count), state.count),
        skipped=jnp.where(good, state.skipped, optax.safe_increment(state.skipped)),
        damping=curvature.damping,
        curvature=curvature,
    )


def _after_trial(state: KfacState, old: KfacState, measured: Measured) -> KfacState:
    """A step that the trial replaces still counts, and the next one is tried too."""
    # The factors of an oversized output layer are forgotten.
    weight, again = jnp.where(measured.excess > 0, 0, state.curvature.weight), measured.replaced
    curvature = state.curvature._replace(weight=weight).due_if(again, old.count)
    return state._replace(
        count=jnp.where(again, optax.safe_increment(old.count), state.count),
        skipped=jnp.where(again, old.skipped, state.skipped),
        curvature=curvature,
        reduction_ratio=measured.ratio,
        feedback=measured.feedback,
    )


def _orthogonalizable(stacks: Stacks, roles: Roles, inverses: Inverses) -> np.ndarray:
    """Which matrices gain by being orthogonalised. Tables and output layers do not."""
    able = stacks.each(lambda stack, _: orthogonal.applies(**inverses[stack.members[0].name]))
    return able & ~stacks.among(roles.linear | roles.tables)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`scale_by_kfac`, which explains each field."""

    options: Options
    refresher: Refresher
    example_args: tuple
    example_params: PyTree
    seed: int

    def __post_init__(self) -> None:
        inputs.check_args("example_args", self.example_args)

    def plan(self, params: PyTree, leaves: Named) -> Plan:
        """The blocks of `leaves` on the example."""
        remedy = "Build it with example_params=params."
        whole = inputs.whole_params(params, self.example_params, remedy)
        plan = self.options.plan(whole, self.example_args, list(leaves))
        modes.check_marks(self.options.kind, plan.model.marks)
        if not plan.layout.blocks and not plan.layout.diagonals:
            raise ValueError(
                "None of this optimizer's parameters has curvature. Select with wrt, and do not "
                "freeze, at least one on which the loss depends."
            )
        return plan

    def init(self, params: PyTree) -> ScaleByKfacState:
        leaves = inputs.floats(params)
        return self.start(self.plan(params, leaves), leaves)

    def start(self, plan: Plan, leaves: Named) -> ScaleByKfacState:
        """The first state for `leaves`, whose blocks are those of `plan`."""
        shapes = outline(self.options, plan)
        curvature = self.refresher.init(Stacks(plan.layout, shapes, leaves), shapes)
        return ScaleByKfacState(
            count=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            damping=jnp.zeros_like(curvature.damping),
            key=jax.random.key_data(jax.random.key(self.seed, impl="threefry2x32")),
            curvature=curvature,
        )

    def source(self, grads: Named, call: Call) -> Source:
        """Where this `call` gets its curvature."""
        return sources.source(self.options, grads, call, lambda params: self.plan(params, grads))

    def update(self, grads: Named, state: Any, *given: Any) -> tuple[Named, Any]:
        source = self.source(grads, Call(*given))
        inputs.check_state(state.curvature.statistics, source.outline)
        tables = Roles.of(source.plan).tables if source.plan else ()
        now = Occasion(state.count, state.key, grads, tables)
        curvature, finite = self.refresher.update(state.curvature, source, now, lambda *x: x[:2])
        shards = Shards.of(list(grads.values()))

        def solve(inverses: Inverses, grads: Named, finite: Array) -> tuple[Named, Array]:
            _, direction, quadratic = self.precondition(source.stacks, inverses, grads, shards)
            good = finite & jnp.isfinite(quadratic.sum())
            return {k: jnp.where(good, x, 0) for k, x in direction.items()}, good

        stacked, good = divided(solve, shards)(curvature.inverses, grads, finite)
        return source.stacks.by_parameter(stacked, grads), _advanced(state, curvature, good)

    def precondition(
        self, stacks: Stacks, inverses: Inverses, v: Named, shards: Shards | None
    ) -> tuple[Named, Named, Array]:
        """The stacked `v` and `F⁻¹v`, and each matrix's share of `vᵀF⁻¹v`, inside `divided`.

        A NaN or an infinity anywhere in either vector reaches the shares.
        """
        # Each matrix moves to the device that has its factors.
        v = pinned(stacks.gather(v), shards)
        direction = pinned(self.refresher.preconditioner.apply(inverses, v), shards)
        return v, direction, stacks.inner(direction, v)


@dataclasses.dataclass(frozen=True)
class Descent:
    """`kfac`, which explains each field."""

    scaling: Scaling
    momentum: Momentum
    orthogonalize: bool | None
    rule: StepRule
    schedule: Any
    weight_decay: Any
    mask: PyTree
    frozen: PyTree

    def __post_init__(self) -> None:
        checks.check("weight_decay", self.weight_decay, checks.NON_NEGATIVE, False, schedule=True)
        if not isinstance(self.orthogonalize, bool | np.bool_ | None):
            raise ValueError(
                f"orthogonalize={self.orthogonalize!r} is not a boolean. Pass True, False or None."
            )

    def init(self, params: PyTree) -> KfacState:
        leaves = inputs.floats(params, without=inputs.frozen_names(self.frozen, params))
        plan = self.scaling.plan(params, leaves)
        inputs.check_weights(plan.model)
        state = self.scaling.start(plan, leaves)
        selection("mask", self.mask, params)
        roles = Roles.of(plan)
        names = {place.weight.name for place in plan.kronecker} - roles.linear
        # Noise hides how far a score function's gradients agree, so its gain would hardly grow.
        gain: Any = 1 if roles.scored else FIRST_GAIN
        if len(names) > 1 and not roles.scored:
            gain = first_gain([leaves[name] for name in sorted(names)])
        starts = 0, 1, 0, 0, gain
        rate, ratio, *feedback = (jnp.full_like(state.damping, x) for x in starts)
        zeros = jax.tree.map(jnp.zeros_like, leaves)
        return KfacState(*state, rate, ratio, Feedback(*feedback), zeros)

    def update(
        self, grads: Named, old: KfacState, params: PyTree, *given: Any
    ) -> tuple[Named, Any]:
        source = self.scaling.source(grads, Call(params, *given))
        weights = {k: x for k, x in inputs.floats(inputs.required(params)).items() if k in grads}
        inputs.check_state(old.momentum, grads)
        inputs.check_state(old.curvature.statistics, source.outline)
        plan = source.plan or self.scaling.plan(params, grads)
        roles = Roles.of(plan, source.plan is not None, self.scaling.options.axis_name)
        rows = replicated(source.stacks.rows)(old.curvature.statistics).max()
        scales = self.rule.damping_scale(roles, old.feedback), self.rule.batch_part(rows)
        refresher = self.scaling.refresher
        now = Occasion(old.count, old.key, grads, roles.tables, *scales)
        shards = Shards.of(list(grads.values()))
        masked = set(selection("mask", self.mask, params)) & grads.keys()
        stacks = Stacks(source.stacks.layout, source.outline, grads, tables_apart=shards is None)
        rule = self.rule.for_roles(roles)
        # Both branches take the step. Compiled, it is traced once for the two.
        step = jax.jit(
            divided(functools.partial(self._step, stacks, roles, shards, masked), shards)
        )

        def advance(curvature: Curvature, finite: Array, inverted: Array | None) -> tuple:
            own = curvature._replace(inverses=stacks.regrouped(curvature.inverses, source.stacks))
            stacked, rate, gain, good, leaps = step(
                old._replace(curvature=own), grads, weights, finite
            )
            state = _advanced(old, curvature, good)._replace(
                learning_rate=keep_unless(good, rate, old.learning_rate),
                feedback=keep_unless(good, old.feedback._replace(gain=gain), old.feedback),
                momentum={},
            )
            excess = jnp.zeros_like(state.damping)
            measured = kept = Measured(state.reduction_ratio, state.feedback, excess, good & False)
            if source.loss is not None and inverted is not None:
                # The cost is two forward passes, so it is paid only when the factors are inverted.
                trial = Trial(source, stacks, roles, rule, old.feedback, weights, grads, stacked)
                first = trial.is_first(old.count)
                measure = functools.partial(trial.measure, curvature.statistics, kept, good, first)
                measured = lax.cond((good & inverted) | first, measure, lambda: kept)
                state = _after_trial(state, old, measured)
            # Steps that overshoot by fresh factors would otherwise refresh them without end.
            leaps &= good & ~refresher.is_recent(curvature, now)
            hurried = refresher.hurried(state.curvature, leaps, state.count)
            state = state._replace(curvature=hurried)
            return stacked, rate, good, measured.excess, measured.replaced, state

        wakes = replicated(functools.partial(small_inputs.woken, source.stacks))
        woken = wakes(old.curvature.inverses, grads, old.momentum)
        curvature = refresher.hurried(old.curvature, woken, old.count)
        stacked, rate, good, excess, replaced, state = refresher.update(
            curvature, source, now, advance
        )
        steps = stacks.by_parameter(stacked, grads)
        if rule.guards:
            share = start.share(old.count, excess) * (given_or(self.schedule, old.count, 1) > 0)
            steps = start.scaled(replaced, share, roles.linear, weights, steps)
            good &= ~replaced
        shrink = jnp.where(good, rate * checks.at_step(self.weight_decay, old.count), 0)
        # The compiler may not drop a product with zero.
        decays = not isinstance(self.weight_decay, int | float) or self.weight_decay != 0
        for name in sorted(masked) if decays else ():
            steps[name] -= shrink.astype(steps[name].dtype) * weights[name]
        return steps, state._replace(
            momentum=self.momentum.add(old.count, old.momentum, grads, good)
        )

    def _step(
        self,
        stacks: Stacks,
        roles: Roles,
        shards: Shards | None,
        masked: Collection[str],
        state: KfacState,
        grads: Named,
        weights: Named,
        finite: Array,
    ) -> tuple[Named, Array, Array, Array, Array]:
        """The stacked step, its learning rate, the next gain, whether the step counts, and whether
        the gradient has leapt."""
        count, inverses, rule = state.count, state.curvature.inverses, self.rule.for_roles(roles)
        smoothed = self.momentum.smooth(count, state.momentum, grads)
        u, direction, quadratic = self.scaling.precondition(stacks, inverses, smoothed, shards)
        overlap = stacks.inner(direction, stacks.gather(state.momentum))
        wanted = rule.orthogonalizes if self.orthogonalize is None else self.orthogonalize
        evened = _orthogonalizable(stacks, roles, inverses) & wanted
        flags, linear = stacks.split(evened), stacks.split(stacks.among(roles.linear))
        names = [name for name in stacks.stacks if flags[name].any()]
        blocks = [(direction[k], u[k], inverses[k]["a"], inverses[k]["g"]) for k in names]
        for name, new in zip(names, orthogonal.orthogonalized(blocks), strict=True):
            direction[name] = pinned(jnp.where(flags[name][:, None], new, direction[name]), shards)

        factors = stacks.factors(state.curvature.statistics)

        def outputs() -> tuple[Array, Array]:
            now = {k: jnp.zeros(linear[k].shape, x.dtype) for k, x in direction.items()}
            change, current = dict(now), stacks.gather(weights)
            for k in (k for k in direction if linear[k].any()):
                now[k] = squared_outputs(factors[k].a, current[k])
                change[k] = squared_output_change(direction[k], u[k], inverses[k]["g"])
            return jnp.sqrt(abs(stacks.sums(now))), jnp.sqrt(abs(stacks.sums(change)))

        def norms(rows: Named) -> Array:
            weighed = {k: rule.row_weights(inverses[k]["a"]) * x for k, x in rows.items()}
            return jnp.sqrt(stacks.sums(weighed))

        moves = {name: jnp.sum(x**2, 2) for name, x in direction.items()}
        sizes = stacks.row_squares(weights)
        proposal = Proposal(
            count=count,
            feedback=state.feedback,
            agreement=self.momentum.agreement(count, quadratic.sum(), overlap.sum()),
            orthogonal=evened,
            length=norms(moves),
            quadratic=quadratic,
            outputs=outputs,
            rows=stacks.rows(state.curvature.statistics, roles.terms),
            weights=norms(sizes),
        )
        rates, share = rule.rates(stacks, roles, proposal), given_or(self.schedule, count, 1)
        good = finite & jnp.isfinite(quadratic.sum())

        def times(numbers: Array, matrices: Named) -> Named:
            own = stacks.split(-share * numbers)
            return {k: own[k][:, None].astype(x.dtype) * x for k, x in matrices.items()}

        steps = times(rates.blocks, direction)
        if rates.radius is not None:
            biased = stacks.split(stacks.each(lambda _, x: x.bias is not None))
            radius = linalg.ratio(rates.radius, rates.blocks)
            part = jnp.asarray(rule.batch_part(proposal.rows))
            for k, x in small_inputs.shares(stacks, inverses, moves, sizes, radius, part).items():
                steps[k] = small_inputs.limited(steps[k], x, factors[k].a, biased[k])
        if rates.shrinking is not None:
            shrunk = {k: x if k in masked else jnp.zeros_like(x) for k, x in weights.items()}
            steps = jax.tree.map(jnp.add, steps, times(rates.shrinking, stacks.gather(shrunk)))
        steps = {name: jnp.where(good, x, 0) for name, x in steps.items()}
        # Steps by stale factors overshoot, and then the gradient outweighs the momentum.
        leaps = DECADE * abs(overlap.sum()) < quadratic.sum()
        return steps, jnp.asarray(share * rates.learning_rate), rates.gain, good, leaps
