"""The block-diagonal curvatures of `laplace`: Kronecker factors, EKFAC and the diagonal."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis import accuracy
from jaxcurv._analysis.fitting import Fitted, Fitting
from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.trees import Bundle
from jaxcurv._estimation.ekfac import corrected, factors_of
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal, Eigen, Kronecker
from jaxcurv._matrices.factors import Eigenfactors, Factors


def kfac(fitting: Fitting) -> Fitted:
    """Two Kronecker factors for each layer."""
    matrix, rounding = _decomposed(_pooled(fitting))
    return Fitted(_constrained(matrix, fitting), rounding, functools.partial(_shares, matrix, {}))


def ekfac(fitting: Fitting, **options: Any) -> Fitted:
    """Their eigenvectors, with eigenvalues that are sums of squares, and so accurate."""
    fitting = fitting.having(**options)
    matrix = _along(_pooled(fitting).eigh(), fitting)
    return Fitted(_constrained(matrix, fitting), 0.0, functools.partial(_shares, matrix, options))


def diagonal(fitting: Fitting) -> Fitted:
    """EKFAC's eigenvalues along the axes themselves are the diagonal."""
    return ekfac(fitting, max_factor_size=1, block_size=None, strict=False, sharing="expand")


def _of_data(fitting: Fitting) -> Fitting:
    """Without the penalties. A weight that one reads directly would have no Kronecker factors."""
    return fitting.scaled(penalties=False)


def _constrained(matrix: Eigenfactors, fitting: Fitting) -> Eigenfactors:
    """`matrix`, with what the penalties' diagonal gives along each of its eigenvectors."""
    return _with_diagonal(matrix, fitting.run(_constraints)) if fitting.constrained else matrix


@trees.jit_arrays
def _constraints(call: Bundle, *batch: Any, key: Any = None) -> dict[str, Array]:
    options, params = call.open()
    return options.loss_fn.constraints(params, *batch)


@kernels.jit
def _with_diagonal(matrix: Eigenfactors, entries: dict[str, Array]) -> Eigenfactors:
    space, blocks = matrix.space, dict(matrix.blocks)
    zeros = {name: jnp.zeros(x.shape, space.dtype) for name, x in space.floats.items()}
    entries = {name: x + entries.get(name, 0) for name, x in zeros.items()}
    for name in matrix.layout.diagonals:
        blocks[name] = Diagonal(blocks[name][Diagonal.KEY] + entries[name]).store()
    for place in matrix.layout.blocks:
        own = Eigen.load(blocks[place.name])
        added = Eigen(own.basis_a**2, own.basis_g**2, own.values).rotate(place.take(entries))
        blocks[place.name] = dataclasses.replace(own, values=own.values + added).store()
    return dataclasses.replace(matrix, blocks=blocks)


def _along(basis: Eigenfactors, fitting: Fitting) -> Eigenfactors:
    """`basis`, with the curvature that the data and the previous posterior have along it."""
    matrix = corrected(_of_data(fitting).run, basis)
    return matrix if fitting.previous is None else _with_previous(matrix, fitting.previous)


def _shares(matrix: Eigenfactors, options: dict, fittings: list[Fitting]) -> dict[str, Array]:
    """Each part's share of each eigenvalue, stacked. Their sum has no Kronecker factors."""

    def values(fitting: Fitting) -> dict[str, Array]:
        fitting = fitting.having(**options)
        found = _along(matrix, fitting)
        if diagonals := matrix.layout.diagonals:
            both = [_of_data(fitting).run(factors_of), *filter(None, [fitting.previous])]
            own = {k: Diagonal(total(x.blocks[k][Diagonal.KEY] for x in both)) for k in diagonals}
            blocks = found.blocks | {name: x.store() for name, x in own.items()}
            found = dataclasses.replace(found, blocks=blocks)
        stored = _constrained(found, fitting).blocks.items()
        return {k: x[Diagonal.KEY if k in diagonals else Eigen.KEY] for k, x in stored}

    stacked = jax.tree.map(lambda *x: jnp.stack(x), *map(values, fittings))
    return {k: linalg.ratio(x, x.sum(0, keepdims=True)) for k, x in stacked.items()}


def _pooled(fitting: Fitting) -> Factors:
    """The factors of the new data and the previous posterior together."""
    factors = _of_data(fitting).run(factors_of)
    if (previous := fitting.previous) is None:
        return factors
    if not jax.eval_shape(Factors.eigh, factors)._is_like(previous):
        raise ValueError(
            "previous has other blocks than this fit, so they do not add. Fit both with the same "
            'curvature and options, or pass curvature="full" or "low_rank" here.'
        )
    return _pool(factors, previous, fitting.ratio)


@kernels.jit
def _pool(factors: Factors, previous: Eigenfactors, ratio: Array) -> Factors:
    """`factors`, with `ratio` times as many rows more, whose factors `previous` was made of.

    A stored block is their product, and has lost how its scale divides between them. A bias tells,
    since its input is 1. Without one, `G` is taken to have the same trace for each observation.
    """
    blocks = {
        k: Diagonal(x[Diagonal.KEY] + previous.blocks[k][Diagonal.KEY]).store()
        for k, x in factors.blocks.items()
        if k in factors.layout.diagonals
    }
    for place in factors.layout.blocks:
        new = Kronecker.load(factors.blocks[place.name])
        old = Eigen.load(previous.blocks[place.name])
        a, g = _matrix(old.basis_a, old.values.sum(2)), _matrix(old.basis_g, old.values.sum(1))
        trace = old.values.sum((1, 2))
        if place.bias:
            trace_g = linalg.ratio(linalg.diagonal(a)[:, -1], linalg.diagonal(new.a)[:, -1])
        else:
            trace_g = ratio * linalg.trace(new.g)
        # The new data may not reach this block at all.
        trace_g = jnp.where(trace_g > 0, trace_g, trace)
        rows = ratio * (trace > 0) + (linalg.trace(new.a) > 0)
        a = linalg.scale(a, ratio * linalg.ratio(1, trace_g)) + new.a
        g = linalg.scale(g, linalg.ratio(trace_g, trace)) + new.g
        blocks[place.name] = sums.store(sums.Sums(a, rows, g))
    return dataclasses.replace(factors, blocks=blocks)


def _matrix(basis: Array, values: Array) -> Array:
    """`Q diag(values) Qᵀ`."""
    transposed = linalg.transpose(basis)
    return linalg.product(
        basis, transposed * values.reshape(values.shape + (1,) * (basis.ndim - 2))
    )


@kernels.jit
def _with_previous(matrix: Eigenfactors, previous: Eigenfactors) -> Eigenfactors:
    """`matrix`, with the curvature that `previous` has along each of its eigenvectors added."""
    blocks = dict(matrix.blocks)
    for name in (place.name for place in matrix.layout.blocks):
        new, old = Eigen.load(blocks[name]), Eigen.load(previous.blocks[name])
        pairs = (new.basis_a, old.basis_a), (new.basis_g, old.basis_g)
        a, g = (linalg.product(linalg.transpose(x), y) for x, y in pairs)
        blocks[name] = dataclasses.replace(
            new, values=new.values + Eigen(a, g, old.values).entries()
        ).store()
    return dataclasses.replace(matrix, blocks=blocks)


@kernels.jit
def _decomposed(factors: Factors) -> tuple[Eigenfactors, Array]:
    """The eigenfactors, and the least prior at which they are accurate."""
    matrix, floors = factors.eigh(), [jnp.zeros((), factors.space.dtype)]
    for name in (place.name for place in factors.layout.blocks):
        block, found = Kronecker.load(factors.blocks[name]), Eigen.load(matrix.blocks[name])
        sides = (block.a, found.basis_a, block.g, 2), (block.g, found.basis_g, block.a, 1)
        for factor, basis, other, axis in (side for side in sides if side[0].ndim == 3):
            values = linalg.ratio(found.values.sum(axis), linalg.trace(other)[:, None])
            # An error in one factor is multiplied by the other's largest eigenvalue.
            largest = linalg.ratio(found.values.max((1, 2)), values.max(1))
            values = linalg.cut(values, 1, factor.shape[2]).reshape(-1, factor.shape[2])
            own = accuracy.of_eigenpairs(linalg.squares(factor), values, linalg.squares(basis))
            floors.append(jnp.max(own.reshape(len(factor), -1) * largest[:, None]))
    return matrix, jnp.stack(floors).max()
