"""Takes the mean score off the factors of a centred `score_function`.

`A ⊗ G − mmᵀ` is no Kronecker product, so a block becomes the one with the same two partial traces.
That is exact where either a layer's inputs or its cotangents are the same for all samples.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation import modes
from jaxcurv._estimation.passes import Passes
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal
from jaxcurv._matrices.sums import Statistics, Sums

# The mean keeps up to this many times the rest's trace. It damps the steps: with none of it,
# helium's energy ended twice as uncertain.
KEPT = 3


def _taken(mean: Array, whole: Array) -> Array:
    """The share of the `mean`'s trace to take off. Rounding must leave no factor indefinite."""
    return (1 - KEPT * linalg.ratio(whole - mean, mean, 1.0)).clip(0, 1 - 1e-5)


def _less(own: Sums, mean: Array, examples: int, cap: linalg.Cap) -> Sums:
    """`mean` is the block's part of `m`. Rows that share a sample count as independent."""
    trace_a, trace_g = linalg.trace(own.mean_inputs), linalg.trace(own.g)
    share = linalg.ratio(examples, own.rows).clip(max=1)
    share *= _taken(share * jnp.sum(mean**2, (1, 2)), trace_a * trace_g)
    mean *= jnp.sqrt(share)[:, None, None]

    def less(factor: Array, rows: Array, weight: Array) -> Array:
        part = cap.gram(rows) if factor.ndim == 3 else linalg.gram(rows, dense=False)
        return factor - linalg.scale(part, weight)

    a = less(own.a, mean.transpose(2, 0, 1), linalg.ratio(own.rows, trace_g))
    g = less(own.g, mean.transpose(1, 0, 2), linalg.ratio(1, trace_a))
    return Sums(a, own.rows, linalg.scale(g, linalg.ratio(trace_g, linalg.trace(g))))


def centred(statistics: Statistics, passes: Passes) -> Statistics:
    """`statistics`, which are those of `passes` averaged over the replicas, centred."""
    layout, axis_name = passes.plan.layout, passes.options.axis_name

    def less(statistics: Statistics, mean: dict[str, Array], examples: int) -> Statistics:
        found = dict(statistics)
        for place in layout.blocks:
            own, transposed = sums.terms(statistics[place.name])
            block = place.take(mean).astype(own.g.dtype)
            found[place.name] = sums.store(
                _less(own, block, examples, passes.options.cap), transposed
            )
        for name in layout.diagonals:
            whole = Diagonal.load(statistics[name]).diagonal
            squares = mean[name].astype(whole.dtype) ** 2
            left = whole - _taken(squares, whole) * squares
            found[name] = Diagonal(jnp.maximum(left, 0)).store()
        return found

    for i, (mark, y) in enumerate(zip(passes.plan.model.marks, passes.outputs, strict=True)):
        for part in range(y.shape[-1] * mark.loss.centered):
            w, seeds = (
                modes.root_weight(passes.weights[i]) ** 2,
                list(map(jnp.zeros_like, passes.outputs)),
            )
            unit = linalg.ratio(w, jnp.sqrt(replicas.pmean(w.sum(), axis_name)))
            seeds[i] = modes.weigh(unit, jnp.zeros_like(y).at[..., part].set(1))
            mean = replicas.pmean(passes.pull_back(seeds)[0], axis_name)
            statistics = replicated(functools.partial(less, examples=w.size), statistics)(
                statistics, mean
            )
    return statistics
