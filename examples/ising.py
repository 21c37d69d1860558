"""Finds the ground state of a transverse-field Ising ring by variational Monte Carlo.

The Hamiltonian is `H = -Σ Z_i Z_{i+1} - h Σ X_i`, at its critical field `h = 1`. The wave function
is a restricted Boltzmann machine (Carleo and Troyer, 2017), sampled by Metropolis walkers.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from examples.training import descend

SPINS, HIDDEN, WALKERS, FIELD = 10, 20, 512, 1.0


def init(key: jax.Array) -> dict:
    w = 0.05 * jax.random.normal(key, (SPINS, HIDDEN))
    return {"w": w, "b": jnp.zeros(HIDDEN)}


def log_psi(params: dict, spins: jax.Array) -> jax.Array:
    angles = spins @ params["w"] + params["b"]
    return jnp.logaddexp(angles, -angles).sum(-1)


def local_energy(params: dict, spins: jax.Array) -> jax.Array:
    """`(Hψ)(s) / ψ(s)` for each walker `s`."""
    flipped = spins[:, None] * (1 - 2 * jnp.eye(SPINS))
    ratios = jnp.exp(log_psi(params, flipped) - log_psi(params, spins)[:, None])
    return -(spins * jnp.roll(spins, 1, -1)).sum(-1) - FIELD * ratios.sum(-1)


def walk(params: dict, spins: jax.Array, key: jax.Array) -> tuple[jax.Array, tuple]:
    """One sweep of Metropolis flips. It returns the walkers, and the arguments of the loss."""

    def flip(carry: tuple, draws: jax.Array) -> tuple[tuple, None]:
        spins, old = carry
        proposed = spins * (1 - 2 * jax.nn.one_hot(jnp.floor(SPINS * draws[0]), SPINS))
        new = log_psi(params, proposed)
        accept = draws[1] < jnp.exp(2 * (new - old))
        return (jnp.where(accept[:, None], proposed, spins), jnp.where(accept, new, old)), None

    draws = jax.random.uniform(key, (SPINS, 2, len(spins)))
    (spins, _), _ = jax.lax.scan(flip, (spins, log_psi(params, spins)), draws)
    return spins, (spins, local_energy(params, spins))


def loss_fn(params: dict, spins: jax.Array, energy: jax.Array) -> jax.Array:
    log_density = 2 * log_psi(params, spins)
    return jaxcurv.losses.score_function(log_density, energy, energy.mean(), centered=True).mean()


@functools.cache
def hamiltonian() -> tuple[np.ndarray, np.ndarray, float]:
    """Every configuration of spins, the matrix of `H` between them, and its least eigenvalue."""
    spins = np.array(list(itertools.product([1.0, -1.0], repeat=SPINS)))
    one_flip_apart = spins @ spins.T == SPINS - 2
    matrix = np.diag(-(spins * np.roll(spins, 1, 1)).sum(1)) - FIELD * one_flip_apart
    return spins, matrix, np.linalg.eigvalsh(matrix)[0]


def relative_error(params: dict) -> float:
    """Of the variational energy, summed over every configuration, against the exact one."""
    spins, matrix, exact = hamiltonian()
    angles = spins @ np.asarray(params["w"], float) + np.asarray(params["b"], float)
    logs = np.logaddexp(angles, -angles).sum(1)
    psi = np.exp(logs - logs.max())
    return float((psi @ matrix @ psi / (psi @ psi) - exact) / -exact)


def example_args() -> tuple:
    return np.ones((WALKERS, SPINS)), np.zeros(WALKERS)


def train(tx: optax.GradientTransformation, steps: int, key: jax.Array) -> dict:
    keys = jax.random.split(key, 3)
    walkers = jax.random.rademacher(keys[0], (WALKERS, SPINS), float)
    return descend(tx, loss_fn, init(keys[1]), walk, walkers, keys[2], steps)[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    steps = parser.parse_args(argv).steps
    tx = jaxcurv.natural_gradient(loss_fn, example_args())
    params = jax.jit(lambda key: train(tx, steps, key))(jax.random.key(0))
    print(f"relative error of the energy after {steps} steps: {relative_error(params):.1e}")


if __name__ == "__main__":
    main()
