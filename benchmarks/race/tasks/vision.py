"""Tasks on Fashion-MNIST. Each takes the training and the test split, as images and labels."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Task, in_batches
from jaxcurv import losses

Split = tuple[np.ndarray, np.ndarray]


def _classifier(logits: Callable[[Params, Array], Array]) -> Callable[..., Array]:
    def loss_fn(params: Params, x: Array, y: Array) -> Array:
        return losses.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

    return loss_fn


def _convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, "SAME", dimension_numbers=layout)


def _halved(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4))


def mlp(train: Split, test: Split) -> Task:
    """A ReLU classifier, 784-128-128-10."""
    train, test = ((x.reshape(len(x), -1), y) for x, y in (train, test))
    init = functools.partial(layers.init_mlp, sizes=(784, 128, 128, 10), draw=layers.HE)
    loss_fn = _classifier(functools.partial(layers.mlp, activation=jax.nn.relu))
    return Task("mlp", init, loss_fn, train, in_batches(test, 20, 500), 128, 1000)


def autoencoder(train: Split, test: Split) -> Task:
    """784-256-128-64-16 and back, with tanh."""
    train, test = ((x.reshape(len(x), -1),) for x, _ in (train, test))
    sizes = (784, 256, 128, 64, 16, 64, 128, 256, 784)
    init = functools.partial(layers.init_mlp, sizes=sizes, draw=layers.GLOROT)

    def loss_fn(params: Params, x: Array) -> Array:
        logits = layers.mlp(params, x, jnp.tanh)
        return losses.sigmoid_binary_cross_entropy(logits, x).sum(-1).mean()

    return Task("autoencoder", init, loss_fn, train, in_batches(test, 10, 500), 512, 600)


def flow(train: Split, test: Split) -> Task:
    """Flow matching (Lipman and others, 2023) from noise to 7×7 images, by a SiLU network."""
    rng = np.random.default_rng(0)

    def paths(images: np.ndarray, draws: int) -> Batch:
        """A point on a line from noise to an image, its time, and the line's velocity."""
        end = 2 * images.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49) - 1
        end = np.tile(end, (draws, 1))
        start, t = rng.standard_normal(end.shape, np.float32), rng.random((len(end), 1), np.float32)
        return start + t * (end - start), t, end - start

    def loss_fn(params: Params, x: Array, t: Array, velocity: Array) -> Array:
        angles = t * (np.pi * np.geomspace(0.5, 16, 8, dtype=np.float32))
        inputs = jnp.concatenate([x, jnp.sin(angles), jnp.cos(angles)], -1)
        return losses.squared_error(layers.mlp(params, inputs, jax.nn.silu), velocity).mean()

    init = functools.partial(layers.init_mlp, sizes=(65, 192, 192, 192, 49))
    return Task(
        "flow", init, loss_fn, paths(train[0], 4), in_batches(paths(test[0], 1), 20, 500), 256, 800
    )


def vit(train: Split, test: Split) -> Task:
    """A vision transformer: 16 patches of 7×7, two blocks of width 64, and average pooling."""

    def init(key: Array) -> Params:
        patches, rest = jax.random.split(key)
        params = layers.init_transformer(rest, length=16, outputs=10)
        return params | {"patches": layers.init_dense(patches, 49, 64)}

    def logits(params: Params, x: Array) -> Array:
        x = x.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
        x = layers.transformer(params, layers.dense(params["patches"], x), causal=False)
        return layers.dense(params["head"], x.mean(1))

    test = in_batches(test, 40, 100)
    return Task("vit", init, _classifier(logits), train, test, 32, 400)


def cnn(train: Split, test: Split) -> Task:
    """Four 3×3 convolutions with batch norm and ReLU, average pooling and a linear head.

    It normalises by the batch's statistics in evaluation too, where batches are large.
    """

    def init(key: Array) -> Params:
        *keys, head = jax.random.split(key, 5)
        convolutions = [
            {"w": layers.HE(k, (3, 3, i, o)), **layers.init_norm(o)}
            for k, (i, o) in zip(keys, itertools.pairwise((1, 16, 32, 32, 64)), strict=True)
        ]
        return {"layers": convolutions, "head": layers.init_dense(head, 64, 10)}

    def logits(params: Params, x: Array) -> Array:
        x = x[..., None]
        for layer, stride in zip(params["layers"], (2, 2, 1, 2), strict=True):
            x = jax.nn.relu(layers.norm(layer, _convolve(x, layer["w"], stride), axis=(0, 1, 2)))
        return layers.dense(params["head"], x.mean((1, 2)))

    test = in_batches(test, 10, 500)
    return Task("cnn", init, _classifier(logits), train, test, 64, 300)


def resnet(train: Split, test: Split) -> Task:
    """4×4 patches, then two residual blocks of 3×3 convolutions of width 24 with layer norm."""
    width = 24

    def init(key: Array) -> Params:
        patches, head, *keys = jax.random.split(key, 6)
        kernels = [layers.HE(k, (3, 3, width, width)) for k in keys]
        blocks = [
            {"norm": layers.init_norm(width), "first": first, "second": second / 2}
            for first, second in zip(kernels[::2], kernels[1::2], strict=True)
        ]
        return {
            "patches": layers.HE(patches, (4, 4, 1, width)),
            "blocks": blocks,
            "head": layers.init_dense(head, width, 10),
        }

    def logits(params: Params, x: Array) -> Array:
        x = _convolve(2 * x[..., None] - 1, params["patches"], 4)
        for block in params["blocks"]:
            hidden = _convolve(layers.norm(block["norm"], x), block["first"])
            x = x + _convolve(jax.nn.relu(hidden), block["second"])
        return layers.dense(params["head"], jax.nn.relu(x).mean((1, 2)))

    test = in_batches(test, 10, 500)
    return Task("resnet", init, _classifier(logits), train, test, 32, 400)


def contrastive(train: Split, test: Split) -> Task:
    """Two towers match the upper half of each 14×14 image to its lower half, within a batch."""

    def halves(images: np.ndarray) -> Batch:
        return tuple(_halved(images).reshape(-1, 2, 98).swapaxes(0, 1))

    def init(key: Array) -> Params:
        towers = [layers.init_mlp(k, (98, 96, 96, 32)) for k in jax.random.split(key)]
        return {part: [tower[part] for tower in towers] for part in ("layers", "head")}

    def loss_fn(params: Params, *views: Array) -> Array:
        def embed(i: int) -> Array:
            z = layers.mlp({part: x[i] for part, x in params.items()}, views[i], jax.nn.gelu)
            return z * jax.lax.rsqrt(jnp.square(z).sum(-1, keepdims=True) + 1e-6)

        logits = 10 * embed(0) @ embed(1).T
        labels = jnp.arange(len(logits))
        return losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    test = in_batches(halves(test[0]), 64, 128)
    return Task("contrastive", init, loss_fn, halves(train[0]), test, 128, 600)


def unet(train: Split, test: Split) -> Task:
    """A U-Net of two levels, 16 and 32 channels wide, finds the noise added to 14×14 images."""
    rng = np.random.default_rng(0)

    def noisy(images: np.ndarray) -> Batch:
        clean = 2 * _halved(images)[..., None] - 1
        noise = rng.standard_normal(clean.shape, np.float32)
        return clean + noise / 2, noise

    def init(key: Array) -> Params:
        shapes = {"first": (3, 1, 16), "down": (3, 16, 32), "middle": (3, 32, 32)}
        shapes |= {"up": (1, 32, 16), "merge": (3, 32, 16), "head": (1, 16, 1)}
        return {
            name: {"w": layers.LECUN(k, (size, size, i, o)), "b": jnp.zeros(o)}
            for k, (name, (size, i, o)) in zip(
                jax.random.split(key, 6), shapes.items(), strict=True
            )
        }

    def loss_fn(params: Params, x: Array, noise: Array) -> Array:
        def layer(name: str, x: Array, stride: int = 1) -> Array:
            return _convolve(x, params[name]["w"], stride) + params[name]["b"]

        skip = jax.nn.silu(layer("first", x))
        x = jax.nn.silu(layer("down", skip, 2))
        x = layer("up", x + jax.nn.silu(layer("middle", x))).repeat(2, 1).repeat(2, 2)
        x = jax.nn.silu(layer("merge", jnp.concatenate([x, skip], -1)))
        return losses.squared_error(layer("head", x), noise).mean()

    return Task("unet", init, loss_fn, noisy(train[0]), in_batches(noisy(test[0]), 20, 100), 8, 400)


def vae(train: Split, test: Split) -> Task:
    """A variational autoencoder of 14×14 images, whose KL term has no mark and so no curvature."""
    rng, latent = np.random.default_rng(0), 12

    def with_noise(images: np.ndarray) -> Batch:
        noise = rng.standard_normal((len(images), latent), np.float32)
        return _halved(images).reshape(len(images), -1), noise

    def init(key: Array) -> Params:
        first, second = jax.random.split(key)
        encoder = layers.init_mlp(first, (196, 96, 2 * latent))
        decoder = layers.init_mlp(second, (latent, 96, 196))
        return {"encoder": encoder, **decoder}

    def loss_fn(params: Params, x: Array, noise: Array) -> Array:
        mean, log_std = jnp.split(layers.mlp(params["encoder"], x, jax.nn.silu), 2, -1)
        logits = layers.mlp(params, mean + jnp.exp(log_std) * noise, jax.nn.silu)
        divergence = (mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std
        return (losses.sigmoid_binary_cross_entropy(logits, x).sum() + divergence.sum()) / len(x)

    test = in_batches(with_noise(test[0]), 10, 1000)
    return Task("vae", init, loss_fn, with_noise(train[0]), test, 128, 600)


TASKS = {
    task.__name__: task
    for task in (mlp, autoencoder, flow, vit, cnn, resnet, contrastive, unet, vae)
}
