"""A parameter that is an operand of `dot_general`: `@`, `einsum`, attention, experts."""

import dataclasses

import numpy as np
from jax import Array

from jaxcurv._layers.linear import Linear, Partner, Unsupported, linear_use
from jaxcurv._tracing.axes import free_axes
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.views import View, strided


def dense(op: Op, index: int, view: View, size: int) -> Linear:
    """Contracted axes are inputs, the weight's free axes outputs, and batch axes a stack."""
    contracted, batch = op.params["dimension_numbers"]
    other = 1 - index
    free = [free_axes(op, side) for side in (0, 1)]
    # A weight that is only broadcast along a batch axis is one matrix, and that axis holds rows.
    shared = [k for k, axis in enumerate(batch[index]) if view.repeats(axis)]
    stack = [k for k in range(len(batch[index])) if k not in shared]
    view = view.with_axes(view.axes, base=view.origin_along([batch[index][k] for k in shared]))
    groups = [batch[index][k] for k in stack], contracted[index], free[index]
    offsets = [view.offsets(axes) for axes in groups]

    first = len(batch[index]) + (len(free[0]) if index else 0)
    channels = {k: view.axes[batch[index][k]] for k in stack}
    channels |= {first + i: view.axes[axis] for i, axis in enumerate(free[index])}
    rows = [batch[other][k] for k in shared] + free[other]
    order = [*rows, *(batch[other][k] for k in stack), *contracted[other]]

    shape = -1, len(offsets[0]), len(offsets[1])

    def arrange(x: Array) -> Array:
        return x.transpose(order).reshape(shape)

    view, offsets, partner = _factor(view, offsets) if view.factor else (view, offsets, None)
    return linear_use(
        "dense", op, index, view, size, offsets, channels, arrange=arrange, partner=partner
    )


def _factor(view: View, offsets: list[np.ndarray]) -> tuple[View, list[np.ndarray], Partner]:
    """Reads `x @ (A @ B)` as `(x @ A) @ B`, for whichever of the two `view` follows."""
    assert view.factor
    own, product, index = view.factor
    contracted = [axes[0] for axes in product.params["dimension_numbers"][0]]
    free = strided(product.outputs[0].shape)
    kept, inner = own.axes[1 - contracted[index]], own.axes[contracted[index]]
    for outputs in (False, True):
        expected = np.zeros(1), free[index ^ outputs], free[1 - (index ^ outputs)]
        if all(map(np.array_equal, offsets, expected)):
            partner = Partner(product.inputs[1 - index], contracted[1 - index], comes_first=outputs)
            sides = [inner, kept] if outputs else [kept, inner]
            own = dataclasses.replace(own, scale=own.scale + view.scale)
            return own, [offsets[0], *sides], partner
    raise Unsupported("its product with another parameter is used other than as one matrix")
