"""A block whose eigenvectors are a Kronecker product, and whose eigenvalues are free."""

from collections.abc import Callable

import jax
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._matrices.blocks.base import Spectral, product_summary
from jaxcurv._matrices.outer import Outer


@trees.record
class Eigen(Spectral):
    """`(Q_A ⊗ Q_G) diag(values) (Q_A ⊗ Q_G)ᵀ`, for `values` of shape `(stack, inputs, outputs)`.

    A basis has its factor's shape: diagonal blocks if that has them, and ones if it is diagonal.
    """

    KEY = "values"
    basis_a: Array
    basis_g: Array
    values: Array

    @property
    def eigenvalues(self) -> Array:
        return self.values

    def entries(self) -> Array:
        return linalg.sandwich(self.basis_a**2, self.values, self.basis_g**2)

    def rotate(self, x: Array) -> Array:
        """The coordinates of `x` along the eigenvectors."""
        return linalg.sandwich(self.basis_a, x, self.basis_g, transpose=True)

    def sides(self, outer: Outer) -> tuple[Array, Array]:
        """The coordinates of gradients' rows `a` and `g` along the eigenvectors of `A` and `G`."""
        a, g = outer.factors()
        return linalg.rotate(a, self.basis_a), linalg.rotate(g, self.basis_g)

    def coordinates(self, outer: Outer) -> Array:
        """`rotate` of the gradients of one example: `(passes, stack, inputs, outputs)`."""
        # Few rows are cheaper to rotate than their gradient; many are not.
        if outer.rows < min(outer.shape[1:]):
            return Outer((self.sides(outer),), outer.shape).matrices()[0]
        return jax.vmap(self.rotate)(outer.matrices()[0])

    def apply(self, f: Callable[[Array], Array], x: Array) -> Array:
        return linalg.sandwich(self.basis_a, f(self.values) * self.rotate(x), self.basis_g)

    def summary(self) -> str:
        return product_summary(self.basis_a, self.basis_g)
