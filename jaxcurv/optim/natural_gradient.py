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

from jaxcurv._core import checks, linalg, replicas, trees
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes, rows
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._operators.matvecs import fisher_product
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.model import Model, trace
from jaxcurv.optim import inputs
from jaxcurv.optim.natural_gradient_steps import Bound, Direction, Search, Settings
from jaxcurv.optim.natural_gradient_systems import (
    BatchSpace,
    MatrixFree,
    Named,
    ParameterSpace,
    Part,
    System,
    dot,
)

__all__ = ["NaturalGradientState", "natural_gradient"]

# The side of the largest matrix that is factorised: 256 MiB in float32.
MAX_SIZE = 8192
# Conjugate gradients stop after this many products, where the damping is chosen and where given.
CHOSEN_ITERATIONS, GIVEN_ITERATIONS = 50, 1000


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
    max_size: int
    max_iterations: int

    def _trace(self, params: PyTree, args: tuple) -> Model:
        options = self.options
        unbound = replicas.unbound_axes(options.axis_name)
        model = trace(options.loss_fn, params, args, options.has_aux, unbound)
        for mark in model.marks:
            if mark.loss.hessian_root is None:
                raise ValueError(
                    f"{mark.loss} has no Gauss-Newton matrix, which natural_gradient needs. Use a "
                    "loss from jaxcurv.losses, or mark your own with jaxcurv.losses.convex."
                )
        return model

    def init(self, params: PyTree) -> NaturalGradientState:
        moving: dict[str, Any] = {}
        # `optax.tree_map_params` passes a stand-in with no leaves, to see where it ends up.
        if jax.tree.leaves(params):
            remedy = "Build it with example_params=params."
            self._trace(inputs.whole_params(params, self.example_params, remedy), self.example_args)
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

    def _system(self, model: Model, params: PyTree, args: tuple, grads: Named) -> System:
        """The batch's matrix, in the form that is cheapest to solve."""
        axis_name, given = self.options.axis_name, self.settings.damping
        local = sum(mark.examples * mark.outputs_per_example for mark in model.marks)
        height, width = (
            local * replicas.replica_count(axis_name),
            sum(x.size for x in grads.values()),
        )
        if height < width and isinstance(given, int | float) and given == 0:
            raise ValueError(
                f"damping=0, but {height:,} outputs cannot determine {width:,} parameters, so the "
                "matrix has no inverse. Pass a positive damping, or leave it to be chosen."
            )
        passes = max(mark.outputs_per_example for mark in model.marks)
        if min(height, width) <= self.max_size and passes <= modes.MAX_EXACT_PASSES:
            sources = [rows.RowSource(self.options, model, x, list(grads)) for x in model.marks]
            if sum(source.held for source in sources) <= rows.MAX_DENSE_ROWS // 2:
                parts = [Part.of(source, axis_name) for source in sources]
                if height < width:
                    return replicated(lambda parts: BatchSpace.of(parts, axis_name))(parts)
                return replicated(lambda x: ParameterSpace.of(x, axis_name, given is None))(parts)
        options = dataclasses.replace(
            self.options, wrt=_like(params, dict.fromkeys(grads, True), False)
        )
        product = channels_last(fisher_product(options, params, args, None))
        eps = max(float(jnp.finfo(x.dtype).eps) for x in grads.values())
        return MatrixFree(product, eps ** (2 / 3), self.max_iterations)

    def update(
        self, grads: Named, old: NaturalGradientState, params: PyTree, args: Any, *given: Any
    ) -> tuple[Named, NaturalGradientState]:
        (factors, whole), axis_name = given, self.options.axis_name
        if args is None or factors is not None:
            raise ValueError(_NO_BATCH)
        replicas.check_bound(axis_name)
        args = inputs.check_args("loss_args", args)
        whole = inputs.whole_params(params, whole, "Call update(..., loss_params=params).")
        last = trees.named_leaves(old.momentum)
        inputs.check_state(last, grads)
        model = self._trace(own_params(whole, axis_name), args)
        system = self._system(model, whole, args, grads)
        rule = self._rule(model, old.count)
        magnitude, length = system.magnitude(grads), jnp.sqrt(dot(grads, grads))
        # Where there is no curvature yet, the gradient's length gives the damping a scale.
        chosen = rule.damping(old.damping, jnp.where(magnitude > 0, magnitude, length))
        limits = jnp.finfo(old.damping.dtype)
        least = jnp.maximum(system.least_damping(magnitude), limits.tiny / limits.eps)
        chosen = jnp.clip(chosen, least, limits.max * limits.eps)
        damping = jnp.asarray(self.settings.at("damping", old.count, chosen), old.damping.dtype)

        mu = jnp.asarray(rule.momentum() if self.momentum is None else self.momentum, damping.dtype)
        direction, found = self._direction(system, grads, last, damping, mu)
        loss = inputs.batch_loss(self.options, whole, args)
        solved = jnp.isfinite(found.size)
        direction = {name: jnp.where(solved, x, 0) for name, x in direction.items()}

        def loss_after(forward: Array, back: Array, jitter: Array) -> Array:
            weights = trees.named_leaves(whole)
            places = {k: jnp.finfo(weights[k].dtype).eps * weights[k] for k in last}
            terms = _times(-forward, direction), _times(back, last), _times(jitter, places)
            return loss(jax.tree.map(lambda *x: sum(x), *terms))

        choice = rule.choose(found, damping, old.gain, loss_after)
        finite = jnp.isfinite(magnitude + length) & choice.finite
        good = finite & solved & jnp.isfinite(choice.rate)
        momentum = _like(old.momentum, _times(choice.kept, direction))
        # A batch of padding says nothing about the damping.
        next_damping = jnp.where(length > 0, choice.damping, old.damping)
        next_damping = next_damping if self.settings.damping is None else damping
        count = optax.safe_increment(old.count)
        new = NaturalGradientState(
            count, old.skipped, next_damping, choice.rate, choice.gain, momentum
        )
        # A finite batch that could not be solved was damped too little for this precision.
        retried = jnp.where(finite & (self.settings.damping is None), 10 * damping, old.damping)
        skipped = old._replace(skipped=optax.safe_increment(old.skipped), damping=retried)
        return _times(jnp.where(good, -choice.rate, 0), direction), trees.keep_unless(
            good, new, skipped
        )

    def _rule(self, model: Model, count: Array) -> Search | Bound:
        if not any(mark.loss.scored for mark in model.marks):
            return Search(self.settings, count)
        axis_name = self.options.axis_name
        weights = inputs.scored_weights(model, axis_name)
        total = sum(jnp.sum(modes.root_weight(w) ** 2) for w in weights)
        return Bound(self.settings, count, replicas.pmean(total, axis_name))

    def _direction(
        self, system: System, grads: Named, last: Named, damping: Array, mu: Array
    ) -> tuple[Named, Direction]:
        """`φ = (G + λI)⁻¹ (g + λμψ)`, computed as `μψ` and a correction to it."""
        carried, bent = _times(mu, last), system.multiply(last)
        rest = system.solve(jax.tree.map(jnp.subtract, grads, _times(mu, bent)), damping)
        direction = {k: (x + rest[k]).astype(x.dtype) for k, x in carried.items()}
        slope = dot(grads, direction)
        size = slope + damping * dot(carried, direction)
        last_size = dot(last, bent) + damping * dot(last, last)
        return direction, Direction(slope, size, dot(grads, last), last_size)


_NO_BATCH = (
    "natural_gradient needs the batch itself, and takes no factors. Call tx.update(grads, state, "
    "params, loss_args=(x, y)) with the arguments that follow params in loss_fn. Flax's "
    "TrainState.apply_gradients, and optax.MultiSteps inside a chain, drop them on the way."
)


def _times(number: Array, v: Named) -> Named:
    return {name: number.astype(x.dtype) * x for name, x in v.items()}


def _like(tree: PyTree, leaves: dict[str, Any], default: Any = None) -> PyTree:
    """`tree` with each leaf replaced by the one of its name, or else by `default`."""
    found = [leaves.get(name, default) for name in trees.named_leaves(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), found)


def natural_gradient(
    loss_fn: Callable,
    example_args: tuple,
    *,
    learning_rate: optax.ScalarOrSchedule | None = None,
    schedule: optax.ScalarOrSchedule | None = None,
    damping: optax.ScalarOrSchedule | None = None,
    momentum: ArrayLike | None = None,
    norm_constraint: optax.ScalarOrSchedule | None = None,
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

    Call `update(grads, state, params, loss_args=...)` as for `kfac`. If a gradient, the curvature
    or the loss is not finite, the update is zero and `state.skipped` goes up.

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar that depends on at least one marked loss.
        example_args: Such `args`, on which `init` checks the loss. Later batches may be any size.
        learning_rate: `η`, a number or a schedule. By default it is searched for on the batch, and
            falls while steps harm the next batch. With `losses.score_function` it starts at what
            `norm_constraint` allows, and falls while each step undoes the last.
        schedule: Multiplies each step and its learning rate.
        damping: `λ`, a number or a schedule. By default it falls after full steps and rises after
            short ones, and a step that would raise the loss is not taken. With
            `losses.score_function` it falls with the step's length, from 0.1 to 0.001 for a mean.
        momentum: `μ`. By default it rises from 0.9 to 0.99; with `losses.score_function` it is 0.9.
        norm_constraint: A bound on `η² φᵀ(G + λI)φ`. There is none by default, except with
            `losses.score_function` and no `learning_rate`, where it is 0.1 for a mean.
        frozen: A mask, as `optax.masked` takes one, of parameters that are held constant.
        max_size: If the batch's outputs and the parameters both number more than this, by default
            8,192, conjugate gradients replace the factorisation.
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
    iterations = CHOSEN_ITERATIONS if damping is None else GIVEN_ITERATIONS
    optimizer = _Optimizer(
        Options(loss_fn, "exact_GGN", has_aux, axis_name),
        Settings(learning_rate, schedule, damping, norm_constraint),
        inputs.check_args("example_args", example_args),
        example_params,
        momentum,
        frozen,
        checks.positive_integer("max_size", MAX_SIZE if max_size is None else max_size),
        checks.positive_integer(
            "max_iterations", iterations if max_iterations is None else max_iterations
        ),
    )
    return inputs.transformation(optimizer.init, optimizer.update, frozen)
