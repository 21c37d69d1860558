"""Fits a curve to data, with the parameters' errors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._analysis.curves import chi_square, data
from jaxcurv._analysis.curves.chi_square import HalfChiSquare
from jaxcurv._analysis.curves.fit import Fit, Origin
from jaxcurv._analysis.curves.spread import Spread
from jaxcurv._core import checks, kernels, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv._estimation.arguments import check_integers, check_resolution
from jaxcurv.optim.minimize import problem, result
from jaxcurv.optim.minimize.implicit import solve

__all__ = ["Fit", "curve_fit"]


@trees.promoting
def curve_fit(
    model: Callable,
    params: PyTree,
    x: Any,
    y: PyTree,
    sigma: PyTree = None,
    *,
    loss: str = "normal",
    bounds: Any = None,
    frozen: PyTree = None,
    max_steps: int = 1000,
) -> Fit:
    """Fits `model(params, x)` to `y`, by `minimize`, and gives the parameters' errors.

    It works under `jit` and `vmap`, where data or a start that would be an error leave `converged`
    false. The fit and its errors are differentiable with respect to the data, the bounds, and
    whatever `model` closes over.

    Args:
        model: Returns something shaped like `y`.
        params: The start: a pytree of at most 4,096 real numbers.
        x: Whatever `model` takes.
        y: The measurements. A pytree gives a global fit, and a complex number counts as two. A NaN
            leaves its point out.
        sigma: Their standard deviations, like `y` or a prefix of it. A NaN leaves its point out.
            Without it, a normal fit takes `σ² = chi_square / dof`.
        loss: `"normal"`; `"poisson"`, where `model` gives the expected counts; or `"huber"`, which
            needs `sigma` and turns linear at one of it.
        bounds: `{"name": (lower, upper)}`, or `(lower, upper)` as for `minimize`.
        frozen: `{"name": True}`, or a mask as for `minimize`. An array of booleans selects entries.
        max_steps: The most steps to take.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def line(p, x):
    ...     return p["slope"] * x + p["offset"]
    >>> jaxcurv.curve_fit(line, {"slope": 1, "offset": 0}, [-1, 0, 1], [0.9, 3.2, 4.9], 0.2)
    name    value
    offset  3.00 ± 0.12
    slope   2.00 ± 0.14
    χ²/dof = 1.5/1 = 1.5
    """
    max_steps = checks.positive_integer("max_steps", max_steps)
    _check(model, params, loss, sigma)
    # Reading the input tries the model several times, which is traced once for each form of it.
    tried = trees.jit_arrays(lambda p, x: model(p, x))
    params = problem.with_floats(params, lambda p: tried(p, data.inputs(tried, p, x)))
    every = problem.read_start(params)
    params = trees.with_leaves(params, every)
    x = problem.with_floats(data.inputs(tried, params, x), lambda x: tried(params, x))
    check_integers(Bundle.of(x))
    check_resolution("x", x)
    absolute = sigma is not None or loss == "poisson"
    y, sigma = data.measurements(data.outline(tried, params, x), y, sigma, loss)
    x, y = data.without_gaps(x, y)
    masks = problem.read_frozen(frozen, params, every)
    start = {name: leaf for name, leaf in every.items() if not problem.is_whole(masks[name])}
    half, leaves = HalfChiSquare.of(loss, params, start, model, x, y, sigma)
    layout = tuple((name in start, leaf.size) for name, leaf in every.items())
    box = problem.read_box(bounds, masks, params, start)
    fit, broken = _fit(
        half, leaves, box, names=tuple(start), layout=layout, absolute=absolute, max_steps=max_steps
    )
    problem.check_start(fit.reason, fit.chi_square, broken, start)
    zeros = {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in every.items()}
    return dataclasses.replace(
        fit,
        params=trees.with_leaves(params, dict(zip(start, fit.params, strict=True))),
        errors=trees.with_leaves(params, zeros | dict(zip(start, fit.errors, strict=True))),
        _origin=dataclasses.replace(
            fit._origin, given=Bundle.of((model, *trees.copied((x, y, sigma))))
        ),
    )


def _check(model: Any, params: PyTree, loss: Any, sigma: Any) -> None:
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}. Pass the function model(params, x).")
    if not isinstance(loss, str) or loss not in chi_square.LOSSES:
        raise ValueError(f'loss={loss!r} is not known. Use "normal", "poisson" or "huber".')
    if loss == "poisson" and sigma is not None:
        raise ValueError('loss="poisson" takes the errors from the counts. Leave sigma out.')
    if loss == "huber" and sigma is None:
        raise ValueError('loss="huber" turns linear at one sigma, so it needs one. Pass sigma.')
    leaves = trees.named_leaves(params).items()
    if names := [k for k, x in leaves if trees.is_inexact(x) and jnp.iscomplexobj(x)]:
        raise TypeError(
            f"These parameters are complex, and an error is real:{trees.listing(names)}"
            "Fit their real and imaginary parts as two parameters."
        )


@kernels.jit(static_argnames=("names", "layout", "absolute", "max_steps"))
def _fit(
    loss: HalfChiSquare,
    start: Leaves,
    bounds: Any,
    *,
    names: tuple[str, ...],
    layout: tuple[tuple[bool, int], ...],
    absolute: bool,
    max_steps: int,
) -> tuple[Fit, Array]:
    """A `Fit` whose parameters are a list. `layout` says if each leaf moves, and gives its size."""
    box = bounds and tuple(map(ravel, bounds))
    point, _, reason, broken = solve(loss, start, box, max_steps)
    box = box or tuple(jnp.full_like(point.x, x) for x in (-jnp.inf, jnp.inf))
    leaves, frozen, count = unravel(point.x, start), box[0] == box[1], loss.compare(start)[1]
    reason = jnp.where(count > 0, reason, result.BAD_LOSS)
    dof = count - jnp.sum(~frozen, dtype=count.dtype)
    scale = jnp.where(dof > 0, point.size / jnp.sqrt(dof.clip(min=1)), jnp.inf)
    scale = jnp.where(reason >= result.BAD_LOSS, jnp.nan, 1 if absolute else scale)
    spread = Spread.of(loss, leaves, point, frozen, scale.astype(point.x.dtype))
    errors, correlation = spread.errors(jnp.diag(spread.units)), spread.correlation()
    # Rounding must not make an infinite covariance of two errors that are unrelated.
    related = abs(correlation) > jnp.where(jnp.isinf(errors), 1e-3, 0)[None]
    covariance = jnp.where(related & related.T, errors[:, None] * correlation * errors[None], 0)
    moves = np.repeat(*np.array(layout).T).astype(bool)
    block, whole = np.ix_(moves, moves), jnp.eye(len(moves), dtype=errors.dtype)
    if not moves.all():
        covariance = jnp.zeros_like(whole).at[block].set(covariance)
        correlation = whole.at[block].set(correlation)
    origin = Origin(loss, leaves, box, spread, point.size, None, names, max_steps)
    return Fit(
        params=leaves,
        errors=unravel(errors, start),
        covariance=covariance,
        correlation=correlation,
        chi_square=2 * point.loss,
        dof=dof,
        converged=reason == result.CONVERGED,
        reason=result.Reason(reason),
        _origin=origin,
    ), broken
