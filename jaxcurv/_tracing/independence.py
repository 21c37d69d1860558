"""Proves where the cotangent of each example's part of a value comes from that example alone.

Batch norm, for one, makes each example's outputs depend on every example's rows. There one backward
pass of the whole batch no longer gives the examples' own gradients.
"""

from jaxcurv._tracing import example_axis
from jaxcurv._tracing.example_axis import Examples, Flow
from jaxcurv._tracing.graph import Node, Op, has_derivative
from jaxcurv._tracing.model import Model

# These leave an axis as it is, once it is known to have kept its length.
_KEEPING = """
abs acos acosh add add_any asin asinh atan atan2 atanh broadcast_in_dim cbrt clamp complex
concatenate conj convert_element_type copy copy_p cos cosh digamma div dot_general dynamic_slice
dynamic_update_slice erf erf_inv erfc exp exp2 expm1 imag integer_pow lgamma log log1p logistic mark
max min mul name neg pow pvary real reduce_max reduce_min reduce_precision reduce_prod reduce_sum
rem reshape reshard rsqrt select_n sharding_constraint sin sinh slice split sqrt square squeeze
stack sub tan tanh tile transpose unstack one_minus_square
"""


def _keeps(op: Op, index: int, axis: int) -> bool:
    """Whether `op` treats apart the indices along this `axis` of an operand."""
    params = op.params
    if op.name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        return axis != params["axis"]
    if op.name == "rev":
        return axis not in params["dimensions"]
    if op.name == "pad":
        return tuple(params["padding_config"][axis]) == (0, 0, 0)
    if op.name.startswith("reduce_window_"):
        return params["window_dimensions"][axis] == 1 and params["padding"][axis] == (0, 0)
    if op.name == "conv_general_dilated":
        return params["batch_group_count"] == 1
    if op.name == "gather":
        return axis not in params["dimension_numbers"].collapsed_slice_dims
    if op.name in ("scatter", "scatter-add"):
        return index == 0
    return op.name in _KEEPING.split()


class Independence:
    """The values of a model with one mark whose cotangents keep the examples apart."""

    def __init__(self, model: Model, flow: Flow) -> None:
        (mark,) = model.marks
        self.flow, self.single = flow, mark.examples == 1
        self.places: dict[Node, Examples | None] = {}
        pending: list = [(mark.emit.inputs[0], Examples(0, 1, mark.examples))]
        while pending and not self.single:
            node, place = pending.pop()
            if node in self.places:
                if self.places[node] in (place, None):
                    continue
                place = None
            self.places[node] = place
            if has_derivative(node):
                sources = node.links or (node.op.inputs if node.op else [])
                pending += [(x, _before(node, place, x, i)) for i, x in enumerate(sources)]

    def holds_at(self, node: Node) -> bool:
        """Whether each example's part of `node`, or its copy of a shared one, is its own."""
        if self.single or node not in self.places:
            return True
        if node in self.flow.places:
            return self.places[node] == self.flow.places[node]
        return all(self.holds_after(op) for op, _ in self.flow.users[node])

    def holds_after(self, op: Op) -> bool:
        """The same, for every result of `op`."""
        return all(map(self.holds_at, op.outputs))


def _before(node: Node, place: Examples | None, source: Node, index: int) -> Examples | None:
    found = place and example_axis._before(node, place, source, index)
    passed_on = node.links or node.op is None
    return found if found and (passed_on or _keeps(node.op, index, found.axis)) else None  # type: ignore[arg-type]
