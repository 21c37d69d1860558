"""SOAP (Vyas and others, 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class Basis(NamedTuple):
    """Eigenvectors of `GGᵀ` and of `GᵀG` for a gradient `G`, and Adam's moments in that basis."""

    left: Array
    right: Array
    mean: Array
    square: Array


class SoapState(NamedTuple):
    """For each matrix, the running averages of `GGᵀ` and `GᵀG`, and its basis."""

    count: Array
    factors: list[tuple[Array, Array]]
    bases: list[Basis]


def _first_basis(factors: tuple[Array, Array], basis: Basis) -> Basis:
    left, right = (jnp.linalg.eigh(factor)[1][:, ::-1] for factor in factors)
    return basis._replace(left=left, right=right)


def _power_iteration(factor: Array, vectors: Array) -> tuple[Array, Array]:
    """Better eigenvectors, and the order that sorted the old ones by falling eigenvalue."""
    product = factor @ vectors
    order = jnp.argsort(-(vectors * product).sum(0))
    return jnp.linalg.qr(product[:, order])[0], order


def _next_basis(factors: tuple[Array, Array], old: Basis) -> Basis:
    (left, rows), (right, columns) = map(_power_iteration, factors, (old.left, old.right))
    mean = left.T @ (old.left @ old.mean @ old.right.T) @ right
    return Basis(left, right, mean, old.square[rows][:, columns])


def scale_by_soap(
    b1: float = 0.95, b2: float = 0.95, eps: float = 1e-8, period: int = 10
) -> optax.GradientTransformation:
    """Algorithm 3 of the paper, for matrices and for kernels with their leading axes merged.

    Momentum is kept in the eigenbasis, which saves two products a step. The first gradient only
    sets the basis: in its own basis it is diagonal, and Adam would magnify the rounding errors.
    """

    def matrices(tree: Any) -> list[Array]:
        return [leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(tree)]

    def init(params: Any) -> SoapState:
        zeros = [jnp.zeros_like(w) for w in matrices(params)]
        factors = [tuple(jnp.zeros((n, n), w.dtype) for n in w.shape) for w in zeros]
        bases = [Basis(*pair, w, w) for pair, w in zip(factors, zeros, strict=True)]
        return SoapState(jnp.zeros((), jnp.int32), factors, bases)

    def update(grads: Any, state: SoapState, params: Any = None) -> tuple[Any, SoapState]:
        t = jnp.maximum(state.count, 1)
        steps, factors, bases = [], [], []
        for g, (left, right), basis in zip(matrices(grads), *state[1:], strict=True):
            rotated = basis.left.T @ g @ basis.right
            mean = b1 * basis.mean + (1 - b1) * rotated
            square = b2 * basis.square + (1 - b2) * rotated**2
            step = mean / (1 - b1**t) / (jnp.sqrt(square / (1 - b2**t)) + eps)
            steps.append(basis.left @ step @ basis.right.T)
            factors.append((b2 * left + (1 - b2) * (g @ g.T), b2 * right + (1 - b2) * (g.T @ g)))
            bases.append(basis._replace(mean=mean, square=square))

        def refresh(bases: list[Basis]) -> list[Basis]:
            return jax.lax.cond(
                state.count == 0,
                lambda: list(map(_first_basis, factors, bases)),
                lambda: list(map(_next_basis, factors, bases)),
            )

        bases = jax.lax.cond(state.count % period == 0, refresh, lambda bases: bases, bases)
        steps = jax.tree.structure(grads).unflatten(steps)
        steps = jax.tree.map(lambda step, g: step.reshape(g.shape), steps, grads)
        return steps, SoapState(state.count + 1, factors, bases)

    return optax.GradientTransformation(init, update)


def soap(b1: float = 0.95, b2: float = 0.95, period: int = 10) -> optax.GradientTransformation:
    """The direction of ascent: SOAP's for matrices and kernels, and Adam's for vectors."""
    return optax.partition(
        {True: scale_by_soap(b1, b2, period=period), False: optax.scale_by_adam(b1, b2)},
        lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
    )
