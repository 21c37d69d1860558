"""Finds the parameters that enter a loss only once its examples are summed.

Those are learned weights of terms, a noise level outside the sum, or a prior's own.
"""

from collections.abc import Collection

from jaxcurv._core import compat
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import CONTROL_FLOW, Node, downstream, needed, walk
from jaxcurv._tracing.linearity import has_custom_vjp
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Term


def users(model: Model, names: Collection[str]) -> list[Term]:
    """The terms with no curvature that depend on these parameters, but for plain decay."""
    own = {model.params[name] for name in names}
    return [x for x in model.unmarked if not x.is_decay and own & needed([x.z])]


def among(model: Model, unused: Collection[str]) -> list[str]:
    """Those among the parameters on which no marked or recognised loss depends."""
    found = {name: own for name in unused if (own := users(model, [name]))}
    if not found:
        return []
    ops = list(walk(model.program.ops))
    later = downstream(ops, (x.op.outputs[0] for x in model.marks))
    hiding = [op for op in ops if op.name not in CONTROL_FLOW]
    if model.any_loss:  # Then only a call that was not entered can still hold examples' losses.
        hiding = [op for op in hiding if len(set(compat.primitives_within(op.eqn))) > 1]

    def is_data(node: Node) -> bool:
        own = node in model.batched or (node not in model.dependent and literal(node) is None)
        return own and node.size > 1 and node not in later

    def meets_data(name: str) -> bool:
        fed = downstream(ops, [model.params[name]])
        readers = (op for op in hiding if not fed.isdisjoint(op.inputs))
        return any(is_data(x) for op in readers for x in op.inputs if x not in fed)

    return [k for k, own in found.items() if all(x.penalty for x in own) or not meets_data(k)]


def may_ascend(model: Model, name: str) -> bool:
    """Whether its gradient is not the loss's derivative, as a Lagrange multiplier's is not.

    A softmax stops only the gradient of a maximum, which cancels.
    """
    ops, start = list(walk(model.program.ops)), [model.params[name]]
    fed = downstream(ops, start, lambda x: not (x.op and x.op.name == "reduce_max"))
    live = needed(model.program.outputs[:1])
    readers = [op for op in ops if op in live and not fed.isdisjoint(op.inputs)]
    readers = [op for op in readers if op.name not in CONTROL_FLOW]
    return any(op.name == "stop_gradient" for op in readers) or has_custom_vjp(readers)
