"""Block-diagonal curvature, as Kronecker factors or in their eigenbases, and its algebra."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import kernels, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._matrices import blocks
from jaxcurv._matrices.base import Solvable, Space, check_damping, check_scalar
from jaxcurv._matrices.blocks import Block, Kronecker
from jaxcurv._matrices.display import block_table
from jaxcurv._matrices.inverses import Shift
from jaxcurv._matrices.inverses.blockwise import Blockwise
from jaxcurv._matrices.layout import Layout
from jaxcurv._matrices.sums import Statistics


@trees.record
class _BlockDiagonal(Solvable):
    blocks: Statistics
    layout: Layout = jax.tree.static()
    space: Space = jax.tree.static()

    def _block(self, name: str) -> Block:
        return blocks.load(self.blocks[name])

    @kernels.jit
    def multiply(self, v: dict[str, Array]) -> dict[str, Array]:
        return self.layout.map(v, lambda name, x: self._block(name).multiply(x), lambda x: 0 * x)

    def trace(self) -> Array:
        """The trace of the matrix."""
        traces = (self._block(name).trace() for name in self.blocks)
        return sum(traces, jnp.zeros((), self.space.dtype))

    @kernels.jit
    def diagonal(self) -> PyTree:
        """The diagonal of the matrix, shaped like the parameters."""
        zeros = {k: jnp.zeros(x.shape, self.space.dtype) for k, x in self.space.floats.items()}
        entries = self.layout.map(zeros, lambda name, _: self._block(name).entries(), lambda x: x)
        return self.space.write(entries)

    @property
    def covered(self) -> Collection[str]:
        return {*self.layout.diagonals, *(r.name for x in self.layout.blocks for r in x.regions)}

    @kernels.jit
    def _decompose(self, factored_damping: ArrayLike = 0.0) -> "Eigenfactors":
        """The matrix with each block in its `eigenbasis`."""
        stored = {k: self._block(k).eigenbasis(factored_damping).store() for k in self.blocks}
        return Eigenfactors(stored, self.layout, self.space)

    def inverse(self, shift: Shift, names: tuple[str, ...], solver: Any = None) -> Blockwise:
        return Blockwise(self._decompose().blocks, shift, self.layout, self.space, names)

    def logdet(self, damping: ArrayLike) -> Array:
        """The log-determinant of the matrix plus `damping` times the identity."""
        check_damping(damping)
        total = jnp.log(self._decompose().eigenvalues() + damping).sum()
        zeros = self.layout.uncovered(self.space.sizes)
        return total + zeros * jnp.log(damping) if zeros else total

    def sample(self, key: Array, damping: ArrayLike) -> PyTree:
        """A draw from the zero-mean normal whose precision is the damped matrix."""
        check_damping(damping)
        noise = self.space.unravel(jax.random.normal(key, (self.space.size,), self.space.dtype))
        draw = self._decompose()._apply(lambda x: jax.lax.rsqrt(jnp.add(x, damping) * 1.0), noise)
        return self.space.write({k: draw[k].astype(x.dtype) for k, x in self.space.floats.items()})

    def _is_like(self, other: Any) -> bool:
        """Whether `other` has the same blocks."""
        same = self.layout == getattr(other, "layout", None)
        return same and trees.shapes_of(self.blocks) == trees.shapes_of(other.blocks)

    def __repr__(self) -> str:
        return repr(block_table(type(self).__name__, self.layout, self.blocks))

    def _repr_html_(self) -> str:
        return block_table(type(self).__name__, self.layout, self.blocks)._repr_html_()


@trees.record
class Factors(_BlockDiagonal):
    """Kronecker-factored curvature: a pytree of floating-point sums.

    `F + G` adds two of these leaf by leaf, which pools each `A` and adds each `G`, and `c * F`
    scales every leaf and the matrix. So sums over a data set, running averages and `pmean` are all
    `jax.tree.map`.

    Attributes:
        blocks: A plain dictionary of the sums, by parameter. A Kronecker block holds `"a"`
            (`Σaaᵀ`), `"rows"` and `"g"`, each with a leading axis over its stack of matrices, and
            the same with `"_transposed"` if its weight is tied. A diagonal one holds `"diagonal"`.

    >>> import jax.numpy as jnp, jaxcurv
    >>> def loss_fn(w, x):
    ...     return jaxcurv.losses.l2_loss(x @ w).mean()
    >>> estimate = jaxcurv.fisher_estimator(loss_fn, mode="exact")
    >>> factors = estimate(jnp.ones(2), jnp.array([[2.0, 0.0], [0.0, 4.0]])).factors
    >>> factors.to_dense().round(3).tolist()
    [[2.0, 0.0], [0.0, 8.0]]
    >>> factors.solve(jnp.array([4.0, 5.0]), damping=2.0).round(3).tolist()
    [1.0, 0.5]
    """

    def kronecker(self, name: str) -> tuple[Array, Array]:
        """`A` and `G` of a block: `(stack, n, n)` where dense, `(stack, n)` where diagonal.

        A factor that `block_size=b` divides is `(stack, n, b)`: its diagonal blocks one below the
        other, the last one filled up with columns of zeros.
        """
        names = [place.name for place in self.layout.blocks]
        if name not in names:
            raise ValueError(f"name={name!r} is not a Kronecker block. Use one of {names}.")
        block = Kronecker.load(self.blocks[name])
        return block.a, block.g

    def __add__(self, other: Any) -> "Factors":
        if not isinstance(other, Factors):
            # `sum` starts from 0. An operator adds factors itself.
            return self if isinstance(other, int) and other == 0 else NotImplemented
        self.space.check_same(other.space, "One term", "the other")
        if not self._is_like(other):
            raise ValueError(
                "These factors have other blocks, so they do not add. Estimate both with the same "
                "model and options."
            )
        return Factors(jax.tree.map(jnp.add, self.blocks, other.blocks), self.layout, self.space)

    def __mul__(self, scalar: ArrayLike) -> "Factors":
        check_scalar(scalar)
        if not trees.is_traced(scalar) and scalar < 0:  # type: ignore[operator]
            raise ValueError(
                f"Factors count rows, so they cannot be scaled by {scalar}. Pass 0 or more."
            )
        return jax.tree.map(lambda x: jnp.asarray(scalar, x.dtype) * x, self)

    __radd__, __rmul__ = __add__, __mul__

    def eigh(self) -> "Eigenfactors":
        """The same matrix in its eigenbasis, where any number of dampings cost no more of these."""
        return self._decompose()

    def solve(self, v: PyTree, damping: ArrayLike, *, factored: bool = False) -> PyTree:
        """The `x` with `factors @ x + damping * x == v`.

        With `factored=True`, each block is `(A + π√damping I) ⊗ (G + √damping/π I)` instead, where
        `π²` is the ratio of the factors' mean eigenvalues (Martens and Grosse, 2015).
        """
        return self._checked(functools.partial(_solve, bool(factored), self), v, damping)


@trees.record
class Eigenfactors(_BlockDiagonal):
    """Block-diagonal curvature in Kronecker eigenbases, from `Factors.eigh` or `ekfac`.

    It has the algebra of `Factors`, at two matrix products for each side of a block. Eigenbases do
    not add, so unlike `Factors` it must not be summed or averaged.

    Attributes:
        blocks: By parameter, `"basis_a"`, `"basis_g"` and `"values"`, or `"diagonal"`.
    """

    def _apply(self, f: Callable[[ArrayLike], Array], v: dict[str, Array]) -> dict[str, Array]:
        """`f` of the matrix, times `v`."""
        return self.layout.map(
            v, lambda name, x: self._block(name).eigenbasis().apply(f, x), lambda x: f(0.0) * x
        )

    def _solve(self, v: dict[str, Array], damping: ArrayLike) -> dict[str, Array]:
        return self._apply(lambda x: 1 / jnp.add(x, damping), v)

    def _decompose(self, factored_damping: ArrayLike = 0.0) -> "Eigenfactors":
        return self

    def eigenvalues(self) -> Array:
        """The eigenvalues of all blocks, unsorted, without the zeros of entries outside them."""
        values = [self._block(name).eigenbasis().eigenvalues.ravel() for name in self.blocks]
        return jnp.concatenate([jnp.zeros(0, self.space.dtype), *values])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(factored: bool, factors: Factors, v: dict[str, Array], damping: Any) -> dict[str, Array]:
    return factors._decompose(damping if factored else 0.0)._solve(v, damping)


@_solve.defjvp
def _solve_jvp(factored: bool, primals: tuple, tangents: tuple) -> tuple:
    """`dx = M⁻¹(dv - dM x)`, which holds where eigenvectors have no derivative too."""
    (factors, v, damping), (d_factors, d_v, d_damping) = primals, tangents
    basis = factors._decompose(damping if factored else 0.0)
    x = basis._solve(v, damping)

    def damped(factors: Factors, damping: Array) -> dict[str, Array]:
        def inside(name: str, y: Array) -> Array:
            block = factors._block(name)
            if factored and isinstance(block, Kronecker):
                return block.damped(damping).multiply(y)
            return block.multiply(y) + damping * y

        return factors.layout.map(x, inside, lambda y: damping * y)

    change = jax.jvp(damped, (factors, damping), (d_factors, d_damping))[1]
    return x, basis._solve({name: d_v[name] - y for name, y in change.items()}, damping)
