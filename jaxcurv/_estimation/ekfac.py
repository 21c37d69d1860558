"""Kronecker eigenbases with corrected eigenvalues (EKFAC; George et al., 2018)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import modes, rows
from jaxcurv._estimation.dataset import find_dataset, pool_loss
from jaxcurv._estimation.estimator import as_arrays, estimate_batch, own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes, sum_over
from jaxcurv._layers.plan import Terms
from jaxcurv._matrices import health
from jaxcurv._matrices.blocks import Eigen
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._matrices.layout import Place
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
    checked = Options(loss_fn, mode, **options)
    modes.check_key(checked.kind, key)
    problem, key = Bundle.of((checked, as_arrays(params))), key if checked.kind.random else None
    data = find_dataset(args, checked.axis_name)

    def run(f: Callable, *more: Any) -> Any:
        if data is None:
            return f(problem, *more, *args, key=key)
        return pool_loss(data, *problem.open(), f, problem, *more, key=key)

    sums = run(_factors)
    health.check_blocks(sums.blocks)
    factors = sums.eigh()
    values = run(_eigenvalues, factors.blocks)
    blocks = {name: block | values.get(name, {}) for name, block in factors.blocks.items()}
    return Eigenfactors(blocks, factors.layout, factors.space)


@trees.jit_arrays
def _factors(problem: Bundle, *args: Any, key: Array | None = None) -> Factors:
    options, params = problem.open()
    return estimate_batch(options, False, params, args, key).factors


@trees.jit_arrays
def _eigenvalues(problem: Bundle, bases: Statistics, *args: Any, key: Array | None = None) -> dict:
    options, params = problem.open()
    plan = options.plan(own_params(params, options.axis_name), args)
    passes = Passes(options, plan, key, by_example=True)

    @channels_last
    def one_pass(index: Array) -> Statistics:
        sinks = passes.pull_back(passes.seeds(index))[1]

        def values(place: Place, terms: Terms) -> dict[str, Array]:
            one = jax.tree.map(lambda x: x[:, None], rows.sides(passes, terms, sinks))
            outer, basis = rows.as_outer(place, terms, *one), Eigen.load(bases[place.name])
            return {Eigen.KEY: replicated(_squares)(outer, basis)}

        return {place.name: values(place, terms) for place, terms in plan.kronecker.items()}

    return replicas.pmean(sum_over(passes.count, one_pass), options.axis_name)


def _squares(gradients: Outer, basis: Eigen) -> Array:
    """The examples' gradients of one block, rotated into its eigenbasis, squared and summed."""

    def rotated(gradients: Outer) -> list[Array]:
        pairs = zip(gradients.factors(), (basis.basis_a, basis.basis_g), strict=True)
        return [linalg.rotate(x.reshape(-1, *x.shape[3:]), q) for x, q in pairs]

    outer = functools.partial(linalg.einsum, "rsi,rso->sio")
    if gradients.rows == 1:
        return outer(*(x**2 for x in rotated(gradients)))

    def square(example: Array) -> Array:
        own = jax.tree.map(lambda x: x[example][None], gradients)
        # Few rows are cheaper to rotate than their gradient; many are not.
        if own.rows < min(own.shape[1:]):
            return outer(*rotated(own)) ** 2
        return basis.rotate(own.matrices()[0, 0]) ** 2

    return sum_over(gradients.examples, square)
