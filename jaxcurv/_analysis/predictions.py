"""The spread that a posterior gives a function's outputs, once that is linearised.

Each function takes the `call` and a batch of a `Problem`, the posterior's `Definite` inverse, and
the parameters that it covers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis import links
from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.pieces import PIECE, map_in_pieces
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle
from jaxcurv._estimation import rows
from jaxcurv._estimation.passes import sum_over
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.display import shown
from jaxcurv._matrices.gradients import MAX_DENSE_ROWS
from jaxcurv._matrices.inverses import Definite

# Up to this many outputs for each example, logits are drawn from their covariance.
_FEW = 64


@shown
class Prediction(NamedTuple):
    """The outputs `(n, k)` at the trained parameters, and each example's covariance `(n, k, k)`."""

    mean: Any
    covariance: Any


def _compiled(*static: str) -> Callable:
    """`jax.jit`, at full precision: a variance may be far smaller than the terms of its sum."""
    precise = jax.default_matmul_precision("highest")
    return lambda f: kernels.jit(precise(f), static_argnames=("names", *static))


def _source(call: Bundle, batch: Bundle, names: tuple[str, ...]) -> tuple[Array, rows.RowSource]:
    mean = rows.checked_output(*call.open(), *batch.open())
    return mean, rows.jacobian_source(call, batch, names)


def check_size(shape: tuple[int, ...]) -> None:
    """Raises if a covariance of this shape is too large to hold."""
    if math.prod(shape) > MAX_DENSE_ROWS:
        raise ValueError(
            f"The covariance would have shape {shape}, over the limit of {MAX_DENSE_ROWS:,} "
            "entries. Return fewer outputs from f, pass fewer examples, or use sample."
        )


@_compiled()
def each(call: Bundle, batch: Bundle, inverse: Definite, names: tuple[str, ...]) -> Prediction:
    """With each example's covariance."""
    mean, source = _source(call, batch, names)
    check_size(shape := mean.shape + mean.shape[1:])
    covariance = replicated(type(inverse).quadratic)(inverse, source.rows())
    return Prediction(mean, covariance.reshape(shape))


@_compiled()
def whitened(call: Bundle, batch: Bundle, inverse: Definite, names: tuple[str, ...]) -> tuple:
    """The outputs, and `JW` for the inverse's root `W`, whose Gram matrix is the covariance."""
    mean, source = _source(call, batch, names)
    check_size(mean.shape * 2)

    def whiten(inverse: Definite, found: rows.Gradients) -> Array:
        leaves = {k: x.reshape(mean.size, *x.shape[2:]) for k, x in found.leaves().items()}
        return jnp.hstack(
            [x.reshape(mean.size, -1) for x in jax.vmap(inverse.whiten)(leaves).values()]
        )

    return mean, replicated(whiten)(inverse, source.rows())


@trees.record
class _Leaf:
    """One of `f`'s results, with an axis of examples."""

    f: Callable
    index: int

    def __call__(self, *args: Any) -> Array:
        return jnp.atleast_1d(jax.tree.leaves(self.f(*args))[self.index])


def predict(problem: Problem, inverse: Definite, names: tuple[str, ...], joint: bool) -> Prediction:
    """That of a function which returns an array, a scalar, or a pytree of them."""
    f, params = problem.call.open()
    outline = jax.eval_shape(
        lambda call, batch: call.open()[0](call.open()[1], *batch.open()),
        problem.call,
        problem.first(),
    )
    leaves, like = (
        jax.tree.leaves(outline),
        functools.partial(jax.tree.unflatten, jax.tree.structure(outline)),
    )
    means, spreads = [], []
    for index, leaf in enumerate(leaves):
        own = dataclasses.replace(problem, call=Bundle.of((_Leaf(f, index), params)))
        mean, spread = own.map(whitened if joint else each, inverse, names)
        scalar = not leaf.shape and len(mean) == 1
        means.append(mean[0] if scalar else mean)
        spreads.append(spread[0] if scalar and not joint else spread)

    def between(i: int, j: int) -> Array:
        check_size(shape := means[i].shape + means[j].shape)
        return linalg.einsum("ip,jp->ij", spreads[i], spreads[j]).reshape(shape)

    if joint:
        places = range(len(leaves))
        spreads = [like([between(i, j) for j in places]) for i in places]
    return Prediction(like(means), like(spreads))


def _offsets(source: rows.RowSource, inverse: Definite, space: Space, names: tuple) -> Callable:
    """`v ↦ JWv`, which turns standard normal noise into a draw of the outputs' offsets."""
    push = source.linearized(names).push
    return lambda v: push(inverse.root(space.split(v, names)))[..., 0].astype(v.dtype)


@trees.record
class _BelowTheTop:
    """`f`'s logits less the largest. A softmax ignores a shift of them all, however uncertain."""

    f: Callable

    def __call__(self, *args: Any) -> Array:
        logits = rows.checked_output(self.f, *args)
        if logits.ndim == 1 or logits.shape[-1] == 1:
            return logits
        top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
        return logits - jnp.where(top, logits, 0).sum(-1, keepdims=True)


@_compiled("link")
def by_probit(call: Bundle, batch: Bundle, inverse: Definite, names: tuple, link: str) -> Array:
    """Probabilities from each logit's variance: by rows of `J` or, if it has fewer, by columns."""
    if link == "softmax":
        call = Bundle.of((_BelowTheTop(call.open()[0]), call.open()[1]))
    (mean, source), space = _source(call, batch, names), Space.of(call.open()[1])
    size = space.size_of(names)
    if source.by_columns:
        offsets = _offsets(source, inverse, space, names)
        variance = sum_over(
            size, lambda i: offsets(jax.nn.one_hot(i, size, dtype=space.dtype)) ** 2
        )
    else:
        lengths = lambda index: inverse.lengths(source.rows(index[None]))  # noqa: E731
        # Each example's rows are rotated at once, as far as a piece goes.
        numbers = max(source.footprint, min(len(mean) * size, PIECE) // 16)
        variance = map_in_pieces(lengths, jnp.arange(source.count, dtype=jnp.int32), numbers).T
    return links.probit(mean, variance.reshape(mean.shape), link)


@_compiled("link", "count")
def by_sampling(
    call: Bundle, batch: Bundle, inverse: Definite, names: tuple, link: str, key: Array, count: int
) -> Array:
    """Probabilities from `count` draws: of the logits if they are few, or of the parameters."""
    (mean, source), space = _source(call, batch, names), Space.of(call.open()[1])
    if source.count <= _FEW:
        return links.sampled(key, *each(call, batch, inverse, names), link, count)
    offsets = _offsets(source, inverse, space, names)
    noise = functools.partial(jax.random.normal, shape=(space.size_of(names),), dtype=space.dtype)
    return links.averaged(key, mean, lambda key: offsets(noise(key)), link, count)
