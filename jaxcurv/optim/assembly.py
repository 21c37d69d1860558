"""Puts the optimizer's parts together, as a preconditioner alone or with a step rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcurv._core import checks
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import PyTree, keep_unless
from jaxcurv._estimation.options import Options, selection
from jaxcurv.optim import inputs
from jaxcurv.optim.curvature import Curvature, Refresher
from jaxcurv.optim.inputs import Source
from jaxcurv.optim.stacks import Named, Stacks, inner
from jaxcurv.optim.steps import Feedback, StepControl, predicted_change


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

    def init(self, params: PyTree) -> ScaleByKfacState:
        layout, outline = inputs.statistics_outline(
            self.options, params, self.example_params, self.example_args
        )
        curvature = self.refresher.init(Stacks(layout, outline, inputs.floats(params)), outline)
        return ScaleByKfacState(
            count=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            damping=jnp.zeros_like(curvature.damping),
            key=jax.random.key_data(jax.random.key(self.seed, impl="threefry2x32")),
            curvature=curvature,
        )

    def update(self, grads: Named, state: Any, params: PyTree, *given: Any) -> tuple[Named, Any]:
        source = inputs.source(self.options, grads, params, *given)
        updates, _, state, _ = self.precondition(state, source, grads, lambda *found: found)
        return updates, state

    def precondition(
        self, state: Any, source: Source, v: Named, finish: Callable, *extra: Any
    ) -> tuple[Named, Array, Any, Array]:
        """Refreshes what is due and preconditions `v`.

        `finish(stacked F⁻¹v, vᵀF⁻¹v, *extra)` makes the stacked update and a number to log. They
        are returned by parameter, with the next state and whether the step counts.
        """

        def update(inverses: Any, stacked: Named, finite: Array, *extra: Any) -> tuple:
            direction = self.refresher.preconditioner.apply(inverses, stacked)
            size = inner(stacked, direction)
            # One NaN or infinity anywhere in either vector reaches their inner product.
            good = finite & jnp.isfinite(size)
            steps, logged = finish(direction, size, *extra)
            steps = {name: jnp.where(good, x, 0) for name, x in steps.items()}
            return source.stacks.scatter(steps), logged, good

        stacked = replicated(source.stacks.gather)(v)
        new, finite = self.refresher.update(
            state.curvature, source, state.count, state.key, stacked
        )
        like = v, state.count, state.count
        updates, logged, good = replicated(update, like)(new.inverses, stacked, finite, *extra)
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

    def __post_init__(self) -> None:
        checks.check("weight_decay", self.weight_decay, checks.NON_NEGATIVE, False, schedule=True)

    def _decayed(self, params: PyTree) -> list[str]:
        names = inputs.floats(params).keys() & selection("mask", self.mask, params)
        # The compiler may not drop a product with zero.
        off = isinstance(self.weight_decay, int | float) and self.weight_decay == 0
        return [] if off else sorted(names)

    def init(self, params: PyTree) -> KfacState:
        state = self.scaling.init(params)
        self._decayed(params)
        rate, ratio, *feedback = (jnp.full_like(state.damping, x) for x in (0, 1, 0, 0, 1))
        zeros = jax.tree.map(jnp.zeros_like, inputs.floats(params))
        return KfacState(*state, rate, ratio, Feedback(*feedback), zeros)

    def update(
        self, grads: Named, old: KfacState, params: PyTree, *given: Any
    ) -> tuple[Named, Any]:
        source = inputs.source(self.scaling.options, grads, params, *given)
        weights, stacks = inputs.floats(inputs.required(params)), source.stacks
        inputs.check_state(old.momentum, grads)
        total, smoothed = self.control.smooth(old.count, old.momentum, grads)
        finish = functools.partial(self.control.step, stacks)
        steps, rate, state, good = self.scaling.precondition(
            old, source, smoothed, finish, weights, old.count, old.feedback
        )

        def measure() -> tuple[Array, Feedback]:
            assert source.loss is not None
            predict = replicated(functools.partial(predicted_change, stacks))
            predicted = predict(state.curvature.statistics, grads, steps)
            ratio, feedback = self.control.measure(source.loss, steps, predicted, old.feedback)
            return keep_unless(jnp.isfinite(ratio), (ratio, feedback), measured)

        measured = old.reduction_ratio, old.feedback
        if source.loss is not None:
            # The cost is two forward passes, so it is paid only when the factors are inverted.
            inverted = state.curvature.inverses_due != old.curvature.inverses_due
            measured = lax.cond(good & inverted, measure, lambda: measured)
        shrink = jnp.where(good, rate * checks.at_step(self.weight_decay, old.count), 0)
        for name in self._decayed(params):
            steps[name] -= shrink.astype(steps[name].dtype) * weights[name]
        rate, total = keep_unless(good, (rate, total), (old.learning_rate, old.momentum))
        return steps, state._replace(
            learning_rate=rate, reduction_ratio=measured[0], feedback=measured[1], momentum=total
        )
