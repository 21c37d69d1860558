"""What factors and operators share: a symmetric matrix that acts on pytrees of parameters."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.pieces import PIECE, map_in_pieces
from jaxcurv._core.trees import PyTree, promoting
from jaxcurv._matrices import health
from jaxcurv._matrices.inverses import Inverse, Shift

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
        named = trees.named_leaves(params).items()
        leaves = [
            (k, np.shape(x), jnp.result_type(x) if trees.is_number(x) else None) for k, x in named
        ]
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

    def read(self, v: PyTree, what: str = "v", like: str = "params") -> dict[str, Array]:
        """The entries of `v` at the floating-point parameters, in float32 at least."""
        shapes = {name: shape for name, shape, _ in self.leaves}
        leaves = trees.matching_leaves(v, shapes, what, like)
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

    def size_of(self, names: Collection[str]) -> int:
        """How many entries the parameters `names` have."""
        sizes = self.sizes
        return sum(sizes[name] for name in names)

    def split(self, flat: Array, names: Collection[str]) -> dict[str, Array]:
        """The part of the last axis that each of `names` has, in the parameter's shape."""
        shapes = {name: shape for name, shape, _ in self.leaves}
        return trees.unravel(flat, {name: shapes[name] for name in names})

    def unravel(self, vector: Array) -> dict[str, Array]:
        """The floating-point parameters' parts of such a vector."""
        parts = self.split(vector, self.sizes)
        return {name: parts[name] for name in self.floats}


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

    @property
    def covered(self) -> Collection[str]:
        """The parameters outside which its rows are known to be zero."""
        return self.space.floats

    @property
    def streams(self) -> bool:
        """Whether a product reads a data set."""
        return False

    def inverse(self, shift: Shift, names: tuple[str, ...], solver: dict | None = None) -> Inverse:
        """That of the matrix plus `shift`, over the parameters `names`.

        `solver` holds options of `spectrum.solve`, for a matrix that is solved by iteration.
        """
        raise NotImplementedError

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


class Solvable(Matrix):
    """A positive semi-definite matrix whose `inverse` is `Definite`, and needs no iteration."""

    def solve(self, v: PyTree, damping: ArrayLike) -> PyTree:
        """The `x` with `self @ x + damping * x == v`."""
        return self._checked(self._solve, v, damping)

    def _solve(self, v: dict[str, Array], damping: ArrayLike) -> dict[str, Array]:
        names = tuple(self.covered)
        solved = self.inverse(jnp.asarray(damping), names).solve({k: v[k][None] for k in names})
        return {k: solved[k][0] if k in solved else x / damping for k, x in v.items()}

    def _checked(self, solve: Callable, v: PyTree, damping: Any) -> PyTree:
        """`solve(v, damping)` for a `v` as users give it, with a warning if it is not finite."""
        check_damping(damping)
        solution = solve(leaves := self.space.read(v), damping * 1.0)
        health.warn(health.about_solution(solution, leaves, getattr(self, "blocks", {})))
        return self.space.write(solution, v)


def iterating(f: Callable, *static: str) -> Callable:
    """`jax.jit(f)`, for a loop over products with the matrix that is its first argument.

    Where that reads a data set, the loop runs in Python if it can. A compiled one would run the
    user's loader in a callback, where calling JAX can hang.
    """
    compiled = jax.jit(promoting(f), static_argnames=static)

    @functools.wraps(f)
    def call(matrix: Matrix, *args: Any, **options: Any) -> Any:
        if not matrix.streams or kernels.is_staging():
            return compiled(matrix, *args, **options)
        with jax.disable_jit():
            return compiled(matrix, *args, **options)

    return call


def map_products(f: Callable[[Array], Any], count: int, at_once: int) -> Any:
    """`f(0), ..., f(count - 1)`, stacked. They run in equal groups, which compile once."""
    group = math.ceil(count / math.ceil(count / at_once))
    indices = jnp.arange(count + -count % group) % count
    return jax.tree.map(lambda x: x[:count], map_in_pieces(f, indices, PIECE // group))


def dense(product: Product, space: Space) -> Array:
    """The matrix that has this `product`, in the order of `ravel_pytree`."""

    def column(index: Array) -> Array:
        unit = jax.nn.one_hot(index, space.size, dtype=space.dtype)
        return space.ravel(product(space.unravel(unit)))

    return map_products(column, space.size, 64).T


_dense = iterating(lambda matrix: dense(matrix.prepare(), matrix.space))


def check_damping(damping: Any) -> None:
    """Raises if `damping` is not a scalar, or is known now and negative."""
    known = not trees.is_traced(damping)
    if damping is None or np.shape(damping) or (known and not damping >= 0):
        raise ValueError(f"damping={damping!r} is out of range. Pass one number, zero or more.")


def check_scalar(scalar: Any) -> None:
    """Raises unless a matrix can be scaled by `scalar`."""
    if not trees.is_number(scalar) or np.shape(scalar) or jnp.iscomplexobj(scalar):
        raise TypeError("* scales an operator by one real number. For a product, use op @ v.")
