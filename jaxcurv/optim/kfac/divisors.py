"""Finds the entries of parameters that must not reach zero, such as a temperature or a deviation.

The loss has a pole there, or is not defined beyond. Its curvature grows without bound on the way,
so steps by older factors would cross. A step may therefore take only a share off such an entry, as
if its logarithm were learned.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from jaxcurv._tracing import views
from jaxcurv._tracing.constants import exponent, literal
from jaxcurv._tracing.graph import Node, Op, behind, has_derivative, walk
from jaxcurv._tracing.model import Model

_PARTS = {"slice", "split", "unstack"}


def entries(model: Model) -> dict[str, np.ndarray]:
    """For each parameter that has any, a mask of them.

    They are those whose root or logarithm is taken, and those that reach the marked outputs by no
    other way than a pole. Another way may remove the pole, as in Box and Cox's `(xᵃ - 1) / a`.
    """
    names = {node: name for name, node in model.params.items()}

    @functools.cache
    def view(node: Node) -> views.View | None:
        """Where a parameter's entries lie in `node`, if it holds nothing else."""
        if node in names:
            return views.whole(names[node], node.shape)
        if len(node.links) == 1 and node.links[0].shape == node.shape:
            return view(node.links[0])
        if node.op and node.op.name in views.RULES and len(node.op.inputs) == 1:
            own = view(node.op.inputs[0])
            return own and dict(views.rearrange(own, node.op, 0) or ()).get(node)
        return None

    def reached(roots: Iterable[Node], follow: Callable[[Node], bool]) -> list[views.View]:
        found = behind(roots, lambda x: follow(x) and not view(x))
        return [own for x in found if (own := view(x))]

    keeps, ops = functools.partial(_keeps_zeros, model), list(walk(model.program.ops))
    poles = {op: own for op in ops if (x := _singular(op)) and (own := reached([x], keeps))}
    rooted = [op.inputs[0] for op in ops if op.name == "log" or (exponent(op) or 0) % 1]
    positive = reached(rooted, lambda x: keeps(x) and not _drops_signs(x))
    found = [*positive, *(x for own in poles.values() for x in own)]
    if not found:
        return {}
    outputs = [x.emit.inputs[0] for x in model.marks]
    numerators = [op.inputs[0] for op in poles if op.name == "div"]
    others = reached([*outputs, *numerators], lambda x: x.op not in poles and has_derivative(x))
    masks = {x.source: np.zeros(model.params[x.source].shape, bool) for x in found}
    for group, flag in (found, True), (others, False), (positive, True):
        for part in (x for x in group if x.source in masks):
            masks[part.source].flat[views.entries(part)] = flag
    return {name: x for name, x in masks.items() if x.any()}


def _singular(op: Op) -> Node | None:
    """The operand at whose zero `op` is infinite."""
    if op.name == "div":
        return op.inputs[1]
    return op.inputs[0] if op.name == "log" or (exponent(op) or 0) < 0 else None


def _drops_signs(node: Node) -> bool:
    """Whether it is not negative even if its operands are."""
    if (op := node.op) is None:
        return False
    squares = op.name == "mul" and all(literal(x) is None for x in op.inputs)
    return squares or op.name in ("abs", "max", "clamp") or (exponent(op) or 1) % 2 == 0


def _keeps_zeros(model: Model, node: Node) -> bool:
    """Whether any entry of its operands may make it zero, but for a floor or a `+ 1e-8`."""
    if node.op is None or node.links:
        return len(node.links) == 1
    name, constants = node.op.name, [x for x in map(literal, node.op.inputs) if x is not None]
    if name == "add":
        return any(abs(x) <= 1e-3 for x in constants)
    if name == "gather":
        return node.op.inputs[1] in model.batched
    if name in ("mul", "div", "max", "min", "clamp"):
        return bool(constants) or (name == "mul" and node not in model.batched)
    return name in {*views.RULES, "abs", "neg"} - _PARTS or (exponent(node.op) or 0) > 0
