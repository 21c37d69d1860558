"""A stack of matrices of which each row meets one, picked by a traced index: a mixture of experts.

`w[ids]` is followed as a view whose offsets have two digits: the entry of the matrix, plus the
parameter's size times the number of the pick. The product that uses it tells them apart again.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core.linalg import Cap
from jaxcurv._layers import linear
from jaxcurv._layers.embedding import numbering, whole_axes
from jaxcurv._layers.linear import Linear, Route, Rows, Saved, Tap, Unsupported, linear_use
from jaxcurv._matrices.sums import Sums
from jaxcurv._tracing.axes import free_axes
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.views import View, strided


@dataclasses.dataclass(frozen=True, eq=False)
class Picked:
    """What a view of picked matrices remembers.

    Attributes:
        op: The `gather` or `dynamic_slice`.
        offsets: Those of the experts in the parameter.
        look_up: Gives the expert of each pick, or -1, from the operands of `op`.
    """

    op: Op
    offsets: np.ndarray
    look_up: Callable[[list], Array]


def is_routed(op: Op, index: int, view: View) -> bool:
    """Whether `op` picks whole matrices from `view`, or takes some that were."""
    if view.factor:
        return False
    if op.name in ("gather", "dynamic_slice") and not view.picked:
        return len(whole_axes(op, view)) > 1 and view.rank > 2
    return view.picked is not None or (op.name == "ragged_dot_general" and index == 1)


def route(op: Op, index: int, view: View, size: int) -> Linear | View:
    """The use that a routed operation makes of `view`, or the view that it gives."""
    if view.picked is None:
        return _ragged(op, view, size) if op.name == "ragged_dot_general" else _pick(op, view, size)
    if op.name != "dot_general":
        raise Unsupported(f"matrices are picked from it, and then pass through `{op.name}`")
    return _product(op, index, view, size)


def _pick(op: Op, view: View, size: int) -> View:
    whole = whole_axes(op, view)
    offsets, look_up = numbering(op, view, list(whole))
    matrix = {result: view.axes[axis] for axis, result in whole.items()}
    picks = strided([1 if i in matrix else n for i, n in enumerate(op.outputs[0].shape)])
    axes = [matrix.get(i, size * x) for i, x in enumerate(picks)]
    picked = Picked(op, offsets - offsets[0], look_up)
    return view.with_axes(axes, base=view.base + offsets[0], rank=len(whole), picked=picked)


def _product(op: Op, index: int, view: View, size: int) -> Linear:
    """A `dot_general` with picked matrices. Every axis along which the pick varies holds rows."""
    picked, other = view.picked, 1 - index
    firsts = [np.nanmin(x) for x in view.axes]
    axes = [x - first for x, first in zip(view.axes, firsts, strict=True)]
    first_pick, base = divmod(view.base + sum(firsts), size)
    contracted, batch = op.params["dimension_numbers"]
    free = [free_axes(op, side) for side in (0, 1)]
    rows = [i for i, x in enumerate(axes) if not np.any(x % size != 0)]
    entries = [x for i, x in enumerate(axes) if i not in rows] + [x for _, x in view.scans]
    hidden = picked.op.parent not in (None, *op.ancestors)
    if hidden or not set(batch[index]) <= set(rows) or any(np.nanmax(x) >= size for x in entries):
        raise Unsupported("the matrices picked from it are not each applied to rows of their own")

    # Rows run over the result's axes of rows, and then over the picks that the product sums.
    summed = [k for k, axis in enumerate(contracted[index]) if axis in rows]
    inputs = [k for k in range(len(contracted[index])) if k not in summed]
    outputs = [axis for axis in free[index] if axis not in rows]
    spread: list[list] = [[(axis, None) for axis in free[index] if axis in rows]]
    spread.insert(other, [(None, axis) for axis in free[other]])
    pairs: list = [
        *zip(batch[index], batch[other], strict=True),
        *spread[0],
        *spread[1],
        *((contracted[index][k], contracted[other][k]) for k in summed),
    ]
    shape = [op.inputs[other].shape[j] if i is None else len(axes[i]) for i, j in pairs]
    view = view.with_axes(axes, base=base)
    offsets = (
        picked.offsets,
        view.offsets([contracted[index][k] for k in inputs]),
        view.offsets(outputs),
    )

    def arrange(x: Array) -> Array:
        own = [j for _, j in pairs if j is not None]
        x = x.transpose(*own, *(contracted[other][k] for k in inputs))
        x = x.reshape(*(1 if j is None else n for (_, j), n in zip(pairs, shape, strict=True)), -1)
        return jnp.broadcast_to(x, (*shape, x.shape[-1])).reshape(-1, 1, x.shape[-1])

    def experts(indices: list) -> Array:
        picks = first_pick + view.offsets([i for i, _ in pairs if i is not None]) / size
        own = [1 if i is None else n for (i, _), n in zip(pairs, shape, strict=True)]
        ids = picked.look_up([None, *indices]).ravel()
        if not np.array_equal(picks, np.arange(len(ids))):
            ids = ids[picks.astype(np.int32)]
        return jnp.broadcast_to(ids.reshape(own), shape).ravel()

    first = len(batch[index]) + (len(free[0]) if index else 0)
    channels = {first + free[index].index(axis): axes[axis] for axis in outputs}
    use = linear_use("experts", op, index, view, size, offsets, channels, arrange=arrange)
    copies = math.prod(len(axes[contracted[index][k]]) for k in summed)
    return _routed(use, Route(tuple(picked.op.inputs[1:]), experts, copies))


def _ragged(op: Op, view: View, size: int) -> Linear:
    """`lax.ragged_dot`, whose rows come sorted by expert."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    contracted, batch = numbers.dot_dimension_numbers
    plain = [len(node.shape) for node in op.inputs] == [2, 3, 1] and not batch[0]
    plain = plain and (tuple(contracted[0]), tuple(numbers.lhs_ragged_dimensions)) == ((1,), (0,))
    if not plain or op.params.get("group_offset") is not None:
        raise Unsupported("its `ragged_dot_general` is not a plain `ragged_dot`")
    (stack,), (inputs,) = numbers.rhs_group_dimensions, contracted[1]
    offsets = [view.axes[axis] for axis in (stack, inputs, 3 - stack - inputs)]

    def experts(sizes: list) -> Array:
        ends, rows = jnp.cumsum(sizes[0]), jnp.arange(op.inputs[0].shape[0])
        return jnp.where(rows < ends[-1], jnp.sum(rows[:, None] >= ends[None], 1), -1)

    use = linear_use(
        "experts", op, 1, view, size, offsets, {1: offsets[2]}, arrange=lambda x: x[:, None]
    )
    return _routed(use, Route((op.inputs[2],), experts))


def _routed(use: Linear, route: Route) -> Linear:
    return dataclasses.replace(use, tap=dataclasses.replace(use.tap, route=route))


def _unsorted(tap: Tap, saved: Saved, g: Array, keep_all: bool) -> Rows:
    """The rows of all experts together, as if there were one."""
    assert tap.route
    together = dataclasses.replace(tap, stack=1, row_axes=(*tap.row_axes, g.ndim))
    g = jnp.broadcast_to(g[..., None], (*g.shape, tap.route.copies))
    return linear.read_rows(together, saved, g, keep_all)


def read_rows(tap: Tap, saved: Saved, g: Array, keep_all: bool) -> Rows:
    """Every row for every expert, and zero but for its own."""
    assert saved.experts is not None
    own = (saved.experts[:, None] == jnp.arange(tap.stack)[None])[..., None]
    return jax.tree.map(lambda x: jnp.where(own, x, 0), _unsorted(tap, saved, g, keep_all))


def summarize(tap: Tap, saved: Saved, g: Array, keep_all: bool, cap: Cap) -> Sums:
    """Each expert's sums, at no more than twice the work of one dense layer.

    The rows are sorted by expert and read in pieces of an even share. An expert's last piece is
    partly masked, so there are at most twice as many pieces as experts.
    """
    assert saved.experts is not None
    rows, experts = _unsorted(tap, saved, g, keep_all), jnp.arange(tap.stack)
    order = jnp.argsort(jnp.where(saved.experts < 0, tap.stack, saved.experts))
    counts = jnp.sum(saved.experts[:, None] == experts[None], 0)
    share = max(1, math.ceil(len(order) / tap.stack))
    pieces = -(-counts // share)
    starts, last = jnp.cumsum(counts) - counts, jnp.cumsum(pieces)

    @jax.jit
    def one(piece: Array) -> tuple[Array, Sums]:
        expert = jnp.minimum(jnp.sum(piece >= last), tap.stack - 1)
        within = (piece - last[expert] + pieces[expert]) * share + jnp.arange(share)
        taken = order.at[starts[expert] + within].get(mode="clip")
        own = (within < counts[expert])[:, None, None]
        return expert, linear.summarize(
            tap, jax.tree.map(lambda x: jnp.where(own, x[taken], 0), rows), cap
        )

    def add(total: Sums, piece: Array) -> tuple[Sums, None]:
        expert, sums = one(piece)
        return jax.tree.map(lambda x, y: x.at[expert].add(y[0]), total, sums), None

    numbers = jnp.arange(2 * tap.stack - 1)
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x).repeat(tap.stack, 0), one(numbers[0])[1])
    return lax.scan(add, zeros, numbers)[0]
