"""Differential equations with known solutions, as losses of a physics-informed network."""

import argparse
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxcurv
from examples import solutions
from examples.training import init_mlp, mlp, warm_cosine

Field = Callable[[jax.Array], jax.Array]


def derivatives(u: Field, x: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first and the second derivative of `u` at the point `x` along `direction`."""
    return jax.jvp(lambda x: jax.jvp(u, (x,), (direction,))[1], (x,), (direction,))


def laplacian(u: Field, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda e: derivatives(u, x, e)[1])(jnp.eye(len(x))).sum()


@dataclasses.dataclass(frozen=True)
class Equation:
    """`residual(u, x) = 0` in the unit cube, with `u = solution` on some of its faces.

    Face `2i` is where coordinate `i` is 1, and face `2i + 1` where it is 0.

    Attributes:
        given: The solution on the faces, where that is cheaper than `solution`.
        features: What the network is given of a point.
        adaptive: Whether the inner points favour where the residual is large.
    """

    dimensions: int
    residual: Callable[[Field, jax.Array], jax.Array]
    solution: Field
    faces: tuple[int, ...]
    boundary_weight: float = 100.0
    widths: tuple[int, ...] = (32, 32)
    points: tuple[int, int] = (128, 64)
    outputs: int = 1
    given: Field | None = None
    features: Field = lambda x: 2 * x - 1
    adaptive: bool = False

    def init(self, key: jax.Array) -> list:
        inputs = len(self.features(jnp.zeros(self.dimensions)))
        return init_mlp(key, (inputs, *self.widths, self.outputs))

    def network(self, params: list) -> Field:
        return lambda x: mlp(params, self.features(x)).squeeze()

    def sample(self, key: jax.Array, params: list | None = None) -> tuple[jax.Array, jax.Array]:
        """Random points inside the cube, and on the faces."""
        points = jax.random.uniform(key, (sum(self.points), self.dimensions))
        inside, boundary = jnp.split(points, self.points[:1])
        if self.adaptive and params:
            inside = self._by_residual(jax.random.fold_in(key, 1), self.network(params))
        face = jnp.resize(jnp.array(self.faces), (len(boundary), 1))
        return inside, jnp.where(
            jnp.arange(self.dimensions)[None] == face // 2, 1 - face % 2, boundary
        )

    def _by_residual(self, key: jax.Array, u: Field) -> jax.Array:
        """Drawn in proportion to the residual's size plus its mean (Wu and others, 2023)."""
        first, second = jax.random.split(key)
        candidates = jax.random.uniform(first, (8 * self.points[0], self.dimensions))
        sizes = abs(jax.vmap(lambda x: self.residual(u, x))(candidates))
        return jax.random.choice(second, candidates, self.points[:1], False, sizes + sizes.mean())

    def loss(self, params: list, inside: jax.Array, boundary: jax.Array) -> jax.Array:
        u = self.network(params)
        residuals = jax.vmap(lambda x: self.residual(u, x))(inside)
        mismatch = jax.vmap(u)(boundary) - jax.vmap(self.given or self.solution)(boundary)
        return jnp.mean(residuals**2) + self.boundary_weight * jnp.mean(mismatch**2)

    def error(self, params: list) -> jax.Array:
        """The relative L2 error, on points that training never sees."""
        x = jax.random.uniform(jax.random.key(12345), (2000, self.dimensions))
        exact = jax.vmap(self.solution)(x)
        # An accelerator's usual products are themselves off by a thousandth.
        with jax.default_matmul_precision("highest"):
            found = jax.vmap(self.network(params))(x)
        return jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)


def _in_time(u: Field, point: jax.Array) -> tuple[jax.Array, ...]:
    """`u_t`, `u_x` and `u_xx`, where `x` runs from -1 to 1."""
    along_t, along_x = jnp.eye(2)
    return jax.jvp(u, (point,), (along_t,))[1], *derivatives(u, point, along_x / 2)


def _burgers(u: Field, point: jax.Array) -> jax.Array:
    u_t, u_x, u_xx = _in_time(u, point)
    return u_t + u(point) * u_x - solutions.VISCOSITY * u_xx


def _allen_cahn(u: Field, point: jax.Array) -> jax.Array:
    (u_t, _, u_xx), value = _in_time(u, point), u(point)
    return u_t - solutions.DIFFUSION * u_xx + solutions.REACTION * (value**3 - value)


def _periodic(point: jax.Array) -> jax.Array:
    angle = 2 * jnp.pi * point[1]
    return jnp.stack([2 * point[0] - 1, jnp.cos(angle), jnp.sin(angle)])


def _helmholtz(u: Field, x: jax.Array) -> jax.Array:
    return laplacian(u, x) / 4 + u(x) - (1 - 17 * jnp.pi**2) * solutions.wave(x)


def _navier_stokes(u: Field, point: jax.Array) -> jax.Array:
    first, second = jax.vmap(lambda e: derivatives(u, point, e))(jnp.eye(2) / 2)
    friction = second[:, :2].sum(0) / solutions.REYNOLDS
    momentum = u(point)[:2] @ first[:, :2] + first[:, 2] - friction
    return jnp.append(momentum, first[0, 0] + first[1, 1])


def _poisson(dimensions: int, solution: Field, eigenvalue: float, **sizes: tuple) -> Equation:
    def residual(u: Field, x: jax.Array) -> jax.Array:
        return laplacian(u, x) + eigenvalue * solution(x)

    return Equation(dimensions, residual, solution, tuple(range(2 * dimensions)), **sizes)


_SQUARE, _DEEP = (0, 1, 2, 3), {"widths": (24,) * 4, "points": (320, 80), "adaptive": True}
_FLOW = Equation(2, _navier_stokes, solutions.wake, _SQUARE, points=(104, 32), outputs=3)
EQUATIONS = {
    "poisson2": _poisson(2, solutions.bump, 2 * jnp.pi**2),
    "poisson5": _poisson(5, solutions.cosines, jnp.pi**2, widths=(32,) * 3, points=(240, 160)),
    "helmholtz": Equation(
        2, _helmholtz, solutions.wave, _SQUARE, widths=(32,) * 3, points=(300, 100)
    ),
    # These two are the problems of Raissi and others (2019).
    "burgers": Equation(
        2, _burgers, solutions.shock, (1, 1, 1, 2, 3), given=solutions.before_the_shock, **_DEEP
    ),
    "allen_cahn": Equation(
        2,
        _allen_cahn,
        solutions.phases,
        (1,),
        given=solutions.before_the_phases,
        features=_periodic,
        **_DEEP,
    ),
    "kovasznay": dataclasses.replace(_FLOW, widths=(32,) * 3),
    "kovasznay_wide": dataclasses.replace(_FLOW, widths=(72,) * 3),  # 10,947 parameters
}


class Run(NamedTuple):
    """A finished run, with the error after each tenth of it."""

    params: list
    errors: list[float]
    steps: int
    seconds: float


class Solver:
    """Trains `equation` with the optimizer `build(loss_fn, example_args, steps, **numbers)`.

    It is compiled once, whatever the numbers, the boundary's weight and the length of the run.
    Each step draws new points, unless they are `fixed`, as L-BFGS needs.
    """

    CHECKPOINTS = 10

    def __init__(self, equation: Equation, build: Callable, fixed: bool = False) -> None:
        def run(period: int, seed: int, boundary_weight: float, **numbers: float) -> tuple:
            loss_fn = dataclasses.replace(equation, boundary_weight=boundary_weight).loss
            keys = jax.random.split(jax.random.key(seed))
            params, first = equation.init(keys[0]), equation.sample(keys[1])
            tx = build(loss_fn, first, period * self.CHECKPOINTS, **numbers)

            def step(i: int, carry: tuple) -> tuple:
                params, state = carry
                args = first if fixed else equation.sample(jax.random.fold_in(keys[1], i), params)
                extra = {"loss_args": args}
                if fixed:
                    own = lambda params: loss_fn(params, *args)  # noqa: E731
                    value, grads = optax.value_and_grad_from_state(own)(params, state=state)
                    extra = {"value": value, "grad": grads, "value_fn": own}
                else:
                    grads = jax.grad(loss_fn)(params, *args)
                updates, state = tx.update(grads, state, params, **extra)
                return optax.apply_updates(params, updates), state

            def stretch(carry: tuple, i: int) -> tuple:
                carry = jax.lax.fori_loop(i * period, (i + 1) * period, step, carry)
                return carry, equation.error(carry[0])

            start = params, tx.init(params)
            (params, _), errors = jax.lax.scan(stretch, start, jnp.arange(self.CHECKPOINTS))
            return params, errors

        self._run, self._weight = jax.jit(run), equation.boundary_weight

    def run(self, steps: int, seed: int = 0, **numbers: float) -> Run:
        """About that many steps. The first run's time includes compilation."""
        period, start = max(steps // self.CHECKPOINTS, 1), time.perf_counter()
        numbers = {"boundary_weight": self._weight} | numbers
        params, errors = jax.block_until_ready(self._run(period, seed, **numbers))
        return Run(params, errors.tolist(), period * self.CHECKPOINTS, time.perf_counter() - start)

    def steps_in(self, seconds: float, **numbers: float) -> int:
        """How many steps fit into that time."""
        self.run(0, **numbers)
        # The shortest run is mostly the measurements of the error, which every run makes.
        trial = least = self.run(0, **numbers)
        while trial is least or trial.seconds - least.seconds < min(seconds / 4, 4):
            trial = self.run(3 * trial.steps, **numbers)
        pace = (trial.steps - least.steps) / (trial.seconds - least.seconds)
        return round(least.steps + pace * max(seconds - least.seconds, 0))


def natural_gradient(loss_fn: Callable, args: tuple, steps: int) -> optax.GradientTransformation:
    return jaxcurv.natural_gradient(loss_fn, args)


def adamw(
    loss_fn: Callable, args: tuple, steps: int, rate: float, b2: float = 0.95
) -> optax.GradientTransformation:
    return optax.adamw(lambda count: rate * warm_cosine(count / steps), b2=b2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("equation", choices=EQUATIONS)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    args = parser.parse_args(argv)
    run = Solver(EQUATIONS[args.equation], natural_gradient).run(args.steps)
    for i, error in enumerate(run.errors, 1):
        print(f"relative error after {i * run.steps // len(run.errors)} steps: {error:.1e}")


if __name__ == "__main__":
    main()
