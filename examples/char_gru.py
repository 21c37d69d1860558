"""Trains a character-level GRU on Python's own help texts with K-FAC, and samples from it."""

import argparse
import itertools
from collections.abc import Sequence
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from examples.training import train
from jaxcurv import gru

BATCH_SIZE, CONTEXT, WIDTH, VOCABULARY = 32, 64, 32, 128


def encode(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)


def load() -> tuple[np.ndarray, np.ndarray]:
    """Windows of training and of held-out text."""
    # Topics quote one another, so repeated paragraphs go before every tenth is held out.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    unique = list(dict.fromkeys(paragraphs))

    def windows(held_out: bool) -> np.ndarray:
        text = encode("\n".join(p for i, p in enumerate(unique) if (i % 10 == 0) == held_out))
        stride = CONTEXT if held_out else 4
        return np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)[::stride].copy()

    return windows(False), windows(True)


def init(key: jax.Array, hidden: int) -> dict:
    keys = jax.random.split(key, 3)
    w = jax.random.normal(keys[2], (hidden, VOCABULARY)) / hidden**0.5
    return {
        "embedding": jax.random.normal(keys[0], (VOCABULARY, WIDTH)),
        "gru": gru.init(keys[1], WIDTH, hidden),
        "head": {"w": w, "b": jnp.zeros(VOCABULARY)},
    }


def loss_fn(params, windows):
    ys, _ = gru.apply(params["gru"], params["embedding"][windows[:, :-1]])
    logits = ys @ params["head"]["w"] + params["head"]["b"]
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@jax.jit
def sample(params, key):
    """Draws 300 characters, one step of the cell at a time."""

    def step(carry, key):
        character, h = carry
        h = gru.cell(params["gru"][0]["forward"], params["embedding"][character], h)
        logits = h @ params["head"]["w"] + params["head"]["b"]
        character = jax.random.categorical(key, logits / 0.7)
        return (character, h), character

    start = jnp.int32(ord("\n")), jnp.zeros(len(params["head"]["w"]))
    return jax.lax.scan(step, start, jax.random.split(key, 300))[1]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--hidden", type=int, default=128, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.hidden < 1:
        parser.error("--steps and --hidden must be positive")

    windows, held_out = load()
    params = jax.jit(init, static_argnums=1)(jax.random.key(0), args.hidden)
    tx = jaxcurv.kfac(loss_fn, example_args=(windows[:BATCH_SIZE],))
    evaluate = jax.jit(loss_fn)

    print(f"{'steps':>6}{'seconds':>9}{'held-out bits per character':>29}")
    run = train(tx, loss_fn, params, (windows,), BATCH_SIZE, every=1)
    for record in itertools.islice(run, args.steps):
        if record.steps % 50 == 0 or record.steps == args.steps:
            bits = evaluate(record.params, held_out) / np.log(2)
            print(f"{record.steps:6}{record.seconds:9.1f}{bits:29.2f}", flush=True)
    print("".join(map(chr, sample(record.params, jax.random.key(1)).tolist())))


if __name__ == "__main__":
    main()
