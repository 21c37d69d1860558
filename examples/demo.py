"""Solves a differential equation with the natural gradient and with AdamW, in equal time."""

import argparse
import math
import pathlib
from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from examples.equations import EQUATIONS, Equation, Run, Solver, adamw, natural_gradient

RATES = (0.003, 0.01, 0.03, 0.1)


def plot(equation: Equation, runs: dict[str, Run], tried: list[Run], title: str) -> Figure:
    """The errors against time, and over the plane of the first two coordinates."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    curves, *maps = figure.subplots(1, 3, width_ratios=(1.4, 1, 1))

    def draw(run: Run, **style: object) -> None:
        times = np.linspace(0, run.seconds, len(run.errors) + 1)[1:]
        curves.semilogy(times, run.errors, **style)

    for i, run in enumerate(tried):
        draw(run, color="0.8", label=None if i else "AdamW, other rates")
    points = np.full((101, 101, equation.dimensions), 0.5)
    points[..., :2] = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), -1)

    @jax.jit
    def error_map(params: list) -> jax.Array:
        u = equation.network(params)
        return jax.vmap(jax.vmap(lambda x: abs(u(x) - equation.solution(x))))(points)

    for axes, (name, run) in zip(maps, runs.items(), strict=True):
        draw(run, marker="o", label=name)
        style = {"origin": "lower", "extent": (0, 1, 0, 1), "norm": LogNorm(1e-7, 1e-1, clip=True)}
        image = axes.imshow(error_map(run.params) + 1e-12, **style)
        axes.set(title=name, xlabel="first coordinate", ylabel="second coordinate")
    figure.colorbar(image, ax=maps, label="absolute error")
    curves.set(xlabel="training time (seconds)", ylabel="relative L2 error", title=title)
    figure.legend(loc="outside lower left", ncols=3, frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "default: %(default)s"
    parser.add_argument("--equation", choices=EQUATIONS, default="helmholtz", help=default)
    parser.add_argument("--seconds", type=float, default=5, help=f"for each run; {default}")
    parser.add_argument("--plot", type=pathlib.Path, default="demo.png", help=default)
    args = parser.parse_args(argv)
    if not 0 < args.seconds < math.inf:
        parser.error("--seconds must be a positive number")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder")
    equation = EQUATIONS[args.equation]

    def report(name: str, run: Run) -> Run:
        print(f"{name:28}{run.steps:7}{run.seconds:9.1f}{run.errors[-1]:16.1e}", flush=True)
        return run

    print(f"Training one small network to solve {args.equation}. Times leave out compilation.")
    print(f"{'':28}{'steps':>7}{'seconds':>9}{'relative error':>16}", flush=True)
    solver = Solver(equation, adamw)
    steps = solver.steps_in(args.seconds, rate=RATES[0])
    tried = [report(f"AdamW, rate {rate}", solver.run(steps, rate=rate)) for rate in RATES]
    best, *others = sorted(tried, key=lambda run: np.nan_to_num(run.errors[-1], nan=np.inf))
    solver = Solver(equation, natural_gradient)
    natural = report("natural_gradient, defaults", solver.run(solver.steps_in(args.seconds)))

    runs = {"natural_gradient, defaults": natural, "AdamW, best rate": best}
    plot(equation, runs, others, args.equation).savefig(args.plot, dpi=130)
    ratio = best.errors[-1] / natural.errors[-1]
    print(f"AdamW's best error is {ratio:.3g} times the natural gradient's. Saved {args.plot}")


if __name__ == "__main__":
    main()
