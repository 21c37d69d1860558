"""Keeps convolutions fast inside loops and branches.

XLA's CPU compiler has a fast convolution for channels-last operands only. It transposes others to
fit at the top level of a program, but not in a loop's body, where they run many times slower. The
convolutions that reverse mode makes are never channels-last.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxcurv._tracing import compat
from jaxcurv._tracing.evaluate import Evaluator, Scope, read
from jaxcurv._tracing.graph import Op, build, needed, walk, writes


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
    """`f`, a function of arrays, with the same results from channels-last convolutions."""

    def call(*args: Any) -> Any:
        compiled = jax.jit(lambda *args: f(*args))
        jaxpr, outline = jax.make_jaxpr(compiled, return_shape=True)(*args)
        program = build(jaxpr)
        if all(op.name != "conv_general_dilated" for op in walk(program.ops)):
            return compiled(*args)
        scope: dict = dict(zip(program.inputs, jax.tree.leaves(args), strict=True))
        _ChannelsLast(needed(program.outputs + writes(program))).run(program, scope)
        return jax.tree.unflatten(
            jax.tree.structure(outline), [read(scope, y) for y in program.outputs]
        )

    return call
