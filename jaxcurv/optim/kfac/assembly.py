"""Puts the optimizer's parts together, as a preconditioner alone or with a step rule."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcurv._core import checks
from jaxcurv._core.sharding import replicated
from jaxcurv._core.shards import Shards, divided
from jaxcurv._core.trees import PyTree, keep_unless
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options, selection
from jaxcurv._estimation.passes import outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.display import shown
from jaxcurv.optim import inputs
from jaxcurv.optim.kfac import features, small_inputs, sources
from jaxcurv.optim.kfac.curvature import Curvature, Occasion, Refresher
from jaxcurv.optim.kfac.feedback import FIRST_GAIN, Feedback, first_gain
from jaxcurv.optim.kfac.momentum import Momentum
from jaxcurv.optim.kfac.preconditioner import Inverses, precondition
from jaxcurv.optim.kfac.roles import Roles, picks, tables
from jaxcurv.optim.kfac.sources import Call, Source
from jaxcurv.optim.kfac.stacks import Named, Stacks
from jaxcurv.optim.kfac.start import Shares, Start
from jaxcurv.optim.kfac.stepper import Point, Step, Stepper
from jaxcurv.optim.kfac.steps import StepRule, given_or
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
        learning_rate: That of the last step: the one given, or the one chosen. In a batch of fewer
            than 32 rows, the chosen one is that to which the output layer is held.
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
                "freeze, at least one on which an example's loss depends."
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

    def source(self, grads: Named, call: Call, any_scale: bool = False) -> Source:
        """Where this `call` gets its curvature."""
        example = functools.partial(self.plan, leaves=grads)
        return sources.source(self.options, grads, call, example, any_scale)

    def update(self, grads: Named, state: Any, *given: Any) -> tuple[Named, Any]:
        source = self.source(grads, Call(*given))
        inputs.check_state(state.curvature.statistics, source.outline)
        plan, axis_name = source.plan, self.options.axis_name
        roles = Roles(tables(plan), picks(plan, axis_name)) if plan else Roles()
        now = Occasion(state.count, state.key, grads, roles)
        curvature, finite = self.refresher.update(state.curvature, source, now, lambda *x: x[:2])
        shards = Shards.of(list(grads.values()))

        def solve(inverses: Inverses, grads: Named, finite: Array) -> tuple[Named, Array]:
            _, direction, quadratic = precondition(
                self.refresher.preconditioner, source.stacks, inverses, grads, shards
            )
            good = finite & jnp.isfinite(quadratic.sum())
            return {k: jnp.where(good, x, 0) for k, x in direction.items()}, good

        stacked, good = divided(solve, shards)(curvature.inverses, grads, finite)
        return source.stacks.by_parameter(stacked, grads), _advanced(state, curvature, good)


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
            gain = replicated(first_gain)([leaves[name] for name in sorted(names)])
        starts = 0, 1, 0, 0, gain
        rate, ratio, *feedback = (jnp.full_like(state.damping, x) for x in starts)
        zeros = jax.tree.map(jnp.zeros_like, leaves)
        return KfacState(*state, rate, ratio, Feedback(*feedback), zeros)

    def update(
        self, grads: Named, old: KfacState, params: PyTree, *given: Any
    ) -> tuple[Named, Any]:
        source = self.scaling.source(grads, Call(params, *given), self.rule.guards)
        weights = {k: x for k, x in inputs.floats(inputs.required(params)).items() if k in grads}
        inputs.check_state(old.momentum, grads)
        inputs.check_state(old.curvature.statistics, source.outline)
        plan = source.plan or self.scaling.plan(params, grads)
        roles = Roles.of(plan, grads, source.plan is not None, self.scaling.options.axis_name)
        if not self.scaling.options.for_steps:
            roles = dataclasses.replace(roles, separate=frozenset())
        stepper = self._stepper(source, plan, roles, params, grads)
        refresher, rule, stacks = self.scaling.refresher, stepper.rule, stepper.stacks
        rows = replicated(source.stacks.rows)(old.curvature.statistics).max()
        scales = rule.damping_scale(roles, old.feedback), rule.batch_part(rows)
        feedback = old.feedback if rule.guards else None
        now = Occasion(old.count, old.key, grads, roles, *scales, feedback)
        smoothing = self.momentum.at(old.count, rule.curvature_left(roles, old.feedback))
        far_off = rule.far_off(roles, old.feedback)
        smoothing = self.momentum.shortened(smoothing, far_off, old.momentum, grads)
        at = Point(
            old.count, old.feedback, old.learning_rate, smoothing, old.momentum, grads, weights
        )
        wakes = replicated(functools.partial(small_inputs.woken, source.stacks))
        woken = wakes(old.curvature.inverses, grads, old.momentum)
        curvature = refresher.hurried(old.curvature, woken, old.count)
        picked = curvature.inverses_due < old.curvature.inverses_due
        start = Start.of(stepper, weights, old.curvature.statistics)
        trial = Trial(source, stacks, roles, rule, start, at, picked)
        # Both branches take the step. Compiled, it is traced once for the two.
        take = jax.jit(divided(stepper.step, stepper.shards))

        def advance(curvature: Curvature, finite: Array, inverted: Array | None) -> tuple:
            inverses = stacks.regrouped(curvature.inverses, source.stacks)
            step = take(at, curvature._replace(inverses=inverses), finite)
            measured = trial.run(step, curvature.statistics, old.reduction_ratio, inverted)
            # A step that the trial replaces still counts.
            counts = step.good | measured.replaced
            state = _advanced(old, measured.applied(curvature, old.count), counts)
            # Steps that overshoot by fresh factors would otherwise refresh them without end.
            stale = step.leaps & ~refresher.is_recent(curvature, now)
            state = state._replace(
                curvature=refresher.hurried(state.curvature, stale | measured.lags, state.count),
                learning_rate=keep_unless(step.good, step.learning_rate, old.learning_rate),
                reduction_ratio=measured.ratio,
                feedback=measured.feedback,
                momentum={},
            )
            return step, measured, state

        step, measured, state = refresher.update(curvature, source, now, advance)
        taken = step.good & ~measured.replaced
        momentum = smoothing.add(old.momentum, grads, taken, step.remembered)
        return self._updates(stepper, start, at, step, measured), state._replace(momentum=momentum)

    def _stepper(
        self, source: Source, plan: Plan, roles: Roles, params: PyTree, grads: Named
    ) -> Stepper:
        rule, shards = self.rule.for_roles(roles), Shards.of(list(grads.values()))
        return Stepper(
            preconditioner=self.scaling.refresher.preconditioner,
            orthogonalize=rule.orthogonalizes if self.orthogonalize is None else self.orthogonalize,
            rule=rule,
            schedule=self.schedule,
            stacks=Stacks(source.stacks.layout, source.outline, grads, tables_apart=shards is None),
            roles=roles,
            layers=features.layers(plan, roles.linear) if rule.guards else features.Layers(),
            shards=shards,
            masked=set(selection("mask", self.mask, params)) & grads.keys(),
        )

    def _updates(
        self, stepper: Stepper, start: Start, at: Point, step: Step, measured: Measured
    ) -> Named:
        """The `step` by parameter and with weight decay, or what its trial has put in its place."""
        steps = stepper.stacks.by_parameter(step.stacked, at.grads)
        # The compiler may not drop a product with zero.
        if not isinstance(self.weight_decay, int | float) or self.weight_decay != 0:
            decay = checks.at_step(self.weight_decay, at.count)
            shrink = jnp.where(step.good, step.decay_rate * decay, 0)
            for name in sorted(stepper.masked):
                steps[name] -= shrink.astype(steps[name].dtype) * at.weights[name]
        if not stepper.rule.guards:
            return steps
        moves = given_or(self.schedule, at.count, 1) > 0
        heads, inner, rows = measured.shares
        shares = Shares(moves * heads, moves * inner, rows)
        shifts = {k: moves * x for k, x in measured.shifts.items()}
        return start.scaled(measured.replaced, shares, shifts, steps)
