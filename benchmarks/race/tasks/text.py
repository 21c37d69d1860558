"""Character-level language models, on text that comes with Python."""

import functools
import os
import pathlib
import platform
import sysconfig
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxcurv.gru
from benchmarks.race.tasks import layers
from benchmarks.race.tasks.training import Batch, Params, Run, Task, in_batches
from examples import help_texts

VOCABULARY = 96  # Printable ASCII and the newline.
CONTEXT = 64
CACHE = pathlib.Path(__file__).parents[3] / "build" / "race"
PRETRAINING_STEPS = 2000


def _windows(text: bytes) -> Batch:
    """Cuts text into shuffled windows of characters, each paired with its next characters."""
    codes = np.frombuffer(text, np.uint8).astype(np.int32)
    codes = np.where(codes == ord("\n"), VOCABULARY - 1, codes - ord(" "))
    codes = codes[(codes >= 0) & (codes < VOCABULARY)]
    rows = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[::CONTEXT]
    rows = np.random.default_rng(0).permutation(rows)
    return rows[:, :-1], rows[:, 1:]


@functools.cache
def _source() -> tuple[Batch, Batch]:
    """The standard library's source, with every tenth file held out.

    It leaves out tests, tables, the help texts and what distributions package apart.
    """
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    packages = (
        "asyncio collections concurrent ctypes email html http importlib json logging "
        "multiprocessing re unittest urllib wsgiref xml xmlrpc"
    )
    folders = [root, *(root / package for package in packages.split())]
    files = [path.read_bytes() for folder in folders for path in sorted(folder.glob("[a-z]*.py"))]
    train = _windows(b"".join(file for i, file in enumerate(files) if i % 10))
    return train, in_batches(_windows(b"".join(files[::10])), 16, 32)


def _language_model(features: Callable[[Params, Array], Array]) -> Callable[..., Array]:
    """The loss of a model that maps embedded characters to the features that its head reads."""

    def loss_fn(params: Params, x: Array, y: Array) -> Array:
        logits = layers.dense(params["head"], features(params, params["embedding"][x]))
        return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    return loss_fn


def _transformer(name: str, width: int, batch_size: int, steps: int) -> Task:
    def init(key: Array) -> Params:
        embedding, rest = jax.random.split(key)
        table = jax.random.normal(embedding, (VOCABULARY, width)) / width**0.5
        return layers.init_transformer(rest, CONTEXT, VOCABULARY, width) | {"embedding": table}

    loss_fn = _language_model(functools.partial(layers.transformer, causal=True))
    return Task(name, init, loss_fn, *_source(), batch_size, steps)


def transformer() -> Task:
    """Two blocks of width 64."""
    return _transformer("transformer", 64, 8, 400)


def million() -> Task:
    """Two blocks of width 192, which make 0.94 million parameters, on 2,048 tokens a batch."""
    return _transformer("million", 192, 32, 120)


def _init_recurrent(key: Array, gates: int, biases: tuple[str, ...]) -> Params:
    """An embedding of 32, a cell of 128 with PyTorch's initialisation, and a linear head."""
    width, hidden = 32, 128
    shapes = {"w_ih": (width,), "w_hh": (hidden,)} | dict.fromkeys(biases, ())
    embedding, head, *keys = jax.random.split(key, 2 + len(shapes))
    cell = {
        name: jax.random.uniform(k, (*shape, gates * hidden), minval=-1) * hidden**-0.5
        for k, (name, shape) in zip(keys, shapes.items(), strict=True)
    }
    return {
        "embedding": jax.random.normal(embedding, (VOCABULARY, width)),
        "cell": cell,
        "head": layers.init_dense(head, hidden, VOCABULARY),
    }


def lstm() -> Task:
    """One LSTM layer, written as a scan."""

    def features(params: Params, x: Array) -> Array:
        cell = params["cell"]

        def step(carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = carry
            i, f, g, o = jnp.split(x + h @ cell["w_hh"], 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        zeros = jnp.zeros((len(x), len(cell["w_hh"])))
        _, hs = jax.lax.scan(step, (zeros, zeros), (x @ cell["w_ih"] + cell["b"]).swapaxes(0, 1))
        return hs.swapaxes(0, 1)

    init = functools.partial(_init_recurrent, gates=4, biases=("b",))
    return Task("lstm", init, _language_model(features), *_source(), 16, 300)


def gru() -> Task:
    """One layer of `jaxcurv.gru`."""
    init = functools.partial(_init_recurrent, gates=3, biases=("b_ih", "b_hh"))
    loss_fn = _language_model(lambda p, x: jaxcurv.gru.apply([{"forward": p["cell"]}], x)[0])
    return Task("gru", init, loss_fn, *_source(), 16, 300)


def _pretrained(task: Task) -> Params:
    """The task's model after a longer run of AdamW, which is kept on disk."""

    def adamw(schedule: optax.Schedule) -> optax.GradientTransformation:
        return optax.adamw(lambda step: 0.008 * schedule(step), b2=0.99, weight_decay=0.1)

    path = CACHE / f"pretrained-{platform.python_version()}-{PRETRAINING_STEPS}.npz"
    if not path.exists():
        params = Run(task, adamw, {}, PRETRAINING_STEPS).advance(PRETRAINING_STEPS).params
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, *jax.tree.leaves(params))
        partial.replace(path)
    tree = jax.tree.structure(jax.eval_shape(task.init, jax.random.key(0)))
    with np.load(path) as arrays:
        return tree.unflatten(jax.device_put(list(arrays.values())))


def finetune(rank: int = 8) -> Task:
    """LoRA (Hu and others, 2022) in every block of a transformer, from source code to prose."""
    model = transformer()
    base = _pretrained(model)

    def init(key: Array) -> Params:
        names = ("qkv", "out", "up", "down")
        keys = iter(jax.random.split(key, len(names) * len(base["blocks"])))

        def adapter(inputs: int, outputs: int) -> Params:
            a = jax.random.uniform(next(keys), (inputs, rank), minval=-1) * inputs**-0.5
            return {"lora_a": a, "lora_b": jnp.zeros((rank, outputs))}

        return {"blocks": [{n: adapter(*b[n]["w"].shape) for n in names} for b in base["blocks"]]}

    def loss_fn(params: Params, x: Array, y: Array) -> Array:
        blocks = [
            {name: layer | adapters.get(name, {}) for name, layer in block.items()}
            for block, adapters in zip(base["blocks"], params["blocks"], strict=True)
        ]
        return model.loss_fn(base | {"blocks": blocks}, x, y)

    train, test = (_windows(text.encode()) for text in help_texts.load())
    return Task("finetune", init, loss_fn, train, in_batches(test, 16, 32), 4, 500)


TASKS = {task.__name__: task for task in (transformer, million, lstm, gru, finetune)}
