"""Pools the batches' results into that of one large batch, or says why they do not pool."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.streaming import Read, stream
from jaxcurv._matrices import sums
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._tracing.counts import Count, Means

# From a batch, and the call that is pooled, to the counts: the usual one, or `None` if no result
# needs it, and then each result's own, if it has one.
Counter = Callable[[Bundle, Bundle], list[Count | None]]

_FAULTS = (
    "it is not seen to be a mean. It may be a function of means, such as a root, or rank the "
    "examples, or divide by what the parameters change. Pool the means, and then apply it",
    "it is a sum over the batch, or its divisor is not in proportion to the batch's size. For a "
    'sum, pass reduction="sum"',
    "its terms divide by counts that are not in proportion from batch to batch, or by the batch's "
    "maximum or variance. Give each term a Dataset or a result of its own, or divide by those of "
    'the whole set and pass reduction="sum"',
)


class _Tally(NamedTuple):
    """The counts so far, what the first batch was like, and the range of what must not vary."""

    count: Array  # type: ignore[assignment]
    within: Array
    lengths: Array
    least: Array
    most: Array


def by_results(batch: Bundle, call: Bundle) -> list[Count | None]:
    """Weighs a mean by its own count, and factors and gradients by that of their loss."""
    means = Means(call, batch)
    parts = jax.tree.leaves(means.outline.open(), is_leaf=_is_matrix)
    return means.of_results([_is_matrix(x) for x in parts for _ in jax.tree.leaves(x)])


def _tally(old: _Tally | None, found: Count, index: Any, batch: Bundle) -> tuple[Array, _Tally]:
    """The batch's weight, and the tally with it."""
    lengths = jnp.array([n for x in batch.arrays for n in x.shape[1:]], float).sum()
    within = jnp.asarray(found.within, float)
    first = True if old is None else old.count == 0
    old = old or _Tally(within, within, lengths, *jnp.zeros((2, 6)))
    old = old._replace(
        within=jnp.where(first, within, old.within), lengths=jnp.where(first, lengths, old.lengths)
    )
    # Examples of other lengths cannot be joined. Each then counts as much as one of the first.
    joins = lengths == old.lengths
    weight = found.count * jnp.where(joins, 1, old.within / within)
    flags = [index * (1 - found.is_mean), index * found.is_sum, found.ratios]
    values = jnp.array([*flags, weight, found.size, jnp.log(found.per_loss)], float)
    counts = (weight != 0) & jnp.array([1, 1, 1, joins, joins, joins], bool)
    least, most = (
        jnp.where(first, values, jnp.where(counts, f(x, values), x))
        for f, x in [(jnp.minimum, old.least), (jnp.maximum, old.most)]
    )
    return weight, old._replace(
        count=jnp.where(first, 0, old.count) + weight, least=least, most=most
    )


def _is_matrix(x: Any) -> bool:
    if isinstance(x, Eigenfactors):
        raise ValueError("Eigenbases do not add. Pool Factors, or pass the Dataset to ekfac.")
    return isinstance(x, Factors)


def _weigh(result: PyTree, weights: list[Array | None]) -> PyTree:
    """`result` for means that are larger by the `weights` of a `Counter`, in float32 at least."""
    own = iter(weights[1:])

    def weigh(x: Any, weight: Any = None) -> Any:
        weight = next(own, None) if weight is None else weight
        weight = weights[0] if weight is None else weight
        # A batch that is all padding has no weight, and a mean of 0 / 0.
        return jnp.where(weight != 0, weight.astype(linalg.statistics_dtype(x.dtype)) * x, 0)

    def factors(x: Factors) -> Factors:
        weight = weights[0]
        for _ in jax.tree.leaves(x):
            next(own, None)
        # Inputs pool by their own count of rows, whatever the loss's scale.
        blocks = sums.map_part(lambda y: weigh(y, weight), sums.of_cotangents, x.blocks)
        blocks = sums.map_part(lambda y: jnp.where(weight != 0, y, 0), sums.of_inputs, blocks)
        return Factors(blocks, x.layout, x.space)

    return jax.tree.map(
        lambda x: factors(x) if _is_matrix(x) else weigh(x), result, is_leaf=_is_matrix
    )


@kernels.jit(static_argnums=0)
def _term(counter: Counter, call: Bundle, key: Any, index: Any, batch: Bundle) -> tuple:
    """One batch's result and its counts, traced once for the first total and for the first sum."""
    (f, args), options = call.open(), {} if key is None else {"key": jax.random.fold_in(key, index)}

    def arrays(*args: Any, **options: Any) -> PyTree:
        return jax.tree.map(jnp.asarray, f(*args, **options))

    counts = counter(batch, Bundle.of((arrays, args, options)))
    return arrays(*args, *batch.open(), **options), counts


@kernels.jit(static_argnums=0)
def _add(counter: Counter, call: Bundle, key: Any, total: Any, index: Any, batch: Bundle) -> tuple:
    """`total` plus this batch's weighted result, and the tallies."""
    result, counts = _term(counter, call, key, jnp.int32(index), batch)
    shapes = [
        [x.shape for x in jax.tree.leaves(y)] for y in (result, total[0] if total else result)
    ]
    if shapes[0] != shapes[1] or any(x and x.count.shape for x in counts):
        raise ValueError(
            "The result's shapes depend on the batch, so it cannot be pooled. Return only means or "
            "sums from f, and one number from batch_size."
        )
    pairs = zip(total[1] if total else [None] * len(counts), counts, strict=True)
    weights, tallies = zip(
        *(_tally(x, y, index, batch) if y else (None, x) for x, y in pairs), strict=True
    )
    term = _weigh(result, list(weights))
    return jax.tree.map(jnp.add, total[0], term) if total else term, tallies


@kernels.jit
def _finish(total: PyTree, tallies: tuple) -> tuple[PyTree, Array]:
    """The means, and which of `_FAULTS` they have."""
    ranges = jnp.stack([x.most - x.least for x in tallies if x])
    bent, is_sum, ratios, counts, sizes, per_loss = ranges.T
    is_sum = (is_sum > 0) | ((counts == 0) & (sizes > 0)) | (per_loss > 1e-4)
    faults = jnp.stack([bent > 0, is_sum, ratios > 1e-4]).any(1)
    return _weigh(total, [x and linalg.ratio(1, x.count, jnp.nan) for x in tallies]), faults


def _check(faults: Any) -> np.ndarray:
    for message in (x for x, found in zip(_FAULTS, faults, strict=True) if found):
        raise ValueError(
            f"The batches of this Dataset do not pool into what one large batch would give: "
            f"{message}. To weigh each batch by a count of your own, pass batch_size=."
        )
    return np.array(True)


def pool(
    read: Read, counter: Counter | None, f: Callable, args: tuple, key: Array | None
) -> PyTree:
    """The mean of `f(*args, *batch)` over a pass, by the counts; with no `counter`, the sum."""
    add = functools.partial(_add, counter or _ones, Bundle.of((f, args)), key)

    def zeros(batch: Bundle) -> PyTree:
        return jax.tree.map(_zeros_like, jax.eval_shape(add, None, 0, batch))

    # Loops around a data set run in Python, but each batch's work is compiled.
    with jax.disable_jit(False):
        if kernels.is_staging():
            total = stream(read, add, zeros)
        else:
            total = None
            for index, batch in enumerate(read(True)):
                # Waiting keeps a fast loader from queueing every batch on the device.
                total = add(jax.block_until_ready(total or zeros(batch)), index, batch)
        if counter is None:
            return total[0]
        result, faults = _finish(*total)
    if trees.is_traced(faults):
        sound = jax.pure_callback(_check, np.array(True), faults, vmap_method="sequential")
        return jax.tree.map(lambda x: jnp.where(sound, x, jnp.nan), result)
    _check(np.asarray(faults))
    counts = [x.count for x in total[1] if x and not trees.is_traced(x.count)]
    if not all(np.asarray(x) > 0 for x in counts):
        raise ValueError(
            f"The batches' sizes add up to {min(counts)}. Check batches and batch_size."
        )
    return result


def _zeros_like(x: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros_like(x) if x.sharding else kernels.zeros(x.shape, x.dtype)


def _ones(batch: Bundle, call: Bundle) -> list[Count | None]:
    return [Count(jnp.ones(()))]
