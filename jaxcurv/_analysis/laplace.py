"""Fits a Laplace approximation: a normal posterior over the parameters (MacKay, 1992)."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis import low_rank
from jaxcurv._analysis.batches import Batches
from jaxcurv._analysis.columns import Restricted, size_of, split
from jaxcurv._analysis.inverses import rounding_error
from jaxcurv._analysis.likelihood import Likelihood, Totals
from jaxcurv._analysis.low_rank import LowRank
from jaxcurv._analysis.posterior import Posterior
from jaxcurv._core import checks, trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.ekfac import ekfac
from jaxcurv._estimation.estimator import as_arrays, estimate_batch
from jaxcurv._estimation.options import Options
from jaxcurv._matrices.base import MAX_DENSE_SIZE, Space
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._operators.operators import fisher
from jaxcurv._tracing.model import trace

CURVATURES = "kfac", "ekfac", "diagonal", "full", "low_rank"
# With more outputs than this for each example, a key makes the default mode a random one.
MANY_OUTPUTS = 1000
# The passes over the data that find a low-rank matrix.
_POWER_STEPS = 4


def laplace(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    curvature: str = "kfac",
    wrt: PyTree = None,
    key: Array | None = None,
    has_aux: bool = False,
    mode: str | None = None,
    rank: int = 100,
    max_size: int = MAX_DENSE_SIZE,
    progress: bool | None = None,
    **options: Any,
) -> Posterior:
    """The posterior `N(params, (H + Λ)⁻¹)` of a trained model, for any prior precision `Λ`.

    Each marked element of `loss_fn` with a positive weight is one observation, so a mean, a sum and
    a masked mean give one posterior, and a regulariser plays no part. `H` is the Gauss-Newton
    matrix of the sum of their losses (Ritter and others, 2018; Immer and others, 2021).

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar whose marked losses are negative
            log-likelihoods.
        params: The trained parameters.
        *args: The training data: one batch, or one `Dataset`.
        curvature: How `H` is kept: "kfac", "ekfac", "diagonal", "full" or "low_rank".
        wrt: A mask, as `optax.masked` takes one. Other parameters are constants.
        key: For the random modes, and for the start of the search for a low rank.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.
        mode: As in `fisher_estimator`. By default "exact_GGN", which for the three block-diagonal
            curvatures takes a backward pass for each output of an example. If there are more than
            1,000 and `key` is given, their default is "curvature_prop_GGN".
        rank: How many eigenpairs "low_rank" keeps.
        max_size: "full" and "low_rank" refuse to hold more than `max_size²` numbers.
        progress: Whether passes over a `Dataset` draw a bar. By default, slow ones do.
        **options: Those of `fisher_estimator`, such as `sharing` and `max_factor_size`.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x, y):
    ...     return jaxcurv.losses.l2_loss(x @ w, y).mean()
    >>> post = jaxcurv.laplace(loss_fn, jnp.array([0.75]), jnp.ones((3, 1)), jnp.ones(3))
    >>> mean, variance = post.predict(lambda w, x: x @ w, jnp.array([[2.0]]), 1.0)
    >>> mean.tolist(), variance.round(3).tolist()
    ([1.5], [1.0])
    """
    if not isinstance(curvature, str) or curvature.lower() not in CURVATURES:
        known = ", ".join(f'"{name}"' for name in CURVATURES)
        raise ValueError(f"curvature={curvature!r} is not known. Use one of {known}.")
    _check_call(loss_fn, args, options)
    curvature, params, batches = curvature.lower(), as_arrays(params), Batches(args, progress)
    if curvature == "diagonal":
        # EKFAC's eigenvalues along the axes themselves are the diagonal.
        options |= {"max_factor_size": 1, "block_size": None, "strict": False, "sharing": "expand"}
    given = Options(loss_fn, mode or "exact_GGN", wrt=wrt, **options)
    space = Space.of(params)
    if not (names := tuple(name for name in given.selected(params) if space.sizes[name])):
        raise ValueError("wrt leaves out every parameter. Select at least one.")
    dense = curvature in ("full", "low_rank")
    if mode is None and key is not None and not dense:
        marks = trace(loss_fn, params, batches.first(), has_aux).marks
        if sum(mark.outputs_per_example for mark in marks) > MANY_OUTPUTS:
            given = dataclasses.replace(given, mode="curvature_prop_GGN")
    modes.check_key(given.kind, key)
    mask = space.structure.unflatten([name in names for name, _, _ in space.leaves])
    checked = dataclasses.replace(given, loss_fn=Likelihood(loss_fn, has_aux), wrt=mask)
    # NumPy's arrays go to the device once, and not with each batch.
    problem = jax.tree.map(jnp.asarray, Bundle.of((checked, params)))
    params = problem.open()[1]
    run = functools.partial(batches.sum, key=key if checked.kind.random else None)

    matrix: Eigenfactors | LowRank
    if dense:
        rank = checks.positive_integer("rank", rank) if curvature == "low_rank" else 0
        totals, matrix = _eigenpairs(run, problem, space, names, rank, max_size, key)
    elif curvature == "kfac":
        totals, factors = run(_factors, problem)
        matrix = factors.eigh()
    else:
        totals = run(_totals, problem)
        options |= {"mode": checked.mode, "key": key, "wrt": mask}
        matrix = ekfac(checked.loss_fn, params, *batches.args, **options)
    _check(totals, matrix)
    # The other two sum squares for their eigenvalues, which keeps the small ones accurate.
    decomposed = dense or curvature == "kfac"
    rounding = rounding_error(matrix) if decomposed else jnp.zeros((), space.dtype)
    leaves = trees.named_leaves(params)
    arrays = {name: x for name, x in leaves.items() if trees.is_array(x)}
    rest = tuple((name, x) for name, x in leaves.items() if name not in arrays)
    return Posterior(
        matrix, totals.loss, totals.count, arrays, rounding, rest, names, totals.losses
    )


def _check_call(loss_fn: Callable, args: tuple, options: dict[str, Any]) -> None:
    if options.get("axis_name") is not None:
        raise ValueError("laplace takes all the data. Leave axis_name out, and shard each batch.")
    if later := sorted({"prior_precision", "noise"} & options.keys()):
        raise TypeError(
            f"laplace takes no {later[0]}, since one fit serves any. Pass it to the methods of "
            "the result, such as predict."
        )
    if len(args) == 1 and type(args[0]) in (list, tuple) and inspect.isfunction(loss_fn):
        try:
            inspect.signature(loss_fn, follow_wrapped=False).bind(None, *args)
        except TypeError as error:
            raise TypeError(
                f"The data are one {type(args[0]).__name__}, which does not fit loss_fn: {error}. "
                "Pass *batch for one batch, or jaxcurv.Dataset(batches) for several."
            ) from None


@trees.jit_arrays
def _totals(problem: Bundle, *batch: Any, key: Array | None = None) -> Totals:
    options, params = problem.open()
    return options.loss_fn.totals(params, *batch)


@trees.jit_arrays
def _factors(problem: Bundle, *batch: Any, key: Array | None = None) -> tuple[Totals, Factors]:
    options, params = problem.open()
    factors = estimate_batch(options, False, params, batch, key).factors
    return _totals(problem, *batch, key=key), factors


@trees.jit_arrays
def _products(problem: Bundle, rows: Array | None, *batch: Any, key: Array | None = None) -> tuple:
    options, params = problem.open()
    settings = {"mode": options.mode, "num_samples": options.num_samples, "wrt": options.wrt}
    matrix = fisher(options.loss_fn, params, *batch, key=key, **settings)
    products = Restricted(matrix, tuple(options.selected(params))).products(rows)
    return _totals(problem, *batch, key=key), products


def _eigenpairs(
    run: Callable,
    problem: Bundle,
    space: Space,
    names: tuple[str, ...],
    rank: int,
    max_size: int,
    key: Array | None,
) -> tuple[Totals, LowRank]:
    """The leading `rank` eigenpairs by subspace iteration, or all of them if `rank` is zero."""
    size = size_of(space, names)
    # Spare vectors make the wanted ones converge sooner.
    width = min(2 * rank + 10, size) if rank else size
    if width * size > checks.positive_integer("max_size", max_size) ** 2:
        what = f'curvature="low_rank" with rank={rank}' if rank else 'curvature="full"'
        cheaper = "a smaller rank" if rank else '"low_rank"'
        raise ValueError(
            f"{what} would build a {width:,} × {size:,} matrix of "
            f"{width * size * space.dtype.itemsize / 2**30:,.1f} GiB, and max_size={max_size:,}. "
            f'Use curvature="kfac" or {cheaper}, or select the last layer with wrt.'
        )
    if width == size:
        totals, products = run(_products, problem, None)
        values, vectors = (x[: rank or size] for x in low_rank.eigenpairs(products))
    else:
        start = jax.random.key(0) if key is None else key
        products = jax.random.normal(start, (width, size), space.dtype)
        for _ in range(_POWER_STEPS):
            basis = low_rank.orthonormal(products)
            totals, products = run(_products, problem, basis)
        values, vectors = low_rank.nystrom(basis, products, rank)
    return totals, LowRank(split(vectors, space, names), values, space)


@jax.jit
def _is_finite(tree: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def _check(totals: Totals, matrix: Eigenfactors | LowRank) -> None:
    if isinstance(finite := _is_finite((totals, matrix)), jax.core.Tracer):
        return
    if not float(totals.count):
        raise ValueError(
            "No marked loss has a positive weight, so nothing was observed. Check the masks, and "
            "that loss_fn returns a loss to minimise."
        )
    if not finite:
        raise ValueError(
            "The loss or its curvature is not finite. Look for NaN and infinity in params and in "
            "the data, padding included, and for labels that are out of range."
        )
