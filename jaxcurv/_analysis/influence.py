"""Influence functions: which training examples shaped a prediction (Koh and Liang, 2017)."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv._core import checks, kernels, linalg, trees
from jaxcurv._core.pieces import map_alone, total
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import rows
from jaxcurv._estimation.problem import Problem, join
from jaxcurv._matrices.base import Matrix
from jaxcurv._matrices.display import shown
from jaxcurv._matrices.gradients import Gradients
from jaxcurv._matrices.inverses import Inverse, Vectors, spelled_out
from jaxcurv._matrices.inverses.iterative import solve
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer

# The most scores in one result: 4 GiB in float32.
MAX_SCORES = 2**30


@shown
class TopExamples(NamedTuple):
    """Each query's most extreme scores, in order, and their places in the training set."""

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
    largest: bool = True,
    query_fn: Callable | None = None,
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
        wrt: A mask, as `optax.masked` takes one. Other parameters are constants. By default those
            are the ones that `curvature` leaves out.
        top_k: If given, the result is each query's `top_k` greatest scores and their indices.
        largest: If false, they are the lowest instead, lowest first: the most harmful examples.
        query_fn: `query_fn(params, *batch)` gives one number for each query, such as a logit, and
            stands for `f` on that side.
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
    if not largest and not top_k:
        raise ValueError("largest=False picks among the scores, but top_k is missing. Pass it too.")
    if (limit := queries_per_pass) is not None:
        limit = checks.positive_integer("queries_per_pass", limit)
    if query_fn is not None and not callable(query_fn):
        raise TypeError(f"query_fn is a {type(query_fn).__name__}. Pass a function like f.")
    train = _problem("train", f, params, train, wrt, progress)
    measured = f if query_fn is None else query_fn
    queries = _problem("queries", measured, params, queries, wrt, progress)
    inverse, names = _inverse(train, curvature, damping, wrt, solver)
    sign, results, held = 1 if largest else -1, [], 0
    for batch in queries.each():
        for vectors in spelled_out(_rows(queries.call, batch, names), limit):
            solved, best, parts, seen = inverse.solve(vectors), None, [], 0
            del vectors
            for examples in train.each():
                scores = jax.block_until_ready(_scores(train.call, examples, names, solved))
                if top_k:
                    best = _keep_top(best, sign * scores, seen, top_k)
                else:
                    parts.append(scores)
                    _check_size(held := held + scores.size)
                seen += scores.shape[1]
            top = best and TopExamples(sign * best.scores[:, :seen], best.indices[:, :seen])
            results.append(top or join(parts, 1))
            del solved
    result = join(results)
    if top_k:
        return result._replace(scores=_checked(result.scores, inverse))
    return _checked(result, inverse)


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
    train = _problem("train", f, params, train, wrt, progress)
    inverse, names = _inverse(train, curvature, damping, wrt, solver)
    scores = train.map(lambda call, batch: inverse.lengths(_rows(call, batch, names)))
    return _checked(scores, inverse)


def _problem(
    name: str, f: Callable, params: PyTree, data: Any, wrt: PyTree, progress: Any
) -> Problem:
    """`data` is a tuple of arguments, the only argument, or a data set."""
    args = data if type(data) is tuple else (data,)
    return Problem.of(f, params, args, wrt, progress, name)


def _inverse(
    train: Problem, curvature: Matrix, damping: Any, wrt: PyTree, solver: Any
) -> tuple[Inverse, tuple[str, ...]]:
    """The damped inverse, and the parameters that are scored."""
    if not isinstance(curvature, Matrix):
        raise TypeError(
            f"curvature is a {type(curvature).__name__}. Pass the result of ekfac, ggn or hessian, "
            "an estimate's factors, or a posterior's curvature."
        )
    checks.check("damping", damping, checks.NON_NEGATIVE, optional=False)
    known = list(solve.__kwdefaults__ or ())
    if unknown := [name for name in solver or () if name not in known]:
        raise TypeError(f"solver has the key {unknown[0]!r}. Use one of {known}.")
    curvature.space.check_same(train.space, "params", "the curvature's parameters")
    names = tuple(k for k in train.names if wrt is not None or k in curvature.covered)
    inverse = curvature.inverse(jnp.asarray(damping, curvature.space.dtype), names, solver)
    if not trees.is_traced(singular := inverse.singular) and singular:
        warnings.warn(
            "With this damping the curvature is singular to within rounding, so the scores may be "
            "far off. Raise damping, standardise the inputs, or use float64.",
            RuntimeWarning,
            stacklevel=3,
        )
    return inverse, names


def _check_size(count: int) -> None:
    if count > MAX_SCORES:
        raise ValueError(
            f"The result would hold more than {MAX_SCORES:,} scores. Pass top_k, or fewer queries."
        )


def _checked(scores: Array, inverse: Inverse) -> Array:
    """`scores`. Traced ones cannot warn of a singular curvature, and are then NaN."""
    if trees.is_traced(scores):
        return jnp.where(inverse.singular, jnp.nan, scores)
    if not np.isfinite(scores).all():
        warnings.warn(
            "Some scores are not finite. Look for NaN in the data and for examples that are all "
            "padding, and pass a positive damping.",
            RuntimeWarning,
            stacklevel=3,
        )
    return scores


_compiled = kernels.jit(static_argnames="names")


@_compiled
def _rows(call: Bundle, batch: Bundle, names: tuple[str, ...]) -> Gradients:
    f, params = call.open()

    def losses(params: PyTree, *args: Any) -> Array:
        out = f(params, *args)
        if trees.is_array(out) and out.ndim != 1:
            raise ValueError(
                f"f must return one loss for each example, but it returned shape {out.shape}. Sum "
                "over each example's own axes, such as positions, and not over the examples."
            )
        return out

    return rows.jacobian_source(Bundle.of((losses, params)), batch, names).rows()


@_compiled
def _scores(call: Bundle, batch: Bundle, names: tuple[str, ...], solved: Vectors) -> Array:
    """The inner products of `solved` with the batch's gradients: `(queries, examples)`."""
    return replicated(_contract)(_rows(call, batch, names), solved)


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
    return map_alone(
        lambda x: _products(x.matrices(), matrices)[0], outer, math.prod(outer.shape)
    ).T


def _is_cheap(outer: Outer) -> bool:
    """Whether a product with its rows costs no more than one with their sum."""
    looked_up = (any(not trees.is_inexact(side) for side in term) for term in outer.terms)
    return outer.rows == 1 or all(looked_up)


@kernels.jit(static_argnums=3)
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
