"""A parameter that is the filter of a convolution, whose input rows are its patches."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._layers.linear import Linear, Unsupported, linear_use
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.views import View, factorize


def convolution(op: Op, index: int, view: View, size: int) -> Linear:
    """Any rank, stride, padding, dilation and layout. Each feature group is a matrix of a stack."""
    if index == 0:
        raise Unsupported("it is the input of a convolution, not the filter")
    if op.params["batch_group_count"] != 1:
        raise Unsupported("its convolution has batch groups")
    image_spec, (out_axis, in_axis, *window_axes), result_spec = op.params["dimension_numbers"]
    groups = op.params["feature_group_count"]
    split = factorize(view.axes[out_axis], groups)
    if split is None:
        raise Unsupported("its filters are spread unevenly over the groups of a convolution")
    offsets = split[0], view.offsets([*window_axes, in_axis]), split[1]
    window = [len(view.axes[axis]) for axis in window_axes]
    # Rows go in the order in which the result has them.
    row_order = np.argsort([result_spec[0], *result_spec[2:]]).tolist()

    def arrange(image: Array) -> Array:
        image = image.transpose(image_spec[0], *image_spec[2:], image_spec[1])
        x = _patches(op, image, window)
        x = x.transpose(*row_order, *range(len(row_order), x.ndim))
        x = x.reshape(-1, int(np.prod(window)), groups, image.shape[-1] // groups)
        return x.swapaxes(1, 2).reshape(len(x), groups, -1)

    channels = {result_spec[1]: view.axes[out_axis]}
    return linear_use("conv", op, index, view, size, offsets, channels, lambda x: x[0], arrange)


def _patches(op: Op, image: Array, window: list[int]) -> Array:
    """From `(batch, *space, channels)` to `(batch, *positions, *window, channels)`."""
    spacing = zip(op.params["padding"], op.params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in spacing), (0, 0, 0)]
    x = lax.pad(image, jnp.zeros((), image.dtype), padding)
    geometry = zip(window, op.params["window_strides"], op.params["rhs_dilation"], strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, start=1):
        span = x.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        x = jnp.stack([lax.slice_in_dim(x, i, i + span, stride, axis) for i in starts], -2)
    return x
