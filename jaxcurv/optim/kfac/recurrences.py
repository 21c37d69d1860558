"""Finds the weights that multiply their own results, with nothing bounded in between.

Those of a ReLU or a linear recurrence do. The outputs are then of a high power in them, so a short
step can take a stable recurrence to one that explodes. A `tanh` or a gate prevents that.
"""

import collections
import math

from jaxcurv._tracing import axes, views
from jaxcurv._tracing.graph import Node, Op, behind, downstream, lengths, walk
from jaxcurv._tracing.model import Model

BOUNDED = {"tanh", "logistic", "erf", "atan"}
SQUASHING = {*BOUNDED, "exp"}
_ENTRYWISE = {*views.RULES, "add", "sub", "neg", "mul", "div", "select_n"}
_ENTRYWISE -= {"concatenate", "stack", "slice", "split", "unstack"}


def depths(model: Model) -> dict[str, int]:
    """How often each such parameter does, in a `scan` or unrolled, if that is over four times.

    A second derivative of a network passes that often through each of its weights.
    """
    ops, names = list(walk(model.program.ops)), {x: name for name, x in model.params.items()}
    uses: dict[str, list[tuple[Op, Node]]] = collections.defaultdict(list)
    for op in (op for op in ops if op.name in ("mul", *axes.PRODUCTS)):
        for own, other in op.inputs[:2], op.inputs[1::-1]:
            made = () if own in model.batched else behind([own], _keeps_entries)
            for weight in (x for x in made if x in names and x.size in (1, own.size)):
                uses[names[weight]].append((op, other))

    def times(own: list[tuple[Op, Node]]) -> int:
        return sum(math.prod(lengths(op.scans)) for op, _ in own)

    def depth(own: list[tuple[Op, Node]]) -> int:
        results = [op.outputs[0] for op, _ in own]
        fed = downstream(ops, results, lambda x: not (x.op and x.op.name in SQUASHING))
        later = [(op, x) for op, x in own if x in fed]
        # The first of unrolled uses is fed by none.
        return times(later) + (not any(op.scans for op, _ in later))

    found = {name: depth(own) for name, own in uses.items() if times(own) > 4}
    return {name: n for name, n in found.items() if n > 4}


def _keeps_entries(node: Node) -> bool:
    """Whether it may still be a weight: rearranged, scaled, shifted or masked."""
    return bool(node.op and node.op.name in _ENTRYWISE)
