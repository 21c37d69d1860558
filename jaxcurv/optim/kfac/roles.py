"""What the step rule needs to know of the model, read off its trace."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxcurv._core import replicas
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing import axes, views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.families import GAUSSIAN, OF_LOSSES
from jaxcurv._tracing.graph import (
    CONTROL_FLOW,
    Node,
    Op,
    before,
    behind,
    downstream,
    lengths,
    needed,
    walk,
)
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Mark
from jaxcurv.optim.kfac import divisors, links, multipliers, recurrences, saturation, variances

_JOINING = {"concatenate", "stack", "pad", "dynamic_update_slice", "scatter", "select_n"}
# These mask a missing target.
_JOINING |= {"eq", "ne", "is_finite", "not"}
_REARRANGING = {*views.RULES} - _JOINING
SUMMING = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum"}
SUMMING |= {"scatter-add", "scatter_add", "fft", "real", "imag"}
_PICKING = {"gather", "dynamic_slice"}
MOVING = {*_REARRANGING, *_PICKING, *_JOINING, *CONTROL_FLOW}
_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div"}
_EXPONENTIAL = {"exp", "exp2", "expm1", "log", "log1p"}
_PRODUCTS = {"mul", "div", *axes.PRODUCTS}


@dataclasses.dataclass(frozen=True)
class Roles:
    """Which parameters get a trust region of another kind, and what the loss is made of.

    Attributes:
        tables: The parameters whose rows are looked up.
        picks: For others from which the batch picks, as in `bias[user]`, how many numbers.
        depths: Those of `recurrences.depths`.
        divisors: The `divisors.entries`.
        multipliers: Those of `multipliers.of_layers`.
        linear: Those in which the marked outputs are affine, such as an output layer's, but for
            their `links`.
        last: Those, and the last layers under an `identity_loss` or an exponential.
        offsets: The biases among those in which the loss is exponential, cross-entropies aside.
        located: The `offsets` of layers that give both a location and the log of its scale.
        terms: The number of marked losses in a batch, over all replicas, padding included.
        scored: Whether a marked loss is a score function, whose value says nothing about a step.
        saturating: The share of the losses whose curvature vanishes as they fall.
        penalised: Whether the loss has a penalty on the parameters.
        partial: Whether it has another term that gives no curvature.
        separate: The `linear` ones whose outputs each have a loss of their own, so `G` is diagonal.
        variances: The numbers of the marks that are normal likelihoods with a learned variance.
        rectified: The `linear` ones behind a rectifier. An output that falls below its bend on all
            examples has no gradient left.
    """

    tables: frozenset[str] = frozenset()
    picks: Mapping[str, int] = dataclasses.field(default_factory=dict)
    depths: Mapping[str, int] = dataclasses.field(default_factory=dict)
    divisors: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    multipliers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    linear: frozenset[str] = frozenset()
    last: frozenset[str] = frozenset()
    offsets: frozenset[str] = frozenset()
    located: frozenset[str] = frozenset()
    terms: int = 1
    scored: bool = False
    saturating: Any = 0
    penalised: bool = False
    partial: bool = False
    separate: frozenset[str] = frozenset()
    variances: tuple[int, ...] = ()
    rectified: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        plan: Plan,
        trained: Collection[str] = (),
        weighed: bool = False,
        axis_name: replicas.AxisName = None,
    ) -> "Roles":
        """Unless the losses are `weighed` on the plan's batch, each mark counts alike.

        A variance is learned if it depends on a `trained` parameter.
        """
        ops = [mark.op for mark in plan.model.marks]
        terms = sum(math.prod(lengths(op.scans)) * op.outputs[0].size for op in ops)
        affine, rectifying = links.links(plan.model)
        linear = _linear(plan.model, affine)
        exponents = _exponents(plan.model)
        unbounded = [x for x in plan.model.marks if exponents or x.loss in OF_LOSSES]
        last = _linear(plan.model, affine | _after_layers(plan.model, unbounded))
        offsets = last.intersection(exponents, trained)
        looked_up, picked = tables(plan), picks(plan, axis_name)
        return cls(
            tables=looked_up,
            picks=picked,
            depths=recurrences.depths(plan.model),
            divisors=divisors.entries(plan.model),
            multipliers={k: x for k, x in multipliers.of_layers(plan).items() if k not in linear},
            linear=linear,
            last=last,
            offsets=offsets.difference(looked_up, picked),
            located=offsets and offsets & _located(plan.model),
            terms=terms * replicas.replica_count(axis_name),
            scored=any(mark.loss.scored for mark in plan.model.marks),
            saturating=saturation.share(plan.model, weighed, axis_name),
            penalised=any(term.penalty for term in plan.model.terms),
            partial=any(not x.penalty for x in plan.model.unmarked),
            separate=_separate(plan.model, linear, affine),
            variances=variances.learned(plan.model, trained),
            rectified=linear - (_linear(plan.model, affine - rectifying) if rectifying else linear),
        )


def tables(plan: Plan) -> frozenset[str]:
    """The parameters whose rows are looked up."""
    return frozenset(
        place.weight.name
        for place, terms in plan.kronecker.items()
        if any(use.tap.lookup for use in terms.direct)
    )


def picks(plan: Plan, axis_name: replicas.AxisName) -> dict[str, int]:
    """How many numbers the batch picks, over all replicas, from each parameter that is no layer.

    Those are entries or rows: of the parameter, or of what is made of it with no data.
    """
    model, found = plan.model, collections.Counter[str]()
    names = {model.params[k]: k for k in plan.probed if model.params[k].size > 1}
    for op in (op for op in walk(model.program.ops) if names and op.name in _PICKING):
        table, *ids = op.inputs
        by_batch = table not in model.batched and not model.batched.isdisjoint(ids)
        if by_batch and sum(n > 1 for n in op.params["slice_sizes"]) < 2:
            count = math.prod(lengths(op.scans)) * op.outputs[0].size
            for node in names.keys() & needed([table]):
                found[names[node]] += count * replicas.replica_count(axis_name)
    return dict(+found)


def _origin(node: Node) -> Node:
    """The value that `node` only rearranges, or that control flow passes on to it."""
    node = before(node, *_REARRANGING)
    return _origin(node.links[0]) if len(node.links) == 1 else node


def _is_no_layer(model: Model) -> Callable[[Node], bool]:
    """Tells whether a value depends on the parameters, and is no product of a weight with data."""
    params = set(model.params.values())

    def test(node: Node) -> bool:
        if node.op is None or node.op.name not in _PRODUCTS:
            return node in model.dependent
        own = [x for x in node.op.inputs if x in model.dependent]
        if node.op.name in axes.PRODUCTS:
            return bool(own) and model.batched.issuperset(own)
        scales = any(literal(x) is not None for x in node.op.inputs)
        return bool(own) and (scales or params.isdisjoint(map(_origin, own)))

    return test


def _after_layers(model: Model, marks: list[Mark]) -> set[Op]:
    """The operations from the outputs of those `marks` back to the last layers."""
    passes = _is_no_layer(model)
    found = behind([x.emit.inputs[0] for x in marks], passes)
    return {x.op for x in found if x.op and not x.links and passes(x)}


def _exponents(model: Model) -> set[str]:
    """The parameters that reach an exponential or a logarithm in the loss through no layer."""
    passes, marks = _is_no_layer(model), [x for x in model.marks if not saturation.saturates(x)]
    ends = behind(model.program.outputs[:1], passes)
    found = behind([x for x in ends if x.op and x.op.name in _EXPONENTIAL], passes)
    found &= behind([x.emit.inputs[0] for x in marks], passes)
    return {name for name, node in model.params.items() if node in found}


def _located(model: Model) -> set[str]:
    """The parameters behind both factors of a product such as `|z₀ - y| exp(-z₁)` in the loss.

    Inside another exponential it is left out: there it may be a mixture's unused component, whose
    curvature is small for lack of data, and not for its unit.
    """
    passes, found = _is_no_layer(model), set[Node]()
    ends = behind(model.program.outputs[:1], passes)
    exponentials = {x for x in ends if x.op and x.op.name in _EXPONENTIAL and passes(x)}
    for node in set(ends) - behind(exponentials, passes):
        if node.op and node.op.name in ("mul", "div") and passes(node):
            one, other = (behind([x], passes) for x in node.op.inputs)
            if exponentials.isdisjoint(one) != exponentials.isdisjoint(other):
                found |= one & other
    return {name for name, node in model.params.items() if node in found}


def _linear(model: Model, affine: set[Op]) -> frozenset[str]:
    """Walks back from the marked outputs. Whatever feeds any other operation is not linear.

    Those of `links.links` count as `affine`.
    """
    params = set(model.params.values())

    def is_weight(node: Node) -> bool:
        return _origin(node) in params

    pending, reached = list(map(links.outputs, model.marks)), set()
    others: list[Node] = []
    while pending:
        node = pending.pop()
        if node in reached:
            continue
        reached.add(node)
        if node.op is not None and node.op in affine:
            pending += node.op.inputs
        elif node.links:
            pending += node.links
        elif node.op is not None and node.op.name in _REARRANGING | _JOINING | SUMMING:
            pending += node.op.inputs
        elif node.op is not None and node.op.name in _PICKING and not is_weight(node.op.inputs[0]):
            pending.append(node.op.inputs[0])
            others += node.op.inputs[1:]
        elif node.op is not None and node.op.name in _PRODUCTS:
            x, y = node.op.inputs[:2]
            for own, other in [(x, y)] if node.op.name == "div" else [(x, y), (y, x)]:
                if (is_weight(own) and not is_weight(other)) or other not in model.dependent:
                    pending.append(own)
            others += [x for x in node.op.inputs if x not in pending]
        elif node not in params:
            others.append(node)
    linear = reached - needed(others)
    return frozenset(name for name, node in model.params.items() if node in linear)


def _separate(model: Model, linear: frozenset[str], affine: set[Op]) -> frozenset[str]:
    """The `linear` weights with one product, of whose outputs no loss depends on more than one."""
    outputs = [mark.emit.inputs[0] for mark in model.marks]
    # A normal's mean and log variance share a loss, but have no curvature between them.
    joint = {x.emit.inputs[0] for x in model.marks if x.loss is not GAUSSIAN}
    live = needed(outputs)
    ops = [op for op in walk(model.program.ops) if op in live]

    def is_separate(weight: Node) -> bool:
        fed, products = downstream(ops, [weight]), 0
        for op in ops:
            own = [x for x in op.inputs if x in fed]
            if not own or op.name in MOVING or op in affine:
                continue
            if op.name in axes.PRODUCTS and _origin(own[0]) is weight:
                products += 1
            elif len(own) > 1 or op.name not in _ELEMENTWISE:
                return False
        return products == 1 and all(z.shape[-1] == 1 for z in joint if z in fed)

    return frozenset(name for name in linear if is_separate(model.params[name]))
