"""Times 10,000 small fits under `vmap`, beside a loop over SciPy and beside optimistix.

    python -m benchmarks.fitting.many

Each is a Gaussian peak on a background, with four parameters and 64 noisy points, in float64.
SciPy's `lm` gets an exact Jacobian in NumPy and its default tolerances, and optimistix the same
1e-8. Only `curve_fit` computes the errors too.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import jaxcurv

T, START, COUNT = np.linspace(-4, 4, 64), np.array([1.0, 0.0, 1.0, 0.0]), 10_000


def residuals(p, y, np=jnp):
    return p[0] * np.exp(-(((T - p[1]) / p[2]) ** 2) / 2) + p[3] - y


def jacobian(p, y, np):
    z = (T - p[1]) / p[2]
    peak = np.exp(-(z**2) / 2)
    return np.stack([peak, p[0] * peak * z / p[2], p[0] * peak * z**2 / p[2], np.ones(len(T))], 1)


def by_jaxcurv(y):
    fit = jaxcurv.curve_fit(lambda p, _: residuals(p, 0), START, None, y, 0.05)
    return jnp.append(fit.params, fit.errors)


def by_optimistix(y):
    solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
    return optimistix.least_squares(residuals, solver, jnp.asarray(START), y, throw=False).value


def by_scipy(ys):
    fits = (
        scipy.optimize.least_squares(residuals, START, jacobian, method="lm", args=(y, np))
        for y in ys
    )
    return np.array([fit.x for fit in fits])


def first_calls():
    """Seconds for one fit with its errors, in this process's first call and with a new function."""
    for _ in range(2):
        start = time.perf_counter()
        str(
            jaxcurv.curve_fit(
                lambda p, _: residuals(p, 0), START, None, residuals(START + 0.2, 0, np), 0.05
            )
        )
        yield time.perf_counter() - start


def main():
    jax.config.update("jax_enable_x64", True)
    print("one fit: {:.2f} s, and again {:.3f} s".format(*first_calls()))
    rng = np.random.default_rng(0)
    truths = rng.uniform([0.5, -1, 0.5, -1], [3, 1, 1.5, 1], (COUNT, 4))
    ys = np.array([residuals(p, 0.05 * rng.normal(size=len(T)), np) for p in truths])
    solvers = {"SciPy": by_scipy}
    solvers |= {f.__name__[3:]: jax.jit(jax.vmap(f)) for f in (by_jaxcurv, by_optimistix)}
    print(
        "| solver | first call, s | later, s | SciPy's time over that | fits at SciPy's loss or "
        "below |"
    )
    for name, solve in solvers.items():
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            found = np.asarray(solve(ys))
            seconds.append(time.perf_counter() - start)
        losses = np.array(
            [np.sum(residuals(p, y, np) ** 2) for p, y in zip(found, ys, strict=True)]
        )
        if name == "SciPy":
            peer, least = min(seconds), losses
        cells = name, f"{seconds[0]:.2f}", f"{min(seconds):.3f}", f"{peer / min(seconds):.1f}"
        print("|", " | ".join(cells), "|", np.sum(losses <= least * (1 + 1e-6)), "|")


if __name__ == "__main__":
    main()
