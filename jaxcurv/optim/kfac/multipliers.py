"""Finds the constants by which a model multiplies its layers, as in `sin(30 · (x W + b))`.

Such weights are in another unit, and so is their trust region. One of the usual size would let a
step of that layer turn its units by 30 times as much.
"""

import collections
import functools
import math

from jaxcurv._layers.linear import Tap
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing import axes, views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import CONTROL_FLOW, Node, Op, walk
from jaxcurv._tracing.model import Model

_LINEAR = {*views.RULES, *axes.PRODUCTS, *CONTROL_FLOW, "gather", "dynamic_slice", "select_n"}
_LINEAR |= {"add", "add_any", "sub", "mul", "div", "neg", "reduce_sum", "pad"}


def of_layers(plan: Plan) -> dict[str, float]:
    """By weight, the factor on it and on its results before their activation, if beyond twofold.

    An activation may have a lesser one of its own.
    A factor on a residual branch or on attention's queries is there for a sum, and does not count.
    """
    model = plan.model
    readers: dict[Node, list[Op]] = collections.defaultdict(list)
    for op in walk(model.program.ops):
        for node in dict.fromkeys(op.inputs):
            readers[node].append(op)

    @functools.cache
    def on_results(node: Node) -> float:
        """The largest on a way to an activation, or 0 if there is no such way."""
        return max((through(op, node) for op in readers[node]), default=0)

    def through(op: Op, node: Node) -> float:
        if own := _factor(op, node, model):
            return abs(own) * on_results(op.outputs[0])
        gates = op.name == "mul" and model.dependent.issuperset(op.inputs)
        return gates or op.name not in _LINEAR

    def of_use(tap: Tap) -> float:
        if tap.partner or tap.lookup:
            return 1
        on_weight = math.prod((literal(node) or 1) ** power for node, power in tap.scale)
        return abs(on_weight) * (on_results(tap.op.outputs[0]) or 1)

    found: dict[str, float] = {}
    for place, terms in plan.kronecker.items():
        name = place.weight.name
        found[name] = max(found.get(name, 0), *(of_use(use.tap) for use in terms.uses))
    return {name: x for name, x in found.items() if 0 < x < 1 / 2 or 2 < x < math.inf}


def _factor(op: Op, node: Node, model: Model) -> float | None:
    """That by which `op` multiplies `node`, if it only does that, rearranges it or adds a bias."""
    others = [x for x in op.inputs if x is not node]
    if op.name in (*views.RULES, "neg") and not others and len(op.outputs) == 1:
        return 1
    if op.name == "add" and len(others) == 1 and others[0] not in model.batched:
        return 1
    if op.name == "mul" and others:
        return literal(others[0])
    divisor = literal(op.inputs[1]) if op.name == "div" else None
    return 1 / divisor if divisor else None
