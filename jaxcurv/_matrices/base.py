"""What factors and operators share: a symmetric matrix that acts on pytrees of parameters."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._core.trees import PyTree, promoting

MAX_DENSE_SIZE = 16_384

Product = Callable[[dict[str, Array]], dict[str, Array]]


@dataclasses.dataclass(frozen=True)
class Space:
    """The structure of the parameters, without their values.

    Attributes:
        structure: Their tree.
        leaves: Each leaf's name, shape and dtype; a leaf that is not a number has no dtype.
    """

    structure: Any
    leaves: tuple[tuple[str, tuple[int, ...], Any], ...]

    @classmethod
    def of(cls, params: PyTree) -> "Space":
        def dtype(x: Any) -> Any:
            return jnp.result_type(x) if trees.is_array(x) or isinstance(x, int | float) else None

        leaves = [(name, np.shape(x), dtype(x)) for name, x in trees.named_leaves(params).items()]
        return cls(jax.tree.structure(params), tuple(leaves))

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each array, integer ones too."""
        return {name: math.prod(shape) for name, shape, dtype in self.leaves if dtype is not None}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype in which to compute: that of the widest parameter, and float32 at least."""
        return linalg.statistics_dtype(*(x.dtype for x in self.floats.values()))

    @property
    def floats(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The outline of each floating-point parameter."""
        return {
            name: jax.ShapeDtypeStruct(shape, dtype)
            for name, shape, dtype in self.leaves
            if dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
        }

    def check_same(self, other: "Space", what: str, like: str) -> None:
        """Raises unless `other`, the space of `what`, has the same floating-point parameters."""
        trees.matching_leaves(other.floats, trees.shapes_of(self.floats), what, like)

    def read(self, v: PyTree) -> dict[str, Array]:
        """The entries of `v` at the floating-point parameters, in float32 at least."""
        shapes = {name: shape for name, shape, _ in self.leaves}
        leaves = trees.matching_leaves(v, shapes, "v", "params")
        return {
            name: jnp.asarray(
                leaves[name], linalg.statistics_dtype(x.dtype, jnp.result_type(leaves[name]))
            )
            for name, x in self.floats.items()
        }

    def write(self, leaves: Mapping[str, Array], like: PyTree = None) -> PyTree:
        """A pytree of `leaves` and zeros for integer parameters, in the form of `like` if given."""
        full = {
            name: leaves[name] if name in leaves else dtype and jnp.zeros(shape, dtype)
            for name, shape, dtype in self.leaves
        }
        if like is None:
            return self.structure.unflatten(full.values())
        results = []
        for name, x in trees.named_leaves(like).items():
            if name in leaves or trees.is_inexact(x):
                dtype = jnp.result_type(x) if trees.is_inexact(x) else leaves[name].dtype
                results.append(full[name].astype(dtype))
            else:
                results.append(x if full[name] is None else full[name])
        return jax.tree.unflatten(jax.tree.structure(like), results)

    def ravel(self, leaves: Mapping[str, Array]) -> Array:
        """One vector, in the order of `jax.flatten_util.ravel_pytree`."""
        parts = [leaves[k].ravel() if k in leaves else jnp.zeros(n) for k, n in self.sizes.items()]
        return jnp.concatenate([part.astype(self.dtype) for part in parts])

    def unravel(self, vector: Array) -> dict[str, Array]:
        """The floating-point parameters' parts of such a vector."""
        parts = jnp.split(vector, np.cumsum(list(self.sizes.values()))[:-1].tolist())
        named = dict(zip(self.sizes, parts, strict=True))
        return {name: named[name].reshape(x.shape) for name, x in self.floats.items()}


class Matrix(abc.ABC):
    """A symmetric matrix over the parameters. It is a pytree, and a function of one."""

    space: Space
    # Without this, NumPy would take `scalar * matrix` for itself.
    __array_ufunc__ = None

    @abc.abstractmethod
    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        """The product with a vector given by the names of its leaves."""

    def prepare(self) -> Product:
        """`multiply`, with the work that many products share done now. For use under `jit`."""
        return self.multiply

    def __call__(self, v: PyTree) -> PyTree:
        """The matrix times `v`, which is shaped like the parameters."""
        return self.space.write(self.multiply(self.space.read(v)), v)

    def __matmul__(self, v: PyTree) -> PyTree:
        return self(v)

    def flat(self, vector: Array) -> Array:
        """The product with a vector in the order of `ravel_pytree`."""
        return self.space.ravel(self.multiply(self.space.unravel(vector)))

    def to_dense(self, *, max_size: int = MAX_DENSE_SIZE) -> Array:
        """The matrix, in `jax.flatten_util.ravel_pytree` order, up to `max_size` rows."""
        size, dtype = self.space.size, self.space.dtype
        if size > max_size:
            raise ValueError(
                f"to_dense would build a {size:,} × {size:,} matrix of "
                f"{size**2 * dtype.itemsize / 2**30:,.1f} GiB, and max_size={max_size:,}. Use "
                "products with vectors instead, or pass a larger max_size."
            )
        return _dense(self)


@jax.jit
@promoting
def _dense(matrix: Matrix) -> Array:
    space, product = matrix.space, matrix.prepare()

    def column(index: Array) -> Array:
        unit = jax.nn.one_hot(index, space.size, dtype=space.dtype)
        return space.ravel(product(space.unravel(unit)))

    # Equal groups of columns compile once.
    group = min(space.size, 64)
    indices = jnp.arange(space.size + -space.size % group)
    return jax.lax.map(column, indices, batch_size=group)[: space.size].T


def check_damping(damping: Any) -> None:
    """Raises if `damping` is not a scalar, or is known now and negative."""
    known = not isinstance(damping, jax.core.Tracer)
    if damping is None or np.shape(damping) or (known and not damping >= 0):
        raise ValueError(f"damping={damping!r} is out of range. Pass one number, zero or more.")
