"""Tiny learnable models, as their frameworks' users write them.

Each entry of `ZOO` gives `(loss_fn, params, args)`, where `loss_fn(params, *args)` is a scalar and
every one of `args` has the examples on its leading axis. `loss_fn.apply(params, x)` is the model.
"""

import functools
from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import numpy as np

from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.optional import import_nnx

EXAMPLES, CLASSES, VOCABULARY, LENGTH = 64, 4, 11, 6


def _noisy_prototypes(*shape):
    rng = np.random.default_rng(0)
    labels = np.arange(EXAMPLES, dtype=np.int32) % CLASSES
    inputs = 0.5 * rng.normal(size=(CLASSES, *shape))[labels] + rng.normal(size=(EXAMPLES, *shape))
    return inputs.astype(np.float32), labels


def _tokens():
    """Random tokens, each to be answered with the one before it."""
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(EXAMPLES, LENGTH), dtype=np.int32)
    return tokens, np.pad(tokens[:, :-1], [(0, 0), (1, 0)])


def _classifier(apply, params, args):
    def loss_fn(params, x, y):
        return cross_entropy(apply(params, x), y).mean()

    loss_fn.apply = apply
    return loss_fn, params, args


def _linen(model, args):
    state = jax.jit(model.init)(jax.random.key(0), args[0])
    params = state.pop("params")

    def apply(params, x):
        return model.apply({"params": params, **state}, x, mutable=list(state))[0]

    return _classifier(apply, params, args)


def mlp():
    nnx = import_nnx()

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(10, 16, rngs=rngs),
            nnx.relu,
            nnx.Linear(16, 16, rngs=rngs),
            nnx.relu,
            nnx.Linear(16, CLASSES, rngs=rngs),
        )

    graph, params = nnx.split(nnx.jit(build)())
    return _classifier(lambda p, x: nnx.merge(graph, p)(x), params, _noisy_prototypes(10))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, window, stride=1):
            x = nn.Conv(8, (window, window), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(unit(x, 3))
        x = nn.relu(unit(x, 1, 2) + unit(nn.relu(unit(x, 3, 2)), 3))
        return nn.Dense(CLASSES)(x.mean((1, 2)))


def depthwise():
    def build(key):
        keys = jax.random.split(key, 4)
        return [
            eqx.nn.Conv2d(2, 8, 3, padding=1, key=keys[0]),
            eqx.nn.Conv2d(8, 8, 3, stride=2, padding=1, groups=8, key=keys[1]),
            eqx.nn.GroupNorm(2, 8),
            eqx.nn.Conv2d(8, 8, 1, key=keys[2]),
            eqx.nn.Linear(72, CLASSES, key=keys[3]),
        ]

    def one_example(layers, x):
        stem, spatial, norm, pointwise, head = layers
        x = jax.nn.relu(norm(spatial(jax.nn.relu(stem(x)))))
        return head(jax.nn.relu(pointwise(x)).ravel())

    layers = jax.jit(build)(jax.random.key(0))
    return _classifier(jax.vmap(one_example, (None, 0)), layers, _noisy_prototypes(2, 6, 6))


def gru():
    @hk.without_apply_rng
    @hk.transform
    def model(tokens):
        core, x = hk.GRU(12), hk.Embed(VOCABULARY, 8)(tokens)
        states, _ = hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)
        return hk.Linear(VOCABULARY)(states)

    args = _tokens()
    return _classifier(model.apply, jax.jit(model.init)(jax.random.key(0), args[0]), args)


class LSTM(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, 8)(tokens)
        start = (np.zeros((len(x), 12), x.dtype),) * 2
        return nn.Dense(VOCABULARY)(nn.RNN(nn.OptimizedLSTMCell(12))(x, initial_carry=start))


class TransformerLayer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(24)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    scanned: bool
    depth: int = 2

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, 16)
        positions = self.param("positions", nn.initializers.normal(0.2), (2 * LENGTH, 16))
        x = embed(tokens) + positions[: tokens.shape[1]]
        if self.scanned:
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(nn.remat(TransformerLayer), length=self.depth, **stacked)()(x, None)
        else:
            for _ in range(self.depth):
                x, _ = TransformerLayer()(x)
        return embed.attend(nn.RMSNorm()(x))


_BUILDERS = {
    "mlp": mlp,
    "resnet": lambda: _linen(ResNet(), _noisy_prototypes(6, 6, 2)),
    "depthwise": depthwise,
    "gru": gru,
    "lstm": lambda: _linen(LSTM(), _tokens()),
    "transformer": lambda: _linen(Transformer(scanned=False), _tokens()),
    "scanned_transformer": lambda: _linen(Transformer(scanned=True), _tokens()),
}
ZOO: dict[str, Callable[[], tuple]] = {name: functools.cache(f) for name, f in _BUILDERS.items()}
