"""Puts the optimizer's parts together, as a preconditioner alone or with a step rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcurv._core import checks, kernels, replicas
from jaxcurv._core.sharding import replicated
from jaxcurv._core.shards import Shards, divided, pinned
from jaxcurv._core.trees import PyTree, keep_unless
from jaxcurv._estimation.options import Options, selection
from jaxcurv._estimation.passes import outline
from jaxcurv._layers.plan import Plan
from jaxcurv.optim import inputs
from jaxcurv.optim.curvature import Curvature, Refresher
from jaxcurv.optim.feedback import Feedback, first_gain, predicted_change, reduction
from jaxcurv.optim.inputs import Source
from jaxcurv.optim.roles import Roles
from jaxcurv.optim.stacks import Named, Stacks, inner
from jaxcurv.optim.steps import Proposal, StepControl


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


class KfacState(NamedTuple):
    """The state of `kfac`: that of `scale_by_kfac`, and these.

    Attributes:
        learning_rate: That of the last step: the one given, or the one chosen.
        reduction_ratio: By how much the last measured step lowered its batch's loss, over what the
            quadratic model predicted. It is 1 until the first measurement.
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


def _by_parameter(stacks: Stacks, stacked: Named, like: Named) -> Named:
    return replicated(stacks.scatter, like)(stacked)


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
        example = self.example_params, self.example_args
        return inputs.example_plan(self.options, params, *example, list(leaves))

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

    def update(self, grads: Named, state: Any, params: PyTree, *given: Any) -> tuple[Named, Any]:
        source = inputs.source(self.options, grads, params, *given)
        tables = Roles.of(source.plan).tables if source.plan else ()
        curvature, finite = self.refresh(state, source, grads, 1.0, tables)
        found = self.precondition(state, source, curvature, finite, grads, lambda d, _: (d, ()))
        return _by_parameter(source.stacks, found[0], grads), found[2]

    def refresh(
        self, state: Any, source: Source, grads: Named, *known: Any
    ) -> tuple[Curvature, Array]:
        """Refreshes what is due, and tells whether the batch's factors were finite."""
        return self.refresher.update(state.curvature, source, state.count, state.key, grads, *known)

    def precondition(
        self,
        state: Any,
        source: Source,
        new: Curvature,
        finite: Array,
        v: Named,
        finish: Callable,
        *extra: Any,
    ) -> tuple[Named, tuple, Any, Array]:
        """Preconditions `v` with the `new` curvature.

        `finish(F⁻¹v, each matrix's share of vᵀF⁻¹v, *extra)` makes the stacked update and numbers
        to keep. They are returned with the next state and whether the step counts.
        """
        shards = Shards.of(list(v.values()))

        def update(inverses: Any, v: Named, finite: Array, *extra: Any) -> tuple:
            # Each matrix moves to the device that has its factors.
            stacked = pinned(source.stacks.gather(v), shards)
            direction = pinned(self.refresher.preconditioner.apply(inverses, stacked), shards)
            sizes = {
                k: jnp.sum(x * stacked[k], (1, 2), keepdims=True) for k, x in direction.items()
            }
            # One NaN or infinity anywhere in either vector reaches their inner product.
            good = finite & jnp.isfinite(kernels.once(sum(x.sum() for x in sizes.values())))
            steps, kept = finish(direction, sizes, *extra)
            steps = {name: jnp.where(good, x, 0) for name, x in steps.items()}
            return steps, tuple(map(jnp.asarray, kept)), good

        updates, logged, good = divided(update, shards)(new.inverses, v, finite, *extra)
        state = state._replace(
            count=jnp.where(good, optax.safe_increment(state.count), state.count),
            skipped=jnp.where(good, state.skipped, optax.safe_increment(state.skipped)),
            damping=new.damping,
            curvature=new,
        )
        return updates, logged, state, good


@dataclasses.dataclass(frozen=True)
class Descent:
    """`kfac`, which explains each field."""

    scaling: Scaling
    control: StepControl
    weight_decay: Any
    mask: PyTree
    frozen: PyTree

    def __post_init__(self) -> None:
        checks.check("weight_decay", self.weight_decay, checks.NON_NEGATIVE, False, schedule=True)

    def _decayed(self, params: PyTree) -> list[str]:
        names = inputs.floats(params).keys() & selection("mask", self.mask, params)
        # The compiler may not drop a product with zero.
        off = isinstance(self.weight_decay, int | float) and self.weight_decay == 0
        return [] if off else sorted(names)

    def init(self, params: PyTree) -> KfacState:
        leaves = inputs.floats(params, without=inputs.frozen_names(self.frozen, params))
        plan = self.scaling.plan(params, leaves)
        state = self.scaling.start(plan, leaves)
        self._decayed(params)
        names = {place.weight.name for place in plan.kronecker} - Roles.of(plan).linear
        starts = 0, 1, 0, 0, first_gain([leaves[name] for name in sorted(names)])
        rate, ratio, *feedback = (jnp.full_like(state.damping, x) for x in starts)
        zeros = jax.tree.map(jnp.zeros_like, leaves)
        return KfacState(*state, rate, ratio, Feedback(*feedback), zeros)

    def update(
        self, grads: Named, old: KfacState, params: PyTree, *given: Any
    ) -> tuple[Named, Any]:
        source = inputs.source(self.scaling.options, grads, params, *given)
        weights = {k: x for k, x in inputs.floats(inputs.required(params)).items() if k in grads}
        inputs.check_state(old.momentum, grads)
        roles = Roles.of(source.plan or self.scaling.plan(params, grads))
        need = self.control.need(old.count, old.feedback)
        curvature, finite = self.scaling.refresh(old, source, grads, need, roles.tables)
        terms = roles.terms * replicas.replica_count(self.scaling.options.axis_name)
        rows = replicated(functools.partial(source.stacks.rows, terms=terms))(curvature.statistics)
        smoothed = self.control.momentum.smooth(old.count, old.momentum, grads)
        finish = functools.partial(self._finish, source.stacks, roles)
        known = rows, weights, old.momentum, old.count, old.feedback
        stacked, (rate, gain), state, good = self.scaling.precondition(
            old, source, curvature, finite, smoothed, finish, *known
        )
        state = state._replace(
            learning_rate=keep_unless(good, rate, old.learning_rate),
            feedback=keep_unless(good, old.feedback._replace(gain=gain), old.feedback),
            momentum=self.control.momentum.add(old.count, old.momentum, grads, good),
        )
        measured = state.reduction_ratio, state.feedback
        if source.loss is not None:
            # The cost is two forward passes, so it is paid only when the factors are inverted.
            inverted = curvature.inverses_due != old.curvature.inverses_due
            measure = functools.partial(self._measure, source, state, grads, stacked)
            measured = lax.cond(good & inverted, measure, lambda: measured)
        steps = _by_parameter(source.stacks, stacked, grads)
        shrink = jnp.where(good, rate * checks.at_step(self.weight_decay, old.count), 0)
        for name in (name for name in self._decayed(params) if name in grads):
            steps[name] -= shrink.astype(steps[name].dtype) * weights[name]
        return steps, state._replace(reduction_ratio=measured[0], feedback=measured[1])

    def _finish(
        self, stacks: Stacks, roles: Roles, direction: Named, sizes: Named, *known: Any
    ) -> tuple[Named, tuple[Array, Array]]:
        """The stacked step, with its learning rate and the gain that it was taken with."""
        rows, weights, total, count, feedback = known
        size = jnp.asarray(sum(x.sum() for x in sizes.values()))
        overlap = inner(direction, stacks.gather(total))
        signal = self.control.momentum.signal(count, size, overlap)
        feedback = self.control.adapt(feedback, count, signal)
        proposal = Proposal(direction, sizes, rows, signal)
        steps, rate = self.control.step(stacks, roles, proposal, weights, count, feedback)
        return steps, (rate, feedback.gain)

    def _measure(
        self, source: Source, state: KfacState, grads: Named, stacked: Named
    ) -> tuple[Array, Feedback]:
        """The reduction ratio of the `stacked` step on this batch, and what follows from it."""
        assert source.loss is not None and source.plan is not None
        model, old = source.plan.model, (state.reduction_ratio, state.feedback)
        if any(mark.loss.scored for mark in model.marks):
            # A cost says nothing about a step. The scores' weights are the Fisher metric's unit.
            axis_name = self.scaling.options.axis_name
            unit = sum(abs(w).sum() for w in inputs.scored_weights(model, axis_name))
            loss, ratio = replicas.pmean(unit, axis_name), state.reduction_ratio
        else:
            steps = _by_parameter(source.stacks, stacked, grads)
            predict = replicated(functools.partial(predicted_change, source.stacks))
            predicted = predict(state.curvature.statistics, grads, steps)
            loss, ratio = reduction(source.loss, steps, predicted)
        return keep_unless(
            jnp.isfinite(ratio), (ratio, state.feedback.after_loss(loss, ratio)), old
        )
