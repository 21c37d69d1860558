"""A plain function as a matrix."""

from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._matrices.base import Matrix, Space


@trees.record
class _Function(Matrix):
    product: Bundle
    space: Space = jax.tree.static()

    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        floats = self.space.floats
        given = self.space.write({name: x.astype(floats[name].dtype) for name, x in v.items()})
        result = self.product.open()(given)
        leaves = trees.matching_leaves(result, trees.shapes_of(given), "matrix(v)", "v")
        return {name: leaves[name].astype(x.dtype) for name, x in v.items()}


def as_matrix(matrix: Any, like: PyTree) -> Matrix:
    """`matrix` itself, or the matrix of a linear function of pytrees shaped like `like`."""
    if isinstance(matrix, Matrix):
        return matrix
    if not callable(matrix):
        raise TypeError(
            f"matrix is a {type(matrix).__name__}. Pass factors, an operator from hessian, ggn or "
            "fisher, or a function such as lambda v: matrix @ v."
        )
    space = Space.of(like)
    if not space.floats:
        raise TypeError(
            "matrix is a function, which does not say what it multiplies. Pass like=, a "
            "floating-point array or pytree that is shaped like its argument."
        )
    if any(x.dtype.kind == "c" for x in space.floats.values()):
        raise TypeError("The matrix acts on complex vectors. Pass their real and imaginary parts.")
    # What a plain function closes over may have changed, so it must match no compiled program.
    product = matrix if isinstance(matrix, Partial) else lambda v: matrix(v)
    return _Function(Bundle.of(product), space)
