"""The exact natural gradient as an optax gradient transformation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import checks, complex_parts, linalg, replicas, trees
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options, selection
from jaxcurv._matrices.display import shown
from jaxcurv._tracing.model import Model
from jaxcurv.optim import inputs
from jaxcurv.optim.inputs import Named
from jaxcurv.optim.natural_gradient.local import Limits, Local
from jaxcurv.optim.natural_gradient.steps import Bound, Either, Search, Settings
from jaxcurv.optim.natural_gradient.systems import dot
from jaxcurv.optim.objective import Objective, checked_trace

__all__ = ["NaturalGradientState", "natural_gradient"]

# The side of the largest matrix that is factorised: 256 MiB in float32.
MAX_SIZE = 8192
# Conjugate gradients stop after this many products, where the damping is chosen and where given.
CHOSEN_ITERATIONS, GIVEN_ITERATIONS = 50, 1000


@shown
class NaturalGradientState(NamedTuple):
    """The state of `natural_gradient`.

    Attributes:
        count: The steps taken.
        skipped: The steps left out because a gradient, the curvature or the loss was not finite.
        damping: That which was given for the last step, or that which is chosen for the next.
        learning_rate: That of the last step: the one given, or the one chosen.
        gain: The learning rate to be tried next; zero until a step has set it.
        momentum: The last step's direction, as a pytree like the parameters.
    """

    count: Array  # type: ignore[assignment]
    skipped: Array
    damping: Array
    learning_rate: Array
    gain: Array
    momentum: PyTree


@dataclasses.dataclass(frozen=True)
class _Optimizer:
    """`natural_gradient`, which explains each field."""

    options: Options
    settings: Settings
    example_args: tuple
    example_params: PyTree
    momentum: Any
    frozen: PyTree
    limits: Limits
    weight_decay: Any
    mask: PyTree

    def init(self, params: PyTree) -> NaturalGradientState:
        moving: dict[str, Any] = {}
        # `optax.tree_map_params` passes a stand-in with no leaves, to see where it ends up.
        if jax.tree.leaves(params):
            remedy = "Build it with example_params=params."
            whole = inputs.whole_params(params, complex_parts.split(self.example_params), remedy)
            model = checked_trace("natural_gradient", self.options, whole, self.example_args)
            inputs.check_weights(model)
            selection("mask", self.mask, params)
            frozen = inputs.frozen_names(self.frozen, params)
            moving = {
                name: jnp.zeros_like(x, linalg.statistics_dtype(jnp.result_type(x)))
                for name, x in trees.named_leaves(params).items()
                if trees.is_inexact(x) and np.size(x) and name not in frozen
            }
            if not moving:
                raise ValueError("frozen selects every parameter. Leave at least one to train.")
        dtype = linalg.statistics_dtype(*(x.dtype for x in moving.values()))
        counts = (jnp.zeros((), jnp.int32) for _ in range(2))
        numbers = (jnp.zeros((), dtype) for _ in range(3))
        return NaturalGradientState(*counts, *numbers, _like(params, moving))  # type: ignore[call-arg]

    def update(
        self,
        grads: Named,
        old: NaturalGradientState,
        params: PyTree,
        args: Any,
        factors: Any,
        whole: PyTree,
    ) -> tuple[Named, NaturalGradientState]:
        if args is None or factors is not None:
            raise ValueError(_NO_BATCH)
        replicas.check_bound(self.options.axis_name)
        args = inputs.check_args("loss_args", args)
        whole = inputs.whole_params(params, whole, "Call update(..., loss_params=params).")
        inputs.check_state(trees.named_leaves(old.momentum), grads)
        # A step magnifies the rounding of products, which an accelerator does in 10 bits or fewer.
        with jax.default_matmul_precision("highest"):
            objective = Objective(
                "natural_gradient",
                self.options,
                whole,
                args,
                grads,
                penalties=self.settings.damping is None,
            )
        own = objective.gradient()
        with jax.default_matmul_precision("highest"):
            steps, rate, state = self._step(objective, objective.ravel(grads), own, old)
        if isinstance(self.weight_decay, int | float) and self.weight_decay == 0:
            return steps, state
        weights, decay = trees.named_leaves(params), checks.at_step(self.weight_decay, old.count)
        masked = (k for k in selection("mask", self.mask, params) if k in steps)
        return steps | {k: steps[k] - rate * decay * weights[k] for k in masked}, state

    def _step(
        self, objective: Objective, grads: Array, own: Array, old: NaturalGradientState
    ) -> tuple[Named, Array, NaturalGradientState]:
        """The step, its learning rate, and the next state."""
        last = objective.ravel(trees.named_leaves(old.momentum))
        rule = self._rule(objective.model, old.count)
        decay = objective.penalty_curvature() if self.settings.damping is None else None
        measured = decay is None and not isinstance(rule, Bound)
        local = Local.of(objective, grads, own, self.limits, measured)
        system, chain = local.system, local.chain
        magnitude, length = system.magnitude(grads), jnp.sqrt(dot(grads, grads))
        # Where there is no curvature yet, the gradient's length gives the damping a scale.
        chosen = rule.damping(old.damping, jnp.where(magnitude > 0, magnitude, length))
        info = jnp.finfo(old.damping.dtype)
        least = jnp.maximum(local.least_damping(magnitude), info.tiny / info.eps)
        chosen = jnp.clip(chosen, jnp.maximum(least, chain.curvature), info.max * info.eps)
        damping = jnp.asarray(self.settings.at("damping", old.count, chosen), old.damping.dtype)

        mu = jnp.asarray(rule.momentum() if self.momentum is None else self.momentum, damping.dtype)
        path, found = local.path(last, damping, damping <= 2 * least, mu, decay)
        choice = rule.choose(found, damping, old.gain, path)
        finite = jnp.isfinite(magnitude + length) & choice.finite
        good = finite & jnp.isfinite(found.size) & jnp.isfinite(choice.rate)
        momentum = _like(old.momentum, objective.unravel(choice.kept * path.direction))
        # A batch of padding says nothing about the damping.
        next_damping = jnp.where(length > 0, choice.damping, old.damping)
        next_damping = next_damping if self.settings.damping is None else damping
        new = old._replace(
            count=optax.safe_increment(old.count),
            damping=next_damping,
            learning_rate=choice.rate,
            gain=choice.gain,
            momentum=momentum,
        )
        # A finite batch that could not be solved was damped too little for this precision.
        retried = jnp.where(finite & (self.settings.damping is None), 10 * damping, old.damping)
        skipped = old._replace(skipped=optax.safe_increment(old.skipped), damping=retried)
        rate = jnp.where(good, choice.rate, 0)
        step = objective.unravel(jnp.where(good, choice.bend - rate * path.direction, 0))
        return step, rate, trees.keep_unless(good, new, skipped)

    def _rule(self, model: Model, count: Array) -> Search | Bound | Either:
        search, axis_name = Search(self.settings, count), self.options.axis_name
        if any(mark.loss.scored for mark in model.marks):
            weights = inputs.scored_weights(model, axis_name)
            total = sum(jnp.sum(modes.root_weight(w) ** 2) for w in weights)
            return Bound(self.settings, count, replicas.pmean(total, axis_name))
        if not (terms := [mark.term for mark in model.marks if mark.term.factors]):
            return search
        weights = model.only(terms).weights(axis_name)
        sums = [sum(jnp.maximum(sign * w, 0).sum() for w in weights) for sign in (1, -1)]
        positive, negative = replicas.pmean(sums, axis_name)
        bound = Bound(self.settings, count, positive + negative)
        return Either(negative > 1e-3 * positive, bound, search)


_NO_BATCH = (
    "natural_gradient needs the batch itself, and takes no factors. Call tx.update(grads, state, "
    "params, loss_args=(x, y)) with the arguments that follow params in loss_fn. Flax's "
    "TrainState.apply_gradients, and optax.MultiSteps inside a chain, drop them on the way."
)


def _like(tree: PyTree, leaves: dict[str, Any]) -> PyTree:
    """`tree` with each leaf replaced by the one of its name, or else by `None`."""
    return jax.tree.unflatten(jax.tree.structure(tree), map(leaves.get, trees.named_leaves(tree)))


def natural_gradient(
    loss_fn: Callable,
    example_args: tuple,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    schedule: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: ArrayLike | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: PyTree = None,
    frozen: PyTree = None,
    max_size: int | None = None,
    max_iterations: int | None = None,
    example_params: PyTree = None,
    has_aux: bool = False,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Preconditions gradients by the batch's whole Gauss-Newton matrix `G`, that of `jaxcurv.ggn`.

    A step is `-η φ`, with `φ = (G + λI)⁻¹ (grads + λμψ)` and `ψ` the last direction. That is the
    natural gradient (Amari, 1998) with SPRING's momentum (Goldshlager and others, 2024). For
    squared errors it is Levenberg-Marquardt, and for a wave function stochastic reconfiguration.
    Where the damping is chosen, a Kronecker metric of the batch stands for `I`, and geodesic
    acceleration bends the steps of squared errors.

    Call `update(grads, state, params, loss_args=...)` as for `kfac`. If a gradient, the curvature
    or the loss is not finite, the update is zero and `state.skipped` goes up. A complex parameter
    counts as two real ones; as in optax, pass the conjugate of its `jax.grad`.

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar with a marked or a recognised loss in it.
        example_args: Such `args`, on which `init` checks the loss. Later batches may be any size.
        learning_rate: `η`, a number or a schedule. By default it is searched for on the batch, and
            falls with the count and while steps harm the next batch. With `losses.score_function`
            it starts at what `norm_constraint` allows, and falls while each step undoes the last.
        schedule: Multiplies each step and its learning rate.
        damping: `λ`, a number or a schedule. By default it falls after full steps and rises after
            short ones, and a step that would raise the loss is not taken. With
            `losses.score_function` it falls with the step's length, from 0.1 to 0.001 for a mean.
        momentum: `μ`. By default it rises from 0.9 to 0.99; with `losses.score_function` it is 0.9.
        norm_constraint: A bound on `η² φᵀ(G + λI)φ`. There is none by default, except with
            `losses.score_function` and no `learning_rate`, where it is 0.1 for a mean.
        weight_decay: Each step also takes `state.learning_rate · weight_decay · params` away.
        mask: The parameters that decay, as in `optax.adamw`.
        frozen: A mask, as `optax.masked` takes one, of parameters that are held constant.
        max_size: If the batch's outputs and the parameters both number more than this, by default
            8,192, conjugate gradients take over, after a sweep over blocks of that many outputs.
        max_iterations: Their limit at each step: by default 50, or 1,000 with a given `damping`.
        example_params: All the parameters, where `optax.masked` or `optax.partition` hides some.
            Pass them to `update` as `loss_params=` too.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.
        axis_name: The mapped axis or axes over which the batch is split. `grads` must already be
            averaged over them.

    >>> import jax, jax.numpy as jnp, jaxcurv, optax
    >>> def loss_fn(w, x, y):
    ...     return jaxcurv.losses.squared_error(jnp.exp(x @ w), y).mean()
    >>> x = jnp.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]])
    >>> y, w = jnp.exp(x @ jnp.array([0.5, -1.0])), jnp.zeros(2)
    >>> tx = jaxcurv.natural_gradient(loss_fn, example_args=(x, y))
    >>> state = tx.init(w)
    >>> for _ in range(8):
    ...     updates, state = tx.update(jax.grad(loss_fn)(w, x, y), state, w, loss_args=(x, y))
    ...     w = optax.apply_updates(w, updates)
    >>> w.round(4).tolist()
    [0.5, -1.0]
    """
    checks.check("momentum", momentum, checks.FRACTION)
    if max_iterations is None:
        max_iterations = CHOSEN_ITERATIONS if damping is None else GIVEN_ITERATIONS
    checks.check("weight_decay", weight_decay, checks.NON_NEGATIVE, False, schedule=True)
    options = Options(loss_fn, mode="exact_GGN", has_aux=has_aux, axis_name=axis_name)
    options.loss_fn, frozen = complex_parts.OfParts(loss_fn), complex_parts.mask_of_parts(frozen)
    optimizer = _Optimizer(
        options=options,
        settings=Settings(learning_rate, schedule, damping, norm_constraint),
        example_args=inputs.check_args("example_args", example_args),
        example_params=example_params,
        momentum=momentum,
        frozen=frozen,
        limits=Limits(
            damping,
            checks.positive_integer("max_size", MAX_SIZE if max_size is None else max_size),
            checks.positive_integer("max_iterations", max_iterations),
        ),
        weight_decay=weight_decay,
        mask=complex_parts.mask_of_parts(mask),
    )
    real = inputs.transformation(optimizer.init, optimizer.update, frozen)
    split = complex_parts.split
    join = complex_parts.join

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple:
        extra |= {"loss_params": split(extra.get("loss_params"))}
        return join(real.update(*split((grads, state, params)), **extra))

    return optax.GradientTransformationExtraArgs(
        lambda params: join(real.init(split(params))), update
    )  # type: ignore[arg-type]
