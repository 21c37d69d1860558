"""Finds the factors by which a model multiplies its layers, as in SIREN's `sin(30 · (x W + b))`.

Such weights are in another unit, and so is their trust region. Around any other activation a factor
tells no unit: `softplus(100 z) / 100` is nearly a ReLU, and `15 tanh(z / 15)` nearly `z`.
"""

import collections
import functools
import math

from jaxcurv._layers.linear import Tap
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing import views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, Op, before, walk


def of_layers(plan: Plan) -> dict[str, float]:
    """By weight, the constant factor on it, times that on its way into a sine, if beyond twofold.

    It is infinite if the second is learned.
    """
    readers: dict[Node, list[Op]] = collections.defaultdict(list)
    for op in walk(plan.model.program.ops):
        for node in dict.fromkeys(op.inputs):
            readers[node].append(op)

    @functools.cache
    def frequency(node: Node) -> float:
        """The largest factor on a way into a sine, or 0 if there is none."""
        return max((through(op, node) for op in readers[node]), default=0)

    def through(op: Op, node: Node) -> float:
        if op.name in ("sin", "cos"):
            return 1
        later = (own := _factor(op, node)) and max(map(frequency, op.outputs))
        return own * later if later else 0

    def of_use(tap: Tap) -> float:
        if tap.partner or tap.lookup:
            return 1
        found = abs(math.prod((literal(node) or 1) ** power for node, power in tap.scale))
        if not (later := frequency(tap.op.outputs[0])):
            return found
        made = before(tap.op.inputs[1 - tap.operand], "reshape", "convert_element_type").op
        on_inputs = [literal(x) or 1 for x in made.inputs] if made and made.name == "mul" else []
        return found * max(abs(math.prod(on_inputs)) * later, 1)

    found: dict[str, float] = {}
    for place, terms in plan.kronecker.items():
        name = place.weight.name
        found[name] = max(found.get(name, 0), *(of_use(use.tap) for use in terms.uses))
    return {name: x for name, x in found.items() if not 1 / 2 <= x <= 2}


def _factor(op: Op, node: Node) -> float:
    """That by which `op` multiplies `node`, or 0 if it does more than scale, shift or rearrange."""
    others = [literal(x) for x in op.inputs if x is not node]
    if op.name in (*views.RULES, "neg", "add", "sub"):
        return 1
    if others and (op.name == "mul" or (op.name == "div" and op.inputs[0] is node)):
        return abs(others[0]) ** (1 if op.name == "mul" else -1) if others[0] else math.inf
    return 0
