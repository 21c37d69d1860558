"""Networks that map coordinates to values, where the loss can fall by orders of magnitude."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Task, in_batches
from jaxcurv import losses


def image() -> Task:
    """A ReLU network on Fourier features (Tancik and others, 2020) fits 256×256 pixels of a photo.

    The photo is scikit-learn's flower, by danielbuechele (CC BY 2.0). 4,096 pixels are held out.
    """
    from sklearn.datasets import load_sample_image

    rng = np.random.default_rng(0)
    colours = load_sample_image("flower.jpg")[85:341, 192:448].reshape(-1, 3) / np.float32(255)
    points = np.indices((256, 256), np.float32).reshape(2, -1).T / 256
    frequencies = 2 * np.pi * 10 * rng.standard_normal((2, 64), np.float32)
    order = rng.permutation(len(points))
    test, train = ((points[rows], colours[rows]) for rows in np.split(order, [4096]))

    def loss_fn(params: Params, points: Array, colours: Array) -> Array:
        angles = points @ frequencies
        features = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        predicted = jax.nn.sigmoid(layers.mlp(params, features, jax.nn.relu))
        return losses.squared_error(predicted, colours).mean()

    init = functools.partial(layers.init_mlp, sizes=(128, 128, 128, 128, 3))
    return Task("image", init, loss_fn, train, in_batches(test, 4, 1024), 1024, 500)


def pinn() -> Task:
    """Burgers' equation, `u_t + u u_x = (0.01 / π) u_xx`, as in Raissi and others (2019).

    An example is a point `(x, t)` inside [-1, 1] × [0, 1], and one on its edge with the value
    there: `-sin πx` at the start, and zero at both ends.
    """
    rng = np.random.default_rng(0)

    def draw(count: int) -> Batch:
        inside, edge = rng.uniform((-1, 0), (1, 1), (2, count, 2)).astype(np.float32)
        edge[::2, 1], edge[1::2, 0] = 0, np.sign(edge[1::2, 0])
        return inside, edge, -np.sin(np.pi * edge[:, 0])

    def loss_fn(params: Params, inside: Array, edge: Array, values: Array) -> Array:
        def u(points: Array) -> Array:
            return layers.mlp(params, points, jnp.tanh)[:, 0]

        dx, dt = (jnp.broadcast_to(unit, inside.shape) for unit in np.eye(2, dtype=np.float32))
        (value, u_x), (_, u_xx) = jax.jvp(lambda p: jax.jvp(u, (p,), (dx,)), (inside,), (dx,))
        residual = jax.jvp(u, (inside,), (dt,))[1] + value * u_x - 0.01 / np.pi * u_xx
        return losses.squared_error(residual).mean() + losses.squared_error(u(edge), values).mean()

    init = functools.partial(layers.init_mlp, sizes=(2, 32, 32, 32, 32, 1), draw=layers.GLOROT)
    train, test = draw(2**17), in_batches(draw(2**15), 32, 1024)
    return Task("pinn", init, loss_fn, train, test, 512, 1000)


def helmholtz() -> Task:
    """`Δu + u = q` on [-1, 1]², zero on the edge, with the solution `sin πx sin 4πy`.

    The problem is that of Wang, Teng and Perdikaris (2021). The residual is divided by its scale.
    """
    rng = np.random.default_rng(0)
    scale = 17 * np.pi**2 - 1

    def draw(count: int) -> Batch:
        inside, edge = rng.uniform(-1, 1, (2, count, 2)).astype(np.float32)
        edge[::2, 1], edge[1::2, 0] = np.sign(edge[::2, 1]), np.sign(edge[1::2, 0])
        return inside, edge, -np.sin(np.pi * inside[:, 0]) * np.sin(4 * np.pi * inside[:, 1])

    def loss_fn(params: Params, inside: Array, edge: Array, source: Array) -> Array:
        def u(points: Array) -> Array:
            return layers.mlp(params, points, jnp.tanh)[:, 0]

        def bend(unit: np.ndarray) -> Array:
            along = (jnp.broadcast_to(unit, inside.shape),)
            return jax.jvp(lambda p: jax.jvp(u, (p,), along)[1], (inside,), along)[1]

        left = (sum(map(bend, np.eye(2, dtype=np.float32))) + u(inside)) / scale
        return losses.squared_error(left, source).mean() + losses.squared_error(u(edge)).mean()

    init = functools.partial(layers.init_mlp, sizes=(2, 48, 48, 48, 1), draw=layers.GLOROT)
    train, test = draw(2**17), in_batches(draw(2**14), 16, 1024)
    return Task("helmholtz", init, loss_fn, train, test, 256, 1000)


TASKS = {task.__name__: task for task in (image, pinn, helmholtz)}
