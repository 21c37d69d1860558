"""A parameter that is a table: its input rows are one-hot, so `A` is diagonal."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._layers.linear import Linear, Unsupported, linear_use, widen
from jaxcurv._matrices.regions import find_region
from jaxcurv._tracing.graph import Op, lengths
from jaxcurv._tracing.views import View, outer_sum


def embedding(op: Op, index: int, view: View, size: int) -> Linear:
    """Rows picked by `gather` or `dynamic_slice`. The axis that is taken whole holds features."""
    whole = whole_axes(op, view)
    if not whole:
        raise Unsupported(f"`{op.name}` picks something other than rows from it")
    feature = max(whole)
    vocabulary, look_up = numbering(op, view, [feature])
    offsets = np.zeros(1), vocabulary, view.axes[feature]
    channels = {whole[feature]: view.axes[feature]}
    return linear_use(
        "embedding", op, index, view, size, offsets, channels, arrange=_column, look_up=look_up
    )


def whole_axes(op: Op, view: View) -> dict[int, int]:
    """The axes that `gather` or `dynamic_slice` takes whole, each with its place in the result."""
    shape, sizes = op.inputs[0].shape, op.params["slice_sizes"]
    kept, result_axes = list(range(len(shape))), list(range(len(shape)))
    if op.name == "gather":
        numbers = op.params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept, result_axes = [i for i in kept if i not in dropped], numbers.offset_dims
    whole = [axis for axis in view.varying if axis in kept and sizes[axis] == shape[axis]]
    whole = whole or [axis for axis in kept if shape[axis] == 1]
    return {axis: result_axes[kept.index(axis)] for axis in whole}


def numbering(op: Op, view: View, whole: list[int]) -> tuple[np.ndarray, Callable[[list], Array]]:
    """The offsets of the parts that span the axes `whole`, and which of them `op` takes."""
    shape, sizes = op.inputs[0].shape, op.params["slice_sizes"]
    offsets = view.offsets([axis for axis in range(len(shape)) if axis not in whole])
    vocabulary, ids = np.unique(offsets, return_inverse=True)
    ids = np.where(np.isnan(offsets), -1, ids).astype(np.int32)
    ids = ids.reshape([1 if axis in whole else n for axis, n in enumerate(shape)])
    narrow = tuple(1 if axis in whole else n for axis, n in enumerate(sizes))

    def look_up(args: list) -> Array:
        # The same operation on the rows' numbers tells which rows it takes, out of bounds too.
        if op.name == "dynamic_slice":
            return lax.dynamic_slice(jnp.asarray(ids), args[1:], narrow)
        numbers, mode = op.params["dimension_numbers"], op.params["mode"]
        return lax.gather(jnp.asarray(ids), args[1], numbers, narrow, mode=mode, fill_value=-1)

    return vocabulary, look_up


def positions(op: Op, index: int, view: View, shape: tuple[int, ...], cut: bool) -> Linear | None:
    """A table that is added to the activations, a row at each position; `None` if it is not one.

    The block covers the whole table, so that it does not depend on the sequence's length. If the
    table is `cut` to that length, as a bias of attention is, its rows may be cut too.
    """
    width, size = shape[-1], math.prod(shape)
    features = [i for i, x in enumerate(view.axes) if np.array_equal(x, np.arange(width))]
    if cut and not features:
        fitting = [i for i, x in enumerate(view.axes) if x.max() < width and len(set(x)) == len(x)]
        features = sorted(fitting, key=lambda i: len(view.axes[i]))
    if width == 1 or not features:
        return None
    feature = features[-1]
    axes = [np.zeros(1) if i == feature else x for i, x in enumerate(view.axes)]
    ids = (view.base + outer_sum(axes).reshape([len(x) for x in axes])) / width
    count = size // width // math.prod(lengths(scan for scan, _ in view.scans))
    if np.nanmax(ids) >= count or np.nanmax(ids % 1) > 0:
        return None
    narrow = [1 if i == feature else n for i, n in enumerate(op.outputs[0].shape)]

    def look_up(args: list) -> Array:
        return jnp.broadcast_to(np.nan_to_num(ids, nan=-1).astype(np.int32), narrow)

    view = view.with_axes(view.axes, base=0.0)
    offsets = np.zeros(1), np.arange(count) * float(width), view.axes[feature]
    channels = {feature: view.axes[feature]}
    use = linear_use(
        "embedding", op, index, view, size, offsets, channels, arrange=_column, look_up=look_up
    )
    if len(view.axes[feature]) == width:
        return use
    base, (stack, rows, _) = use.region.offsets()
    whole = find_region(view.source, size, base - base % width, (stack, rows, np.arange(width)))
    return widen(use, whole) if whole else None


def _column(ids: Array) -> Array:
    return ids.reshape(-1, 1, 1)
