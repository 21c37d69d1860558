"""Finds what lies between an output layer and its loss, and leaves it an output layer all the same.

That is a clip or a soft cap far from zero, a `log_softmax` before a cross-entropy, or a rectifier
such as a softplus. As an inner layer, the one before would take thousands of small batches to reach
large targets, and would never be scaled down. A sigmoid or an exponential is left out: where it is
flat, an output layer's steps are too long.

An `identity_loss` marks losses and not outputs, so the loss function itself lies between. What has
no unit of its own, such as `abs` or a sum, counts as a link there.
"""

from typing import NamedTuple

from jaxcurv._tracing import views
from jaxcurv._tracing.families import OF_LOSSES
from jaxcurv._tracing.graph import CONTROL_FLOW, Node, Op, before, needed
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Mark, profiles
from jaxcurv.optim.kfac import variances

_AFFINE = {"add", "sub", "neg", "mul", "div", "select_n", "pad", "gather", "dynamic_slice"}
_AFFINE |= {*views.RULES}
_UNITLESS = {"abs", "max", "min", "clamp", "square", "integer_pow", "sqrt"}
_UNITLESS |= {"reduce_sum", "reduce_max", "reduce_min"}


class Links(NamedTuple):
    """The operations that count as affine, and those of them that are rectifiers'."""

    affine: set[Op]
    rectifying: set[Op]


def links(model: Model) -> Links:
    """Only what leaves each output to itself may lie between a bend and a loss."""
    cancelling = variances.cancelling(model)
    found = Links(set(cancelling), set())
    for mark in model.marks:
        _follow(mark, model.dependent, cancelling, found)
    return found


def _follow(mark: Mark, moving: set[Node], cancelling: set[Op], found: Links) -> None:
    """Adds those of `mark` to `found`."""
    pending, seen = [outputs(mark)], set()
    while pending:
        node = pending.pop()
        if node in seen or node not in moving:
            continue
        seen.add(node)
        if bend := profiles.bend(node, moving):
            base, rectifies = bend
            between = needed([node]) - needed([base])
            ops = {x for x in between if isinstance(x, Op) and x.name not in CONTROL_FLOW}
            found.affine.update(ops)
            # The floor of a deviation bends its logarithm, but far from where it is used.
            found.rectifying.update(ops if rectifies and ops.isdisjoint(cancelling) else ())
            pending.append(base)
        elif node.links:
            pending += node.links
        elif node.op and mark.loss in OF_LOSSES and _has_no_unit(node.op):
            found.affine.add(node.op)
            pending += node.op.inputs
        elif node.op and (node.op.name in _AFFINE or node.op in cancelling):
            pending += node.op.inputs


def _has_no_unit(op: Op) -> bool:
    return op.name in _UNITLESS or (op.name == "mul" and op.inputs[0] is op.inputs[1])


def outputs(mark: Mark) -> Node:
    """Those of `mark`, before any shift of all of a softmax's logits alike."""
    found = mark.emit.inputs[0]
    while mark.loss.link == "softmax":
        node = before(found, "reshape", "convert_element_type")
        if not (node.op and node.op.name == "sub" and node.shape[-1:] == found.shape[-1:]):
            break
        logits, shift = node.op.inputs
        if shift.shape[-1:] != (1,):
            break
        found = logits
    return found
