"""Figures of curvature. They need matplotlib, which `pip install 'jaxcurv[plot]'` brings.

Each function returns its `matplotlib.figure.Figure`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxcurv._analysis.curves import Fit, panels
from jaxcurv._core import checks
from jaxcurv._matrices.base import Matrix
from jaxcurv._matrices.factors import Factors
from jaxcurv.spectrum import Density

__all__ = ["factors", "fit", "matrices", "spectrum"]

_MAX_PANELS = 32
_MAX_DENSE_SIZE = 4096


def factors(factors: Factors, names: Sequence[str] | None = None) -> Any:
    """Draws `A` above `G` for the Kronecker blocks `names` (by default all), as heat maps.

    A stack of matrices gets a column for each. A factor that is kept diagonal is drawn as a curve,
    and one that `block_size` divides as its blocks, one below the other.
    """
    if not isinstance(factors, Factors):
        raise TypeError(f"factors is a {type(factors).__name__}. Pass an estimate's factors.")
    names = [block.name for block in factors.layout.blocks] if names is None else names
    columns = []
    for name in [names] if isinstance(names, str) else names:
        a, g = map(np.asarray, factors.kronecker(name))
        columns += [(name if len(a) == 1 else f"{name} [{i}]", a[i], g[i]) for i in range(len(a))]
    if not 0 < len(columns) <= _MAX_PANELS:
        raise ValueError(
            f"There are {len(columns)} Kronecker matrices to draw. Choose 1 to {_MAX_PANELS} of "
            "them with names=."
        )
    figure, axes = _subplots(2, len(columns), figsize=(3.4 * len(columns), 5.6))
    sides = [("A (inputs)", "input feature"), ("G (output gradients)", "output feature")]
    for column, (name, *pair) in zip(axes.T, columns, strict=True):
        for ax, factor, (title, label) in zip(column, pair, sides, strict=True):
            if factor.ndim == 1:
                ax.plot(factor)
                ax.set(xlabel=label, ylabel="diagonal entry")
            else:
                figure.colorbar(_heat_map(ax, factor, _limit(factor)), shrink=0.8, extend="both")
                ax.set(xlabel=label, ylabel=label)
            ax.xaxis.get_major_locator().set_params(integer=True)
            ax.set_title(f"{name}\n{title}", fontsize="medium", parse_math=False)
    return figure


def fit(fit: Fit) -> Any:
    """Draws a `curve_fit`'s data, its curve with a band of one error, and the residuals below.

    Each array of a global fit gets a column, and so does each part of a complex one. Where `x` is
    not one number for each point, the points are drawn in their order.
    """
    if not isinstance(fit, Fit) or np.ndim(fit.chi_square):
        raise TypeError("fit is not one Fit. Pass what curve_fit returns, outside of vmap.")
    if len(each := list(panels.of(fit))) > _MAX_PANELS:
        raise ValueError(f"y has {len(each)} arrays, and at most {_MAX_PANELS} are drawn.")
    size = (6 if len(each) == 1 else 4.5 * len(each), 4.5)
    figure, axes = _subplots(2, len(each), size, sharex="col", height_ratios=(3, 1))
    for (above, below), panel in zip(axes.T, each, strict=True):
        title, label, x, y, sigma, fitted, (grid, line, band) = panel
        above.errorbar(x, y, sigma, fmt=".", elinewidth=0.6, label="data")
        above.plot(grid, line, color="C1", zorder=3, label="fit")
        above.fill_between(grid, line - band, line + band, color="C1", alpha=0.3, label="± 1 error")
        above.set_title(title, parse_math=False)
        above.set(ylabel="y")
        above.legend()
        below.axhline(0, color="C1")
        below.plot(x, (y - fitted) / np.where(sigma > 0, sigma, np.nan), ".")
        below.set(xlabel=label, ylabel="residual / σ")
    return figure


def matrices(matrices: Mapping[str, Matrix], *, max_size: int = _MAX_DENSE_SIZE) -> Any:
    """Draws operators and factors side by side as dense matrices, on one colour scale.

    `matrices` maps titles to matrices, as in `{"Fisher": op, "K-FAC": factors}`. All but the first
    show their Frobenius distance from the first, relative to its norm.
    """
    named = _named(matrices, "matrices", Matrix)
    if len({tuple(x.space.sizes.items()) for x in named.values()}) > 1:
        raise ValueError("matrices are over different parameters. Draw them in separate figures.")
    dense = [np.asarray(matrix.to_dense(max_size=max_size)) for matrix in named.values()]
    sizes = next(iter(named.values())).space.sizes
    edges = np.cumsum([0, *sizes.values()]) - 0.5
    # A label on a sliver of the matrix would overlap its neighbours'.
    pairs = zip(sizes.items(), edges, strict=False)
    labels = {name: edge + n / 2 for (name, n), edge in pairs if n >= 0.04 * edges[-1]}
    columns = min(len(dense), 4)
    rows = -(-len(dense) // columns)
    figure, axes = _subplots(rows, columns, figsize=(3.3 * columns + 1, 3.7 * rows))
    for ax, title, matrix in zip(axes.flat, named, dense, strict=False):
        image = _heat_map(ax, matrix, _limit(dense[0]))
        if matrix is not dense[0] and dense[0].any():
            title += f"\n{np.linalg.norm(matrix - dense[0]) / np.linalg.norm(dense[0]):.0%} error"
        ax.set_title(title, fontsize="medium", parse_math=False)
        for axis, rotation in (ax.xaxis, 90), (ax.yaxis, 0):
            axis.set_ticks(list(labels.values()), list(labels), rotation=rotation, parse_math=False)
            axis.set_ticks(edges, minor=True)
        ax.grid(which="minor", color="gray", linewidth=0.3)
    for ax in axes.flat[len(dense) :]:
        ax.set_axis_off()
    figure.colorbar(image, ax=axes, shrink=0.8, extend="both", label="matrix entry")
    return figure


def spectrum(densities: Mapping[str, Density], *, width: float = 0.01, ax: Any = None) -> Any:
    """Draws results of `spectrum.density`, which `densities` maps labels to, in `ax` if given.

    Each is smoothed by a Gaussian whose deviation is `width` times the range of all eigenvalues.
    """
    named = _named(densities, "densities", Density)
    every = np.concatenate([density.nodes for density in named.values()]).astype(float)
    if not np.isfinite(every).all():
        raise ValueError("densities holds NaN or infinity. Check the parameters and the batch.")
    if not width > 0:
        raise ValueError(f"width={width!r} is out of range. Pass a positive number.")
    deviation = width * (np.ptp(every) or abs(every[0]) or 1.0)
    grid = np.linspace(every.min() - 5 * deviation, every.max() + 5 * deviation, 2000)
    ax = _subplots(1, 1, figsize=(7, 3.5))[1].item() if ax is None else ax
    peak = 1 / (deviation * np.sqrt(2 * np.pi))
    for label, (nodes, weights) in named.items():
        bumps = np.exp(-(((grid[:, None] - np.asarray(nodes)) / deviation) ** 2) / 2)
        ax.plot(grid, peak * bumps @ np.asarray(weights), label=label.replace("$", r"\$"))
    # The outliers carry little weight and matter most, so the axis reaches below the lightest.
    ends = [float(x.weights[np.argmax(x.nodes == x.nodes.max())]) for x in named.values()]
    ax.set(yscale="log", ylim=(peak * np.clip(min(ends) / 10, 1e-10, 1e-4), 2 * peak))
    ax.set(xlabel="eigenvalue", ylabel="density of eigenvalues")
    ax.legend()
    return ax.figure


def _subplots(
    rows: int, columns: int, figsize: tuple[float, float], **options: Any
) -> tuple[Any, Any]:
    pyplot = checks.optional("matplotlib.pyplot", "plot", "jaxcurv.plot")
    return pyplot.subplots(
        rows, columns, figsize=figsize, squeeze=False, layout="constrained", **options
    )


def _named(values: Any, what: str, kind: type) -> dict[str, Any]:
    is_mapping = isinstance(values, Mapping) and values
    if not is_mapping or not all(isinstance(x, kind) for x in values.values()):
        raise TypeError(f'{what} must map each label to a {kind.__name__}. Pass {{"label": ...}}.')
    return {str(label): x for label, x in values.items()}


def _limit(matrix: np.ndarray) -> float:
    """Where the colours saturate, so that a few large entries do not hide the rest."""
    sizes = np.abs(matrix[np.isfinite(matrix) & (matrix != 0)])
    return float(np.quantile(sizes, 0.99)) if sizes.size else 1.0


def _heat_map(ax: Any, matrix: np.ndarray, limit: float) -> Any:
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.yaxis.get_major_locator().set_params(integer=True)
    return image
