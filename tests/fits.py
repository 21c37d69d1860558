"""Holds generated curve fits to SciPy in float64: `python -m tests.fits [count] [first seed]`."""

import collections
import functools
import sys
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

import jaxcurv

POINTS = 48


def gaussian(p, x):
    return p["height"] * jnp.exp(-(((x - p["place"]) / p["width"]) ** 2) / 2) + p["floor"]


def two_lines(p, x):
    def line(height, place):
        return height / (1 + ((x - place) / p["width"]) ** 2)

    return line(p["height"], p["place"]) + line(p["height2"], p["place2"]) + p["floor"]


def decay(p, x):
    return p["height"] * jnp.exp(-x / p["width"]) + p["floor"]


def two_decays(p, x):
    return p["height"] * jnp.exp(-x * p["rate"]) + p["height2"] * jnp.exp(-x * p["rate2"])


def hill(p, x):
    return p["floor"] + p["height"] * jax.nn.sigmoid(p["power"] * jnp.log(x / p["width"]))


def resonance(p, x):
    ratio = x / p["width"]
    return p["height"] / jnp.sqrt((1 - ratio**2) ** 2 + (ratio / p["power"]) ** 2)


def ringing(p, x):
    return p["height"] * jnp.exp(-x / p["width"]) * jnp.cos(p["rate"] * x + p["angle"])


def by_expm(p, x):
    def middle(t):
        first, second = t * p["rate"], t * p["rate2"]
        return jax.scipy.linalg.expm(jnp.array([[-first, 0], [first, -second]]))[1, 0]

    return p["height"] * jax.vmap(middle)(x)


def by_diffrax(p, x):
    """Michaelis and Menten's substrate."""
    term = diffrax.ODETerm(lambda t, s, k: -k * s / (p["power"] + s))
    saved, k = diffrax.SaveAt(ts=x / x[-1]), p["rate"] * x[-1]
    options = {"saveat": saved, "adjoint": diffrax.ForwardMode(), "throw": False}
    solved = diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 1 / 32, 0 * k + 1, k, **options)
    return p["height"] * solved.ys


# The range of each parameter, for `x` from 0 to 10 and `y` near 1.
RANGES = {
    **{"height": (1, 3), "height2": (0.5, 2), "floor": (0, 1), "width": (0.7, 3)},
    **{"place": (3, 5), "place2": (6.5, 8), "rate": (0.5, 1.5), "rate2": (0.05, 0.3)},
    **{"power": (0.8, 4), "angle": (-1, 1)},
}
MODELS = {
    gaussian: "floor height place width",
    decay: "floor height width",
    hill: "floor height power width",
    two_lines: "floor height height2 place place2 width",
    two_decays: "height height2 rate rate2",
    resonance: "height power width",
    ringing: "angle height rate width",
    by_expm: "height rate rate2",
    by_diffrax: "height power rate",
}


class Case(NamedTuple):
    """The parameters are `origins + units · z`, for a `z` near 1. Other vectors are of `z`."""

    model: object
    dtype: type
    units: np.ndarray
    origins: np.ndarray
    truth: np.ndarray
    start: np.ndarray
    box: np.ndarray
    data: tuple


def named(model, values):
    return dict(zip(MODELS[model].split(), values, strict=True))


@functools.cache
def compiled(model):
    """The standardised residuals and their Jacobian in `z`."""

    def residuals(z, units, origins, x, y, sigma):
        found = model(named(model, origins + units * z), x)
        return jnp.where(jnp.isnan(y), 0, (found - jnp.nan_to_num(y)) / sigma)

    return jax.jit(residuals), jax.jit(jax.jacfwd(residuals))


def draw(seed, models=tuple(MODELS)):
    rng = np.random.default_rng(seed)
    model, dtype = models[seed % len(models)], (np.float32, np.float64)[seed // len(models) % 2]
    names = MODELS[model].split()
    across, up = 10 ** (rng.uniform(-1, 1, 2) * [9, 20] * rng.integers(2, size=2))
    kinds = {"place": across, "width": across, "rate": 1 / across, "height": up, "floor": up}
    units = np.array([kinds.get(name.rstrip("2"), 1) for name in names])
    places = np.array([name.startswith(("place", "angle")) for name in names])
    offset = ("place" in names) * rng.choice([0, 0, 1e2, 1e5]) * across
    origins = offset * places
    low, high = np.array([RANGES[name] for name in names], float).T
    truth, far = rng.uniform(low, high), rng.choice([0.2, 0.5, 1.0])
    shifts = far * rng.uniform(-1, 1, len(names))
    start = np.where(places, truth + 1.5 * shifts, truth * 10**shifts)
    # No bounds; positive parameters; or a box around the start, which may leave out the truth.
    box = [
        np.outer([-np.inf, np.inf], 1 + 0 * start),
        [np.where(places, -np.inf, 0), np.inf + start],
        start
        + [[-1], [1]] * np.where(places, 2, start) * rng.uniform(0, [[1], [4]], (2, len(start))),
    ][rng.integers(3)]
    x = dtype(offset + across * np.linspace(0.1, 10, POINTS)).astype(float)
    sigma = dtype(up * 10 ** rng.uniform(-4, -0.7) * rng.uniform(0.5, 1.5, POINTS)).astype(float)
    y = np.asarray(compiled(model)[0](truth, units, origins, x, 0 * x, 1 + 0 * x))
    y = dtype(y + sigma * rng.normal(size=POINTS)).astype(float)
    y[rng.random(POINTS) < rng.choice([0, 0.3])] = np.nan
    return Case(model, dtype, units, origins, truth, start, np.array(box), (x, y, sigma))


def by_jaxcurv(case, loose):
    """The fit, its `z`, and the box as the precision holds it."""

    def own(z):
        return case.dtype(case.origins + case.units * z)

    bounds = named(case.model, own(case.box).T)
    x, y, sigma = map(case.dtype, case.data)
    with jax.enable_x64(case.dtype is np.float64):
        start = named(case.model, own(case.start))
        scale = case.dtype(case.units[MODELS[case.model].split().index("height")])
        # Without its unit, χ² is out of float32's range.
        if loose:
            sigma = sigma / scale
        fit = jaxcurv.curve_fit(case.model, start, x, y, sigma, bounds=bounds)
    found = np.array(jax.tree.leaves(fit.params), float)
    return fit, *((x.astype(float) - case.origins) / case.units for x in (found, own(case.box)))


def check(seed, models=tuple(MODELS)):
    """Whether it converged, whether falsely, and whether it and SciPy reached the best minimum.

    SciPy is given the problem in units near 1, with exact Jacobians.
    """
    with jax.enable_x64():
        case = draw(seed, models)
        fit, z, box = by_jaxcurv(case, loose=seed % 5 == 0)
        args = case.units, case.origins, *case.data
        f, jacobian = (lambda z, g=g: np.array(g(z, *args)) for g in compiled(case.model))

        def chi_square(start):
            with np.errstate(all="ignore"):
                return 2 * least_squares(f, start.clip(*box), jacobian, box, max_nfev=1000).cost

        # What rounding the data and the parameters does to each residual, and so to χ².
        sizes = abs(jacobian(z)) @ abs(z + case.origins / case.units)
        blur = np.finfo(case.dtype).eps * (sizes + np.nan_to_num(abs(case.data[1] / case.data[2])))
        own = np.sum(f(z) ** 2)
        rounding = 4 * blur @ blur + 8 * np.linalg.norm(blur * f(z))
        rounding += 16 * np.finfo(case.dtype).eps * own
        polished, peer, near = map(chi_square, (z, case.start, case.truth))
    best = min(own, polished, peer, near) * 1.001 + 0.1
    converged = bool(fit.converged)
    return {
        "fits": True,
        "converged": converged,
        "falsely": bool(converged and own - polished > rounding),
        "best": own <= best + converged * rounding,
        "SciPy's best": peer <= best,
    }


def main(count=2000, start=0):
    totals = collections.Counter()
    for seed in range(start, start + count):
        outcome = check(seed)
        totals.update(name for name in outcome if outcome[name])
        if outcome["falsely"] or outcome["best"] < outcome["SciPy's best"]:
            print(seed, *(name for name in outcome if outcome[name]), sep=", ", flush=True)
    print(dict(totals))
    return totals["falsely"] > 0 or totals["best"] < totals["SciPy's best"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
