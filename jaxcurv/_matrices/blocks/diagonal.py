"""A block of which only the diagonal is kept."""

from collections.abc import Callable

from jax import Array

from jaxcurv._core import trees
from jaxcurv._matrices.blocks.base import Spectral


@trees.record
class Diagonal(Spectral):
    """One number for each entry of a parameter, in the parameter's shape."""

    KEY = "diagonal"
    diagonal: Array

    @property
    def eigenvalues(self) -> Array:
        return self.diagonal

    def entries(self) -> Array:
        return self.diagonal

    def apply(self, f: Callable[[Array], Array], x: Array) -> Array:
        return f(self.diagonal) * x

    def summary(self) -> str:
        return f"diag {self.diagonal.size}"
