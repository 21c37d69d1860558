"""The GPT-2 example, on a small random model. Nothing here is downloaded."""

import sys
import types

import jax
import numpy as np
import pytest

from examples import attribution, finetune, gpt2

pytestmark = pytest.mark.slow


def tensors(width, depth):
    """A checkpoint with the published names, for 128 words."""
    shapes = {"wte.weight": (128, width), "wpe.weight": (40, width)}
    layers = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layers |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{i}.{name}": sizes for i in range(depth) for name, sizes in layers.items()}
    for name, sizes in (layers | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = tuple(width * n for n in sizes)
        shapes[f"{name}.bias"] = (width * sizes[-1],)
    rng = np.random.default_rng(0)
    return {
        f"transformer.{name}": rng.normal(len(shape) == 1 and "weight" in name, 0.1, shape)
        for name, shape in shapes.items()
    }


def last_logits(checkpoint, tokens, depth):
    """One sequence, a position and a head at a time, with no mask."""

    def get(name):
        return checkpoint[f"transformer.{name}"]

    def norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * get(f"{name}.weight") + get(
            f"{name}.bias"
        )

    def dense(name, x):
        return x @ get(f"{name}.weight") + get(f"{name}.bias")

    memory = [[] for _ in range(depth)]
    for position, token in enumerate(tokens):
        x = get("wte.weight")[token] + get("wpe.weight")[position]
        for i, seen in enumerate(memory):
            seen.append(dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)).reshape(3, -1, 64))
            mixed = []
            for q, k, v in np.transpose(seen, (2, 1, 0, 3)):
                weights = np.exp(k @ q[-1] / 8)
                mixed.extend(weights @ v / weights.sum())
            x = x + dense(f"h.{i}.attn.c_proj", np.array(mixed))
            h = dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))
            h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
            x = x + dense(f"h.{i}.mlp.c_proj", h)
    return get("wte.weight") @ norm("ln_f", x)


def test_logits_with_an_adapter_match_a_loop_over_merged_weights():
    checkpoint, rng = tensors(width=128, depth=2), np.random.default_rng(1)
    a, b = rng.normal(0, 0.1, (128, 2)), rng.normal(0, 0.1, (2, 512))
    adapters = [{}, {"up": {"lora_a": a, "lora_b": b}}]
    params = gpt2.with_adapters(gpt2.from_tensors(checkpoint), adapters)
    checkpoint["transformer.h.1.mlp.c_fc.weight"] += a @ b
    tokens = rng.integers(128, size=(2, 4))
    expected = [[last_logits(checkpoint, row[: n + 1], 2) for n in range(4)] for row in tokens]
    with jax.numpy_rank_promotion("raise"):
        np.testing.assert_allclose(jax.jit(gpt2.logits)(params, tokens), expected, atol=1e-4)


@pytest.fixture
def small_model(monkeypatch):
    ascii_codes = types.SimpleNamespace(
        encode=lambda text: types.SimpleNamespace(ids=list(text.encode("ascii", "ignore"))),
        decode=lambda ids: bytes(ids).decode("ascii"),
    )
    monkeypatch.setattr(gpt2, "load", lambda _: (gpt2.from_tensors(tensors(16, 1)), ascii_codes))


def test_both_optimizers_lower_the_held_out_loss(small_model, capsys):
    finetune.main(["--steps", "10"])
    lines = capsys.readouterr().out.splitlines()
    losses = {line.split()[0]: float(line.split()[-1]) for line in lines}
    assert max(losses["adamw"], losses["kfac"]) < losses["pretrained:"] - 0.01


def test_a_sentence_is_attributed_to_its_copy(small_model, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(attribution, "NEW_TOKENS", 4)
    params, tokenizer = gpt2.load(None)
    copy = tokenizer.decode(attribution.complete(params, tokenizer, list(b"It")))
    (corpus := tmp_path / "corpus.txt").write_text(f"Pears\n\nPlums\n{copy}\nFigs\n")
    attribution.main(["--prompt", "It", "--corpus", str(corpus)])
    ranked = capsys.readouterr().out.split("\n")[1:-1]
    assert len(ranked) == 4 and ranked[0].endswith(copy)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gpt2.ModelError, match=r"pip install '.\[pretrained\]'"):
        gpt2.load()
