"""The kinds of loss: each one's value, gradient, distribution and square root of its curvature."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import linalg
from jaxcurv._tracing.marks import Loss, Noise, Root

Axis = int | tuple[int, ...]

IDENTITY = Loss("identity_loss", jnp.ones_like)
# The one that `kfac` puts on a plain loss. Its random signs let it share a pass with known losses.
UNRECOGNISED = dataclasses.replace(
    IDENTITY, sample=lambda noise, z: noise.draw(random_signs, z), fisher_root=lambda _: lambda z: z
)
# Their outputs are the losses themselves, and not the model's.
OF_LOSSES = IDENTITY, UNRECOGNISED


def classes_last(x: ArrayLike, shape: tuple[int, ...], axis: Axis | None) -> Array:
    """`x`, broadcast to `shape`, with the axes `axis` as one last axis."""
    axes = np.arange(len(shape)) if axis is None else np.atleast_1d(axis)
    x = jnp.moveaxis(jnp.broadcast_to(x, shape), axes.tolist(), range(-len(axes), 0))
    lead = x.ndim - len(axes)
    return x.reshape(*x.shape[:lead], math.prod(x.shape[lead:]))


def masked(logits: Array, allowed: Array) -> Array:
    """`logits`, with `-inf` for the classes that are not `allowed`."""
    # A row with no class at all has no mass; zeros keep its softmax finite.
    blank = jnp.where(allowed.any(-1, keepdims=True), -jnp.inf, 0).astype(logits.dtype)
    return jnp.where(allowed, logits, blank)


def real_parts(x: Array) -> Array:
    """The real numbers that each element consists of, on a last axis."""
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x[..., None]


def _categorical(name: str, expected: Callable[[Array, Array, Array], Array]) -> Loss:
    """Cross-entropy with labels that add up to `mass`, which scales its Fisher and Hessian."""

    def gradient(logits: Array, labels: Array, mass: Array) -> Array:
        return mass * jax.nn.softmax(logits) - expected(labels, logits, mass)

    def sample(noise: Noise, logits: Array, labels: Array, mass: Array) -> Array:
        drawn = _one_hot(noise.draw(jax.random.categorical, logits), logits)
        return jnp.sqrt(jnp.maximum(mass, 0)) * (jax.nn.softmax(logits) - drawn)

    def root(logits: Array, labels: Array, mass: Array) -> Root:
        # diag(p) - ppᵀ = S Sᵀ for S = diag(√p) - p √pᵀ.
        p = jax.nn.softmax(logits)
        scale = jnp.sqrt(jnp.maximum(mass, 0) * p)
        return lambda z: scale * z - p * jnp.sum(scale * z, -1, keepdims=True)

    def value(logits: Array, labels: Array, mass: Array) -> Array:
        shares = expected(labels, logits, mass)
        return -jnp.where(shares == 0, 0, shares * jax.nn.log_softmax(logits)).sum(-1)

    return Loss(name, gradient, sample, root, root, link="softmax", value=value)


def _one_hot(labels: Array, logits: Array) -> Array:
    classes = logits.shape[-1]
    return jax.nn.one_hot(labels.astype(jnp.int32) % classes, classes, dtype=logits.dtype)


SOFT_LABELS = _categorical("softmax_cross_entropy", lambda labels, logits, mass: labels)
INTEGER_LABELS = _categorical(
    "softmax_cross_entropy_with_integer_labels",
    lambda labels, logits, mass: mass * _one_hot(labels, logits),
)


def _bernoulli_sample(noise: Noise, logits: Array, labels: Array) -> Array:
    p = jax.nn.sigmoid(logits)
    return p - noise.draw(jax.random.bernoulli, p).astype(p.dtype)


def _bernoulli_root(logits: Array, labels: Array) -> Root:
    deviation = jnp.sqrt(jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits))
    return lambda z: deviation * z


BERNOULLI = Loss(
    "sigmoid_binary_cross_entropy",
    lambda logits, labels: jax.nn.sigmoid(logits) - labels.astype(logits.dtype),
    _bernoulli_sample,
    _bernoulli_root,
    _bernoulli_root,
    link="sigmoid",
    value=lambda logits, labels: optax.sigmoid_binary_cross_entropy(logits, labels)[..., 0],
)


def _normal(key: Array, like: Array) -> Array:
    return jnp.zeros_like(like) + jax.random.normal(key, like.shape, like.dtype)


def _quadratic(name: str, precision: float) -> Loss:
    """`precision · r² / 2` of a residual `r`: a Gaussian of variance `1 / precision`."""

    def root(residual: Array) -> Root:
        return lambda z: math.sqrt(precision) * z

    def sample(noise: Noise, residual: Array) -> Array:
        return root(residual)(noise.draw(_normal, residual))

    return Loss(
        name,
        lambda residual: precision * residual,
        sample,
        root,
        root,
        link="identity",
        variance=1 / precision,
        residual=lambda residual: root(residual)(residual),
        value=lambda residual: precision / 2 * jnp.sum(residual**2, -1),
    )


SQUARED_ERROR, L2 = _quadratic("squared_error", 2.0), _quadratic("l2_loss", 1.0)


def _by_hessian(
    name: str,
    value: Callable,
    gradient: Callable,
    hessian: Callable,
    excess: Callable | None = None,
) -> Loss:
    """A loss of one output. It draws normal gradients, whose variance is its Hessian."""

    def root(*operands: Array) -> Root:
        deviation = jnp.sqrt(hessian(*operands))
        return lambda z: deviation * z

    def sample(noise: Noise, outputs: Array, *targets: Array) -> Array:
        return root(outputs, *targets)(noise.draw(_normal, outputs))

    return Loss(
        name, gradient, sample, root, root, value=lambda *x: value(*x)[..., 0], excess=excess
    )


def _poisson_value(z: Array, counts: Array, exposure: Array) -> Array:
    return exposure * jnp.exp(z) - jnp.where(counts == 0, 0, counts * z)


def _poisson_excess(z: Array, counts: Array, exposure: Array) -> Array:
    """Half the deviance, in a form that does not cancel where the counts are large."""
    off = z + jnp.log(linalg.ratio(exposure, counts))
    deviance = counts * (jnp.expm1(off) - off)
    return jnp.where(jnp.isfinite(off), deviance, _poisson_value(z, counts, exposure))[..., 0]


POISSON = _by_hessian(
    "poisson",
    _poisson_value,
    lambda z, counts, exposure: exposure * jnp.exp(z) - counts,
    lambda z, counts, exposure: exposure * jnp.exp(z),
    _poisson_excess,
)


@functools.cache
def huber(delta: float, precision: float) -> Loss:
    """`precision · r² / 2` of a residual `r` up to `delta`, and linear beyond."""
    return _by_hessian(
        "huber_loss",
        lambda r: precision * optax.huber_loss(r, delta=delta),
        lambda r: precision * jnp.clip(r, -delta, delta),
        lambda r: precision * (abs(r) <= delta).astype(r.dtype),
    )


def _gaussian_gradient(outputs: Array, standardized: Array | None = None) -> Array:
    inverse_deviation = jnp.exp(-outputs[..., 1] / 2)
    z = outputs[..., 0] * inverse_deviation if standardized is None else standardized
    return jnp.stack([z * inverse_deviation, (1 - z**2) / 2], -1)


def _gaussian_sample(noise: Noise, outputs: Array) -> Array:
    return _gaussian_gradient(outputs, noise.draw(_normal, outputs[..., 0]))


def _gaussian_root(outputs: Array) -> Root:
    inverse_deviation = jnp.exp(-outputs[..., 1] / 2)
    return lambda z: jnp.stack([z[..., 0] * inverse_deviation, z[..., 1] * math.sqrt(0.5)], -1)


def _gaussian_excess(outputs: Array) -> Array:
    """Half of `χ²`."""
    return outputs[..., 0] ** 2 * jnp.exp(-outputs[..., 1]) / 2


def _gaussian_value(outputs: Array) -> Array:
    residual, log_variance = outputs[..., 0], outputs[..., 1]
    return (residual**2 * jnp.exp(-log_variance) + log_variance + math.log(2 * math.pi)) / 2


GAUSSIAN = Loss(
    "gaussian_negative_log_likelihood",
    _gaussian_gradient,
    _gaussian_sample,
    _gaussian_root,
    _gaussian_root,
    link="identity",
    value=_gaussian_value,
    excess=_gaussian_excess,
)


def random_signs(key: Array, like: Array) -> Array:
    """`±1`, in the shape, dtype and sharding of `like`."""
    return jnp.zeros_like(like) + jax.random.rademacher(key, like.shape, like.dtype)


def _score_root(parts: Array, advantage: Array) -> Root:
    return lambda z: z


# Signs keep apart the samples, and the real and imaginary parts, that share one backward pass.
SCORES = {
    centered: Loss(
        "score_function",
        lambda parts, _: random_signs(jax.random.key(0, impl="threefry2x32"), parts),
        lambda noise, parts, _: noise.draw(random_signs, parts),
        _score_root,
        _score_root,
        scored=True,
        centered=centered,
        residual=lambda _, advantage: advantage,
    )
    for centered in (False, True)
}
# A stored posterior knows its losses by their names.
BY_NAME = {
    x.name: x
    for x in (
        SOFT_LABELS,
        INTEGER_LABELS,
        BERNOULLI,
        SQUARED_ERROR,
        L2,
        GAUSSIAN,
        IDENTITY,
        POISSON,
        huber(1.0, 1.0),
        SCORES[False],
    )
}
