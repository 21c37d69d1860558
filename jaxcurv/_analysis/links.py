"""From normal logits to class probabilities, through the link that the loss has."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv._estimation.passes import sum_over
from jaxcurv._tracing.families import BY_NAME
from jaxcurv._tracing.terms import Mark

_LINKS = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}
_MEASURED = " with the link "


def name_of(mark: Mark) -> str:
    """The name of a marked loss. That of a user's loss ends in its link, if it proves to have one.

    A cross-entropy's gradient is `link(z) − labels`, times a positive number for each element.
    """
    outputs, *targets = mark.emit.inputs
    if mark.loss.name in BY_NAME:
        return mark.loss.name
    with jax.core.eval_context():
        z = np.random.default_rng(0).normal(size=(3, *outputs.shape)).astype(outputs.aval.dtype)
        ones = [jnp.ones(x.shape, x.aval.dtype) for x in targets]
        slopes = np.diff([np.asarray(mark.loss.gradient(x, *ones), float) for x in z], axis=0)
        for name, link in _LINKS.items():
            changes = np.diff(np.asarray(link(z), float), axis=0)
            x, y, xy = (
                np.sum(a * b, (0, -1))
                for a, b in [(slopes,) * 2, (changes,) * 2, (slopes, changes)]
            )
            if np.all(xy > 0.9999 * np.sqrt(x * y)):
                return mark.loss.name + _MEASURED + name
    return mark.loss.name


def choose(losses: Sequence[str], given: str | None) -> str:
    """The link that was `given`, or else the one that the losses with classes agree on."""
    if given is not None:
        return checks.choice("link", given, ("softmax", "sigmoid"))
    found = {BY_NAME[x].link if x in BY_NAME else x.partition(_MEASURED)[2] or None for x in losses}
    if found == {"identity"}:
        raise ValueError(f"{losses[0]} is for regression, which has no classes. Use predict.")
    if len(found := found - {"identity"}) > 1 or None in found:
        raise ValueError(
            f"The model was fitted with {' and '.join(losses)}, which does not say how f's logits "
            'become probabilities. Pass link="softmax" or link="sigmoid", or use predict.'
        )
    return str(found.pop())


def _link(logits: Array, link: str) -> Array:
    alone = logits.ndim == 1 or logits.shape[-1] == 1
    return _LINKS["sigmoid" if alone else link](logits)


@kernels.jit(static_argnums=2)
def probit(mean: Array, variance: Array, link: str) -> Array:
    """The link of `mean / √(1 + π variance / 8)` (Spiegelhalter and Lauritzen, 1990)."""
    return _link(mean.astype(variance.dtype) / jnp.sqrt(1 + math.pi / 8 * variance), link)


@kernels.jit(static_argnums=(3, 4))
def sampled(key: Array, mean: Array, covariance: Array, link: str, count: int) -> Array:
    """The mean of the link over `count` draws, for each example's `covariance`."""
    # A covariance may be singular, which Cholesky's factorisation does not allow.
    values, vectors = linalg.eigh(covariance.reshape(len(mean), *[mean[0].size] * 2))

    def offsets(key: Array) -> Array:
        noise = jax.random.normal(key, values.shape, values.dtype)
        return jnp.sum(vectors * (jnp.sqrt(values) * noise)[:, None], 2).reshape(mean.shape)

    return averaged(key, mean, offsets, link, count)


def averaged(key: Array, mean: Array, offsets: Callable, link: str, count: int) -> Array:
    """The mean of the link over `count` draws of `mean + offsets(key)`."""
    return (
        sum_over(count, lambda i: _link(mean + offsets(jax.random.fold_in(key, i)), link)) / count
    )
