"""Finds the normal likelihoods whose variance is learned, and how the model gives it."""

from collections.abc import Collection

from jaxcurv._tracing import views
from jaxcurv._tracing.families import GAUSSIAN
from jaxcurv._tracing.graph import Node, Op, before, has_derivative, needed
from jaxcurv._tracing.model import Model

_BETWEEN = {"add", "mul", "square", "integer_pow", "sqrt", *views.RULES}


def learned(model: Model, trained: Collection[str]) -> tuple[int, ...]:
    """The numbers of the marks whose log variance depends on a `trained` parameter."""
    params, found = {model.params[name] for name in trained}, _log_variances(model)
    return tuple(i for i, v in found.items() if params & needed([v], has_derivative))


def cancelling(model: Model) -> set[Op]:
    """The operations of `log(exp(s)²)` and the like, by which a log variance is affine in `s`.

    The deviation may have a constant floor. A softplus is left out: in large units it is a ReLU,
    and an output layer's long steps would take some deviations to zero.
    """
    found = set()
    behind = needed(_log_variances(model).values(), lambda x: bool(x.op and x.op.name in _BETWEEN))
    for log in (x.op for x in behind if isinstance(x, Node) and x.op and x.op.name == "log"):
        chain = [log]
        while chain[-1] is log or chain[-1].name in _BETWEEN:
            moving = [x for x in chain[-1].inputs if x in model.dependent]
            if len(set(moving)) != 1 or moving[0].op is None:
                break
            chain.append(moving[0].op)
        found |= {*chain} if chain[-1].name == "exp" else set()
    return found


def _log_variances(model: Model) -> dict[int, Node]:
    """By the number of its mark, where each is stacked after the residual."""
    marks = ((i, x) for i, x in enumerate(model.marks) if x.loss is GAUSSIAN)
    stacks = ((i, before(x.emit.inputs[0], "transpose").op) for i, x in marks)
    return {i: op.inputs[-1] for i, op in stacks if op}
