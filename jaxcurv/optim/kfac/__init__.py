"""K-FAC as optax gradient transformations."""

from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

from jaxcurv._core import checks
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.options import Options
from jaxcurv.optim import inputs
from jaxcurv.optim.kfac.assembly import Descent, KfacState, ScaleByKfacState, Scaling
from jaxcurv.optim.kfac.chosen_rate import ChosenRate
from jaxcurv.optim.kfac.curvature import Refresher
from jaxcurv.optim.kfac.damping import Damping
from jaxcurv.optim.kfac.momentum import Momentum
from jaxcurv.optim.kfac.preconditioner import FactorInverses
from jaxcurv.optim.kfac.running import RunningFactors
from jaxcurv.optim.kfac.state_tools import mappable
from jaxcurv.optim.kfac.steps import GivenRate, StepRule

__all__ = ["KfacState", "ScaleByKfacState", "kfac", "scale_by_kfac"]

# The chosen periods of estimates and of inversions, as multiples of `√count`, and the steps that
# the chosen momentum remembers at first. Trust regions make stale factors safe, so with a chosen
# learning rate they are refreshed less often.
_PERIODS, _FIRST_MEMORY = (1, 2), 5
_CHOSEN_RATE_PERIODS, _CHOSEN_RATE_FIRST_MEMORY = (4, 4), 3


def _options(
    loss_fn: Callable, *, num_samples: int | None, max_factor_size: int | None, **others: Any
) -> Options:
    # `optax.inject_hyperparams` can neither pass on `**kwargs` nor leave an integer untraced.
    # So both signatures list every option, with `None` for the defaults that fix shapes.
    sizes: dict[str, Any] = {"num_samples": num_samples, "max_factor_size": max_factor_size}
    return Options(loss_fn, **{k: x for k, x in sizes.items() if x is not None}, **others)


def _refresher(
    damping: Any, decay: Any, periods: tuple, multiples: tuple[int, int], axis_name: AxisName
) -> Refresher:
    inverses = FactorInverses(axis_name, lazy=damping is None and periods[1] is None)
    parts = RunningFactors(decay, axis_name), Damping(damping), inverses
    return Refresher(*parts, periods[0], periods[1], multiples)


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
    block_size: int | None = None,
    experts: bool = True,
    fallback: str = "kronecker",
) -> optax.GradientTransformationExtraArgs:
    """Multiplies gradients by the inverse of the damped Kronecker-factored curvature: `+F⁻¹g`.

    Call `update(grads, state, params, loss_args=...)` with the arguments that follow `params` in
    `loss_fn`, or pass ready `factors=` from `fisher_estimator`. With `axis_name`, `grads` and
    `factors` must already be averaged over the replicas. If a gradient or a factor is not finite,
    the update is zero, `state.skipped` goes up and the rest of the state stays as it was. Inside
    `optax.MultiSteps`, pass `real_step=` too: where it is false, `update` does no work.

    The method is that of Martens and Grosse (2015), "Optimizing neural networks with
    Kronecker-factored approximate curvature".

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar with a marked or a recognised loss in it.
        example_args: Such `args`, for their structure. Later batches may differ in size and length.
        damping: A number or a schedule, shared between each block's factors. It takes effect when
            they are next inverted. By default `G` gets a quarter of its mean eigenvalue, and `A`
            `√(width / rows)` of its own, or that quarter if it is more. An input whose scale is far
            below the others' gets less, and a weight's several uses count by their curvature.
            A robust loss then has the curvature of reweighted least squares.
        decay: The weight that the running factors keep at each refresh.
        statistics_period: The steps between estimates of the factors. By default it grows from 1 to
            50, as the square root of the step count. Ready `factors` are always taken.
        inverse_period: The steps between inversions. By default they follow every second estimate,
            and leave out a wide factor that has hardly changed.
        example_params: All the parameters, where `optax.masked` or `optax.partition` hides some.
            Pass them to `update` as `loss_params=` too.
        seed: The seed of the random modes.
        experts: Whether experts that are picked as `w[ids]` or by `ragged_dot` get Kronecker
            factors, as they do in `fisher_estimator`, or else fall back.
        fallback: As in `fisher_estimator`, but the default is "kronecker".
        mode: This and the other arguments are those of `fisher_estimator`; `None` stands for
            its default. With no `damping`, "gradients" gives way to "curvature_prop" where every
            loss has it, since that has the same mean and less noise.

    >>> import jax, jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).mean()
    >>> w, x = jnp.array([3.0, -1.0]), jnp.array([[1.0, 2.0], [0.0, 4.0]])
    >>> tx = jaxcurv.scale_by_kfac(loss_fn, (x,), mode="exact", damping=0.0)
    >>> newton_step, _ = tx.update(jax.grad(loss_fn)(w, x), tx.init(w), w, loss_args=(x,))
    >>> newton_step.round(2).tolist()
    [3.0, -1.0]
    """
    options = _options(
        loss_fn,
        mode=mode,
        has_aux=has_aux,
        axis_name=axis_name,
        sharing=sharing,
        rows=rows,
        num_samples=num_samples,
        wrt=wrt,
        allow_unused=allow_unused,
        strict=strict,
        max_factor_size=max_factor_size,
        block_size=block_size,
        experts=experts,
        fallback=fallback,
        for_steps=damping is None,
    )
    refresher = _refresher(damping, decay, (statistics_period, inverse_period), _PERIODS, axis_name)
    scaling = Scaling(options, refresher, example_args, example_params, seed)
    init = mappable(scaling.init, ScaleByKfacState)
    return inputs.transformation(init, scaling.update)


def kfac(
    loss_fn: Callable,
    example_args: tuple,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    schedule: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: ArrayLike | None = None,
    orthogonalize: bool | None = None,
    trust_radius: optax.ScalarOrSchedule | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PyTree = None,
    frozen: PyTree = None,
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
    block_size: int | None = None,
    experts: bool = True,
    fallback: str = "kronecker",
) -> optax.GradientTransformationExtraArgs:
    """The K-FAC optimizer (Martens and Grosse, 2015). Its updates go to `optax.apply_updates`.

    A step is `-learning_rate · F⁻¹u`, where `u` is the gradient with Nesterov momentum. `update`
    and the arguments that are not listed here are those of `scale_by_kfac`. Nothing needs tuning:
    an option that is left out is chosen from what the optimizer measures. The manual's guide to the
    optimizer gives each formula, under "The method".

    `loss_fn` may be any loss of examples. Where no marked or recognised term depends on a
    parameter, the gradients of the per-example losses stand in for its curvature. That needs a
    loss with no marks, and the default `mode` or "empirical". A parameter that enters after those
    losses are summed, such as a learned weight of their mean, has its curvature measured.

    Args:
        learning_rate: A number or a schedule. By default steps start short, and grow to Newton's
            while successive gradients agree, within the two bounds below. The factors are then
            refreshed less often than `scale_by_kfac`'s. Unless a bound is given, weights that
            start far too large for the features or the targets are first scaled down.
        schedule: Multiplies each step and its learning rate. Pass one that falls from 1 to 0 if you
            know the number of steps. Without it, chosen steps shorten as `1/√steps`.
        momentum: The decay of the sum of gradients. By default it rises to 0.9. With no
            `learning_rate`, it rises further once a classifier's mistakes are rare.
        orthogonalize: Whether each inner layer's step evens out the singular values of its whitened
            momentum, `A^(-1/2) U G^(-1/2)`, at the same length in the Fisher metric. By default it
            does if there is no `learning_rate`, unless the loss is a `score_function`.
        trust_radius: The most that a step may change a block, relative to the size of its weights.
            By default it grows with the batch and falls with the number of layers. With a
            `learning_rate` it is 0.25, and shortens the step as a whole. `math.inf` turns it off.
        norm_constraint: A bound `c` that scales a step by `min(1, √(c / (η² uᵀF⁻¹u)))`. By default
            it is a share of the first loss. With a `learning_rate` there is none by default.
        weight_decay: Each step also takes `state.learning_rate · weight_decay · params` away. In a
            batch of fewer than 32 rows, the rate is the one before the output layer's is held.
        mask: The parameters that decay, as in `optax.adamw`. Where steps are noisy, and with no
            `learning_rate` or `trust_radius`, the inner matrices among them also shrink a little,
            to offset the growth that noisy steps cause. `mask=False` turns both off.
        decay: As in `scale_by_kfac`. With no `learning_rate`, a batch of fewer than 32 rows counts
            as that part of one: the factors keep `decay ** part`, and are refreshed more often.
            The part is at most `statistics_period / 4`, and a quarter for ready `factors`.
            With a `learning_rate`, keep `decay` above `momentum ** statistics_period` if a task
            may pause: its factors would vanish before its momentum, and its steps would grow.
        frozen: The parameters that get no update, no state and no curvature: a tree of booleans, a
            prefix of one, or a function of `params` that gives either.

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
    options = _options(
        loss_fn,
        mode=mode,
        has_aux=has_aux,
        axis_name=axis_name,
        sharing=sharing,
        rows=rows,
        num_samples=num_samples,
        wrt=wrt,
        allow_unused=allow_unused,
        strict=strict,
        max_factor_size=max_factor_size,
        block_size=block_size,
        experts=experts,
        fallback=fallback,
        for_steps=damping is None,
        any_loss=True,
    )
    checks.check("learning_rate", learning_rate, checks.NON_NEGATIVE, schedule=True)
    checks.multiplier(schedule)
    checks.check("trust_radius", trust_radius, checks.LIMIT, schedule=True)
    checks.check("norm_constraint", norm_constraint, checks.LIMIT, schedule=True)
    rule: StepRule
    if learning_rate is None:
        multiples, average = _CHOSEN_RATE_PERIODS, Momentum(momentum, _CHOSEN_RATE_FIRST_MEMORY)
        rule = ChosenRate(schedule, trust_radius, norm_constraint)
    else:
        multiples, average = _PERIODS, Momentum(momentum, _FIRST_MEMORY)
        rule = GivenRate(learning_rate, trust_radius, norm_constraint)
    refresher = _refresher(
        damping, decay, (statistics_period, inverse_period), multiples, axis_name
    )
    scaling = Scaling(options, refresher, example_args, example_params, seed)
    descent = Descent(scaling, average, orthogonalize, rule, schedule, weight_decay, mask, frozen)
    init = mappable(descent.init, KfacState)
    return inputs.transformation(init, descent.update, frozen)
