"""Fits a Laplace approximation: a normal posterior over the parameters (MacKay, 1992)."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._analysis import by_blocks, by_eigenpairs
from jaxcurv._analysis.fitting import Fit, Fitting
from jaxcurv._analysis.likelihood import Likelihood, Totals
from jaxcurv._analysis.posterior import Posterior
from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import MAX_DENSE_SIZE
from jaxcurv._tracing.model import trace

# Each curvature's fit, and whether it takes a backward pass for each output of an example.
CURVATURES: dict[str, tuple[Callable[[Fitting], Fit], bool]] = {
    "kfac": (by_blocks.kfac, True),
    "ekfac": (by_blocks.ekfac, True),
    "diagonal": (by_blocks.diagonal, True),
    "full": (by_eigenpairs.full, False),
    "low_rank": (by_eigenpairs.low_rank, False),
}
# With more outputs than this for each example, a key makes the default mode a random one.
MANY_OUTPUTS = 1000


class _Default(str):
    """A choice that the user did not make."""


_KFAC = _Default("kfac")


def laplace(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    curvature: str = _KFAC,
    wrt: PyTree = None,
    key: Array | None = None,
    has_aux: bool = False,
    mode: str | None = None,
    rank: int = 100,
    max_size: int = MAX_DENSE_SIZE,
    progress: bool | None = None,
    weighted: bool = False,
    previous: Posterior | None = None,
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
        weighted: Whether the marked terms are the negative log-likelihood as they stand, with their
            weights, as in a chi-square. `loss_fn` must then be a sum.
        previous: A posterior of other data, whose curvature, loss and count are added to these.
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
    _check_call(options, previous)
    given = Options.given("laplace", loss_fn, mode or "exact_GGN", wrt=wrt, **options)
    problem = Problem.of(given, params, args, wrt, progress)
    space, names, params = problem.space, problem.names, problem.call.open()[1]
    fit, by_outputs = CURVATURES[curvature.lower()]
    if mode is None and key is not None and by_outputs:
        marks = trace(loss_fn, params, problem.first().open(), has_aux).marks
        if sum(mark.outputs_per_example for mark in marks) > MANY_OUTPUTS:
            given = dataclasses.replace(given, mode="curvature_prop_GGN")
    modes.check_key(given.kind, key)
    if previous is not None:
        previous.curvature.space.check_same(space, "params", "previous's parameters")
        if previous.names != names:
            raise ValueError(
                "previous was fitted over other parameters. Pass the same wrt to both."
            )
    fitting = Fitting(problem, key, rank, max_size, previous).having(
        loss_fn=Likelihood(loss_fn, has_aux, bool(weighted)),
        mode=given.mode,
        wrt=space.structure.unflatten([name in names for name, _, _ in space.leaves]),
    )
    # An accelerator's default would leave errors of a thousandth in the small eigenvalues.
    with jax.default_matmul_precision("highest"):
        matrix, rounding = fit(fitting)
    (totals,) = fitting.totals
    _check(totals, matrix, weighted)
    if curvature is _KFAC:
        _warn_if_small(matrix, space.size_of(names))
    loss, count, losses = totals.loss, totals.count, totals.losses
    if previous is not None:
        loss, count = loss + previous.loss, count + previous.count
        losses = tuple(sorted({*losses, *previous.losses}))
    leaves = trees.named_leaves(params)
    arrays = {name: x for name, x in leaves.items() if trees.is_array(x)}
    rest = tuple((name, x) for name, x in leaves.items() if name not in arrays)
    return Posterior(
        matrix, loss, count, arrays, jnp.asarray(rounding, space.dtype), rest, names, losses
    )


def _check_call(options: dict[str, Any], previous: Any) -> None:
    if options.get("axis_name") is not None:
        raise ValueError("laplace takes all the data. Leave axis_name out, and shard each batch.")
    if later := sorted({"prior_precision", "noise"} & options.keys()):
        raise TypeError(
            f"laplace takes no {later[0]}, since one fit serves any. Pass it to the methods of "
            "the result, such as predict."
        )
    if not isinstance(previous, Posterior | None):
        raise TypeError(f"previous is a {type(previous).__name__}. Pass what laplace returned.")


def _warn_if_small(matrix: Any, size: int) -> None:
    """Warns if blocks drop correlations among few enough parameters to keep them all."""
    layout = matrix.layout
    blocks = sum(x.weight.shape[0] for x in layout.blocks) + matrix.space.size_of(layout.diagonals)
    if blocks > 1 and size <= by_eigenpairs.REFINED:
        warnings.warn(
            f"The default curvature drops the correlations between the {blocks} blocks of this "
            f"model, so its error bars can be far too small. With only {size} parameters, pass "
            'curvature="full". To keep the blocks, pass curvature="kfac".',
            stacklevel=3,
        )


def _check(totals: Totals, matrix: PyTree, weighted: bool) -> None:
    leaves = jax.tree.leaves((totals.loss, matrix))
    if trees.is_traced(leaves):
        return
    if not float(totals.count):
        raise ValueError(
            "No marked loss has a positive weight, so nothing was observed. Check the masks, and "
            "that loss_fn returns a loss to minimise."
        )
    if not all(np.isfinite(x).all() for x in leaves if x.is_fully_addressable):
        raise ValueError(
            "The loss or its curvature is not finite. Look for NaN and infinity in params and in "
            "the data, padding included, and for labels that are out of range."
        )
    if not weighted and totals.weights_differ():
        warnings.warn(
            "The marked losses have weights that differ, but each counts as one observation. If "
            "they are part of the likelihood, as 1/σ² is, pass weighted=True with a loss that is a "
            "sum.",
            stacklevel=3,
        )
