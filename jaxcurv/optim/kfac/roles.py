"""What the step rule needs to know of the model, read off its trace."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxcurv._core import linalg, replicas
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing import axes
from jaxcurv._tracing.families import BY_NAME, POISSON
from jaxcurv._tracing.graph import Node, lengths, needed
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Mark

_REARRANGING = {
    *("reshape", "transpose", "squeeze", "slice", "broadcast_in_dim", "convert_element_type"),
    *("copy", "sharding_constraint", "reshard", "pvary"),
}
_SUMMING = {"add", "add_any", "sub", "neg", "reduce_sum", "concatenate", "select_n"}
_PRODUCTS = {"mul", "div", *axes.PRODUCTS}


@dataclasses.dataclass(frozen=True)
class Roles:
    """Which parameters get a trust region of another kind, and what the loss is made of.

    Attributes:
        tables: The parameters whose rows are looked up.
        linear: Those in which the marked outputs are affine, such as an output layer's.
        terms: The number of marked losses in this replica's batch, padding included.
        scored: Whether a marked loss is a score function, whose value says nothing about a step.
        saturating: The share of cross-entropies, whose curvature vanishes with them, in the losses'
            weights. It is `None` if there are none.
        logits: The same for those, and for the losses whose curvature grows exponentially with
            their outputs, as that of a log rate does.
        losses_per_row: The most losses that one row of an output layer feeds, and at least 1.
    """

    tables: frozenset[str]
    linear: frozenset[str]
    terms: int
    scored: bool
    saturating: Any
    logits: Any
    losses_per_row: float

    @classmethod
    def of(cls, plan: Plan, weighed: bool = False, axis_name: replicas.AxisName = None) -> "Roles":
        """Unless the losses are `weighed` on the plan's batch, each mark counts alike."""
        tables = (
            place.weight.name
            for place, terms in plan.kronecker.items()
            if any(use.tap.lookup for use in terms.direct)
        )
        ops = [mark.op for mark in plan.model.marks]
        terms = sum(math.prod(lengths(op.scans)) * op.outputs[0].size for op in ops)
        marks = plan.model.marks

        def share(flags: list[bool]) -> Any:
            if all(flags) or not any(flags) or not weighed:
                return sum(flags) / len(flags) or None
            sums = jnp.stack(
                [abs(w).sum().astype(jnp.float32) for w in plan.model.weights(axis_name)]
            )
            sums = replicas.pmean(sums, axis_name)
            return linalg.ratio(jnp.sum(sums, where=jnp.array(flags)), sums.sum())

        saturating = share([x.loss.saturates for x in marks])
        logits = share([x.loss.saturates or _is_exponential(x) for x in marks])
        linear = _linear(plan.model)
        widths = [x.weight.shape[2] for x in plan.kronecker if x.weight.name in linear]
        per_row = max([1, *widths]) / max([1, *map(classes, plan.model.marks)])
        kinds = any(x.loss.scored for x in marks), saturating, logits
        return cls(frozenset(tables), linear, terms, *kinds, max(per_row, 1))


def classes(mark: Mark) -> float:
    """The outputs that feed one loss: a softmax takes all its classes."""
    return mark.emit.inputs[0].size / max(mark.op.outputs[0].size, 1)


def _is_exponential(mark: Mark) -> bool:
    """Whether the loss's slope is a thousand times as steep at outputs of ±20 as at ±10."""
    if mark.loss.link or mark.loss.scored:
        return False

    def slope(z: float) -> float:
        values = (z, *[1] * len(mark.emit.inputs))
        operands = (
            jnp.full(x.shape, y, x.aval.dtype)
            for x, y in zip(mark.emit.inputs, values, strict=False)
        )
        return float(abs(mark.loss.gradient(*operands)).max())

    if mark.loss.name in BY_NAME:
        return mark.loss is POISSON
    with jax.core.eval_context():
        return any(slope(2 * z) > 1e3 * slope(z) for z in (-10.0, 10.0))


def _linear(model: Model) -> frozenset[str]:
    """Walks back from the marked outputs. Whatever feeds any other operation is not linear."""
    params = set(model.params.values())

    def is_weight(node: Node) -> bool:
        while node.op is not None and node.op.name in _REARRANGING:
            node = node.op.inputs[0]
        return node in params

    pending, reached, others = [mark.emit.inputs[0] for mark in model.marks], set(), []
    while pending:
        node = pending.pop()
        if node in reached:
            continue
        reached.add(node)
        if node.op is not None and node.op.name in _REARRANGING | _SUMMING:
            pending += node.op.inputs
        elif node.op is not None and node.op.name in _PRODUCTS:
            x, y = node.op.inputs[:2]
            for own, other in [(x, y)] if node.op.name == "div" else [(x, y), (y, x)]:
                if (is_weight(own) and not is_weight(other)) or not params & needed([other]):
                    pending.append(own)
            others += [x for x in node.op.inputs if x not in pending]
        elif node not in params:
            others.append(node)
    linear = reached - needed(others)
    return frozenset(name for name, node in model.params.items() if node in linear)
