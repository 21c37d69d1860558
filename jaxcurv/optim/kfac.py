"""K-FAC as optax gradient transformations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv import linalg, trees
from jaxcurv.optim import curvature, inputs, settings
from jaxcurv.optim.curvature import Curvature, Refresher, keep_unless
from jaxcurv.optim.inputs import Source
from jaxcurv.optim.stacks import Named, Stacks
from jaxcurv.optim.steps import Feedback, StepControl, predicted_change
from jaxcurv.options import Options, selection
from jaxcurv.replicas import AxisName
from jaxcurv.sharding import replicated
from jaxcurv.trees import PyTree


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


class _Preconditioner:
    """What both transformations do, given their arguments by name."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        # `optax.inject_hyperparams` can neither pass on `**kwargs` nor leave an integer untraced.
        # So both signatures list every option, with `None` for the defaults that fix shapes.
        names = [field.name for field in dataclasses.fields(Options)]
        unset = [name for name in ("num_samples", "max_factor_size") if arguments[name] is None]
        self.options = Options(**{name: arguments[name] for name in names if name not in unset})
        self.refresher = Refresher(*(arguments[x.name] for x in dataclasses.fields(Refresher)))
        self.example_args = inputs.check_args("example_args", arguments["example_args"])
        self.example_params, self.seed = arguments["example_params"], arguments["seed"]

    def init(self, params: PyTree) -> ScaleByKfacState:
        layout, outline = inputs.statistics_outline(
            self.options, params, self.example_params, self.example_args
        )
        stacks = Stacks(layout, outline, inputs.floats(params))
        dtype = linalg.statistics_dtype(*(x.dtype for x in jax.tree.leaves(outline)))
        return ScaleByKfacState(
            count=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            damping=jnp.zeros((), dtype),
            key=jax.random.key_data(jax.random.key(self.seed, impl="threefry2x32")),
            curvature=curvature.blank(stacks, outline, dtype),
        )

    def apply(
        self, state: Any, source: Source, v: Named, finish: Callable, *extra: Any
    ) -> tuple[Named, Array, Any, Array]:
        """Refreshes what is due and preconditions `v`.

        `finish(stacked F⁻¹v, vᵀF⁻¹v, *extra)` makes the stacked update and a number to log. They
        are returned by parameter, with the next state and whether the step counts.
        """
        stacks = source.stacks
        inputs.check_state(state.curvature.statistics, source.outline)

        def estimate() -> Any:
            key = jax.random.wrap_key_data(state.key, impl="threefry2x32")
            return source.estimate(jax.random.fold_in(key, state.count))

        def update(inverses: Any, stacked: Named, finite: Array, *extra: Any) -> tuple:
            direction = curvature.multiply(inverses, stacked)
            size = curvature.inner(stacked, direction)
            # One NaN or infinity anywhere in either vector reaches their inner product.
            good = finite & jnp.isfinite(size)
            steps, logged = finish(direction, size, *extra)
            steps = {name: jnp.where(good, x, 0) for name, x in steps.items()}
            return stacks.scatter(steps), logged, good

        stacked = replicated(stacks.gather)(v)
        new, finite = self.refresher.refresh(
            stacks, state.curvature, state.count, stacked, estimate, source.ready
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


def _transformation(
    init: Callable, options: Options, step: Callable
) -> optax.GradientTransformationExtraArgs:
    """Wraps `step(named gradients, state, params, source)` in optax's interface."""

    @trees.jit_arrays
    def compiled(grads: PyTree, state: Any, params: PyTree, *given: Any) -> tuple[dict, Any]:
        named = inputs.floats(grads, params)
        return step(named, state, params, inputs.source(options, named, params, *given))

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        loss_args: tuple | None = None,
        factors: Any = None,
        loss_params: PyTree = None,
        **for_other_links: Any,
    ) -> tuple[PyTree, Any]:
        real = jax.tree.map(inputs.as_gradient, grads)
        updates, state = compiled(real, state, params, loss_args, factors, loss_params)
        return inputs.like(real, updates), state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def scale_by_kfac(
    loss_fn: Callable,
    example_args: tuple,
    *,
    damping: optax.ScalarOrSchedule | None = None,
    decay: ArrayLike = 0.8,
    statistics_period: int | None = None,
    inverse_period: int | None = None,
    example_params: PyTree = None,
    seed: int = 0,
    mode: str = "gradients",
    has_aux: bool = False,
    axis_name: AxisName = None,
    sharing: str = "expand",
    rows: str = "live",
    num_samples: int | None = None,
    wrt: PyTree = None,
    allow_unused: bool = False,
    strict: bool = False,
    max_factor_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies gradients by the inverse of the damped Kronecker-factored curvature: `+F⁻¹g`.

    Call `update(grads, state, params, loss_args=...)` with the arguments that follow `params` in
    `loss_fn`, or pass ready `factors=` from `fisher_estimator`. With `axis_name`, `grads` and
    `factors` must already be averaged over the replicas. If a gradient or a factor is not finite,
    the update is zero, `state.skipped` goes up and the rest of the state stays as it was.

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar that depends on at least one marked loss.
        example_args: Such `args`, for their structure. Later batches may differ in size and length.
        damping: A number or a schedule, shared between each block's factors. It takes effect when
            they are next inverted. By default each block gets 5% of its mean eigenvalue.
        decay: The weight that the running factors keep at each refresh.
        statistics_period: The steps between estimates of the factors. By default it grows from 1 to
            50, as the square root of the step count. Ready `factors` are always taken.
        inverse_period: The steps between inversions; by default, every second estimate.
        example_params: All the parameters, where `optax.masked` or `optax.partition` hides some.
            Pass them to `update` as `loss_params=` too.
        seed: The seed of the random modes.
        mode: This and the arguments after it are those of `fisher_estimator`; `None` stands for
            its default.

    >>> import jax, jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).mean()
    >>> w, x = jnp.array([3.0, -1.0]), jnp.array([[1.0, 2.0], [0.0, 4.0]])
    >>> tx = jaxcurv.scale_by_kfac(loss_fn, (x,), mode="exact", damping=0.0)
    >>> newton_step, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, loss_args=(x,))
    >>> newton_step.round(2).tolist()
    [3.0, -1.0]
    """
    preconditioner = _Preconditioner(locals())

    def step(grads: dict, state: Any, params: PyTree, source: Source) -> tuple[dict, Any]:
        updates, _, state, _ = preconditioner.apply(state, source, grads, lambda *found: found)
        return updates, state

    return _transformation(preconditioner.init, preconditioner.options, step)


def kfac(
    loss_fn: Callable,
    example_args: tuple,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    schedule: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: ArrayLike | None = None,
    trust_radius: optax.ScalarOrSchedule | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PyTree = None,
    decay: ArrayLike = 0.8,
    statistics_period: int | None = None,
    inverse_period: int | None = None,
    example_params: PyTree = None,
    seed: int = 0,
    mode: str = "gradients",
    has_aux: bool = False,
    axis_name: AxisName = None,
    sharing: str = "expand",
    rows: str = "live",
    num_samples: int | None = None,
    wrt: PyTree = None,
    allow_unused: bool = False,
    strict: bool = False,
    max_factor_size: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The K-FAC optimizer. Its updates go straight to `optax.apply_updates`.

    A step is `-learning_rate · F⁻¹u`, where `u` is the gradient with Nesterov momentum. `update`
    and the arguments that are not listed here are those of `scale_by_kfac`.

    Args:
        learning_rate: A number or a schedule. By default the optimizer takes the Newton step, or as
            much of it as the two bounds below allow, and less while steps raise the loss.
        schedule: Multiplies each step and its learning rate. Pass one that falls from 1 to 0 if you
            know the number of steps. It takes over from the chosen bounds' own decline, and while
            steps are long, weight matrices then shrink a little to offset the noise that they add.
        momentum: The decay of the sum of gradients; by default 0.8.
        trust_radius: The most that a step may change a block, relative to the size of its weights.
            By default it is 0.1, and falls as `1/√steps` if the learning rate is chosen too. With
            a `learning_rate` it is 0.25 and shortens the step as a whole. `math.inf` turns it off.
        norm_constraint: A bound `c` that scales a step by `min(1, √(c / (η² uᵀF⁻¹u)))`. By default
            it is 1% of the first loss or 10% of the recent one, whichever is less, and falls as
            `1/steps`. With a `learning_rate` there is none by default.
        weight_decay: Each step also takes `state.learning_rate · weight_decay · params` away.
        mask: The parameters that decay, as in `optax.adamw`.

    >>> import jax, jax.numpy as jnp, jaxcurv, optax
    >>> def loss_fn(w, x, y):
    ...     return jaxcurv.losses.squared_error(x @ w, y).mean()
    >>> x = jax.random.normal(jax.random.key(0), (64, 3)) * jnp.array([0.3, 1.0, 3.0])
    >>> y, w = x @ jnp.array([1.0, -1.0, 0.5]), jnp.zeros(3)
    >>> tx = jaxcurv.kfac(loss_fn, example_args=(x, y))
    >>> state = tx.init(w)
    >>> for _ in range(120):
    ...     updates, state = tx.update(jax.grad(loss_fn)(w, x, y), state, w, loss_args=(x, y))
    ...     w = optax.apply_updates(w, updates)
    >>> w.round(2).tolist()
    [1.0, -1.0, 0.5]
    """
    preconditioner = _Preconditioner(locals())
    control = StepControl(learning_rate, schedule, momentum, trust_radius, norm_constraint)
    settings.check("weight_decay", weight_decay, settings.NON_NEGATIVE, False, schedule=True)

    def decayed(params: PyTree) -> list[str]:
        names = inputs.floats(params).keys() & selection("mask", mask, params)
        # The compiler may not drop a product with zero.
        return [] if isinstance(weight_decay, int | float) and weight_decay == 0 else sorted(names)

    def init(params: PyTree) -> KfacState:
        state = preconditioner.init(params)
        decayed(params)
        rate, ratio, *feedback = (jnp.full_like(state.damping, x) for x in (0, 1, 0, 0, 1))
        zeros = jax.tree.map(jnp.zeros_like, inputs.floats(params))
        return KfacState(*state, rate, ratio, Feedback(*feedback), zeros)

    def step(grads: dict, old: KfacState, params: PyTree, source: Source) -> tuple[dict, Any]:
        weights, stacks = inputs.floats(inputs.required(params)), source.stacks
        inputs.check_state(old.momentum, grads)
        total, smoothed = control.smooth(old.count, old.momentum, grads)
        finish = functools.partial(control.step, stacks)
        steps, rate, state, good = preconditioner.apply(
            old, source, smoothed, finish, weights, old.count, old.feedback
        )

        def measure() -> tuple[Array, Feedback]:
            assert source.loss is not None
            predict = replicated(functools.partial(predicted_change, stacks))
            predicted = predict(state.curvature, grads, steps)
            ratio, feedback = control.measure(source.loss, steps, predicted, old.feedback)
            return keep_unless(jnp.isfinite(ratio), (ratio, feedback), measured)

        measured = old.reduction_ratio, old.feedback
        if source.loss is not None:
            # The cost is two forward passes, so it is paid only when the factors are inverted.
            inverted = state.curvature.inverses_due != old.curvature.inverses_due
            measured = lax.cond(good & inverted, measure, lambda: measured)
        shrink = jnp.where(good, rate * settings.at_step(weight_decay, old.count), 0)
        for name in decayed(params):
            steps[name] -= shrink.astype(steps[name].dtype) * weights[name]
        rate, total = keep_unless(good, (rate, total), (old.learning_rate, old.momentum))
        return steps, state._replace(
            learning_rate=rate, reduction_ratio=measured[0], feedback=measured[1], momentum=total
        )

    return _transformation(init, preconditioner.options, step)
