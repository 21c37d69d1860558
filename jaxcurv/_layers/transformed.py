"""A weight that is transformed before its layer, as by weight norm or into a complex matrix.

No tap reads its rows, so its factors come from its own gradients `Γ`: `A ∝ ΣΓΓᵀ` and `G ∝ ΣΓᵀΓ`.
That product has the two partial traces of the true block, and is one step of power iteration
towards the nearest Kronecker product (Morwani and others, 2024). It is an approximation whichever
axes count as inputs, so the layer that the weight reaches only suggests them.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.regions import Region
from jaxcurv._matrices.sums import Sums
from jaxcurv._tracing import axes
from jaxcurv._tracing.example_axis import Flow
from jaxcurv._tracing.graph import Node, Op


def _sides(op: Op, index: int) -> tuple[list[int], list[int]]:
    """The axes of a product's operand that are inputs, and those that are outputs."""
    if op.name == "conv_general_dilated":
        outputs, *inputs = op.params["dimension_numbers"][1]
        return (inputs, [outputs]) if index else ([], [])
    return list(op.params["dimension_numbers"][0][index]), axes.free_axes(op, index)


def is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a parameter of this shape has two axes to factor."""
    return sum(n > 1 for n in shape) > 1


def find(name: str, node: Node, flow: Flow, examples: int) -> tuple[Place, int] | None:
    """The block of a parameter with at least two long axes, and the rows that it has in a batch."""
    if not is_matrix(node.shape):
        return None
    long = [axis for axis, n in enumerate(node.shape) if n > 1]
    inputs, outputs, rows = long[:-1], long[-1:], examples
    pending, seen = [(node, {axis: axis for axis in long})], {node}
    while pending:
        value, origin = pending.pop(0)
        for op, index in flow.users[value]:
            if op.name in ("dot_general", "conv_general_dilated"):
                a, g = ([origin[i] for i in side if i in origin] for side in _sides(op, index))
                if a and g:
                    inputs, outputs, pending = sorted(a), sorted(g), []
                    others = math.prod(node.shape[i] for i in origin.values() if i not in a)
                    rows = max(op.outputs[0].size // others, 1)
                    break
            for result in (x for x in op.outputs if x not in seen and not x.links):
                kept = {i: axes.kept_axis(result, index, i) for i in range(len(result.shape))}
                if len(own := {i: origin[j] for i, j in kept.items() if j in origin}) > 1:
                    seen.add(result)
                    pending.append((result, own))
    stack = [axis for axis in range(len(node.shape)) if axis not in inputs + outputs]
    shape = tuple(math.prod(node.shape[i] for i in side) for side in (stack, inputs, outputs))
    bounds = tuple((0, n) for n in node.shape)
    return Place(name, Region(name, node.shape, bounds, (*stack, *inputs, *outputs), shape)), rows


def partial_traces(gradient: Array, cap: linalg.Cap) -> tuple[Array, Array]:
    """`ΓΓᵀ` and `ΓᵀΓ` for a stack of matrices."""
    return cap.gram(gradient.transpose(2, 0, 1)), cap.gram(gradient.transpose(1, 0, 2))


def as_sums(left: Array, right: Array, rows: int) -> Sums:
    """The sums of `rows` inputs of mean square 1, whose block has these partial traces."""
    trace, inputs = linalg.trace(left), left.shape[1]
    a = linalg.scale(left, linalg.ratio(rows * inputs, trace))
    return Sums(a, jnp.where(trace > 0, rows, 0).astype(trace.dtype), right / inputs)
