"""The race's models and data, in plain JAX so that every optimizer's environment runs them."""

import dataclasses
import functools
import itertools
import pathlib
import sysconfig
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from examples import fashion_mnist

Params = dict[str, Any]
Batch = tuple[Array, Array]
LossFn = Callable[[Params, Array, Array], Array]

VOCABULARY = 96  # Printable ASCII and the newline.
CONTEXT = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A model with its data.

    Muon leaves the parameters under the keys "embedding", "position" and "head" to Adam.

    Attributes:
      init: gives the parameters for a random key.
      logits: applies the model to a batch of inputs.
      train: inputs and targets, with examples on the leading axis.
      held_out: the same, shaped `(batches, examples, ...)`.
      binary: whether the targets are pixels, whose losses are summed, and not class labels.
      without_jaxcurv: the same task for kfac-jax's environment, if `logits` needs jaxcurv.
    """

    name: str
    init: Callable[[Array], Params]
    logits: Callable[[Params, Array], Array]
    train: Batch
    held_out: Batch
    binary: bool = False
    without_jaxcurv: "Task | None" = None

    def loss_fn(self, losses: Any) -> LossFn:
        """The loss, with its last line taken from `losses`: `optax` or `jaxcurv.losses`."""

        def loss_fn(params: Params, x: Array, y: Array) -> Array:
            logits = self.logits(params, x)
            if self.binary:
                return losses.sigmoid_binary_cross_entropy(logits, y).sum(-1).mean()
            return losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()

        return loss_fn


def _init_dense(key: Array, inputs: int, outputs: int, scale: float = 1.0) -> Params:
    w = jax.nn.initializers.lecun_normal()(key, (inputs, outputs))
    return {"w": scale * w, "b": jnp.zeros(outputs)}


def _dense(layer: Params, x: Array) -> Array:
    return x @ layer["w"] + layer["b"]


def _init_norm(features: int) -> Params:
    return {"scale": jnp.ones(features), "offset": jnp.zeros(features)}


def _norm(layer: Params, x: Array, axis: int | tuple[int, ...]) -> Array:
    x = x - x.mean(axis, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(axis, keepdims=True) + 1e-5)
    return x * layer["scale"] + layer["offset"]


def init_autoencoder(key: Array) -> Params:
    """784-256-128-64-16 and back, with Glorot's initialisation for tanh."""
    sizes = (784, 256, 128, 64, 16, 64, 128, 256, 784)
    layers = [
        {"w": jax.nn.initializers.glorot_uniform()(k, shape), "b": jnp.zeros(shape[1])}
        for k, shape in zip(jax.random.split(key, 8), itertools.pairwise(sizes), strict=True)
    ]
    return {"layers": layers[:-1], "head": layers[-1]}


def autoencoder(params: Params, x: Array) -> Array:
    for layer in params["layers"]:
        x = jnp.tanh(_dense(layer, x))
    return _dense(params["head"], x)


def init_cnn(key: Array) -> Params:
    """Four 3×3 convolutions with batch norm and ReLU, average pooling and a linear head."""
    *keys, head = jax.random.split(key, 5)
    layers = [
        {"w": jax.nn.initializers.he_normal()(k, (3, 3, i, o)), **_init_norm(o)}
        for k, (i, o) in zip(keys, itertools.pairwise((1, 16, 32, 32, 64)), strict=True)
    ]
    return {"layers": layers, "head": _init_dense(head, 64, 10)}


def cnn(params: Params, x: Array) -> Array:
    """Normalises by the batch's statistics, in evaluation too, where batches are large."""
    for layer, stride in zip(params["layers"], (2, 2, 1, 2), strict=True):
        x = jax.lax.conv_general_dilated(
            x, layer["w"], (stride, stride), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(_norm(layer, x, axis=(0, 1, 2)))
    return _dense(params["head"], x.mean((1, 2)))


def init_gru(key: Array, width: int = 32, hidden: int = 128) -> Params:
    """An embedding, one GRU layer with PyTorch's initialisation, and a linear head."""
    embedding, head, *keys = jax.random.split(key, 6)
    gates, bound = 3 * hidden, hidden**-0.5
    shapes = {"w_ih": (width, gates), "w_hh": (hidden, gates), "b_ih": (gates,), "b_hh": (gates,)}
    cell = {
        name: jax.random.uniform(k, shape, minval=-bound, maxval=bound)
        for k, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return {
        "embedding": jax.random.normal(embedding, (VOCABULARY, width)),
        "gru": [{"forward": cell}],
        "head": _init_dense(head, hidden, VOCABULARY),
    }


def gru(params: Params, tokens: Array) -> Array:
    import jaxcurv.gru

    return _dense(params["head"], jaxcurv.gru.apply(params["gru"], params["embedding"][tokens])[0])


def plain_gru(params: Params, tokens: Array) -> Array:
    """The same function as `gru`, without jaxcurv."""
    cell = params["gru"][0]["forward"]

    def step(h: Array, x: Array) -> tuple[Array, Array]:
        xr, xz, xn = jnp.split(x, 3, -1)
        hr, hz, hn = jnp.split(h @ cell["w_hh"] + cell["b_hh"], 3, -1)
        candidate = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        h = candidate + jax.nn.sigmoid(xz + hz) * (h - candidate)
        return h, h

    xs = params["embedding"][tokens] @ cell["w_ih"] + cell["b_ih"]
    _, hs = jax.lax.scan(step, jnp.zeros((len(tokens), len(cell["w_hh"]))), xs.swapaxes(0, 1))
    return _dense(params["head"], hs.swapaxes(0, 1))


def init_transformer(key: Array, width: int = 64, depth: int = 2) -> Params:
    """Pre-norm blocks with learned positions; residual branches start scaled by 1/√(2·depth)."""
    keys = iter(jax.random.split(key, 3 + 4 * depth))
    branch = (2 * depth) ** -0.5
    return {
        "embedding": jax.random.normal(next(keys), (VOCABULARY, width)) * width**-0.5,
        "position": jax.random.normal(next(keys), (CONTEXT, width)) * width**-0.5,
        "blocks": [
            {
                "attention_norm": _init_norm(width),
                "qkv": _init_dense(next(keys), width, 3 * width),
                "out": _init_dense(next(keys), width, width, branch),
                "mlp_norm": _init_norm(width),
                "up": _init_dense(next(keys), width, 4 * width),
                "down": _init_dense(next(keys), 4 * width, width, branch),
            }
            for _ in range(depth)
        ],
        "norm": _init_norm(width),
        "head": _init_dense(next(keys), width, VOCABULARY),
    }


def transformer(params: Params, tokens: Array, heads: int = 4) -> Array:
    x = params["embedding"][tokens] + params["position"]
    causal = np.tri(CONTEXT, dtype=bool)
    for block in params["blocks"]:
        qkv = _dense(block["qkv"], _norm(block["attention_norm"], x, axis=-1))
        q, k, v = qkv.reshape(*tokens.shape, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        scores = q @ k.mT * q.shape[-1] ** -0.5
        mixed = jax.nn.softmax(jnp.where(causal, scores, -1e9)) @ v
        x = x + _dense(block["out"], mixed.swapaxes(1, 2).reshape(x.shape))
        hidden = jax.nn.gelu(_dense(block["up"], _norm(block["mlp_norm"], x, axis=-1)))
        x = x + _dense(block["down"], hidden)
    return _dense(params["head"], _norm(params["norm"], x, axis=-1))


def _source_files() -> list[pathlib.Path]:
    """The standard library's source, less tests, tables and what distributions package apart."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    packages = (
        "asyncio collections concurrent ctypes email html http importlib json logging "
        "multiprocessing pydoc_data re unittest urllib wsgiref xml xmlrpc"
    )
    folders = [root, *(root / package for package in packages.split())]
    return [path for folder in folders for path in sorted(folder.glob("[a-z]*.py"))]


def _windows(files: list[pathlib.Path]) -> Batch:
    """Cuts the files into shuffled windows of characters, each paired with its next characters."""
    text = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8).astype(np.int32)
    text = np.where(text == ord("\n"), VOCABULARY - 1, text - ord(" "))
    text = text[(text >= 0) & (text < VOCABULARY)]
    rows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::CONTEXT]
    rows = np.random.default_rng(0).permutation(rows)
    return jnp.asarray(rows[:, :-1]), jnp.asarray(rows[:, 1:])


def _batches(data: Batch, count: int, size: int) -> Batch:
    count = max(1, min(count, len(data[0]) // size))
    return jax.tree.map(lambda a: a[: count * size].reshape(count, -1, *a.shape[1:]), data)


TASKS = ("autoencoder", "cnn", "gru", "transformer")


@functools.cache
def load(name: str, folder: pathlib.Path | str = fashion_mnist.DEFAULT_FOLDER) -> Task:
    """Builds one of `TASKS`; the first two read Fashion-MNIST from `folder`."""
    if name not in TASKS:
        raise ValueError(f"Unknown task {name!r}. The tasks are: {', '.join(TASKS)}.")
    if name in ("gru", "transformer"):
        files = _source_files()
        train = _windows([path for i, path in enumerate(files) if i % 10])
        held_out = _batches(_windows(files[::10]), count=16, size=32)
        if name == "transformer":
            return Task(name, init_transformer, transformer, train, held_out)
        plain = Task(name, init_gru, plain_gru, train, held_out)
        return dataclasses.replace(plain, logits=gru, without_jaxcurv=plain)
    (x, y), (test_x, test_y) = (fashion_mnist.load(split, folder) for split in ("train", "test"))
    if name == "autoencoder":
        x, test_x = (jnp.asarray(a.reshape(len(a), -1)) for a in (x, test_x))
        held_out = _batches((test_x, test_x), count=10, size=500)
        return Task(name, init_autoencoder, autoencoder, (x, x), held_out, binary=True)
    x, y, test_x, test_y = map(jnp.asarray, (x[..., None], y, test_x[..., None], test_y))
    return Task(name, init_cnn, cnn, (x, y), _batches((test_x, test_y), count=10, size=500))
