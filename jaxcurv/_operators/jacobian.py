"""The Jacobian of a function of a batch: its products, rows, their norms and its kernel."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import trees
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import rows
from jaxcurv._estimation.dataset import Dataset, find_dataset
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.options import selection
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.outer import map_in_pieces
from jaxcurv._operators.products import Lop, Rop
from jaxcurv._tracing.model import real_params

# The most entries of a kernel: 4 GiB in float32.
MAX_KERNEL_SIZE = 2**30

_STATIC = {"static": True}


class Ordered:
    """A data set whose every pass is checked against the first, since rows go by position."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.digests = data, dict[int, int]()

    def batches(self, progress: bool) -> Iterator[Bundle]:
        batches = self.data._pass(progress and self.data._progress, lambda _: "rows go by position")
        for index, batch in enumerate(batches):
            digest = functools.reduce(_digest, batch.arrays, 0)
            if self.digests.setdefault(index, digest) != digest:
                raise ValueError(
                    f"The batch at index {index} changed between passes, so rows would go to the "
                    "wrong examples. Turn off shuffling and augmentation, or pass list(batches)."
                )
            yield batch


def _digest(digest: int, x: Any) -> int:
    if isinstance(x, jax.core.Tracer) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return digest
    return zlib.crc32(np.asarray(x).tobytes(), digest)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Jacobian:
    """What `jacobian` returns: a pytree that computes nothing until it is asked.

    `J @ v` takes a pytree like the parameters and gives an array like `out`. `J.T @ u` goes the
    other way, and `J @ other.T` is `J.kernel(other)`.
    """

    problem: Bundle
    batch: Bundle | None
    data: Ordered | None = dataclasses.field(metadata=_STATIC)
    names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    space: Space = dataclasses.field(metadata=_STATIC)

    def _batches(self, progress: bool = True) -> Iterator[Bundle]:
        return self.data.batches(progress) if self.data else iter([self.batch])  # type: ignore[list-item]

    def _shape(self) -> tuple[int, ...]:
        """That of `out`."""
        shapes = [_outline(self.problem, batch) for batch in self._batches(False)]
        if len({shape[1:] for shape in shapes}) > 1:
            raise ValueError(
                f"f's results have the shapes {sorted(set(shapes))}, which do not join along the "
                "examples' axis. Pad the batches to one length, or return one value an example."
            )
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def _joined(self, f: Callable, *more: Any) -> Any:
        parts = [_finished(f(self.problem, x, self.names, *more)) for x in self._batches()]
        if len({tuple(y.shape[1:] for y in jax.tree.leaves(x)) for x in parts}) > 1:
            self._shape()
        return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)

    @property
    def T(self) -> "_Transposed":
        return _Transposed(self)

    def __matmul__(self, v: PyTree) -> Array:
        if isinstance(v, _Transposed):
            return self.kernel(v.T)
        leaves = self.space.read(v)
        return self._joined(_push, {name: leaves[name] for name in self.names})

    def rows(self) -> PyTree:
        """What `jax.jacrev` gives: a pytree like the parameters, with leaves `out.shape + shape`.

        If `f` gives one loss for each example, these are the per-example gradients. Parameters that
        `wrt` leaves out get zeros that take no memory. More than 2³⁰ numbers are refused.
        """
        shape, floats = self._shape(), self.space.floats
        rows.check_size(shape, {name: floats[name].shape for name in self.names})
        found = self._joined(_rows)

        def zeros(own: tuple[int, ...], dtype: Any) -> Any:
            return dtype and np.broadcast_to(np.zeros((), dtype), shape + own)

        leaves = [found[k] if k in found else zeros(*outline) for k, *outline in self.space.leaves]  # type: ignore[arg-type]
        return self.space.structure.unflatten(leaves)

    def squared_norms(self) -> Array:
        """Each row's squared length, shaped like `out`: the diagonal of the kernel."""
        return self._joined(_squared_norms)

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
        for i, x in enumerate(self._batches()):
            blocks.append([])
            for j, y in enumerate(
                other._batches(False) if other.data or other is not self else [x]
            ):
                if other is self and j < i:
                    blocks[i].append(blocks[j][i].T)
                else:
                    second = None if other is self and i == j else (other.problem, y)
                    blocks[i].append(_finished(_kernel((self.problem, x), second, names)))
        return jnp.block(blocks).reshape(left + right)

    def __repr__(self) -> str:
        size = sum(self.space.sizes[name] for name in self.names)
        return f"Jacobian{' of a data set' if self.data else ''}, over {size:,} parameters"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _Transposed:
    T: Jacobian

    def __matmul__(self, u: ArrayLike) -> PyTree:
        matrix, u = self.T, jnp.asarray(u)
        if u.shape != (shape := matrix._shape()) or jnp.iscomplexobj(u):
            raise ValueError(
                f"u is {jax.typeof(u).str_short()}. Pass real numbers of f's shape, {shape}."
            )
        total, start = None, 0
        for batch in matrix._batches():
            stop = start + _outline(matrix.problem, batch)[0]
            part, start = _pull(matrix.problem, batch, matrix.names, u[start:stop]), stop
            total = _finished(part if total is None else jax.tree.map(jnp.add, total, part))
        return matrix.space.write(total)  # type: ignore[arg-type]


def _finished(x: PyTree) -> PyTree:
    """`x`, computed: waiting keeps a fast loader from queueing every batch on the device."""
    return jax.block_until_ready(x)


@jax.jit
def _output(problem: Bundle, batch: Bundle) -> Array:
    return rows.checked_output(*problem.open(), *batch.open())


def _outline(problem: Bundle, batch: Bundle) -> tuple[int, ...]:
    return _output.eval_shape(problem, batch).shape


def _restricted(problem: Bundle, batch: Bundle, names: tuple[str, ...]) -> tuple[Callable, dict]:
    """`f` as a function of the parameters `names` alone, and their values."""
    f, params = problem.open()
    floats, with_floats = real_params(params), trees.select(params, trees.is_inexact)[1]

    def restricted(x: dict[str, Array]) -> Array:
        return rows.checked_output(f, with_floats(list((floats | x).values())), *batch.open())

    return restricted, {name: floats[name] for name in names}


def _source(problem: Bundle, batch: Bundle, names: tuple[str, ...]) -> rows.RowSource:
    f, params = problem.open()
    return rows.jacobian_source(f, params, batch.open(), names)


_compiled = functools.partial(jax.jit, static_argnums=2)


@_compiled
def _push(problem: Bundle, batch: Bundle, names: tuple[str, ...], v: dict[str, Array]) -> Array:
    return Rop(*_restricted(problem, batch, names), v)


@_compiled
def _pull(problem: Bundle, batch: Bundle, names: tuple[str, ...], u: Array) -> dict[str, Array]:
    return Lop(*_restricted(problem, batch, names), u)


@_compiled
def _rows(problem: Bundle, batch: Bundle, names: tuple[str, ...]) -> dict[str, Array]:
    source = _source(problem, batch, names)
    shape, params = source.mark.op.outputs[0].shape, source.model.params
    leaves = replicated(rows.Gradients.leaves)(source.rows())
    return {
        k: x.reshape(shape + x.shape[2:]).astype(params[k].aval.dtype) for k, x in leaves.items()
    }


@_compiled
def _squared_norms(problem: Bundle, batch: Bundle, names: tuple[str, ...]) -> Array:
    source = _source(problem, batch, names)

    def one_pass(index: Array) -> Array:
        return replicated(rows.Gradients.squared_norms)(source.rows(index[None]))[:, 0]

    passes = jnp.arange(source.count, dtype=jnp.int32)
    norms = (
        one_pass(passes[0])
        if source.count == 1
        else map_in_pieces(one_pass, passes, source.footprint).T
    )
    return norms.reshape(source.mark.op.outputs[0].shape)


@_compiled
def _kernel(first: tuple, second: tuple | None, names: tuple[str, ...]) -> Array:
    sides = [_source(*side, names).rows() for side in (first, second) if side]  # type: ignore[call-arg]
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
    if not callable(f):
        raise TypeError(
            f"f is a {type(f).__name__}. Pass the function f(params, *args) as the first argument."
        )
    params = as_arrays(params)
    if not (names := tuple(selection("wrt", wrt, params))):
        raise ValueError("wrt leaves out every parameter. Select at least one.")
    data = find_dataset(args, None)
    # NumPy's arrays go to the device once, and not with each product.
    problem, batch = jax.tree.map(
        jnp.asarray, (Bundle.of((f, params)), None if data else Bundle.of(args))
    )
    return Jacobian(problem, batch, Ordered(data) if data else None, names, Space.of(params))
