"""Fits a Laplace approximation: a normal posterior over the parameters (MacKay, 1992)."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._analysis import by_blocks, by_eigenpairs, links
from jaxcurv._analysis.fitting import Fitted, Fitting
from jaxcurv._analysis.likelihood import Likelihood, parts_of
from jaxcurv._analysis.noises import Parts
from jaxcurv._analysis.posterior import Posterior
from jaxcurv._core import linalg, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import MAX_DENSE_SIZE
from jaxcurv._matrices.low_rank import LowRank
from jaxcurv._tracing.reading import losses_of
from jaxcurv._tracing.term_counts import counted_terms

# Each curvature's fit, and whether it takes a backward pass for each output of an example.
CURVATURES: dict[str, tuple[Callable[[Fitting], Fitted], bool]] = {
    "kfac": (by_blocks.kfac, True),
    "ekfac": (by_blocks.ekfac, True),
    "diagonal": (by_blocks.diagonal, True),
    "full": (by_eigenpairs.full, False),
    "low_rank": (by_eigenpairs.low_rank, False),
}
# With more outputs than this for each example, a key makes the default mode a random one.
MANY_OUTPUTS = 1000
# Up to this many uncertain parameters, the default curvature is "full".
MAX_FULL_SIZE = 2048


def laplace(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    curvature: str | None = None,
    wrt: PyTree = None,
    key: Array | None = None,
    has_aux: bool = False,
    mode: str | None = None,
    rank: int = 100,
    max_size: int = MAX_DENSE_SIZE,
    progress: bool | None = None,
    weighted: bool | None = None,
    previous: Posterior | None = None,
    **options: Any,
) -> Posterior:
    """The posterior `N(params, (H + Λ)⁻¹)` of a trained model, for any prior precision `Λ`.

    `loss_fn` is read as a negative log posterior: a sum as it stands, and a mean scaled until its
    observations' weights average 1. `H` is the Gauss-Newton matrix of its marked and recognised
    terms (Ritter and others, 2018; Immer and others, 2021), without its plain weight decay.

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar with a marked or a recognised loss in it.
        params: The trained parameters.
        *args: The training data: one batch, or one `Dataset`.
        curvature: How `H` is kept: "kfac", "ekfac", "diagonal", "full" or "low_rank". By default
            it is that of `previous`, or else "full" up to 2,048 parameters and "kfac" beyond. With
            "full", the terms that are not recognised add their Hessian.
        wrt: A mask, as `optax.masked` takes one. Other parameters are constants.
        key: For the random modes, and for the start of the search for a low rank.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.
        mode: As in `fisher_estimator`. By default "exact_GGN", which for the three block-diagonal
            curvatures takes a backward pass for each output of an example. If there are more than
            1,000 and `key` is given, their default is "curvature_prop_GGN".
        rank: How many eigenpairs "low_rank" keeps.
        max_size: "full" and "low_rank" refuse to hold more than `max_size²` numbers.
        progress: Whether passes over a `Dataset` draw a bar. By default, slow ones do.
        weighted: If true, the loss counts as it stands even if it is a mean. If false, each
            observation has the weight 1, whatever the loss gives it.
        previous: A posterior of other data, whose curvature, loss and count are added to these.
            The loss's penalties are then left out, since they stand for it.
        **options: Those of `fisher_estimator`, such as `sharing` and `max_factor_size`.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x, y):
    ...     return jaxcurv.losses.l2_loss(x @ w, y).mean()
    >>> post = jaxcurv.laplace(loss_fn, jnp.array([0.75]), jnp.ones((3, 1)), jnp.ones(3))
    >>> mean, variance = post.predict(lambda w, x: x @ w, jnp.array([[2.0]]), 1.0)
    >>> mean.tolist(), variance.round(3).tolist()
    ([1.5], [1.0])
    """
    _check_call(options, previous)
    given = Options.given("laplace", loss_fn, mode=mode or "exact_GGN", wrt=wrt, **options)
    problem = Problem.of(given, params, args, wrt, progress)
    space, names, params = problem.space, problem.names, problem.call.open()[1]
    if previous is not None:
        previous.curvature.space.check_same(space, "params", "previous's parameters")
        if previous.names != names:
            raise ValueError(
                "previous was fitted over other parameters. Pass the same wrt to both."
            )
    method, named = _method(curvature, previous, space.size_of(names))
    if curvature is None and previous is not None and method == "low_rank":
        rank = len(previous.curvature.values)  # type: ignore[attr-defined]
    fit, by_outputs = CURVATURES[method]

    counted = counted_terms(loss_fn, params, problem.first().open(), has_aux)
    is_mean = any(x and (not term.penalty or "batch" in x) for term, x in counted.items())
    unit = weighted is not None and not weighted
    likelihood = Likelihood(loss_fn, has_aux, unit=unit, penalties=previous is None)
    terms = likelihood.kept(losses_of(list(counted)))
    others = tuple(dict.fromkeys(x.name for x in likelihood.kept(list(counted)) if not x.loss))
    many = by_outputs and sum(x.mark.outputs_per_example for x in terms) > MANY_OUTPUTS
    if mode is None and key is not None and many:
        given = dataclasses.replace(given, mode="curvature_prop_GGN")
    modes.check_key(given.kind, key)
    hessians = bool(others) and method == "full" and not unit
    adds = {"others": hessians, "constrained": any(x.penalty for x in terms)}
    fitting = Fitting(_as_written(problem, is_mean), key, rank, max_size, **adds).having(
        loss_fn=likelihood,
        mode=given.mode,
        wrt=space.structure.unflatten([name in names for name, _, _ in space.leaves]),
    )
    # An accelerator's default would leave errors of a thousandth in the small eigenvalues.
    with jax.default_matmul_precision("highest"):
        fitting, parts = _scaled(fitting, is_mean and not weighted)
        *normal, rest = parts_of(terms)
        parts = dataclasses.replace(parts, noises=len(normal), has_rest=bool(rest or hessians))
        (matrix, rounding, _), parts = _fitted(fit, fitting, parts, previous)
    kinds = {links.name_of(x.mark) for x in terms if not x.penalty}
    losses = tuple(sorted(kinds.union(previous.losses if previous else ())))
    leaves = trees.named_leaves(params)
    arrays = {name: x for name, x in leaves.items() if trees.is_array(x)}
    return Posterior(
        curvature=matrix,
        loss=parts.losses.sum(),
        count=parts.counts.sum(),
        # Training may go on, and donate its own.
        arrays=jax.device_put(arrays, may_alias=False),
        rounding=jnp.copysign(jnp.asarray(rounding, space.dtype), 1 if named else -1),
        constants=tuple((name, x) for name, x in leaves.items() if name not in arrays),
        names=names,
        losses=losses,
        terms=parts,
        method=method,
        named=named,
        left_out=() if hessians else others,
    )


def _fitted(
    fit: Callable[[Fitting], Fitted], fitting: Fitting, parts: Parts, previous: Posterior | None
) -> tuple[Fitted, Parts]:
    """The curvature, and the `parts` with their shares of it; both with those of `previous`."""
    count, params = parts.counts.sum(), fitting.problem.call.open()[1]
    parts = dataclasses.replace(parts, slopes=fitting.slopes(parts.noises + parts.has_rest))
    if previous is not None:
        ratio = previous.count / count
        fitting = dataclasses.replace(fitting, previous=previous.curvature, ratio=ratio)
        parts = parts.after(previous._parts_at(trees.named_leaves(params)))
    found = fit(fitting)
    _check(count, (parts.losses, found.matrix))
    if parts.noises + parts.has_rest < 2:
        return found, parts
    fittings = []
    for shares in np.eye(parts.noises + 1, dtype=np.float32)[: parts.noises + parts.has_rest]:
        fittings.append(fitting.scaled(shares=shares))
        if previous is not None:
            earlier = previous._parts()
            own = earlier.weighted(previous.curvature, shares @ parts.places(earlier))
            fittings[-1] = dataclasses.replace(fittings[-1], previous=own)
    return found, dataclasses.replace(parts, shares=found.split(fittings))


def _method(curvature: Any, previous: Posterior | None, size: int) -> tuple[str, bool]:
    """The curvature to fit, and whether the user can be taken to know what it leaves out."""
    if curvature is None and previous is not None:
        return previous.method or _method_of(previous.curvature, size), previous.named
    if curvature is None:
        return ("full", True) if size <= MAX_FULL_SIZE else ("kfac", False)
    if not isinstance(curvature, str) or curvature.lower() not in CURVATURES:
        known = ", ".join(f'"{name}"' for name in CURVATURES)
        raise ValueError(f"curvature={curvature!r} is not known. Use one of {known}.")
    return curvature.lower(), True


def _method_of(matrix: Any, size: int) -> str:
    """That of a stored posterior which does not say."""
    if isinstance(matrix, LowRank):
        return "full" if len(matrix.values) >= size else "low_rank"
    bases = [x[k] for x in matrix.blocks.values() for k in ("basis_a", "basis_g") if k in x]
    return "kfac" if any(x.ndim > 2 and x.shape[-1] > 1 for x in bases) else "diagonal"


def _as_written(problem: Problem, is_mean: bool) -> Problem:
    """`problem`, without a data set's `reduction`, and for a sum without its `batch_size`."""
    if problem.batches is None:
        return problem
    batches, data = copy.copy(problem.batches), copy.copy(problem.batches.data)
    data._reduction, data._given = None, data._given if is_mean else None
    batches.data = data
    return dataclasses.replace(problem, batches=batches)


def _scaled(fitting: Fitting, is_mean: bool) -> tuple[Fitting, Parts]:
    """`fitting` with the loss's scale as a log posterior, and the sums of its parts."""
    totals = fitting.scaled(unit=False).totals()
    numbers = totals.counts.value + totals.fixed
    scale = linalg.ratio(numbers.sum(), totals.weight) if is_mean else 1.0
    decay = {name: scale * x for name, x in totals.decay.items()}
    if not fitting.likelihood.unit:
        parts = Parts(scale * totals.losses, numbers, scale * totals.precisions, decay)
        return fitting.scaled(scale=scale), parts
    # The batches are now added as they are, so each has a share of what reads none.
    once = 1 / totals.batches.value
    totals = (fitting := fitting.scaled(scale=once * scale, once=once)).totals()
    return fitting, Parts(totals.losses, numbers, totals.precisions, decay)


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


def _check(count: Any, values: PyTree) -> None:
    leaves = jax.tree.leaves(values)
    if trees.is_traced(leaves, count):
        return
    if not float(count):
        raise ValueError(
            "No loss has a positive weight, so nothing was observed. Check the masks, and that "
            "loss_fn returns a loss to minimise."
        )
    leaves = [x for x in leaves if x.is_fully_addressable]
    if not all(np.isfinite(x).all() for x in leaves):
        raise ValueError(
            "The loss or its curvature is not finite. Look for NaN and infinity in params and in "
            "the data, padding included, and for labels that are out of range. If the "
            "parameters are in very small units, rescale them or use float64."
        )
    if any(abs(np.asarray(x)).max(initial=0) > np.finfo(x.dtype).max / 256 for x in leaves):
        raise ValueError(
            "The curvature is so large that its inverse is out of range. Rescale the parameters, "
            "or use float64."
        )
