"""Influence functions: which training examples shaped a prediction (Koh and Liang, 2017)."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv._analysis.batches import Batches, join
from jaxcurv._analysis.blockwise import BlockPrecision
from jaxcurv._analysis.columns import size_of
from jaxcurv._analysis.inverses import Vectors, inverse, rounding_error, warn_if_singular
from jaxcurv._analysis.low_rank import LowRank
from jaxcurv._core import checks, linalg, trees
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import rows
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.options import selection
from jaxcurv._estimation.rows import Gradients
from jaxcurv._matrices.base import Matrix, Space
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer, total
from jaxcurv._operators.operators import Operator

# The most numbers that the queries of one pass hold by default: 256 MiB in float32.
QUERY_BUDGET = 2**26
# The most scores in one result: 4 GiB in float32.
MAX_SCORES = 2**30


class TopExamples(NamedTuple):
    """Each query's greatest scores, descending, and those examples' places in the training set."""

    scores: Array
    indices: Array


def influence(
    f: Callable,
    params: PyTree,
    queries: Any,
    train: Any,
    *,
    curvature: Matrix,
    damping: ArrayLike,
    wrt: PyTree = None,
    top_k: int | None = None,
    queries_per_pass: int | None = None,
    solver: dict[str, Any] | None = None,
    progress: bool | None = None,
) -> Any:
    """The scores `g_qᵀ (curvature + damping)⁻¹ g_t`, of shape `(queries, train)`.

    `g` is the gradient of an example's loss. If `curvature` is that of the mean loss of `n`
    examples, leaving out example `t` raises the loss of query `q` by about `score / n`. So a
    positive score is an example that helped (Koh and Liang, 2017; Grosse and others, 2023).

    Args:
        f: `f(params, *batch)` gives one loss for each example. It needs no marked loss.
        params: The trained parameters.
        queries: The examples to explain: a tuple of arguments, or a `Dataset`.
        train: The training examples, in the same way. Scores follow their order.
        curvature: Factors, eigenfactors or an operator.
        damping: What is added to its diagonal.
        wrt: A mask, as `optax.masked` takes one. Other parameters are constants.
        top_k: If given, the result is each query's `top_k` greatest scores and their indices.
        queries_per_pass: How many queries share a pass over `train`, at most. Each holds a copy
            of the parameters. By default, as many of one batch as fit in 2²⁶ numbers.
        solver: Options of `spectrum.solve`, which solves for an operator if they are given or
            there are more than 1,024 parameters.
        progress: Whether passes over a `Dataset` draw a bar. By default, slow ones do.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def f(w, x, y):
    ...     return jaxcurv.losses.l2_loss(x @ w, y)
    >>> w, train = jnp.array([2.0]), (jnp.ones((2, 1)), jnp.array([1.0, 3.0]))
    >>> ggn = jaxcurv.ggn(lambda *args: f(*args).mean(), w, *train)
    >>> query = jnp.ones((1, 1)), jnp.array([4.0])
    >>> jaxcurv.influence(f, w, query, train, curvature=ggn, damping=0.0).round(3).tolist()
    [[-2.0, 2.0]]
    """
    top_k = None if top_k is None else checks.positive_integer("top_k", top_k)
    queries, train = Batches.of("queries", queries, progress), Batches.of("train", train, progress)
    problem, curvature, names = _prepare(f, params, curvature, damping, wrt, solver)
    limit = _limit(curvature.space, names, queries_per_pass)
    solve, results, held = inverse(curvature, damping, names, solver), [], 0
    for vectors in _gradients(problem, names, queries, limit):
        solved, best, parts, seen = solve(vectors), None, [], 0
        del vectors
        for batch in train.in_order():
            scores = jax.block_until_ready(_scores(problem, batch, names, solved))
            if top_k:
                best = _keep_top(best, scores, seen, top_k)
            else:
                parts.append(scores)
                _check_size(held := held + scores.size)
            seen += scores.shape[1]
        results.append([x[:, :seen] for x in best] if best else [join(parts, 1)])
        del solved
    scores, *indices = (join(list(own)) for own in zip(*results, strict=True))
    _check_finite(scores)
    return TopExamples(scores, *indices) if top_k else scores


def self_influence(
    f: Callable,
    params: PyTree,
    train: Any,
    *,
    curvature: Matrix,
    damping: ArrayLike,
    wrt: PyTree = None,
    solver: dict[str, Any] | None = None,
    progress: bool | None = None,
) -> Array:
    """Each example's `influence` on itself, `gᵀ (curvature + damping)⁻¹ g`, in one pass.

    It is large where no other example supports this one, as with a wrong label (Koh and Liang,
    2017). The arguments are those of `influence`.
    """
    train = Batches.of("train", train, progress)
    problem, curvature, names = _prepare(f, params, curvature, damping, wrt, solver)
    if isinstance(curvature, Eigenfactors):
        parts = (_self_scores(problem, Bundle.of(x), names, curvature, damping) for x in train)
    else:
        solve, limit = inverse(curvature, damping, names, solver), _limit(curvature.space, names)
        parts = (_inner(x, solve(x)) for x in _gradients(problem, names, train, limit))
    scores = join(list(map(jax.block_until_ready, parts)))
    _check_finite(scores)
    return scores


def _prepare(
    f: Callable, params: PyTree, curvature: Matrix, damping: Any, wrt: PyTree, solver: Any
) -> tuple[Bundle, Matrix, tuple[str, ...]]:
    """Checks the arguments. Gives the model, the matrix to solve with, and the selected names."""
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}. Pass the function f(params, *batch) first.")
    if not isinstance(curvature, Matrix):
        raise TypeError(
            f"curvature is a {type(curvature).__name__}. Pass the result of ekfac, ggn or hessian, "
            "an estimate's factors, or a posterior's curvature."
        )
    checks.check("damping", damping, checks.NON_NEGATIVE, optional=False)
    params = as_arrays(params)
    curvature.space.check_same(Space.of(params), "params", "the curvature's parameters")
    sizes = curvature.space.sizes
    if not (names := tuple(name for name in selection("wrt", wrt, params) if sizes[name])):
        raise ValueError("wrt leaves out every parameter. Select at least one.")
    if isinstance(curvature, Factors | Eigenfactors):
        if solver is not None:
            raise ValueError("solver is for an operator, and factors are solved exactly. Drop it.")
        _check_blocks(curvature, names)
        curvature = curvature.eigh() if isinstance(curvature, Factors) else curvature
        warn_if_singular(rounding_error(curvature) > damping)
    if wrt is None:
        _check_covered(curvature, names)
    # NumPy's arrays go to the device once, and not with each batch.
    return jax.tree.map(jnp.asarray, Bundle.of((f, params))), curvature, names


def _check_blocks(factors: Factors | Eigenfactors, names: tuple[str, ...]) -> None:
    for place in factors.layout.blocks:
        own = {region.name for region in place.regions}
        if not own.isdisjoint(names) and not own.issubset(names):
            raise ValueError(
                f"wrt selects only one of {' and '.join(sorted(own))}, which share a block of the "
                "curvature. Estimate the curvature with the same wrt."
            )


def _check_covered(matrix: Matrix, names: tuple[str, ...]) -> None:
    covered: Collection[str] = names
    if isinstance(matrix, Eigenfactors):
        regions = (region for place in matrix.layout.blocks for region in place.regions)
        covered = {*matrix.layout.diagonals, *(region.name for region in regions)}
    elif isinstance(matrix, LowRank):
        covered = matrix.vectors
    elif isinstance(matrix, Operator):
        covered = matrix._selected()
    if bare := [name for name in names if name not in covered]:
        warnings.warn(
            f"These parameters have no curvature, so their gradients are divided by damping alone:"
            f"{trees.listing(bare)}Pass the curvature's wrt here too, or wrt=True to keep them.",
            stacklevel=4,
        )


def _check_size(count: int) -> None:
    if count > MAX_SCORES:
        raise ValueError(
            f"The result would hold more than {MAX_SCORES:,} scores. Pass top_k, or fewer queries."
        )


def _check_finite(scores: Array) -> None:
    if not isinstance(scores, jax.core.Tracer) and not np.isfinite(scores).all():
        warnings.warn(
            "Some scores are not finite. Look for NaN in the data and for examples that are all "
            "padding, and pass a positive damping.",
            RuntimeWarning,
            stacklevel=3,
        )


def _limit(space: Space, names: tuple[str, ...], asked: int | None = None) -> int:
    if asked is None:
        return max(QUERY_BUDGET // size_of(space, names), 1)
    return checks.positive_integer("queries_per_pass", asked)


_compiled = functools.partial(jax.jit, static_argnames="names")


@_compiled
def _rows(problem: Bundle, batch: Bundle, names: tuple[str, ...]) -> Gradients:
    f, params = problem.open()

    def losses(params: PyTree, *args: Any) -> Array:
        out = f(params, *args)
        if trees.is_array(out) and out.ndim != 1:
            raise ValueError(
                f"f must return one loss for each example, but it returned shape {out.shape}. Sum "
                "over each example's own axes, such as positions, and not over the examples."
            )
        return out

    return rows.jacobian_source(losses, params, batch.open(), names).rows()


def _gradients(problem: Bundle, names: tuple, batches: Batches, limit: int) -> Iterator[Vectors]:
    """The examples' whole gradients, at most `limit` at a time."""
    for batch in batches:
        found = _rows(problem, Bundle.of(batch), names)
        count = found.size[0]
        size = math.ceil(count / math.ceil(count / limit))
        for start in range(0, count, size):
            yield _spell_out(found, start, min(size, count - start))


@functools.partial(jax.jit, static_argnums=2)
def _spell_out(found: Gradients, start: int, size: int) -> Vectors:
    def leaves(found: Gradients, start: Array) -> Vectors:
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), found)
        return {name: x[:, 0] for name, x in part.leaves().items()}

    return replicated(leaves)(found, start)


@jax.jit
def _inner(x: Vectors, y: Vectors) -> Array:
    return total((x[k] * y[k]).reshape(len(x[k]), -1).sum(1) for k in x)


@_compiled
def _scores(problem: Bundle, batch: Bundle, names: tuple[str, ...], solved: Vectors) -> Array:
    """The inner products of `solved` with the batch's gradients: `(queries, examples)`."""
    return replicated(_contract)(_rows(problem, batch, names), solved)


def _contract(found: Gradients, solved: Vectors) -> Array:
    parts = [_products(x, solved[name]).T for name, x in found.dense.items()]
    for place, outer in zip(found.places, found.outers, strict=True):
        parts.append(_block_scores(place, outer, {r.name: solved[r.name] for r in place.regions}))
    return total(parts)


def _products(x: Array, v: Array) -> Array:
    return linalg.einsum("np,qp->nq", x.reshape(len(x), -1), v.reshape(len(v), -1))


def _block_scores(place: Place, outer: Outer, solved: Vectors) -> Array:
    if _is_cheap(outer) or len(solved[place.weight.name]) == 1:
        return lax.map(lambda v: outer.dot(place.take(v))[:, 0], solved)
    matrices = jax.vmap(place.take)(solved)
    return outer.map(lambda x: _products(x.matrices(), matrices), math.prod(outer.shape)).T


def _is_cheap(outer: Outer) -> bool:
    """Whether a product with its rows costs no more than one with their sum."""
    looked_up = (any(not trees.is_inexact(side) for side in term) for term in outer.terms)
    return outer.rows == 1 or all(looked_up)


@_compiled
def _self_scores(
    problem: Bundle, batch: Bundle, names: tuple[str, ...], matrix: Eigenfactors, damping: Array
) -> Array:
    scores = replicated(lambda found, *x: BlockPrecision(*x).covariance(found)[:, 0, 0])
    return scores(_rows(problem, batch, names), matrix, damping)


@functools.partial(jax.jit, static_argnums=3)
def _keep_top(best: TopExamples | None, scores: Array, start: int, k: int) -> TopExamples:
    """The greatest among `best` and `scores`, whose first example is number `start`."""
    if best is None:
        blank = jnp.full((len(scores), k), -jnp.inf, scores.dtype)
        best = TopExamples(blank, jnp.zeros(blank.shape, jnp.int32))
    # A NaN of either sign must come first, where it will be noticed.
    scores = jnp.where(jnp.isnan(scores), jnp.nan, scores)
    top, places = lax.top_k(jnp.concatenate([best.scores, scores], 1), k)
    earlier = jnp.take_along_axis(best.indices, places, 1, mode="clip")
    return TopExamples(top, jnp.where(places < k, earlier, places - k + start).astype(jnp.int32))
