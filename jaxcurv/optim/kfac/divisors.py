"""Finds the parameters at whose zero the loss has a pole, such as a temperature or a deviation.

The curvature grows without bound on the way there, so steps by older factors would cross it. So
a step may take only a share off each entry, as if its logarithm were learned.
"""

from jaxcurv._tracing import views
from jaxcurv._tracing.constants import exponent, literal
from jaxcurv._tracing.graph import Node, Op, behind, walk
from jaxcurv._tracing.model import Model

# Each entry of the result is zero where its operand's is, and no entry is left out.
_KEEPING = {*views.RULES, "abs", "neg", "mul"} - {"slice", "split", "unstack"}


def names(model: Model) -> frozenset[str]:
    """Those that reach the marked outputs by no other way than a denominator or a logarithm.

    Another way may remove the pole, as in Box and Cox's `(xᵃ - 1) / a`.
    """
    params, poles, found = set(model.params.values()), set[Op](), set[Node]()
    for op in walk(model.program.ops):
        if (x := _singular(op)) and x not in model.batched:
            own = params & behind([x], _keeps_zeros)
            poles |= {op} if own else set()
            found |= own
    if found:
        numerators = [op.inputs[0] for op in poles if op.name == "div"]
        outputs = [x.emit.inputs[0] for x in model.marks]
        found -= behind([*outputs, *numerators], lambda x: x.op not in poles)
    return frozenset(name for name, node in model.params.items() if node in found)


def _singular(op: Op) -> Node | None:
    """The operand at whose zero `op` is infinite."""
    if op.name == "div":
        return op.inputs[1]
    return op.inputs[0] if op.name == "log" or (exponent(op) or 0) < 0 else None


def _keeps_zeros(node: Node) -> bool:
    """Whether it is zero where its operands are, but for a guard such as `+ 1e-8` or a floor."""
    if node.op is None or node.links:
        return len(node.links) == 1
    name, constants = node.op.name, [x for x in map(literal, node.op.inputs) if x is not None]
    if name == "add":
        return any(abs(x) <= 1e-3 for x in constants)
    guarded = name in ("max", "min", "clamp", "div") and bool(constants)
    return guarded or name in _KEEPING or (exponent(node.op) or 0) > 0
