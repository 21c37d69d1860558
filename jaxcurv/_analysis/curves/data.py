"""Reads a curve's data as users give them: lists, integers, masked arrays and tables' columns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.arguments import as_batch, check_resolution, holds_numbers
from jaxcurv._tracing import derivatives
from jaxcurv.optim.minimize.problem import spread


def unmasked(tree: PyTree) -> PyTree:
    """`tree`, with NaN where a masked array has no value."""

    def filled(x: Any) -> Any:
        if not np.ma.isMaskedArray(x):
            return x
        return np.where(x.mask, np.nan, x.data) if np.ma.is_masked(x) else x.data

    return jax.tree.map(filled, tree)


def outline(model: Callable, params: PyTree, x: Any) -> PyTree:
    """The shapes of the model's result."""
    return jax.eval_shape(lambda given: model(*given.open()), Bundle.of((params, x)))


def inputs(model: Callable, params: PyTree, x: Any) -> Any:
    """The first reading of `x` that the model takes: its lists, or all of it, as arrays."""
    x = unmasked(x)
    readings = [as_batch((x,))[0], as_batch((x,), lists=False)[0]]
    if hasattr(x, "columns"):
        readings.append({name: np.asarray(x[name]) for name in x.columns})
    if isinstance(x, range) or (type(x) is tuple and holds_numbers(list(x))):
        readings.insert(0, np.asarray(x))
    takes = (
        y for y in readings if derivatives.works(lambda y=y: outline(model, params, y) is None)
    )
    return readings[0] if trees.is_array(x) else next(takes, readings[0])


def without_gaps(x: Any, y: PyTree) -> tuple[Any, PyTree]:
    """Leaves out the points whose `x` is NaN, and gives them a neighbour's, which has a slope."""
    arrays = [z for z in jax.tree.leaves(x) if np.ndim(z)]
    if (
        trees.is_traced(arrays)
        or not trees.is_array(y)
        or {len(z) for z in arrays} != set(y.shape[:1])
    ):
        return x, y
    rows = [np.isnan(z).reshape(len(z), -1).any(1) for z in arrays if trees.is_inexact(z)]
    if not (gaps := np.any(rows, 0)).any() or gaps.all():
        return x, y
    sources = np.maximum.accumulate(np.where(gaps, gaps.argmin(), np.arange(len(gaps))))
    x = jax.tree.map(
        lambda z: z[np.where(gaps, sources, np.arange(len(z)))] if np.ndim(z) else z, x
    )
    return x, y + np.where(gaps, np.nan, 0).reshape(-1, *[1] * (y.ndim - 1)).astype(y.dtype)


def _numbers(what: str, x: Any) -> Any:
    if trees.is_traced(x) or isinstance(x, jax.Array):
        return jnp.asarray(
            x, None if trees.is_inexact(x) else jnp.result_type(*jax.tree.leaves(x), float)
        )
    try:
        x = np.asarray(unmasked(x))
        return x if x.dtype.kind in "fc" else x.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} does not read as an array of numbers. ({error})") from None


def _refuse(what: str, x: Any, fault: Callable, cause: str, remedy: str) -> None:
    if not trees.is_traced(x) and (faults := np.argwhere(fault(x := np.asarray(x)))).shape[0]:
        index = faults[0].tolist()
        raise ValueError(f"{what}{index or ''} is {x[tuple(index)]:g}, {cause}. {remedy}")


def _pair(place: str, curve: Any, y: Any, sigma: Any, kind: str) -> tuple[Any, Any]:
    y, sigma = _numbers(f"y{place}", y), _numbers(f"sigma{place}", sigma)
    if y.shape != curve.shape and curve.shape:
        raise ValueError(
            f"y{place} has the shape {y.shape}, and the model's result has {curve.shape}. Make "
            "them equal."
        )
    own = zip(sigma.shape[::-1], y.shape[::-1], strict=False)
    if sigma.ndim not in (0, y.ndim) or any(m not in (1, n) for m, n in own):
        raise ValueError(
            f"sigma{place} has the shape {sigma.shape}, and y{place} has {y.shape}. Pass one "
            "number, or a standard deviation for each point."
        )
    if np.iscomplexobj(sigma) or (jnp.iscomplexobj(y) and kind == "poisson"):
        raise TypeError(f"sigma{place} and counts must be real. Only a normal y may be complex.")
    if jnp.iscomplexobj(curve) and not jnp.iscomplexobj(y):
        raise TypeError(
            f"The model's result is complex, and y{place} is not. Return its real part."
        )
    missing = "Pass NaN to leave a point out."
    _refuse(f"y{place}", y, np.isinf, "which cannot be fitted", missing)
    if not trees.is_traced(y) or not sigma.shape:
        there = ~np.isnan(y) if sigma.shape == y.shape and not trees.is_traced(y) else True
        _refuse(f"sigma{place}", sigma, lambda x: (x <= 0) & there, "and must be positive", missing)
    if kind == "poisson":
        _refuse(f"y{place}", y, lambda x: x < 0, "and a count cannot be negative", missing)
    check_resolution(f"y{place}", y)
    return y, sigma


def measurements(curve: PyTree, y: PyTree, sigma: PyTree, kind: str) -> tuple[PyTree, PyTree]:
    """`y` and `sigma`, as arrays in the structure of the model's result `curve`."""
    structure = jax.tree.structure(curve)

    def leaves(what: str, given: Any, prefix: bool) -> list:
        if jax.tree_util.all_leaves([curve]) and not isinstance(given, dict):
            return [given]
        try:
            if type(curve) in (list, tuple) and not prefix and not isinstance(given, dict):
                given = type(curve)(given)
            found = trees.leaves_like(curve, spread(given, curve) if prefix else given)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{what} does not match the model's result, which is a {structure}. Give it that "
                f"structure. ({error})"
            ) from None
        if any(x is None for x in found):
            raise ValueError(f"{what} has None for a part of the data. Give all parts a {what}.")
        return found

    places = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(curve)]
    given = leaves("y", y, False), leaves("sigma", 1.0 if sigma is None else sigma, True)
    pairs = [_pair(*x, kind) for x in zip(places, jax.tree.leaves(curve), *given, strict=True)]
    known = not trees.is_traced(pairs) and all(
        (np.isnan(a) | ~np.isfinite(b)).all() for a, b in pairs
    )
    if known or not sum(a.size for a, _ in pairs):
        raise ValueError("y has no point with a value and a sigma. Pass at least one.")
    y, sigma = (jax.tree.unflatten(structure, x) for x in zip(*pairs, strict=True))
    return y, sigma
