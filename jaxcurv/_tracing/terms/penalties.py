"""Tells the terms that read the parameters directly from those that read data or layers."""

import math
from collections.abc import Iterable, Mapping

from jaxcurv._tracing import axes, views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, needed
from jaxcurv._tracing.terms.editing import operands, operation

_AFFINE = {*views.RULES, "add", "add_any", "sub", "neg", "reduce_sum", "pad", "cumsum", "gather"}
_POLYNOMIAL = _AFFINE | {"mul", "div", "dot_general", "integer_pow", "square", "select_n"}
_WHOLE = {*views.RULES, "complex", "neg"} - {"mark", "slice", "split", "unstack", "tile"}


def is_direct(node: Node, moving: set[Node], quadratic_forms: bool = False) -> bool:
    """Whether `node`, which reads no batch, has neither a layer nor data that it closes over.

    A layer multiplies a parameter by a constant array or by an activation. Data are a constant
    array over which a parameter is spread. With `quadratic_forms`, a polynomial passes anyhow.
    """
    behind = [x for x in needed([node], moving.__contains__) if x in moving]
    if quadratic_forms and all(operation(x) in ("", *_POLYNOMIAL) for x in behind):
        return True
    for x in behind:
        name, inputs = operation(x), operands(x)
        moved = [y for y in inputs if y in moving]
        data = any(y.size > 1 and y not in moving and literal(y) is None for y in inputs)
        if x.links and not name:
            return False
        if data and (name in axes.PRODUCTS or any(y.size < x.size for y in moved)):
            return False
        multiplies = name in ("mul", *axes.PRODUCTS) and len(set(moved)) == 2
        if multiplies and any(y.size > 1 and not _is_affine(y, moving) for y in moved):
            return False
    return True


def _is_affine(node: Node, moving: set[Node]) -> bool:
    def keeps(x: Node) -> bool:
        scales = operation(x) in ("mul", "div") and not moving.issuperset(operands(x))
        return scales or operation(x) in ("", *_AFFINE)

    return all(keeps(x) for x in needed([node], moving.__contains__) if x in moving)


def whole_parameters(node: Node, params: Mapping[Node, str]) -> tuple[list[str], bool]:
    """The parameters whose entries `node` holds, each once and all with one factor, if it holds
    nothing else; and whether a constant is taken off them."""
    shifted, pending = False, [node]
    while operation(node) in ("mul", "div", "add", "sub") or (
        operation(node) in _WHOLE and len(operands(node)) == 1
    ):
        name, inputs = operation(node), operands(node)
        own = [x for x in inputs if not params.keys().isdisjoint(needed([x]))]
        others = [x for x in inputs if x not in own]
        if len(own) != 1 or own[0].size != node.size or (name == "div" and own[0] is inputs[1]):
            return [], False
        if name in ("mul", "div") and others[0].size > 1 and literal(others[0]) is None:
            return [], False
        shifted |= name in ("add", "sub") and literal(others[0]) != 0
        pending = [node := own[0]]
    names = []
    while pending:
        if (node := pending.pop()) in params:
            names.append(params[node])
        elif operation(node) in _WHOLE and _entries(operands(node), node):
            pending += operands(node)
        else:
            return [], False
    return (names, shifted) if len(set(names)) == len(names) else ([], False)


def _entries(inputs: Iterable[Node], node: Node) -> bool:
    sizes = [x.size for x in inputs]
    return operation(node) == "complex" or math.fsum(sizes) == node.size
