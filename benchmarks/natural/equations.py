"""The error that each optimizer reaches on a differential equation, in equal time.

    python -m benchmarks.natural.equations helmholtz poisson5 kovasznay burgers allen_cahn

Peers get their best settings, number of points, way of drawing them and boundary weight, on
seed 0. The error is the median of three seeds.
"""

import argparse
import dataclasses
import functools
import statistics

import optax

import jaxcurv
from benchmarks.natural.broyden import broyden
from benchmarks.natural.search import describe, tune
from benchmarks.race.soap import soap as soap_direction
from examples.equations import EQUATIONS, Solver, adamw, natural_gradient
from examples.training import warm_cosine

WEIGHTS = (10.0, 100.0, 1000.0)


def soap(loss_fn, args, steps, rate):
    decay = optax.scale_by_learning_rate(lambda count: rate * warm_cosine(count / steps))
    return optax.chain(soap_direction(), decay)


def kfac(loss_fn, args, steps):
    return jaxcurv.kfac(loss_fn, args, schedule=lambda count: 1 - count / steps)


# Each optimizer, with the settings among which it is tuned. A `batch` multiplies the points.
OPTIMIZERS = {
    "natural_gradient": (natural_gradient, {}),
    "adamw": (
        adamw,
        {
            "batch": (0.125, 0.25, 1),
            "rate": (0.003, 0.01, 0.03),
            "boundary_weight": WEIGHTS,
            "b2": (0.9, 0.95, 0.99),
        },
    ),
    "soap": (
        soap,
        {"batch": (0.25, 1), "rate": (0.003, 0.01, 0.03), "boundary_weight": WEIGHTS},
    ),
    "lbfgs": (lambda *_: optax.lbfgs(memory_size=30), {"boundary_weight": WEIGHTS}),
    "broyden": (lambda *_: broyden(), {"batch": (1, 4), "boundary_weight": WEIGHTS}),
    "kfac": (kfac, {"batch": (0.25, 1)}),
}


def race(equation, name, seconds):
    build, grids = OPTIMIZERS[name]
    numbers = {k: grid[0] for k, grid in grids.items() if k != "batch"}
    if equation.adaptive and "batch" in grids and name != "broyden":
        grids = {"adaptive": (False, True)} | grids

    @functools.cache
    def prepared(batch, adaptive):
        points = tuple(round(batch * n) for n in equation.points)
        own = dataclasses.replace(equation, points=points, adaptive=adaptive)
        solver = Solver(own, build, name in ("lbfgs", "broyden"))
        return solver, solver.steps_in(seconds, **numbers)

    @functools.cache
    def run(seed, batch=1, adaptive=equation.adaptive, **numbers):
        solver, steps = prepared(batch, adaptive)
        return solver.run(steps, seed, **numbers)

    settings = tune(lambda **settings: run(0, **settings).errors[-1], **grids)
    return settings, [run(seed, **settings) for seed in range(3)]


def long_run(equation, seconds):
    """On twice the points, with steps that fall to zero."""

    def falling(loss_fn, args, steps):
        return jaxcurv.natural_gradient(loss_fn, args, schedule=lambda count: 1 - count / steps)

    points = tuple(2 * n for n in equation.points)
    solver = Solver(dataclasses.replace(equation, points=points), falling)
    return solver.run(solver.steps_in(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("equations", nargs="+", choices=EQUATIONS)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seconds", type=float, default=5, help="default: %(default)s")
    parser.add_argument("--long", action="store_true", help="one run of natural_gradient alone")
    args = parser.parse_args()
    for equation in args.equations:
        if args.long:
            _, errors, steps, seconds = long_run(EQUATIONS[equation], args.seconds)
            print(
                f"{equation:15}{steps:6} steps {seconds:4.0f} s  error {errors[-1]:.1e}", flush=True
            )
            continue
        for name in args.optimizers:
            settings, runs = race(EQUATIONS[equation], name, args.seconds)
            errors = [run.errors[-1] for run in runs]
            seconds = statistics.median(run.seconds for run in runs)
            print(
                f"{equation:15}{name:17}{runs[0].steps:6} steps {seconds:5.2f} s  error "
                f"{statistics.median(errors):.1e} ({min(errors):.1e} to {max(errors):.1e})  "
                + describe(settings),
                flush=True,
            )


if __name__ == "__main__":
    main()
