"""A fit as the table that goes into a paper."""

import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree
from jaxcurv._matrices.display import Table

# The table lists this many entries, and this many correlations of at least this size.
_ROWS, _PAIRS, _STRONG = 100, 10, 0.8
_IN_FLOAT32 = "Parameters that nearly stand in for each other may be determined in float64."


def of(fit: Any) -> Table:
    """That of a `Fit`."""
    if not isinstance(fit.chi_square, Array | np.ndarray) or trees.is_traced(fit):
        return Table(f"Fit(params={fit.params}, errors={fit.errors})", [])
    if fit.chi_square.shape:
        return Table(f"{fit.chi_square.size:,} fits", [], repr(fit.reason))
    origin = fit._origin
    values, errors = (jax.device_get(floats(x)) for x in (fit.params, fit.errors))
    lower, upper = jax.device_get(origin.box)
    each, places = entries(values), origin.places()

    def row(label: str, name: str, index: tuple) -> dict[str, str]:
        value, error = float(np.asarray(values[name])[index]), float(errors[name][index])
        ends = (lower[i := places[name][index]], upper[i]) if name in places else (value, value)
        notes = {
            "frozen": ends[0] == ends[1],
            "at its lower bound": value == ends[0] != ends[1],
            "at its upper bound": value == ends[1] != ends[0],
            "not determined": error == math.inf,
        }
        text = f"{value:.7g}" if notes["frozen"] else _with_error(value, error)
        return {"name": label, "value": text, "": ", ".join(k for k in notes if notes[k])}

    chi, dof = float(fit.chi_square), int(fit.dof)
    caption = f"χ²/dof = {chi:.5g}/{dof}" + (f" = {chi / dof:.3g}" if dof > 0 else "")
    notes = [
        "" if fit.converged else f"Not converged. {fit.reason}",
        f"{len(each) - _ROWS:,} more entries are not shown." * (len(each) > _ROWS),
        _IN_FLOAT32 * any(x.dtype == np.float32 and np.isinf(x).any() for x in errors.values()),
        _strong(np.asarray(fit.correlation), [label for label, *_ in each]),
    ]
    return Table(caption, [row(*x) for x in each[:_ROWS]], "\n".join(filter(None, notes)))


def floats(tree: PyTree) -> dict[str, Any]:
    """The floating-point leaves, by name."""
    return {k: x for k, x in trees.named_leaves(tree).items() if trees.is_inexact(x)}


def entries(leaves: dict[str, Any]) -> list[tuple[str, str, tuple]]:
    """The label, the leaf and the index of each."""
    each = ((k, index) for k, x in leaves.items() for index in np.ndindex(np.shape(x)))
    return [(f"{k}{list(index) if index else ''}", k, index) for k, index in each]


def _with_error(value: float, error: float) -> str:
    """The error to two digits, and the value to the same place."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.7g} ± {error:g}"
    first = math.floor(math.log10(float(f"{error:.1e}")))
    lead = math.floor(math.log10(max(abs(value), error)))
    if -5 <= first <= 1 or (first < 0 <= lead < 9):
        places = min(1 - first, 16)
        return f"{value:.{places}f} ± {error:.{places}f}"
    return f"{value:.{min(max(lead - first, 0) + 1, 16)}e} ± {error:.1e}"


def _strong(correlation: np.ndarray, labels: list[str]) -> str:
    pairs = np.argwhere(np.triu(abs(correlation), 1) >= _STRONG)
    pairs = pairs[np.argsort(-abs(correlation[tuple(pairs.T)]), kind="stable")]
    lines = (f"{labels[i]} and {labels[j]}, {correlation[i, j]:+.3f}" for i, j in pairs)
    found = "; ".join(itertools.islice(lines, _PAIRS))
    return found and f"Strong correlations: {found}"
