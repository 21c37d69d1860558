"""A block that is a Kronecker product (K-FAC; Martens and Grosse, 2015)."""

from typing import Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import linalg, trees
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks.base import Block, Stored, product_summary
from jaxcurv._matrices.blocks.eigen import Eigen


@trees.record
class Kronecker(Block):
    """A stack of `A ⊗ G`, which takes each matrix `X` of a stack to `A X G`.

    A factor is dense, in diagonal blocks or diagonal, in the shapes that `linalg` describes. What
    is stored is not the factors but the `sums` that they are made of, since those add over batches.
    """

    KEY = "rows"
    a: Array
    g: Array

    @classmethod
    def load(cls, stored: Stored) -> Self:
        direct, transposed = sums.terms(stored)
        a, g = direct.mean_inputs, direct.g
        if transposed is None:
            return cls(a, g)
        # In a transposed use the cotangents lie along the block's inputs, and the inputs along its
        # outputs. One product with the trace of both weights each factor by its partner's trace.
        other_a, other_g = transposed.g, transposed.mean_inputs
        bias = a.shape[1] - other_a.shape[1]
        columns = a.shape[2] - other_a.shape[-1] if a.ndim == 3 else bias
        other_a = jnp.pad(other_a, [(0, 0), (0, bias), (0, columns)][: other_a.ndim])
        merged_a = linalg.add(
            linalg.scale(a, linalg.trace(g)), linalg.scale(other_a, linalg.trace(other_g))
        )
        merged_g = linalg.add(
            linalg.scale(g, linalg.trace(a)), linalg.scale(other_g, linalg.trace(other_a))
        )
        return cls(linalg.scale(merged_a, linalg.ratio(1, linalg.trace(merged_a))), merged_g)

    def multiply(self, x: Array) -> Array:
        return linalg.sandwich(self.a, x, self.g)

    def entries(self) -> Array:
        return linalg.diagonal(self.a)[:, :, None] * linalg.diagonal(self.g)[:, None]

    def trace(self) -> Array:
        return jnp.sum(linalg.trace(self.a) * linalg.trace(self.g))

    def _shifts(self, damping: ArrayLike) -> tuple[Array, Array]:
        mean_a, mean_g = (linalg.trace(x) / x.shape[1] for x in (self.a, self.g))
        return linalg.split_damping(mean_a, mean_g, damping)

    def damped(self, damping: ArrayLike) -> Self:
        """The product of the factors, once each has its share of `damping`."""
        pairs = zip((self.a, self.g), self._shifts(damping), strict=True)
        return type(self)(
            *(linalg.add(x, jnp.broadcast_to(y[:, None], x.shape[:2])) for x, y in pairs)
        )

    def eigenbasis(self, factored_damping: ArrayLike = 0.0) -> Eigen:
        (values_a, basis_a), (values_g, basis_g) = linalg.eigh(self.a), linalg.eigh(self.g)
        shift_a, shift_g = (x[:, None, None] for x in self._shifts(factored_damping))
        rows, columns = values_a[:, :, None], values_g[:, None]
        return Eigen(basis_a, basis_g, rows * columns + rows * shift_g + shift_a * columns)

    def summary(self) -> str:
        return product_summary(self.a, self.g)
