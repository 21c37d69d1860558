"""Finds the ground state of the helium atom with a neural wave function, in atomic units.

The two electrons have opposite spins, so the wave function is symmetric and has no node. A fixed
envelope gives it the right cusps and decay, and a network learns the rest.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from examples.equations import derivatives
from examples.training import descend, init_mlp, mlp

EXACT, CHARGE, WALKERS = -2.903724, 2.0, 512


def init(key: jax.Array) -> list:
    *layers, last = init_mlp(key, (3, 12, 12, 1))
    return [*layers, jax.tree.map(lambda x: 0.1 * x, last)]


def distances(x: jax.Array) -> jax.Array:
    """From each electron to the nucleus, and between the two, for six coordinates `x`."""
    return jnp.linalg.norm(jnp.stack([x[:3], x[3:], x[:3] - x[3:]]), axis=1)


def log_psi(params: list, x: jax.Array) -> jax.Array:
    r = distances(x)
    # These features are flat where particles meet, so the network leaves the cusps alone.
    a, b, c = r**2 / (1 + r)
    learned = mlp(params, jnp.array([a, b, c])) + mlp(params, jnp.array([b, a, c]))
    return -CHARGE * (r[0] + r[1]) + r[2] / (2 + r[2]) + learned[0]


def local_energy(params: list, x: jax.Array) -> jax.Array:
    slopes, bends = jax.vmap(lambda e: derivatives(lambda x: log_psi(params, x), x, e))(jnp.eye(6))
    r = distances(x)
    return -(bends + slopes**2).sum() / 2 - CHARGE / r[0] - CHARGE / r[1] + 1 / r[2]


def walk(params: list, walkers: jax.Array, key: jax.Array) -> tuple[jax.Array, tuple]:
    """Ten Metropolis moves. It returns the walkers, and the arguments of the loss."""
    log_psis = jax.vmap(lambda x: log_psi(params, x))

    def move(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        (x, old), keys = carry, jax.random.split(key)
        proposed = x + 0.35 * jax.random.normal(keys[0], x.shape)
        new = log_psis(proposed)
        accept = jax.random.uniform(keys[1], new.shape) < jnp.exp(2 * (new - old))
        return (jnp.where(accept[:, None], proposed, x), jnp.where(accept, new, old)), None

    (x, _), _ = jax.lax.scan(move, (walkers, log_psis(walkers)), jax.random.split(key, 10))
    return x, (x, jax.vmap(lambda x: local_energy(params, x))(x))


def loss_fn(params: list, walkers: jax.Array, energy: jax.Array) -> jax.Array:
    log_density = 2 * jax.vmap(lambda x: log_psi(params, x))(walkers)
    return jaxcurv.losses.score_function(log_density, energy, energy.mean(), centered=True).mean()


def example_args() -> tuple:
    return np.ones((WALKERS, 6)), np.zeros(WALKERS)


def _start(key: jax.Array) -> jax.Array:
    return 0.5 * jax.random.normal(key, (WALKERS, 6))


def train(tx: optax.GradientTransformation, steps: int, key: jax.Array) -> list:
    keys = jax.random.split(key, 3)
    return descend(tx, loss_fn, init(keys[0]), walk, _start(keys[1]), keys[2], steps)[0]


def energy(params: list, key: jax.Array, rounds: int = 200) -> tuple[jax.Array, jax.Array]:
    """The energy on new walkers, and its standard error. The walkers are independent chains."""

    def measure(walkers: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        walkers, (_, energies) = walk(params, walkers, key)
        return walkers, energies

    keys = jax.random.split(key, 21 + rounds)
    by_walker = jax.lax.scan(measure, _start(keys[0]), keys[1:])[1][-rounds:].mean(0)
    return by_walker.mean(), by_walker.std(ddof=1) / WALKERS**0.5


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    steps = parser.parse_args(argv).steps
    tx = jaxcurv.natural_gradient(loss_fn, example_args())
    params = jax.jit(lambda key: train(tx, steps, key))(jax.random.key(0))
    mean, error = jax.jit(energy)(params, jax.random.key(1))
    print(f"energy {mean:.5f} ± {error:.5f} hartree; exact {EXACT:.5f}")


if __name__ == "__main__":
    main()
