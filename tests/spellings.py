"""Plain spellings of losses, each beside its marked twin.

Each takes outputs `z` of shape `(examples, classes)` and the data `d`, and gives a scalar.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, nn
from jax.scipy import special, stats

from jaxcurv import losses
from tests.dense_answers import normal


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    labels: np.ndarray
    soft: np.ndarray
    bits: np.ndarray
    counts: np.ndarray
    mask: np.ndarray
    weights: np.ndarray


def data(n=6, k=3, seed=0):
    rng = np.random.default_rng(seed)
    return Data(
        normal(n, 4, seed=seed),
        2 * normal(n, k, seed=seed + 1),
        rng.integers(k, size=n),
        rng.dirichlet(np.ones(k), n),
        1.0 * (rng.random((n, k)) < 0.5),
        1.0 * rng.poisson(2, (n, k)),
        np.arange(n) % 3 != 1,
        rng.uniform(0.5, 2, n),
    )


def hot(z, d):
    return nn.one_hot(d.labels, z.shape[-1], dtype=z.dtype)


def picked(z, d):
    return z[jnp.arange(len(z)), d.labels]


def squares(z, d):
    return losses.squared_error(z, d.y)


def entropy(z, d):
    return losses.softmax_cross_entropy_with_integer_labels(z, d.labels)


def binary(z, d):
    return losses.sigmoid_binary_cross_entropy(z, d.bits)


def scanned(f):
    """The sum of `f` over the columns."""

    def total(z, d):
        step = lambda total, row: (total + f(*row).mean(), None)  # noqa: E731
        return lax.scan(step, jnp.zeros((), z.dtype), (z.T, d.y.T))[0]

    return total


def by_hand(r, delta=0.7):
    return jnp.where(abs(r) < delta, 0.5 * r**2, delta * (abs(r) - 0.5 * delta))


def shifted(z):
    return z - z.max(-1, keepdims=True)


HUBER, POISSON = losses.convex(optax.huber_loss), losses.convex(lambda z, y: jnp.exp(z) - y * z)
ALLOWED = np.array([[True, True, False]])

# For each twin, its plain spellings.
SPELLINGS = {
    "squares": (
        lambda z, d: squares(z, d).mean(),
        lambda z, d: jnp.mean((z - d.y) ** 2),
        lambda z, d: jnp.mean((d.y - z) ** 2.0),
        lambda z, d: jnp.square(z - d.y).mean(),
        lambda z, d: jnp.mean((r := z - d.y) * r),
        lambda z, d: jnp.mean((z - d.y) * (z - d.y)),
        lambda z, d: (r := (z - d.y).ravel()) @ r / z.size,
        lambda z, d: jnp.vdot(z - d.y, z - d.y) / z.size,
        lambda z, d: jnp.einsum("nk,nk->n", r := z - d.y, r).mean() / z.shape[1],
        lambda z, d: jnp.linalg.norm(z - d.y) ** 2 / z.size,
        lambda z, d: jnp.mean(jnp.linalg.norm(z - d.y, axis=1) ** 2) / z.shape[1],
        lambda z, d: jnp.mean(jnp.abs(z - d.y) ** 2),
        lambda z, d: jnp.power(z - d.y, 2).mean(),
        lambda z, d: optax.squared_error(z, d.y).mean(),
        lambda z, d: jax.vmap(lambda z, y: jnp.mean((z - y) ** 2), (1, 0))(z.T, d.y).mean(),
        lambda z, d: jax.jit(lambda r: jnp.mean(r**2))(z - d.y),
        lambda z, d: jax.checkpoint(lambda r: jnp.mean(r**2))(z - d.y),
        lambda z, d: lax.cond(d.mask.any(), lambda: jnp.mean((z - d.y) ** 2), lambda: 0 * z[0, 0]),
    ),
    "halved squares": (
        lambda z, d: losses.l2_loss(z, d.y).mean(),
        lambda z, d: optax.l2_loss(z, d.y).mean(),
        lambda z, d: jnp.mean(0.5 * (r := z - d.y) * r),
        lambda z, d: jnp.mean((z - d.y) ** 2 / 2),
        lambda z, d: jnp.mean(0.5 * jnp.sum((z - d.y) ** 2, 1)) / z.shape[1],
        lambda z, d: -stats.norm.logpdf(d.y, z).mean(),
    ),
    "weighted squares": (
        lambda z, d: (d.weights[:, None] * squares(z, d)).sum(),
        lambda z, d: (d.weights[:, None] * (r := z - d.y) * r).sum(),
        lambda z, d: d.weights @ jnp.sum((z - d.y) ** 2, 1),
    ),
    "masked squares": (
        lambda z, d: squares(z, d).mean(where=d.mask[:, None]),
        lambda z, d: jnp.mean((z - d.y) ** 2, where=d.mask[:, None]),
    ),
    "root of squares": (
        lambda z, d: jnp.sqrt(squares(z, d).mean()),
        lambda z, d: jnp.sqrt(jnp.mean((z - d.y) ** 2)),
    ),
    "squares in a scan": (scanned(losses.squared_error), scanned(lambda z, y: (z - y) ** 2)),
    "complex squares": (
        lambda z, d: losses.squared_error(z * jnp.exp(1j * d.y) - 1j).mean(),
        lambda z, d: jnp.mean(abs(z * jnp.exp(1j * d.y) - 1j) ** 2),
        lambda z, d: jnp.mean((r := z * jnp.exp(1j * d.y) - 1j) * r.conj()).real,
        lambda z, d: jnp.vdot(r := z * jnp.exp(1j * d.y) - 1j, r).real / z.size,
    ),
    "normal": (
        lambda z, d: losses.l2_loss((z - d.y) / d.weights[:, None]).mean(),
        lambda z, d: -stats.norm.logpdf(z, d.y, d.weights[:, None]).mean(),
    ),
    "normal with a learned variance": (
        lambda z, d: losses.gaussian_negative_log_likelihood(z, d.y, 2 * z[:, ::-1]).mean(),
        lambda z, d: -stats.norm.logpdf(z, d.y, jnp.exp(z[:, ::-1])).mean(),
    ),
    "huber": (
        lambda z, d: HUBER(z, d.y, delta=0.7).mean(),
        lambda z, d: optax.huber_loss(z, d.y, delta=0.7).mean(),
        lambda z, d: by_hand(z - d.y).mean(),
    ),
    "softmax": (
        lambda z, d: entropy(z, d).mean(),
        lambda z, d: optax.softmax_cross_entropy_with_integer_labels(z, d.labels).mean(),
        lambda z, d: optax.softmax_cross_entropy(z, hot(z, d)).mean(),
        lambda z, d: optax.losses.safe_softmax_cross_entropy(z, hot(z, d)).mean(),
        lambda z, d: -picked(nn.log_softmax(z), d).mean(),
        lambda z, d: -jnp.take_along_axis(nn.log_softmax(z), d.labels[:, None], 1).mean(),
        lambda z, d: -jnp.sum(hot(z, d) * nn.log_softmax(z)) / len(z),
        lambda z, d: -jnp.einsum("nk,nk->", hot(z, d), nn.log_softmax(z)) / len(z),
        lambda z, d: jnp.mean(special.logsumexp(z, 1) - picked(z, d)),
        lambda z, d: -picked(z - special.logsumexp(z, 1, keepdims=True), d).mean(),
        lambda z, d: -picked(z - jnp.log(jnp.exp(z).sum(1, keepdims=True)), d).mean(),
        lambda z, d: jnp.mean(jnp.log(jnp.exp(s := shifted(z)).sum(1)) - picked(s, d)),
        lambda z, d: -jnp.log(picked(nn.softmax(z), d)).mean(),
        lambda z, d: -jnp.sum(hot(z, d) * jnp.log(nn.softmax(z) + 1e-12), 1).mean(),
        lambda z, d: -jax.vmap(lambda z, y: nn.log_softmax(z)[y], (1, 0))(z.T, d.labels).mean(),
        lambda z, d: -jnp.sum(hot(z, d).T * nn.log_softmax(z.T, 0), 0).mean(),
    ),
    "soft labels": (
        lambda z, d: losses.softmax_cross_entropy(z / 2, d.soft).mean(),
        lambda z, d: optax.softmax_cross_entropy(z / 2, d.soft).mean(),
        lambda z, d: jnp.mean(special.logsumexp(z / 2, 1) - (d.soft * z).sum(1) / 2),
        lambda z, d: optax.losses.kl_divergence(nn.log_softmax(z / 2), d.soft).mean(),
    ),
    "class weights and a mask": (
        lambda z, d: jnp.average(entropy(z, d), weights=d.mask * (1.0 + d.labels)),
        lambda z, d: -jnp.average(picked(nn.log_softmax(z), d), weights=d.mask * (1.0 + d.labels)),
    ),
    "allowed classes": (
        lambda z, d: losses.softmax_cross_entropy_with_integer_labels(
            z, d.labels % 2, where=ALLOWED
        ).mean(),
        lambda z, d: optax.softmax_cross_entropy_with_integer_labels(
            z, d.labels % 2, where=ALLOWED
        ).mean(),
        lambda z, d: optax.softmax_cross_entropy(
            z, nn.one_hot(d.labels % 2, 3), where=ALLOWED
        ).mean(),
    ),
    "sigmoid": (
        lambda z, d: binary(z, d).mean(),
        lambda z, d: optax.sigmoid_binary_cross_entropy(z, d.bits).mean(),
        lambda z, d: jnp.mean(nn.softplus(z) - d.bits * z),
        lambda z, d: jnp.mean(jnp.logaddexp(0, z) - d.bits * z),
        lambda z, d: jnp.mean(jnp.log(1 + jnp.exp(z)) - d.bits * z),
        lambda z, d: -jnp.where(d.bits == 1, nn.log_sigmoid(z), nn.log_sigmoid(-z)).mean(),
        lambda z, d: jnp.mean(jnp.maximum(z, 0) - z * d.bits + jnp.log1p(jnp.exp(-abs(z)))),
        lambda z, d: (
            -jnp.mean(d.bits * jnp.log(p := nn.sigmoid(z)) + (1 - d.bits) * jnp.log(1 - p))
        ),
        lambda z, d: (
            -jnp.mean(d.bits * (s := nn.log_sigmoid(z)) + (1 - d.bits) * jnp.log(-jnp.expm1(s)))
        ),
        lambda z, d: jnp.mean(
            jnp.where(z >= 0, z, 0) - z * d.bits + jnp.log(1 + jnp.exp(-jnp.where(z >= 0, z, -z)))
        ),
        lambda z, d: -stats.bernoulli.logpmf(d.bits, nn.sigmoid(z)).mean(),
    ),
    "poisson": (
        lambda z, d: POISSON(z, d.counts).mean(),
        lambda z, d: jnp.mean(jnp.exp(z) - d.counts * z),
        lambda z, d: jnp.mean((rate := jnp.exp(z)) - d.counts * jnp.log(rate)),
        lambda z, d: -stats.poisson.logpmf(d.counts, jnp.exp(z)).mean(),
    ),
    "poisson with an exposure": (
        lambda z, d: POISSON(z + jnp.log(d.weights)[:, None], d.counts).mean(),
        lambda z, d: jnp.mean(d.weights[:, None] * jnp.exp(z) - d.counts * z),
        lambda z, d: -stats.poisson.logpmf(d.counts, d.weights[:, None] * jnp.exp(z)).mean(),
    ),
    "several terms": (
        lambda z, d: entropy(z, d).mean() + 0.1 * losses.squared_error(nn.logsumexp(z, 1)).mean(),
        lambda z, d: jnp.mean((s := nn.logsumexp(z, 1)) - picked(z, d)) + 0.1 * jnp.mean(s**2),
    ),
}
CASES = [(name, i) for name, own in SPELLINGS.items() for i in range(1, len(own))]
