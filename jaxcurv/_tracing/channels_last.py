"""Keeps convolutions fast inside loops and branches.

XLA's CPU compiler has a fast convolution for channels-last operands only. It transposes others to
fit at the top level of a program, but not in a loop's body, where they run many times slower. The
convolutions that reverse mode makes are never channels-last.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array, lax

from jaxcurv._core import compat
from jaxcurv._tracing.evaluate import Evaluator, Scope, rerun
from jaxcurv._tracing.graph import Op

# XLA's CPU convolution of few channels is slower than a sum of up to this many shifted images.
_THIN = 27


class _ChannelsLast(Evaluator):
    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if op.name != "conv_general_dilated" or op.outputs[0].aval.sharding.mesh.explicit_axes:
            return super().apply(op, args, scope)
        image, kernel, result = op.params["dimension_numbers"]
        last = len(image) - 1
        nhwc, hwio = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
        operands = [
            lax.transpose(args[0], (image[0], *image[2:], image[1])),
            lax.transpose(args[1], (*kernel[2:], kernel[1], kernel[0])),
        ]
        params = op.params | {"dimension_numbers": lax.ConvDimensionNumbers(nhwc, hwio, nhwc)}

        def convolve(*operands: Array) -> Array:
            return compat.bind(op.eqn.replace(params=params), list(operands))[0]

        if _is_thin(op):
            by_shifts = functools.partial(_by_shifts, op)
            y = lax.platform_dependent(*operands, cpu=by_shifts, default=convolve)
        else:
            y = convolve(*operands)
        return [lax.transpose(y, np.argsort([result[0], *result[2:], result[1]]).tolist())]


def _is_thin(op: Op) -> bool:
    """Whether `op` is a plain convolution of few channels with a small window."""
    (image, kernel), result = op.inputs, op.outputs[0]
    outputs = kernel.shape[op.params["dimension_numbers"][1][0]]
    return (
        op.params["feature_group_count"] == op.params["batch_group_count"] == 1
        and image.aval.dtype == result.aval.dtype == np.promote_types(result.aval.dtype, "float32")
        and 0 < kernel.size <= _THIN * outputs
        and result.size > 0
    )


def _by_shifts(op: Op, image: Array, kernel: Array) -> Array:
    """That convolution as a sum of shifted images, which XLA makes one loop of."""
    spacing = zip(op.params["padding"], op.params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in spacing), (0, 0, 0)]
    image, window = lax.pad(image, np.zeros((), image.dtype), padding), kernel.shape[:-2]
    dilation, strides = np.array(op.params["rhs_dilation"]), (1, *op.params["window_strides"], 1)
    spans = image.shape[1:-1] - dilation * np.subtract(window, 1)
    terms = []
    for *tap, channel in np.ndindex(kernel.shape[:-1]):
        start, stop = (dilation * tap).tolist(), (dilation * tap + spans).tolist()
        shifted = lax.slice(image, (0, *start, channel), (len(image), *stop, channel + 1), strides)
        terms.append(shifted * lax.broadcast_to_rank(kernel[*tap, channel], image.ndim))
    return functools.reduce(lax.add, terms)


def channels_last(f: Callable) -> Callable:
    """`rerun(f)`, with the same results from channels-last convolutions."""
    return rerun(f, _ChannelsLast, "conv_general_dilated")
