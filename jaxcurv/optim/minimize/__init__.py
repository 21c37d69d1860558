"""Fits until convergence: Gauss-Newton steps in a trust region, as in MINPACK (Moré, 1978)."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxcurv._core import checks, complex_parts, kernels, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv._estimation.arguments import check_integers, check_resolution, one_batch
from jaxcurv._estimation.dataset import dataset_of
from jaxcurv._estimation.options import Options
from jaxcurv._tracing.closed import Closed
from jaxcurv.optim.minimize import problem
from jaxcurv.optim.minimize.implicit import solve
from jaxcurv.optim.minimize.result import CONVERGED, Minimum, Reason

__all__ = ["Minimum", "minimize"]


@trees.promoting
def minimize(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    bounds: Any = None,
    max_steps: int = 1000,
    frozen: PyTree = None,
    has_aux: bool = False,
) -> Minimum:
    """Minimises `loss_fn(params, *args)` by damped Gauss-Newton steps, until they converge.

    It needs no tolerance, and its path does not depend on any parameter's unit. A stall, a NaN or
    the last step leaves `converged` false. It works under `jit` and `vmap`, where a start that
    would be an error also gives false. The minimum is differentiable with respect to `args`, the
    bounds, and whatever `loss_fn` closes over.

    Args:
        loss_fn: A scalar with a marked or a recognised loss in it, beside any other terms.
        params: The start, of at most 4,096 numbers. A complex one counts as two. An integer is
            fitted too, unless `loss_fn` needs it to be one.
        *args: All the data.
        bounds: `{"name": (lower, upper)}`; or `(lower, upper)`, each a pytree like `params` or a
            prefix of one. An end may be infinite or `None`.
        max_steps: The most steps to take.
        frozen: What is held constant: `{"name": True}`, or a mask as `optax.masked` takes one. An
            array of booleans selects entries.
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
    options = Options(loss_fn, mode="exact_GGN", has_aux=has_aux)
    if dataset_of(args) is not None:
        raise TypeError("minimize takes all the data at once. Pass its arrays, and not a Dataset.")
    params = problem.with_floats(params, lambda x: loss_fn(x, *one_batch(loss_fn, x, args)))
    args = one_batch(loss_fn, params, args)
    check_integers(Bundle.of(args))
    check_resolution("The data", args)
    parts = complex_parts.split(params)
    every = problem.read_start(parts)
    masks = problem.read_frozen(complex_parts.mask_of_parts(frozen), parts, every)
    start = {name: x for name, x in every.items() if not problem.is_whole(masks[name])}

    def total(leaves: dict[str, Array], options: Options, data: tuple) -> Array:
        return options.total(complex_parts.join(trees.with_leaves(data[0], leaves)), data[1])[0]

    others = trees.with_leaves(parts, every | dict.fromkeys(start, 0.0))
    loss, leaves = problem.closed(total, start, options, (others, args))
    found, broken = _minimize(
        loss, leaves, problem.read_box(bounds, masks, parts, start), max_steps
    )
    problem.check_start(found.reason, found.loss, broken, start)
    fitted = trees.with_leaves(parts, dict(zip(start, found.params, strict=True)))
    return Minimum.tree_unflatten(None, [complex_parts.join(fitted), *found[1:], found.reason])


@kernels.jit(static_argnums=3)
def _minimize(loss: Closed, start: Leaves, bounds: Any, max_steps: int) -> tuple[Minimum, Array]:
    point, steps, reason, broken = solve(
        loss, start, bounds and tuple(map(ravel, bounds)), max_steps
    )
    fields = unravel(point.x, start), point.loss, steps, reason == CONVERGED, Reason(reason)
    return Minimum.tree_unflatten(None, fields), broken
