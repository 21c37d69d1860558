"""A small model with every kind of block, and its dense answers in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from tests.dense_answers import arrays, jacobian

cross_entropy = jaxcurv.losses.softmax_cross_entropy_with_integer_labels

# A tied table, a recurrent weight with a bias, a diagonal, and a weight of which a row is unused.
PARAMS = arrays(bias=(2,), gain=(2,), mix=(3, 2), table=(3, 2), w=(2, 2))
SIZES = [x.size for x in PARAMS.values()]
TOKENS, LABELS = np.random.default_rng(0).integers(3, size=(2, 9, 3))
MASK = np.arange(3) < np.array([3, 1, 2, 3, 3, 0, 2, 3, 1])[:, None]
DATA = TOKENS, LABELS, MASK


def logits(p, tokens):
    def step(h, x):
        h = jnp.tanh(h @ p["w"] + p["bias"][None] + x)
        return h, h

    states = jax.lax.scan(step, jnp.ones((len(tokens), 2)), p["table"][tokens.T])[1].swapaxes(0, 1)
    return (states * p["gain"][None, None]) @ p["mix"][:2] @ p["table"].T


def last_logits(p, tokens):
    return logits(p, tokens)[:, -1]


def sequence_losses(p, tokens, labels, mask):
    return (cross_entropy(logits(p, tokens), labels) * mask).sum(1)


def summed_loss(p, *batch):
    return sequence_losses(p, *batch).sum()


def training_loss(p, *batch):
    """A masked mean, with weight decay."""
    return summed_loss(p, *batch) / batch[2].sum() + 0.1 * jnp.sum(p["w"] ** 2)


def dataset(arrays, size, **options):
    starts = range(0, len(arrays[0]), size)
    return jaxcurv.Dataset([tuple(x[i : i + size] for x in arrays) for i in starts], **options)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


@functools.cache
def dense():
    """The logits' Jacobian, `Σℓ`, its Gauss-Newton matrix, and each sequence's gradient."""
    j, z = (
        jacobian(lambda p: logits(p, TOKENS), PARAMS),
        np.asarray(jax.jit(logits)(PARAMS, TOKENS)),
    )
    p = np.exp(z) / np.exp(z).sum(-1, keepdims=True)
    hessians = MASK[..., None, None] * (p[..., None] * np.eye(3) - p[..., None] * p[..., None, :])
    targets = np.eye(3)[LABELS]
    loss = -np.sum(MASK[..., None] * targets * np.log(p))
    gradients = np.einsum("nt,ntk,ntkp->np", MASK, p - targets, j)
    return j, loss, np.einsum("ntkp,ntkl,ntlq->pq", j, hessians, j), gradients
