"""Finds the rectifiers that keep a model's predictions positive, such as a last softplus or ReLU.

They are affine but for a bend, so the layer before one is an output layer all the same. As an inner
layer it would take thousands of small batches to reach large targets, and never be scaled down.
A sigmoid or an exponential is left out: where it is flat, an output layer's steps are too long.
"""

from jaxcurv._tracing import views
from jaxcurv._tracing.graph import CONTROL_FLOW, Op, downstream, needed, walk
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import profiles

_AFFINE = {"add", "sub", "neg", "mul", "div", *views.RULES}


def operations(model: Model) -> set[Op]:
    """Theirs. Only what leaves each output to itself may lie between one and a loss."""
    moving = downstream(list(walk(model.program.ops)), model.params.values())
    pending, seen, found = [mark.emit.inputs[0] for mark in model.marks], set(), set()
    while pending:
        node = pending.pop()
        if node in seen or node not in moving:
            continue
        seen.add(node)
        if base := profiles.rectifier(node, moving):
            found |= needed([node]) - needed([base])
        elif node.links:
            pending += node.links
        elif node.op and node.op.name in _AFFINE:
            pending += node.op.inputs
    return {x for x in found if isinstance(x, Op) and x.name not in CONTROL_FLOW}
