"""What a plot of a fit shows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcurv._analysis.curves.fit import Fit
from jaxcurv._core import trees
from jaxcurv._tracing import derivatives

_GRID = 400


class Panel(NamedTuple):
    """The real points `(x, y)` of one array, and `curve`: a grid, the fit there and its error."""

    title: str
    label: str
    x: np.ndarray
    y: np.ndarray
    sigma: np.ndarray
    fitted: np.ndarray
    curve: tuple


def of(fit: Fit) -> Iterator[Panel]:
    """One for each array of `y`, or for each of its two parts."""
    origin: Any = fit._origin
    model, x, y, sigma = origin.given.open()
    x, scale = (
        jax.tree.map(lambda z: jnp.asarray(z) if trees.is_array(z) else z, x),
        origin.spread.scale,
    )
    with jax.default_matmul_precision("highest"):
        now, then = 2 * origin.traced(fit.params)(origin.leaves), fit.chi_square
    if abs(now - then) > 0.1 * then + 1e-3 * scale**2 and then > 1e-6:
        raise ValueError(
            "The model no longer gives this fit's curve. Something that it reads, such as a loop's "
            "variable, has changed. Pass that in x, or plot before it changes."
        )
    smooth, at_points = _on_a_grid(fit, model, x, y), fit.propagate(lambda p: model(p, x))
    named = {"": y} if trees.is_array(y) else trees.named_leaves(y)
    for i, (name, measured) in enumerate(named.items()):
        each = (jax.tree.leaves(tree)[i] for tree in (*at_points, sigma))
        fitted, error, own = (np.broadcast_to(z, measured.shape).ravel() for z in each)
        own = np.sqrt(fitted) if origin.loss.kind == "poisson" else float(scale) * own
        places: Any = x if trees.is_array(x) else trees.named_leaves(x).get(name)
        along = np.shape(places) == measured.shape and np.isrealobj(places)
        label, places = ("x", np.ravel(places)) if along else ("point", np.arange(measured.size))
        grid, *curve = smooth or (z[np.argsort(places)] for z in (places, fitted, error))
        parts = (
            {" real": np.real, " imaginary": np.imag}
            if np.iscomplexobj(measured)
            else {"": np.real}
        )
        for suffix, part in parts.items():
            points = places, part(np.ravel(measured)), own, part(fitted)
            yield Panel(f"{name}{suffix}".strip(), label, *points, (grid, *map(part, curve)))


def _on_a_grid(fit: Fit, model: Callable, x: Any, y: Any) -> tuple | None:
    """The curve and its error between the points, if the model treats each point by itself."""
    arrays = trees.is_array(x) and trees.is_array(y) and jnp.issubdtype(x.dtype, jnp.floating)
    if not arrays or y.ndim != 1 or x.shape != y.shape:
        return None
    grid, order = np.unique(np.r_[x, np.linspace(x.min(), x.max(), _GRID)], return_inverse=True)
    if not derivatives.works(lambda: model(fit.params, jnp.asarray(grid)) + grid):
        return None
    found = fit.propagate(lambda p: model(p, jnp.asarray(grid)))
    line, band = (np.broadcast_to(z, grid.shape) for z in found)
    own = np.asarray(model(fit.params, x))
    same = np.allclose(line[order[: len(x)]], own, 1e-3, 1e-3 * np.nanmax(abs(own)), equal_nan=True)
    return (grid, line, band) if same else None
