"""A parameter that is the filter of a convolution, whose input rows are its patches."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core.linalg import Cap
from jaxcurv._core.pieces import sum_in_loop
from jaxcurv._core.trees import PyTree
from jaxcurv._layers.linear import Linear, Rows, Saved, Tap, Unsupported, linear_use, read_rows
from jaxcurv._tracing.example_axis import SINGLE, Examples
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.views import View, factorize

# Patches of up to this many numbers are built at once, however small the image.
_SMALL = 2**18


def convolution(op: Op, index: int, view: View, size: int) -> Linear:
    """Any rank, stride, padding, dilation and layout. Each feature group is a matrix of a stack."""
    if index == 0:
        raise Unsupported("it is the input of a convolution, not the filter")
    if op.params["batch_group_count"] != 1:
        raise Unsupported("its convolution has batch groups")
    _, (out_axis, in_axis, *window_axes), result_spec = op.params["dimension_numbers"]
    groups = op.params["feature_group_count"]
    split = factorize(view.axes[out_axis], groups)
    if split is None:
        raise Unsupported("its filters are spread unevenly over the groups of a convolution")
    offsets = split[0], view.offsets([*window_axes, in_axis]), split[1]

    def arrange(image: Array) -> Array:
        return _patches(op, _padded(op, image))

    channels = {result_spec[1]: view.axes[out_axis]}
    return linear_use("conv", op, index, view, size, offsets, channels, arrange=arrange)


def _geometry(op: Op) -> list[tuple[int, int, int]]:
    """The window's size, stride and dilation along each axis of space."""
    window = [op.inputs[1].shape[axis] for axis in op.params["dimension_numbers"][1][2:]]
    return list(zip(window, op.params["window_strides"], op.params["rhs_dilation"], strict=True))


def _padded(op: Op, image: Array) -> Array:
    """The image as the window sees it, in the layout `(batch, *space, channels)`."""
    batch, channels, *space = op.params["dimension_numbers"][0]
    spacing = zip(op.params["padding"], op.params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in spacing), (0, 0, 0)]
    return lax.pad(image.transpose(batch, *space, channels), jnp.zeros((), image.dtype), padding)


def _patches(op: Op, x: Array) -> Array:
    """From a padded image to `(rows, groups, window × channels)`, in the result's order of rows."""
    batch, _, *space = op.params["dimension_numbers"][2]
    groups = op.params["feature_group_count"]
    for axis, (size, stride, dilation) in enumerate(_geometry(op), start=1):
        span = x.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        x = jnp.stack([lax.slice_in_dim(x, i, i + span, stride, axis) for i in starts], -2)
    x = x.transpose(*np.argsort([batch, *space]).tolist(), *range(len(space) + 1, x.ndim))
    x = x.reshape(-1, math.prod(x.shape[len(space) + 1 : -1]), groups, x.shape[-1] // groups)
    return x.swapaxes(1, 2).reshape(len(x), groups, -1)


def _positions(op: Op) -> list[int]:
    return [op.outputs[0].shape[axis] for axis in op.params["dimension_numbers"][2][2:]]


def _tile(tap: Tap, cap: Cap) -> list[int]:
    """The extent in space of a tile whose patches take no more room than the layer does anyway."""
    image, result = tap.op.inputs[0], tap.op.outputs[0]
    room = max(
        _SMALL, max(image.size, result.size) // 4, tap.stack * math.prod(cap.shape(tap.width))
    )
    positions = _positions(tap.op)
    each = tap.num_rows // math.prod(positions) * tap.stack * tap.width
    count = max(1, room // each)
    tile: list[int] = []
    for n in reversed(positions):
        tile.insert(0, math.ceil(n / math.ceil(n / count)))
        count = max(1, count // n)
    return tile


def is_large(tap: Tap, cap: Cap) -> bool:
    """Whether `tap` is on a convolution whose patches should not be built all at once."""
    if tap.kind != "conv" or all(size == 1 for size, _, _ in _geometry(tap.op)):
        return False
    return tap.num_rows > 0 and _tile(tap, cap) != _positions(tap.op)


def pool(tap: Tap, rows: Rows) -> Rows:
    """The sum of the rows of each image, for a result whose batch comes before its space."""
    images = tap.op.outputs[0].shape[tap.row_axes[0]]
    return jax.tree.map(lambda x: x.reshape(images, -1, *x.shape[1:]).sum(1), rows)


def can_pool(tap: Tap, examples: Examples | None) -> bool:
    """Whether `pool` keeps apart the `examples` in the convolution's result."""
    batch = tap.op.params["dimension_numbers"][2][0]
    return examples is not None and examples != SINGLE and examples.axis == batch == tap.row_axes[0]


def sum_over_tiles(
    f: Callable[[Rows], PyTree], tap: Tap, saved: Saved, g: Array, keep_all: bool, cap: Cap
) -> PyTree:
    """The sum of `f` of the rows of each tile of positions, whose patches are built in turn.

    Tiles divide space and not the batch, which may be sharded over devices.
    """
    op, tile, positions = tap.op, _tile(tap, cap), _positions(tap.op)
    space = op.params["dimension_numbers"][2][2:]
    counts = [math.ceil(n / size) for n, size in zip(positions, tile, strict=True)]
    on_tile = dataclasses.replace(tap, arrange=functools.partial(_patches, op))

    def one(image: Array, g: Array, index: Array) -> PyTree:
        fresh: list[Array] = []
        corner = _unravel(index, counts)
        for i, (window, stride, dilation) in enumerate(_geometry(op)):
            # The last tile moves back to fit, and leaves out the rows of the one before.
            first = corner[i] * tile[i]
            start = jnp.minimum(first, positions[i] - tile[i])
            span = (tile[i] - 1) * stride + (window - 1) * dilation + 1
            image = lax.dynamic_slice_in_dim(image, start * stride, span, i + 1)
            g = lax.dynamic_slice_in_dim(g, start, tile[i], space[i])
            if positions[i] % tile[i]:
                others = [axis for axis in range(g.ndim) if axis != space[i]]
                fresh.append(jnp.expand_dims(jnp.arange(tile[i]) >= first - start, others))
        keep: Array | bool = keep_all
        if fresh:
            shape = [n if axis in tap.row_axes else 1 for axis, n in enumerate(g.shape)]
            mask = jnp.broadcast_to(functools.reduce(jnp.logical_and, fresh), shape)
            g, keep = jnp.where(mask, g, 0), keep_all and mask.reshape(-1, 1, 1)
        return f(read_rows(on_tile, saved._replace(source=image), g, keep))

    return sum_in_loop(functools.partial(one, _padded(op, saved.source), g), math.prod(counts))


def _unravel(index: Array, shape: Sequence[int]) -> list[Array]:
    return [index // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]
