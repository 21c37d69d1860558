"""Fits until convergence: Gauss-Newton steps in a trust region, as in MINPACK (Moré, 1978)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxcurv._core import checks, complex_parts, linalg, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.problem import Problem
from jaxcurv.optim import inputs, trust_region
from jaxcurv.optim.natural_gradient.parts import gauss_newton
from jaxcurv.optim.objective import Objective

__all__ = ["Minimum", "minimize"]

# Each step decomposes a matrix with a row for each parameter.
MAX_SIZE = 4096
# A step is taken if it gains this share of what the model predicts, and is poor below the next. The
# radius aims at the last, where the model's error grows as the square of a step's length.
ACCEPTED, POOR, AIM = 1e-4, 0.25, 0.5
# The most steps that are tried from one point. Each failure at least halves the radius.
_TRIALS = 80


class Minimum(NamedTuple):
    """What `minimize` returns.

    Attributes:
        params: The best that were found.
        loss: Their loss.
        steps: How many Jacobians it took.
        converged: Whether `params` are stationary, to within rounding.
    """

    params: PyTree
    loss: Array
    steps: Array
    converged: Array


class _State(NamedTuple):
    """`scales` are the largest `√diag G` so far, which free the steps of the parameters' units.

    `noise` is the loss's rounding error as tiny steps have shown it, and `gain` what Newton's step
    promised at the last point, if that was within rounding. `finite` is of the first gradient.
    """

    x: Array
    loss: Array
    scales: Array
    radius: Array
    noise: Array
    gain: Array
    steps: Array
    converged: Array
    done: Array
    finite: Array


def minimize(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    bounds: tuple[PyTree, PyTree] | None = None,
    max_steps: int = 1000,
    frozen: PyTree = None,
    has_aux: bool = False,
) -> Minimum:
    """Minimises `loss_fn(params, *args)` by damped Gauss-Newton steps, until they converge.

    It needs no tolerance, and its path does not depend on any parameter's unit. A stall, a NaN or
    the last step leaves `converged` false. It works under `jit` and `vmap`, where a start that
    would be an error also gives false.

    Args:
        loss_fn: A scalar with a marked or a recognised loss in it, beside any other terms.
        params: The start, of at most 4,096 numbers. A complex one counts as two.
        *args: All the data.
        bounds: `(lower, upper)`, each a pytree like `params` or a prefix of one. Entries may be
            infinite.
        max_steps: The most Jacobians to take.
        frozen: A mask, as `optax.masked` takes one, of parameters that are held constant.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(p, t, y):
    ...     return jaxcurv.losses.squared_error(p["a"] * jnp.exp(-t / p["tau"]), y).sum()
    >>> t = jnp.linspace(0, 5e-9, 10)
    >>> fit = jaxcurv.minimize(loss_fn, {"a": 1.0, "tau": 1e-9}, t, 3 * jnp.exp(-t / 2e-9))
    >>> print(f"{fit.converged}: {fit.params['a']:.3f}, {fit.params['tau']:.3e}")
    True: 3.000, 2.000e-09
    """
    max_steps = checks.positive_integer("max_steps", max_steps)
    options = Options(loss_fn, "exact_GGN", has_aux)
    options.loss_fn = complex_parts.OfParts(loss_fn)
    params = jax.tree.map_with_path(_as_float, params)
    problem = Problem.of(options, parts := complex_parts.split(params), args)
    if problem.batch is None:
        raise TypeError("minimize takes all the data at once. Pass its arrays, and not a Dataset.")
    held = inputs.frozen_names(complex_parts.mask_of_parts(frozen), parts)
    if not (names := tuple(name for name in problem.names if name not in held)):
        raise ValueError("frozen selects every parameter. Leave at least one to fit.")
    if (size := problem.space.size_of(names)) > MAX_SIZE:
        raise ValueError(
            f"params has {size:,} numbers, and minimize takes at most {MAX_SIZE:,}. Freeze some, "
            "or train with natural_gradient."
        )
    limits = None if bounds is None else _read_bounds(bounds, parts, names)
    leaves, loss, steps, converged, finite = _minimize(
        problem.call, problem.batch, limits, names, max_steps
    )
    if not trees.is_traced(loss) and not np.isfinite(loss):
        raise ValueError(
            f"The loss at the start is {loss}. Look for NaN in the data, and start from params at "
            "which the model is finite."
        )
    if not trees.is_traced(finite) and (broken := [k for k in names if not finite[k]]):
        raise ValueError(
            f"The gradient at the start is not finite for:{trees.listing(broken)}Leave out the "
            "points that are NaN, even under nansum or where, and those at which the model has no "
            "slope, as a power or a root of zero has none. Or start elsewhere."
        )
    found = trees.with_leaves(parts, leaves)
    return Minimum(complex_parts.join(found), loss, steps, converged)


def _as_float(path: tuple, x: Any) -> Any:
    """A start such as `{"a": 1}` is a number to fit. An integer in a module's field is not."""
    plain = not any(isinstance(key, jax.tree_util.GetAttrKey) for key in path)
    whole = type(x) is int or (
        trees.is_array(x) and not x.ndim and jnp.issubdtype(x.dtype, jnp.integer)
    )
    if not (whole and plain):
        return x
    return x.astype(float) if isinstance(x, Array) else float(x)


def _is_vector_for(bound: Any, numbers: list | tuple) -> bool:
    return trees.is_array(bound) and bound.ndim == 1 and not any(map(np.shape, numbers))


def _read_bounds(bounds: Any, params: PyTree, names: tuple[str, ...]) -> list[dict[str, Any]]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError("bounds is not a pair. Pass (lower, upper), with ∓inf where there is none.")

    def spread(bound: Any, tree: PyTree, default: float) -> PyTree:
        """A bound for each leaf. A list and an array may stand for each other."""
        if type(bound) in (list, tuple) and jax.tree_util.all_leaves([tree]):
            return jnp.asarray(bound)
        if type(tree) in (list, tuple) and (
            type(bound) in (list, tuple) or _is_vector_for(bound, tree)
        ):
            bound = type(tree)(bound)
        if bound is None or jax.tree_util.all_leaves([bound]):
            return jax.tree.map(lambda _: default if bound is None else bound, tree)
        return jax.tree.map(
            lambda x, y: spread(x, y, default), bound, tree, is_leaf=lambda x: x is not bound
        )

    start = trees.named_leaves(params)
    try:
        sides = [
            trees.named_leaves(spread(x, params, y))
            for x, y in zip(bounds, (-np.inf, np.inf), strict=True)
        ]
        if any(
            np.broadcast_shapes(np.shape(x[k]), np.shape(start[k])) != np.shape(start[k])
            for x in sides
            for k in names
        ):
            raise ValueError("a bound is larger than its parameter")
    except (TypeError, ValueError) as error:
        raise ValueError(
            "bounds does not fit params. Pass (lower, upper), each a number or a pytree like "
            f"params or a prefix of it. ({error})"
        ) from None
    for name in names:
        values = sides[0][name], start[name], sides[1][name]
        if trees.is_traced(values):
            continue
        lower, x, upper = (np.asarray(x, jnp.result_type(start[name])) for x in values)
        if not np.all(lower <= upper):
            raise ValueError(
                f"The lower bound of {name} is above its upper one, or is NaN. Swap them."
            )
        if np.any((x < lower) | (x > upper)):
            raise ValueError(f"{name} starts outside its bounds. Move the start inside them.")
    return [{k: jnp.asarray(side[k], jnp.result_type(start[k])) for k in names} for side in sides]


@jax.jit(static_argnums=(3, 4))
@jax.default_matmul_precision("highest")
@trees.promoting
def _minimize(
    call: Bundle, batch: Bundle, bounds: Any, names: tuple[str, ...], max_steps: int
) -> tuple:
    options, params = call.open()
    given = trees.named_leaves(params)
    dtype = linalg.statistics_dtype(*(given[name].dtype for name in names))
    start, unravel = ravel_pytree([given[name].astype(dtype) for name in names])
    eps = max(float(jnp.finfo(given[name].dtype).eps) for name in names)

    def flat(leaves: dict[str, Array]) -> Array:
        return ravel_pytree([jnp.broadcast_to(leaves[k], given[k].shape) for k in names])[0].astype(
            dtype
        )

    def named(x: Array) -> dict[str, Array]:
        return {k: y.astype(given[k].dtype) for k, y in zip(names, unravel(x), strict=True)}

    box = None if bounds is None else tuple(map(flat, bounds))

    def step(old: _State) -> _State:
        whole = trees.with_leaves(params, named(old.x))
        objective = Objective("minimize", options, whole, batch.open(), names)
        if any(mark.loss.scored for mark in objective.model.marks):
            raise ValueError("A score_function has no minimum on one batch. Use natural_gradient.")
        loss, gradient = objective.value_and_grad()
        loss = loss.astype(dtype)
        # The matrix is formed in units that keep its squares within the dtype's range.
        guess = linalg.ratio(abs(gradient), jnp.sqrt(2 * abs(loss)))
        units = linalg.ratio(1, jnp.where(old.scales > 0, old.scales, guess))
        units = jnp.where(units > 0, units, jnp.where(old.x == 0, 1, abs(old.x)))
        matrix = gauss_newton(objective.sources(), None, units).astype(dtype)
        if penalty := objective.without(objective.model.marks):
            matrix += jax.jacrev(jax.grad(lambda z: penalty(named(old.x + units * z))))(0 * old.x)
        lengths = jnp.sqrt(abs(jnp.diagonal(matrix)))
        lengths = jnp.where(lengths > 0, lengths, guess * units)
        scales = jnp.maximum(old.scales, lengths / units)
        model = trust_region.Quadratic.of(old.x, gradient, matrix, units, lengths, scales, box)
        finite = jnp.where(old.steps > 0, old.finite, jnp.isfinite(gradient))
        return _advance(
            old._replace(loss=loss, scales=scales, finite=finite),
            model,
            lambda x: objective.at(x)[0].astype(dtype),
            eps,
        )

    def unfinished(state: _State) -> Array:
        return ~state.done & (state.steps < max_steps)

    zero, false = jnp.zeros((), dtype), jnp.array(False)
    outside = false if box is None else ~jnp.all((box[0] <= start) & (start <= box[1]))
    first = _State(
        start,
        zero,
        jnp.zeros_like(start),
        zero,
        zero,
        zero + jnp.inf,
        jnp.int32(0),
        false,
        outside,
        jnp.ones_like(start, bool),
    )
    end = lax.while_loop(unfinished, step, first)
    loss = options.total(trees.with_leaves(params, named(end.x)), batch.open())[0]
    finite = {k: x.all() for k, x in named(end.finite.astype(dtype)).items()}
    return named(end.x), loss, end.steps, end.converged, finite


def _advance(old: _State, model: trust_region.Quadratic, loss_at: Callable, eps: float) -> _State:
    """Tries steps from one point until one is taken, or it is clear that none will be."""
    size = jnp.linalg.norm(old.scales * old.x)
    gain, reach = model.newton_gain(), jnp.sqrt(2 * abs(old.loss))
    radius = jnp.where(old.steps > 0, old.radius, jnp.where(size > 0, size, reach + (reach == 0)))

    def is_rounding(noise: Array) -> Array:
        # Rounding the parameters alone changes the fit by `eps · ‖√diag G · x‖`.
        return gain <= 8 * (eps * abs(old.loss) + noise) + (4 * eps * model.size) ** 2

    def attempt(carry: tuple) -> tuple:
        count, radius, noise, *_ = carry
        x, predicted = model.step(radius)
        length, change = jnp.linalg.norm(old.scales * (x - old.x)), old.loss - loss_at(x)
        finite = jnp.isfinite(change)
        tiny = finite & (length <= eps ** (2 / 3) * size)
        noise = jnp.where(tiny, jnp.maximum(noise, abs(change - predicted)), noise)
        # Below its rounding the loss cannot judge a step, and the gradient still can.
        trusted = (
            is_rounding(noise) & finite & (-change <= 8 * (eps * abs(old.loss) + noise) + gain)
        )
        ratio = jnp.where(trusted, 1, jnp.where(finite, linalg.ratio(change, predicted, -1), -1))
        # The parabola through the two losses and the slope has its minimum at this share.
        slope = -model.slope(x)
        share = jnp.clip(jnp.nan_to_num(slope / (2 * (slope - change)), nan=0.1), 0.1, 0.5)
        shorter = jnp.where(change < 0, share, jnp.where(finite, 0.5, 0.1)) * jnp.minimum(
            radius, 10 * length
        )
        longer = jnp.clip(length * jnp.sqrt((1 - AIM) / jnp.maximum(1 - ratio, 0)), 0, 2 * length)
        radius = jnp.where(ratio < POOR, shorter, jnp.maximum(longer, (ratio > AIM) * radius))
        return count + 1, radius, noise, x, ratio > ACCEPTED, jnp.all(x == old.x)

    def failing(carry: tuple) -> Array:
        return ~carry[-2] & ~carry[-1] & (carry[0] < _TRIALS) & jnp.isfinite(gain + old.loss)

    start = 0, radius, old.noise / 4, old.x, jnp.array(False), jnp.array(False)
    _, radius, noise, x, taken, still = lax.while_loop(failing, attempt, start)
    near = is_rounding(noise) & jnp.isfinite(old.loss)
    # Within rounding, steps go on for as long as each halves the gain, and moves enough to matter.
    stuck = ~taken | still | (near & (gain >= old.gain / 2))
    done = stuck | (near & (jnp.linalg.norm(old.scales * (x - old.x)) <= eps ** (2 / 3) * size))
    x, gain = jnp.where(stuck, old.x, x), jnp.where(near, gain, jnp.inf)
    return _State(
        x, old.loss, old.scales, radius, noise, gain, old.steps + 1, near & done, done, old.finite
    )
