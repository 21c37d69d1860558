"""Adds up the batches' results, each weighted by its count, into that of one large batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.joining import Addend, Joining
from jaxcurv._estimation.streaming import Read, stream
from jaxcurv._matrices import sums
from jaxcurv._matrices.factors import Eigenfactors, Factors

# From the batch, the pooled `(f, args, options)` and its result: what to add up, and the function
# from those sums and the sums of their counts to the result's leaves.
Rule = Callable[[Bundle, Bundle, PyTree], tuple[list[Addend], Callable]]

_REMEDY = "To weigh each batch by a count of your own, pass batch_size=."
# By how much the logarithms of two counts' ratio may differ between batches.
_ALIKE = 1e-4


class Unlike(Exception):
    """One weight for each batch does not serve all the terms of a loss."""


@trees.record
class Summed:
    """A part of a result that is added over the batches, whatever their weights."""

    value: PyTree


class _Total(NamedTuple):
    """The weighted sums, their counts, the range of their checksums, and the result so far."""

    sums: list[Array]
    counts: Array
    least: Array
    most: Array
    result: PyTree


def _is_matrix(x: Any) -> bool:
    if isinstance(x, Eigenfactors):
        raise ValueError("Eigenbases do not add. Pool Factors, or pass the Dataset to ekfac.")
    return isinstance(x, Factors | Summed)


def _roles(result: PyTree) -> list[str]:
    """For each leaf: "rows" if it counts them, "curvature" for a factor's others, or "value"."""

    def of(x: Any) -> list[str]:
        if not isinstance(x, Factors):
            return ["rows" if isinstance(x, Summed) else "value"] * len(jax.tree.leaves(x))
        roles = jax.tree.map(lambda _: "curvature", x.blocks)
        return jax.tree.leaves(sums.map_part(lambda _: "rows", sums.of_inputs, roles))

    return [role for x in jax.tree.leaves(result, is_leaf=_is_matrix) for role in of(x)]


def _weighted(result: PyTree, count: Any) -> tuple[list[Addend], int]:
    """The addends for one `count`, and the place of one that has it."""
    roles = _roles(result)
    # A batch that is all padding has no rows that count.
    counts = [1.0 * (count != 0) if role == "rows" else count for role in roles]
    place = next((i for i, role in enumerate(roles) if role != "rows"), 0)
    return list(map(Addend, jax.tree.leaves(result), counts)), place


def _divided(result: PyTree, totals: list[Array], count: Array) -> list[Array]:
    share, pairs = linalg.ratio(1, count, jnp.nan), zip(totals, _roles(result), strict=False)
    return [x if role == "rows" else share.astype(x.dtype) * x for x, role in pairs]


def by_count(result: PyTree, count: Any) -> tuple:
    """Averages the results by the batches' counts."""
    own, place = _weighted(result, count)
    return own, lambda totals, counts: _divided(result, totals, counts[place])


def plain_sum(batch: Bundle, call: Bundle, result: PyTree) -> tuple:
    """Adds the results as they are."""
    return [Addend(x, 1.0) for x in jax.tree.leaves(result)], lambda totals, _: totals


def by_loss(joining: Joining, result: PyTree, whole_loss: bool, aux: bool = False) -> tuple:
    """Weighs a result that is linear in a loss by the loss's count, or raises `Unlike`.

    With `aux`, the loss's further results are pooled too, and follow the first leaf.
    """
    if (factors := joining.common_count(whole_loss)) is None:
        raise Unlike
    joining.divide_by(factors)
    others = joining.outputs[1:] if aux else []
    for node in others:
        joining.require(node)
    own, count = _weighted(result, joining.count(factors))

    def finish(totals: list[Array], counts: Array) -> list[Array]:
        joined = joining.joined(totals[len(own) :], counts[len(own) :])
        whole = joining.whole_count(factors, counts[count], joined)
        first, *rest = _divided(result, totals, whole)
        return [first, *map(joined, others), *rest]

    return own + joining.addends({}), finish


def by_results(joining: Joining, result: PyTree) -> tuple:
    """Pools each result by its own counts."""
    outputs = joining.outputs
    for node, role in zip(outputs, _roles(result), strict=True):
        if role == "value":
            joining.require(node)
        else:
            joining.require_factor(node, role == "rows")

    def finish(totals: list[Array], counts: Array) -> list[Array]:
        return list(map(joining.joined(totals, counts), outputs))

    return joining.addends(dict(zip(outputs, jax.tree.leaves(result), strict=True))), finish


@kernels.jit(static_argnums=0)
def _add(rule: Rule, call: Bundle, key: Any, old: Any, index: Any, batch: Bundle) -> _Total:
    """The total `old` with this batch. It is `None` where only its shapes are wanted."""
    (f, args), options = call.open(), {} if key is None else {"key": jax.random.fold_in(key, index)}

    def arrays(*args: Any, **options: Any) -> PyTree:
        return jax.tree.map(jnp.asarray, f(*args, **options))

    result = arrays(*args, *batch.open(), **options)
    addends, finish = rule(batch, Bundle.of((arrays, args, options)), result)
    if any(jnp.shape(x.count) for x in addends):
        raise ValueError("batch_size must give one number for a batch.")
    terms = [x.weighted() for x in addends]
    if old and [x.shape for x in terms] != [x.shape for x in old.sums]:
        raise ValueError(
            "The result's shapes depend on the batch, or those of the sums that it is made of, so "
            f"it cannot be pooled. Return only means or sums from f. {_REMEDY}"
        )
    counts = jnp.array([x.count for x in addends], float)
    # One batch alone is right whatever it holds.
    checks = jnp.array([x.checksum + x.faulty * index for x in addends], float)
    if old:
        pairs = zip(addends, old.sums, terms, strict=True)
        terms = [x.added(y, z, index == 0) for x, y, z in pairs]
        first, skipped = old.counts == 0, counts == 0
        least, most = (
            jnp.where(first, checks, jnp.where(skipped, x, f(x, checks)))
            for f, x in [(jnp.minimum, old.least), (jnp.maximum, old.most)]
        )
    counts, least, most = (old.counts + counts, least, most) if old else (counts, checks, checks)
    leaves = (jnp.asarray(x) for x in finish(terms, counts))
    leaves = (x.astype(linalg.statistics_dtype(x.dtype)) for x in leaves)
    return _Total(
        terms, counts, least, most, jax.tree.unflatten(jax.tree.structure(result), leaves)
    )


def _check(faulty: Any) -> np.ndarray:
    if faulty:
        raise ValueError(
            "The batches of this Dataset do not pool into what one large batch would give: a "
            "gradient, a factor or a loop mixes terms whose counts are not in proportion, or comes "
            "from a function of means. Pass the Dataset to fisher_estimator or to an operator, "
            f"which take the loss apart, and take means outside loops. {_REMEDY}"
        )
    return np.array(True)


def totals(read: Read, rule: Rule, f: Callable, args: tuple, key: Array | None) -> _Total:
    """What `rule` adds up over a pass of `f(*args, *batch)`."""
    add = functools.partial(_add, rule, Bundle.of((f, args)), key)

    def zeros(batch: Bundle) -> _Total:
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
    if trees.is_traced(total.most):
        faulty = jnp.any(jax.lax.stop_gradient(total.most - total.least) > _ALIKE)
        sound = jax.pure_callback(_check, np.array(True), faulty, vmap_method="sequential")
        return jax.tree.map(lambda x: jnp.where(sound, x, jnp.nan), total)
    _check(np.any(np.asarray(total.most) - np.asarray(total.least) > _ALIKE))
    if not trees.is_traced(total.counts) and total.sums and not np.any(total.counts):
        raise ValueError("The batches' sizes add up to 0. Check batches and batch_size.")
    return total


def pool(read: Read, rule: Rule, f: Callable, args: tuple, key: Array | None) -> PyTree:
    """`f(*args, *batch)`, pooled over a pass."""
    return totals(read, rule, f, args, key).result


def _zeros_like(x: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros_like(x) if x.sharding else kernels.zeros(x.shape, x.dtype)
