"""The layers that several tasks share."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers

from benchmarks.race.tasks.training import Params

LECUN, HE, GLOROT = (
    initializers.lecun_normal(),
    initializers.he_normal(),
    initializers.glorot_uniform(),
)


def init_dense(key: Array, inputs: int, outputs: int, scale: float = 1.0) -> Params:
    return {"w": scale * LECUN(key, (inputs, outputs)), "b": jnp.zeros(outputs)}


def dense(layer: Params, x: Array) -> Array:
    """An affine map, plus a low-rank adapter if the layer has one."""
    y = x @ layer["w"] + layer["b"]
    return y + x @ layer["lora_a"] @ layer["lora_b"] if "lora_a" in layer else y


def init_norm(features: int) -> Params:
    return {"scale": jnp.ones(features), "offset": jnp.zeros(features)}


def norm(layer: Params, x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    x = x - x.mean(axis, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(axis, keepdims=True) + 1e-5)
    return x * layer["scale"] + layer["offset"]


def init_mlp(key: Array, sizes: Sequence[int], draw: initializers.Initializer = LECUN) -> Params:
    keys = jax.random.split(key, len(sizes) - 1)
    layers = [
        {"w": draw(k, shape), "b": jnp.zeros(shape[1])}
        for k, shape in zip(keys, itertools.pairwise(sizes), strict=True)
    ]
    return {"layers": layers[:-1], "head": layers[-1]}


def mlp(params: Params, x: Array, activation: Callable[[Array], Array]) -> Array:
    for layer in params["layers"]:
        x = activation(dense(layer, x))
    return dense(params["head"], x)


def init_transformer(
    key: Array, length: int, outputs: int, width: int = 64, depth: int = 2
) -> Params:
    """Pre-norm blocks with learned positions; residual branches start scaled by 1/√(2·depth)."""
    keys = iter(jax.random.split(key, 2 + 4 * depth))
    branch = (2 * depth) ** -0.5
    return {
        "position": jax.random.normal(next(keys), (length, width)) * width**-0.5,
        "blocks": [
            {
                "attention_norm": init_norm(width),
                "qkv": init_dense(next(keys), width, 3 * width),
                "out": init_dense(next(keys), width, width, branch),
                "mlp_norm": init_norm(width),
                "up": init_dense(next(keys), width, 4 * width),
                "down": init_dense(next(keys), 4 * width, width, branch),
            }
            for _ in range(depth)
        ],
        "norm": init_norm(width),
        "head": init_dense(next(keys), width, outputs),
    }


def block(params: Params, x: Array, causal: bool, heads: int = 4) -> Array:
    """Attention and an MLP, each on a residual branch."""
    qkv = dense(params["qkv"], norm(params["attention_norm"], x))
    q, k, v = qkv.reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if causal:
        scores = jnp.where(np.tri(x.shape[1], dtype=bool), scores, -1e9)
    mixed = jax.nn.softmax(scores) @ v
    x = x + dense(params["out"], mixed.swapaxes(1, 2).reshape(x.shape))
    hidden = jax.nn.gelu(dense(params["up"], norm(params["mlp_norm"], x)))
    return x + dense(params["down"], hidden)


def transformer(params: Params, x: Array, causal: bool, heads: int = 4) -> Array:
    """Takes embedded tokens `(examples, length, width)` to the features that the head reads."""
    x = x + params["position"]
    for own in params["blocks"]:
        x = block(own, x, causal, heads)
    return norm(params["norm"], x)
