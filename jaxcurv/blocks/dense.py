"""A parameter that is an operand of `dot_general`: `@`, `einsum`, attention, experts."""

from jax import Array

from jaxcurv.blocks.linear import Linear, linear_use
from jaxcurv.tracing.program import Op
from jaxcurv.tracing.views import View


def dense(op: Op, index: int, view: View, size: int) -> Linear:
    """Contracted axes are inputs, the weight's free axes outputs, and batch axes a stack."""
    contracted, batch = op.params["dimension_numbers"]
    other = 1 - index
    free = [
        [i for i in range(len(node.shape)) if i not in (*contracted[side], *batch[side])]
        for side, node in enumerate(op.inputs)
    ]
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

    def arrange(x: Array) -> Array:
        return x.transpose(order).reshape(-1, len(offsets[0]), len(offsets[1]))

    return linear_use(
        "dense", op, index, view, size, offsets, channels, lambda x: x[other], arrange
    )
