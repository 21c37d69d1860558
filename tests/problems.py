"""The reference networks, and small problems that the tests of operators share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxcurv
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.dense_answers import arrays, jacobian, normal


def group(data, name):
    return {k.split("/")[1]: x for k, x in data.items() if k.startswith(f"{name}/")}


def _mlp(p, x, y):
    x = jax.nn.sigmoid(jnp.tanh(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"])
    return cross_entropy(x @ p["w2"] + p["b2"], y).mean()


def _cnn(p, x, y):
    for i, stride, padding in (0, 1, "SAME"), (1, 2, "VALID"):
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(x, p[f"w{i}"], [stride] * 2, padding, None, None, layout)
        x = jnp.tanh(x + p[f"b{i}"])
    return cross_entropy(x.mean((1, 2)) @ p["w2"] + p["b2"], y).mean()


def _sequence(p, x, y):
    x = jnp.tanh(x @ p["w0"] + p["b0"]).cumsum(1)
    return jaxcurv.losses.squared_error(x @ p["w1"] + p["b1"], y).mean()


REFERENCE_LOSSES = {"mlp": _mlp, "cnn": _cnn, "sequence": _sequence}

PARAMS, V = arrays(b=(3,), u=(3, 3), w=(2, 3)), arrays(w=(2, 3), b=(3,), u=(3, 3))
X, Y = normal(16, 2), np.arange(16) % 3


def logits(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["u"]


def loss_fn(p, x, y):
    return cross_entropy(logits(p, x), y).mean()


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def dense_hessian(f, params, *args):
    def compute(params):
        vector, unravel = ravel_pytree(params)
        return jax.jacrev(jax.grad(lambda vector: f(unravel(vector), *args)))(vector)

    return np.asarray(jax.jit(compute)(params))


def softmax_fisher(model, params):
    """That of the mean cross-entropy of the logits `model(params)`."""
    j, z = jacobian(model, params), np.asarray(jax.jit(model)(params))
    j, p = j.reshape(-1, *j.shape[-2:]), np.exp(z.reshape(-1, z.shape[-1]))
    p /= p.sum(1, keepdims=True)
    centred = j - np.einsum("nc,nci->ni", p, j)[:, None]
    return np.einsum("nc,nci,ncj->ij", p, centred, centred) / len(p)


TIED = arrays(b=(3,), h=(3, 3), table=(4, 3))
TOKENS, NEXT = np.random.default_rng(0).integers(4, size=(2, 7, 2))


def tied_logits(p, tokens):
    """A recurrent model whose output layer is its embedding."""

    def step(h, x):
        h = jnp.tanh(x + (h @ p["h"] + p["b"]))
        return h, h

    xs = jnp.asarray(p["table"])[tokens.T]
    return jax.lax.scan(step, jnp.ones_like(xs[0]), xs)[1].swapaxes(0, 1) @ p["table"].T


def tied_loss(p, tokens, y):
    return cross_entropy(tied_logits(p, tokens), y).mean()
