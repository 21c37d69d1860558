"""`where(taken, x, stop_gradient(x))`, which has the value of `x` and not always its derivative.

Users freeze weights with it, and `vmap` puts it before each branch of a `cond`.
"""

import functools

import numpy as np

from jaxcurv._tracing.constants import known_entries
from jaxcurv._tracing.graph import Node, Op, before, has_derivative, needed, walk
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.views import View


def _origin(node: Node) -> Node:
    """What `node` is a broadcast of."""
    return before(node, "broadcast_in_dim", "transpose")


class Guards:
    """Tells when a tap after such a selection still gives the parameter's gradient."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.outside = functools.cache(self._outside)

    def follow(self, op: Op, index: int, view: View) -> View | None:
        """What the result of a `select_n` holds of `view`, if it can stand for the parameter."""
        other = op.inputs[3 - index].op if len(op.inputs) == 3 and index else None
        if not other or other.name != "stop_gradient" or other.inputs != [op.inputs[index]]:
            return None
        taken = _origin(op.inputs[0])
        if index == 2 and taken.op and taken.op.name == "eq":
            # If the branch's results are selected by the same index, an example that does not
            # take it sends back no cotangent anyway.
            which, case = taken.op.inputs
            number = known_entries(case)
            known = not case.shape and not np.isnan(number)
            if known and op.outputs[0] not in self.outside(_origin(which), int(number)):
                return view
        if taken.shape:
            return None
        return view.with_axes(view.axes, scale=(*view.scale, (taken, index - 1)))

    def _outside(self, which: Node, case: int) -> set:
        """What cotangents reach without passing through this case of a selection by `which`."""
        ops = [op for op in walk(self.model.program.ops) if op.name == "select_n"]
        joins = {op for op in ops if _origin(op.inputs[0]) is which}
        roots = [mark.emit.inputs[0] for mark in self.model.marks]
        roots += [x for op in joins for i, x in enumerate(op.inputs[1:]) if i != case]
        return needed(roots, lambda node: has_derivative(node) and node.op not in joins)
