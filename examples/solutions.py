"""Solutions to measure against, on the unit cube. Where there is a time, it comes first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

VISCOSITY, DIFFUSION, REACTION, REYNOLDS = 0.01 / np.pi, 1e-4, 5, 40


def bump(x: jax.Array) -> jax.Array:
    return jnp.sin(jnp.pi * x).prod()


def cosines(x: jax.Array) -> jax.Array:
    return jnp.cos(jnp.pi * x).sum()


def wave(point: jax.Array) -> jax.Array:
    """`sin πx · sin 4πy`, on `[-1, 1]²`."""
    return jnp.sin(jnp.pi * jnp.array([1.0, 4.0]) * (2 * point - 1)).prod()


def wake(point: jax.Array) -> jax.Array:
    """The velocity and the pressure behind a grid (Kovasznay, 1948), on `[-0.5, 1.5]²`."""
    x, y = 2 * point - 0.5
    rate = REYNOLDS / 2 - (REYNOLDS**2 / 4 + 4 * jnp.pi**2) ** 0.5
    decay, angle = jnp.exp(rate * x), 2 * jnp.pi * y
    across = rate / (2 * jnp.pi) * decay * jnp.sin(angle)
    return jnp.stack([1 - decay * jnp.cos(angle), across, (1 - decay**2) / 2])


def before_the_shock(point: jax.Array) -> jax.Array:
    return -jnp.sin(jnp.pi * (2 * point[1] - 1))


def shock(point: jax.Array) -> jax.Array:
    """Burgers' equation on `[-1, 1]`, by the Cole-Hopf transform and Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    angles = jnp.pi * (2 * point[1] - 1 - jnp.sqrt(4 * VISCOSITY * point[0]) * nodes)
    shares = jax.nn.softmax(np.log(weights) - jnp.cos(angles) / (2 * jnp.pi * VISCOSITY))
    return -jnp.sum(shares * jnp.sin(angles))


def before_the_phases(point: jax.Array) -> jax.Array:
    x = 2 * point[1] - 1
    return x**2 * jnp.cos(jnp.pi * x)


@functools.cache
def _phase_table(times: int = 200, steps: int = 20, cells: int = 4096) -> np.ndarray:
    """By Strang splitting, in which the reaction and the diffusion are each solved exactly."""
    x, dt = np.arange(cells) * 2 / cells - 1, 1 / (times * steps)
    spread = np.exp(-DIFFUSION * dt * (2 * np.pi * np.fft.rfftfreq(cells, 2 / cells)) ** 2)

    def react(u: np.ndarray) -> np.ndarray:
        return u / np.sqrt(u**2 + (1 - u**2) * np.exp(-REACTION * dt))

    table = [u := x**2 * np.cos(np.pi * x)]
    for _ in range(times):
        for _ in range(steps):
            u = react(np.fft.irfft(spread * np.fft.rfft(react(u))))
        table.append(u)
    return np.array(table)


def phases(point: jax.Array) -> jax.Array:
    """The periodic Allen-Cahn equation on `[-1, 1]`, by cubic interpolation in a table."""
    table = jnp.asarray(_phase_table())

    def stencil(place: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        s = place - first
        weights = [
            jnp.prod(jnp.stack([(s - j) / (i - j) for j in {0, 1, 2, 3} - {i}])) for i in range(4)
        ]
        return first.astype(int) + jnp.arange(4), jnp.stack(weights)

    t, x = point[0] * (len(table) - 1), point[1] * table.shape[1]
    rows, along_t = stencil(t, jnp.clip(jnp.floor(t) - 1, 0, len(table) - 4))
    columns, along_x = stencil(x, jnp.floor(x) - 1)
    return jnp.sum(jnp.outer(along_t, along_x) * table[jnp.ix_(rows, columns % table.shape[1])])
