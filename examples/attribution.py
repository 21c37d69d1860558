"""Lets distilgpt2 finish a sentence, and ranks the passages of a corpus by their influence on it.

A high score says that training on the passage would make the completion more likely. The built-in
passages were made up for this example. With so few, only the first place means much.
"""

import argparse
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxcurv
from examples import gpt2
from examples.gpt2 import Params

LENGTH, BATCH_SIZE, NEW_TOKENS = 32, 8, 8
PROMPT = "The doctor examined the patient and sent her to the"
PASSAGES = """
The nurse checked his pulse and called an ambulance to take him to the hospital.
After the crash, two drivers were rushed to the emergency room for treatment.
Surgeons operated for six hours, and the patient is now in a stable condition.
The teacher caught him cheating and sent him to the principal's office.
Knead the dough for ten minutes, then leave it to rise in a warm place.
Fry the onions in butter until they are soft, and season them with pepper.
The striker scored twice in the second half, and his team won the cup.
She served an ace on match point to reach her first final of the season.
Shares fell sharply on Monday after the central bank raised interest rates.
The company reported higher profits and promised a dividend to its investors.
Jupiter is the largest planet, and dozens of moons travel around it.
The telescope gathers light that left distant galaxies billions of years ago.
Heavy rain and strong winds are expected along the coast tomorrow evening.
The senate passed the bill by a narrow margin after a long debate.
The function returns an empty list if the file cannot be opened.
The orchestra played the symphony to a full hall, and the crowd stood to applaud.
"""


def losses(params: Params, tokens: Array, mask: Array) -> Array:
    """Each row's loss, summed over the tokens that `mask` marks."""
    return (gpt2.token_losses(params, tokens) * mask[:, 1:]).sum(1)


def loss_fn(params: Params, tokens: Array, mask: Array) -> Array:
    return losses(params, tokens, mask).mean()


def padded(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Tokens cut or padded to one length, and the mask of the real ones."""
    tokens = np.array([[*row, *[0] * LENGTH][:LENGTH] for row in rows], np.int32)
    return tokens, np.arange(LENGTH) < np.array([len(row) for row in rows])[:, None]


@jax.jit
def _next_token(params: Params, tokens: Array, count: int) -> Array:
    return gpt2.logits(params, tokens)[0, count - 1].argmax()


def complete(params: Params, tokenizer: Any, prompt: list[int]) -> list[int]:
    """The prompt, followed by the most likely token until the sentence ends."""
    row = list(prompt)
    for _ in range(NEW_TOKENS):
        token = int(_next_token(params, padded([row])[0], len(row)))
        if len(row) > len(prompt) and tokenizer.decode([token]).strip() in ("", ".", "!", "?"):
            break
        row.append(token)
    return row


def in_mlp(params: Params) -> Params:
    """The mask of the feed-forward layers, to which Grosse and others (2023) keep too."""
    blocks = [{name: name in ("up", "down") for name in block} for block in params["blocks"]]
    return dict.fromkeys(params, False) | {"blocks": blocks}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default=PROMPT, help="the beginning of the sentence")
    parser.add_argument("--corpus", type=pathlib.Path, help="a file with a passage on each line")
    parser.add_argument("--model", default=gpt2.MODEL, help="a name on Hugging Face, or a folder")
    args = parser.parse_args(argv)
    try:
        text = args.corpus.read_text("utf-8") if args.corpus else PASSAGES
    except (OSError, UnicodeError) as error:
        parser.error(f"--corpus cannot be read as UTF-8 text: {error}")
    if not (passages := [line.strip() for line in text.splitlines() if line.strip()]):
        parser.error("--corpus is empty; put a passage on each line")
    params, tokenizer = gpt2.load(args.model)
    prompt = tokenizer.encode(args.prompt).ids
    if not 0 < len(prompt) <= LENGTH - NEW_TOKENS:
        parser.error(f"--prompt has {len(prompt)} tokens; use 1 to {LENGTH - NEW_TOKENS}")

    sentence = complete(params, tokenizer, prompt)
    print(f"{args.prompt} [{tokenizer.decode(sentence[len(prompt) :]).strip()}]", flush=True)
    tokens, mask = padded([sentence])
    query = tokens, mask & (np.arange(LENGTH) >= len(prompt))

    rows = [tokenizer.encode(passage).ids for passage in passages]
    if long := sum(len(row) > LENGTH for row in rows):
        print(f"Only the first {LENGTH} tokens count, which cuts {long} of the passages.")
    starts = range(0, len(rows), BATCH_SIZE)
    corpus = jaxcurv.Dataset([padded(rows[i : i + BATCH_SIZE]) for i in starts])
    # A few hundred tokens leave factors as wide as the model singular, but not blocks of 64.
    estimate = jaxcurv.fisher_estimator(loss_fn, wrt=in_mlp, block_size=64)
    curvature = corpus.pool(
        lambda *args, key: estimate(*args, key=key).factors, params, key=jax.random.key(0)
    ).eigh()
    damping = 0.1 * curvature.eigenvalues().mean()
    top = jaxcurv.influence(
        losses, params, query, corpus, curvature=curvature, damping=damping, wrt=in_mlp, top_k=5
    )
    for score, index in zip(top.scores[0].tolist(), top.indices[0].tolist(), strict=True):
        print(f"{score:12.4g}  {passages[index]}")


if __name__ == "__main__":
    try:
        main()
    except gpt2.ModelError as problem:
        sys.exit(str(problem))
