"""The Jacobian of a function of a batch: its products, rows, their norms and its kernel."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import kernels, trees
from jaxcurv._core.pieces import map_in_pieces
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import rows
from jaxcurv._estimation.problem import Problem, join
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.gradients import Gradients, check_size
from jaxcurv._operators.products import Lop, Rop
from jaxcurv._tracing.reading import real_params

# The most entries of a kernel: 4 GiB in float32.
MAX_KERNEL_SIZE = 2**30


@trees.record
class Jacobian:
    """What `jacobian` returns: a pytree that computes nothing until it is asked.

    `J @ v` takes a pytree like the parameters and gives an array like `out`. `J.T @ u` goes the
    other way, and `J @ other.T` is `J.kernel(other)`.
    """

    problem: Problem

    @property
    def space(self) -> Space:
        return self.problem.space

    @property
    def names(self) -> tuple[str, ...]:
        return self.problem.selected

    def _shape(self) -> tuple[int, ...]:
        """That of `out`."""
        outlines = [jax.eval_shape(_output, self.problem.call, x) for x in self.problem.each(False)]
        return jax.eval_shape(join, outlines).shape

    @property
    def T(self) -> "_Transposed":
        return _Transposed(self)

    def __matmul__(self, v: PyTree) -> Array:
        if isinstance(v, _Transposed):
            return self.kernel(v.T)
        leaves = self.space.read(v)
        return self.problem.map(_push, self.names, {name: leaves[name] for name in self.names})

    def rows(self) -> PyTree:
        """What `jax.jacrev` gives: a pytree like the parameters, with leaves `out.shape + shape`.

        If `f` gives one loss for each example, these are the per-example gradients. Parameters that
        `wrt` leaves out get zeros that take no memory. More than 2³⁰ numbers are refused.
        """
        shape, floats = self._shape(), self.space.floats
        check_size(shape, {name: floats[name].shape for name in self.names})
        found = self.problem.map(_rows, self.names)

        def zeros(own: tuple[int, ...], dtype: Any) -> Any:
            return dtype and np.broadcast_to(np.zeros((), dtype), shape + own)

        leaves = [found[k] if k in found else zeros(*outline) for k, *outline in self.space.leaves]  # type: ignore[arg-type]
        return self.space.structure.unflatten(leaves)

    def squared_norms(self) -> Array:
        """Each row's squared length, shaped like `out`: the diagonal of the kernel."""
        return self.problem.map(_squared_norms, self.names)

    def kernel(self, other: "Jacobian | None" = None) -> Array:
        """`J @ other.T`, of shape `out.shape + other_out.shape`: the neural tangent kernel.

        `other` is by default `J` itself. More than 2³⁰ entries are refused.
        """
        other = self if other is None else other
        if not isinstance(other, Jacobian):
            raise TypeError(
                f"other is a {type(other).__name__}. Pass a Jacobian, such as "
                "jaxcurv.jacobian(f, params, other_inputs)."
            )
        self.space.check_same(other.space, "other's params", "params")
        left, right = self._shape(), other._shape()
        if math.prod(left + right) > MAX_KERNEL_SIZE:
            raise ValueError(
                f"The kernel would have shape {left + right}, over the limit of "
                f"{MAX_KERNEL_SIZE:,} entries. Take it in parts, or multiply by it: J @ (J.T @ u)."
            )
        names = tuple(name for name in self.names if name in other.names)
        if not names:
            return jnp.zeros(left + right, self.space.dtype)
        blocks: list[list[Array]] = []
        for i, x in enumerate(self.problem.each()):
            blocks.append([])
            for j, y in enumerate(other.problem.each(False)):
                if other is self and j < i:
                    blocks[i].append(blocks[j][i].T)
                else:
                    second = None if other is self and i == j else (other.problem.call, y)
                    kernel = _kernel((self.problem.call, x), second, names)
                    blocks[i].append(jax.block_until_ready(kernel))
        return jnp.block(blocks).reshape(left + right)

    def __repr__(self) -> str:
        data = " of a data set" if self.problem.batches else ""
        return f"Jacobian{data}, over {self.space.size_of(self.names):,} parameters"


@trees.record
class _Transposed:
    T: Jacobian

    def __matmul__(self, u: ArrayLike) -> PyTree:
        matrix, u = self.T, jnp.asarray(u)
        if u.shape != (shape := matrix._shape()) or jnp.iscomplexobj(u):
            raise ValueError(
                f"u is {jax.typeof(u).str_short()}. Pass real numbers of f's shape, {shape}."
            )
        total, start, call = None, 0, matrix.problem.call
        for batch in matrix.problem.each():
            stop = start + len(jax.eval_shape(_output, call, batch))
            part, start = _pull(call, batch, matrix.names, u[start:stop]), stop
            total = jax.block_until_ready(jax.tree.map(jnp.add, total, part) if total else part)
        return matrix.space.write(total)  # type: ignore[arg-type]


@kernels.jit
def _output(call: Bundle, batch: Bundle) -> Array:
    return rows.checked_output(*call.open(), *batch.open())


def _restricted(call: Bundle, batch: Bundle, names: tuple[str, ...]) -> tuple[Callable, dict]:
    """`f` as a function of the parameters `names` alone, and their values."""
    f, params = call.open()
    floats = real_params(params)
    return (
        lambda x: rows.checked_output(f, trees.with_leaves(params, x), *batch.open()),
        {name: floats[name] for name in names},
    )


_compiled = kernels.jit(static_argnums=2)


@_compiled
def _push(call: Bundle, batch: Bundle, names: tuple[str, ...], v: dict[str, Array]) -> Array:
    return Rop(*_restricted(call, batch, names), v)


@_compiled
def _pull(call: Bundle, batch: Bundle, names: tuple[str, ...], u: Array) -> dict[str, Array]:
    return Lop(*_restricted(call, batch, names), u)


@_compiled
def _rows(call: Bundle, batch: Bundle, names: tuple[str, ...]) -> dict[str, Array]:
    source = rows.jacobian_source(call, batch, names)
    shape, params = source.mark.op.outputs[0].shape, source.model.params
    leaves = replicated(Gradients.leaves)(source.rows())
    return {
        k: x.reshape(shape + x.shape[2:]).astype(params[k].aval.dtype) for k, x in leaves.items()
    }


@_compiled
def _squared_norms(call: Bundle, batch: Bundle, names: tuple[str, ...]) -> Array:
    source = rows.jacobian_source(call, batch, names)

    def one_pass(index: Array) -> Array:
        return replicated(Gradients.squared_norms)(source.rows(index[None]))[:, 0]

    if source.count == 1 or source.by_columns:
        norms = replicated(Gradients.squared_norms)(source.rows())
    else:
        passes = jnp.arange(source.count, dtype=jnp.int32)
        norms = map_in_pieces(one_pass, passes, source.footprint).T
    return norms.reshape(source.mark.op.outputs[0].shape)


@_compiled
def _kernel(first: tuple, second: tuple | None, names: tuple[str, ...]) -> Array:
    sides = [rows.jacobian_source(*side, names).rows() for side in (first, second) if side]  # type: ignore[call-arg]
    kernel = replicated(lambda sides: sides[0].kernel(sides[-1]))(sides)
    return kernel.reshape(math.prod(kernel.shape[:2]), -1)


def jacobian(f: Callable, params: PyTree, *args: Any, wrt: PyTree = None) -> Jacobian:
    """The Jacobian of `out = f(params, *args)` with respect to `params`, as a lazy operator.

    It has a row for each entry of `out`. Rows, norms and kernels take one backward pass of the
    whole batch for each output of one example, and keep a layer's rows as outer products. They stay
    exact where examples interact or a parameter is in no layer, but then take a pass for each row.
    The norms follow Goodfellow (2015), and the kernel Novak, Sohl-Dickstein and Schoenholz (2022).

    Args:
        f: A pure function that returns one real array, with the examples on its leading axis. It
            needs no marked loss.
        params: Where to take the Jacobian.
        *args: A batch, or one `Dataset`, whose batches' results are joined in their order.
        wrt: A mask, as `optax.masked` takes one. Other parameters are constants.

    >>> import jax.numpy as jnp, jaxcurv
    >>> x = jnp.array([[1.0, 2.0], [0.0, 3.0]])
    >>> J = jaxcurv.jacobian(lambda w, x: x @ w, jnp.zeros(2), x)
    >>> J.squared_norms().tolist(), J.kernel().tolist()
    ([5.0, 9.0], [[5.0, 6.0], [6.0, 9.0]])
    """
    problem = Problem.of(f, params, args, wrt)
    return Jacobian(dataclasses.replace(problem, selected=problem.names))
