"""Keeps convolutions fast inside loops and branches.

XLA's CPU compiler has a fast convolution for channels-last operands only. It transposes others to
fit at the top level of a program, but not in a loop's body, where they run many times slower. The
convolutions that reverse mode makes are never channels-last.
"""

from collections.abc import Callable

import numpy as np
from jax import lax

from jaxcurv._tracing import compat
from jaxcurv._tracing.evaluate import Evaluator, Scope, rerun
from jaxcurv._tracing.graph import Op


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
        (y,) = compat.bind(op.eqn.replace(params=params), operands)
        return [lax.transpose(y, np.argsort([result[0], *result[2:], result[1]]).tolist())]


def channels_last(f: Callable) -> Callable:
    """`rerun(f)`, with the same results from channels-last convolutions."""
    return rerun(f, _ChannelsLast, "conv_general_dilated")
