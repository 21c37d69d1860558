"""Fits NIST's certified nonlinear regression problems (StRD) from both starts, in float64.

    python -m benchmarks.fitting.nist FOLDER

FOLDER holds the 27 .dat files of https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml. Their
formulas are evaluated as Python, so take them from there. SciPy's `lm` gets exact Jacobians and
the tightest tolerances.
"""

import argparse
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxcurv

FUNCTIONS = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}


def read(path):
    """The residuals' function, the data, (two starts, the fit, its deviations), and the noise."""
    text = path.read_text()
    left, right = re.search(r"^\s*(y|log\[y\])\s+=(.*?)\+\s*e\s*$", text, re.M | re.S).groups()
    formula = " ".join(f"{left} - ({right})".replace("[", "(").replace("]", ")").split())
    table = np.loadtxt(re.findall(r"^\s*b\d+ =(.*)", text, re.M)).T
    names, *lines = text.rsplit("Data:", 1)[1].strip().splitlines()
    data = dict(zip(names.split(), np.loadtxt(lines).T, strict=True))

    def residuals(b, data):
        return eval(formula, FUNCTIONS | data | {f"b{i + 1}": x for i, x in enumerate(b)})

    return residuals, data, table, float(re.search(r"Residual Standard Deviation:(.*)", text)[1])


def digits(found, certified):
    return float(np.nan_to_num(-np.log10(np.abs(found / certified - 1).max() + 1e-11)))


def compare(path):
    residuals, data, (*starts, best, deviations), noise = read(path)

    def loss_fn(b, data):
        return jaxcurv.losses.squared_error(residuals(b, data)).sum()

    f, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    for start in starts:
        fit = jaxcurv.minimize(loss_fn, start, data)
        peer = scipy.optimize.least_squares(
            f, start, jacobian, method="lm", args=(data,), max_nfev=10**4, **tight
        )
        yield digits(fit.params, best), fit.converged, fit.steps, digits(peer.x, best), peer.njev
    post = jaxcurv.laplace(loss_fn, fit.params, data, curvature="full")
    yield digits(post.std(0.0, noise), deviations)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    jax.config.update("jax_enable_x64", True)
    fits, errors = [], []
    print("problem: digits, converged, steps; SciPy's digits and Jacobians | deviations' digits")
    for path in sorted(parser.parse_args().folder.glob("*.dat")):
        *own, error = compare(path)
        cells = ("{:4.1f} {} {:3}; {:4.1f} {:3}".format(*x) for x in own)
        print(f"{path.stem:9}", *cells, f"{error:.1f}", sep=" | ", flush=True)
        fits, errors = fits + own, [*errors, error]
    ours, converged, steps, theirs, counts = np.array(fits, float).T
    print(f"to four digits, of {len(fits)}: {sum(ours >= 4)}, and SciPy {sum(theirs >= 4)}")
    print(
        f"converged: {converged.sum():.0f}; deviations: {sum(np.array(errors) >= 4)} of "
        f"{len(errors)}"
    )
    print(
        f"steps: {steps.sum():.0f} and {counts.sum():.0f}; median ratio "
        f"{np.median(steps / counts):.2f}"
    )


if __name__ == "__main__":
    main()
