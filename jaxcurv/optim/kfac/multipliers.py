"""Finds the factors by which a model multiplies its layers, as in SIREN's `sin(30 · (x W + b))`.

Such weights are in another unit, and so is their trust region. Around any other activation a factor
tells no unit: `softplus(100 z) / 100` is nearly a ReLU, and `15 tanh(z / 15)` nearly `z`.
"""

import math

from jaxcurv._layers.linear import Tap
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing import views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, Op, before, walk
from jaxcurv._tracing.model import Model


def of_layers(plan: Plan) -> dict[str, float]:
    """By weight, the constant factor on it, times that on its way into a sine, if beyond twofold.

    It is infinite if the second is learned.
    """
    frequencies = _frequencies(plan.model)

    def of_use(tap: Tap) -> float:
        if tap.partner or tap.lookup:
            return 1
        found = abs(math.prod((literal(node) or 1) ** power for node, power in tap.scale))
        if not (later := frequencies.get(tap.op.outputs[0])):
            return found
        made = before(tap.op.inputs[1 - tap.operand], "reshape", "convert_element_type").op
        on_inputs = [literal(x) or 1 for x in made.inputs] if made and made.name == "mul" else []
        return found * max(abs(math.prod(on_inputs)) * later, 1)

    found: dict[str, float] = {}
    for place, terms in plan.kronecker.items():
        name = place.weight.name
        found[name] = max(found.get(name, 0), *(of_use(use.tap) for use in terms.uses))
    return {name: x for name, x in found.items() if not 1 / 2 <= x <= 2}


def _frequencies(model: Model) -> dict[Node, float]:
    """For each value that enters a sine, but for factors and shifts, the largest such factor."""
    found: dict[Node, float] = {}
    for op in reversed(list(walk(model.program.ops))):
        later = max((found.get(x, 0) for x in op.outputs), default=0)
        if op.name in ("sin", "cos"):
            found[op.inputs[0]] = max(found.get(op.inputs[0], 0), 1)
        for node in op.inputs if later else ():
            found[node] = max(found.get(node, 0), _through(model, op, node, later))
    return found


def _through(model: Model, op: Op, node: Node, later: float) -> float:
    """The factor on an operand, given the `later` one on the result; 0 past any other operation."""
    others = [x for x in op.inputs if x is not node]
    if op.name in ("add", "sub") and model.batched.issuperset(op.inputs) and later == math.inf:
        # A residual branch may start at zero, and then its weights tell no unit.
        return 1
    if op.name in (*views.RULES, "neg", "add", "sub"):
        return later
    if others and (op.name == "mul" or (op.name == "div" and op.inputs[0] is node)):
        if others[0] in model.dependent:
            return math.inf
        return later * abs(literal(others[0]) or 1) ** (1 if op.name == "mul" else -1)
    return 0
