"""Kronecker eigenbases with corrected eigenvalues (EKFAC; George and others, 2018)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import modes, rows
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes, sum_over
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices import health, sums
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.blocks import Eigen
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._matrices.outer import Outer
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.channels_last import channels_last


def ekfac(
    loss_fn: Callable,
    params: PyTree,
    *args: Any,
    mode: str = "exact",
    key: Array | None = None,
    **options: Any,
) -> Eigenfactors:
    """K-FAC's eigenvectors, each with the curvature that `fisher` has along it.

    This is EKFAC (George and others, 2018). Unless examples interact, as through batch norm, no
    matrix with those eigenvectors is closer to the Fisher in the Frobenius norm, and it has the
    Fisher's trace. It takes two passes over `args`, which is a batch or one `Dataset`. `mode`,
    `key` and `options` are those of `fisher_estimator`.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).mean()
    >>> x = jnp.array([[2.0, 0.0], [0.0, 4.0]])
    >>> jaxcurv.ekfac(loss_fn, jnp.ones(2), x).eigenvalues().round(3).tolist()
    [2.0, 8.0]
    """
    checked = Options.given("ekfac", loss_fn, mode=mode, **options)
    modes.check_key(checked.kind, key)
    problem = Problem.of(checked, params, args, checked.wrt)
    run = functools.partial(problem.pool, key=key if checked.kind.random else None)
    factors = run(factors_of)
    health.check_blocks(factors.blocks)
    return corrected(run, factors.eigh())


@trees.jit_arrays
def factors_of(call: Bundle, *args: Any, key: Array | None = None) -> Factors:
    """One batch's factors, for the `call` of a `Problem` whose function is `Options`."""
    options, params = call.open()
    plan = options.plan(params := own_params(params, options.axis_name), args)
    blocks = replicas.pmean(Passes(options, plan, key).statistics(), options.axis_name)
    return Factors(blocks, plan.layout, Space.of(params))


def corrected(run: Callable, factors: Eigenfactors) -> Eigenfactors:
    """`factors`, with the eigenvalues that `run`, a `Problem`'s `pool` or `sum`, finds for them."""
    blocks = sums.replace(factors.blocks, run(_eigenvalues, factors.blocks))
    return Eigenfactors(blocks, factors.layout, factors.space)


@trees.jit_arrays
def _eigenvalues(call: Bundle, bases: Statistics, *args: Any, key: Array | None = None) -> dict:
    options, params = call.open()
    plan = options.plan(own_params(params, options.axis_name), args)
    passes = Passes(options, plan, key, by_example=True)
    tapped = {x: terms for x, terms in plan.kronecker.items() if not plan.unmatched(x)}
    probed = [place for place in plan.layout.blocks if place not in tapped]

    def rotated_squares(gradient: dict[str, Array]) -> dict[str, Array]:
        return {x.name: Eigen.load(bases[x.name]).rotate(x.take(gradient)) ** 2 for x in probed}

    @channels_last
    def one_pass(index: Array) -> dict[str, Array]:
        seeds, values = passes.seeds(index), {}
        sinks = passes.pull_back(seeds)[1]
        for place, terms in tapped.items():
            one = jax.tree.map(lambda x: x[:, None], rows.sides(passes, terms, sinks))
            outer, basis = rows.as_outer(place, terms, *one), Eigen.load(bases[place.name])
            values[place.name] = replicated(_squares)(outer, basis)
        names = {region.name for place in probed for region in place.regions}
        return values | (passes.probe(seeds, names, rotated_squares) if probed else {})

    values = replicas.pmean(sum_over(passes.count, one_pass), options.axis_name)
    return {name: {Eigen.KEY: x} for name, x in values.items()}


def _squares(gradients: Outer, basis: Eigen) -> Array:
    """The examples' gradients of one block, rotated into its eigenbasis, squared and summed."""
    if gradients.rows == 1:
        a, g = (x[:, 0, 0] ** 2 for x in basis.sides(gradients))
        return linalg.einsum("rsi,rso->sio", a, g)

    def square(example: Array) -> Array:
        return basis.coordinates(jax.tree.map(lambda x: x[example][None], gradients))[0] ** 2

    return sum_over(gradients.examples, square)
