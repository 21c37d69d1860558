"""Fine-tunes distilgpt2 on Python's help texts with rank-8 adapters, by AdamW and by K-FAC."""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

import jaxcurv
from examples import gpt2, help_texts
from examples.gpt2 import Params

BATCH_SIZE, LENGTH, HELD_OUT = 4, 32, 32
ADAPTERS = {"attention": ("qkv", "out"), "mlp": ("up", "down"), "all": ("qkv", "out", "up", "down")}
ADAMW_RATE = 4e-3  # For 30 steps it beats half and twice that, on "attention" and on "mlp".


def loss_fn(adapters: list[Params], base: Params, tokens: Array) -> Array:
    # As an argument, the base model stays fixed, and is not compiled into the step as a constant.
    return gpt2.token_losses(gpt2.with_adapters(base, adapters), tokens).mean()


evaluate = jax.jit(loss_fn)


def load_data(tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Training batches `(batches, examples, tokens)`, and held-out rows `(examples, tokens)`."""
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(gpt2.windows(tokenizer, t, LENGTH)) for t in help_texts.load())
    train = train[: len(train) // BATCH_SIZE * BATCH_SIZE]
    return train.reshape(-1, BATCH_SIZE, LENGTH + 1), test[:HELD_OUT]


@functools.partial(jax.jit, static_argnums=0)
def _step(tx: Any, adapters: list[Params], state: Any, base: Params, tokens: Array) -> tuple:
    grads = jax.grad(loss_fn)(adapters, base, tokens)
    update = optax.with_extra_args_support(tx).update
    updates, state = update(grads, state, adapters, loss_args=(base, tokens))
    return optax.apply_updates(adapters, updates), state


def train(
    tx: optax.GradientTransformation, adapters: list[Params], base: Params, batches: np.ndarray
) -> Iterator[list[Params]]:
    """The adapters after each batch."""
    state = jax.jit(tx.init)(adapters)
    for tokens in batches:
        adapters, state = _step(tx, adapters, state, base, tokens)
        yield adapters


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", choices=ADAPTERS, default="attention", help="where they sit")
    parser.add_argument("--steps", type=int, default=30, help="default: 30")
    parser.add_argument("--only", choices=("adamw", "kfac"), help="run one optimizer")
    parser.add_argument("--learning-rate", type=float, default=ADAMW_RATE, help="AdamW's")
    parser.add_argument("--model", default=gpt2.MODEL, help="a name on Hugging Face, or a folder")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    base, tokenizer = gpt2.load(args.model)
    batches, test = load_data(tokenizer)
    batches = batches[np.arange(args.steps) % len(batches)]
    init = jax.jit(gpt2.init_adapters, static_argnums=2)
    start = init(jax.random.key(0), base, ADAPTERS[args.adapters])
    optimizers = {
        "adamw": optax.adamw(args.learning_rate),
        "kfac": jaxcurv.kfac(loss_fn, example_args=(base, batches[0])),
    }
    print(f"pretrained:     held-out loss {evaluate(start, base, test):.3f}", flush=True)
    for name in [args.only] if args.only else optimizers:
        for step, adapters in enumerate(train(optimizers[name], start, base, batches), 1):
            if step % 10 == 0 or step == args.steps:
                loss = evaluate(adapters, base, test)
                print(f"{name:5} step {step:3}: held-out loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except gpt2.ModelError as problem:
        sys.exit(str(problem))
