"""Follows the axis of examples back from the marks, and finds where shared values meet it.

Each path from a value to a marked loss makes a claim about that value: where it has the loss's
examples, or that it mixes them. A value has a place only if all of its claims agree.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxcurv._core import compat
from jaxcurv._tracing import axes, rules
from jaxcurv._tracing.axes import BROADCASTING
from jaxcurv._tracing.graph import Node, Op, Program, has_derivative, walk
from jaxcurv._tracing.model import Model

_ROOTS = {"rsqrt", "sqrt", "pow"}


class Examples(NamedTuple):
    """Index `i` along `axis` belongs to example `i // inner % number`."""

    axis: int
    inner: int
    number: int


class Mixed(NamedTuple):
    """The claim that an entry may reach any of a loss's `number` examples.

    Attributes:
        pooled: The axes over which the value is summed before it does.
        normalises: Whether a root is taken of that sum, as of batch norm's variance.
        weight: Whether the value goes into the weight of a layer.
    """

    number: int
    pooled: frozenset[int] = frozenset()
    normalises: bool = False
    weight: bool = False


Claim = Examples | Mixed
Claims = dict[Node, set[Claim]]
Sources = Callable[[Node, Claim], Iterable[tuple[Node, Claim]]]

# All of a value that serves losses of one example belongs to that example.
SINGLE = Examples(0, 1, 1)


def _spread(starts: Iterable[tuple[Node, Claim]], sources: Sources) -> Claims:
    claims: Claims = defaultdict(set)
    pending = list(starts)
    while pending:
        node, claim = pending.pop()
        if claim not in claims[node]:
            claims[node].add(claim)
            pending += sources(node, claim)
    return claims


def _agreed(claims: set[Claim], normalises: bool = False) -> Examples | None:
    """The one place that `claims` give the examples, which only batch norm may mix."""
    if {claim.number for claim in claims} == {1}:
        return SINGLE
    places = [claim for claim in claims if isinstance(claim, Examples)]
    others = [claim for claim in claims if isinstance(claim, Mixed)]
    if len(places) != 1:
        return None
    (place,) = places
    pooled = all(x.number == place.number and place.axis in x.pooled for x in others)
    normalised = normalises or any(x.normalises for x in others)
    return place if not others or (pooled and normalised) else None


def _by_value(node: Node, claim: Claim) -> Iterator[tuple[Node, Claim]]:
    """What `claim` says of the values from which `node` is computed."""
    for writer in node.writers:
        yield from ((x, Mixed(claim.number)) for x in writer.inputs)
    op = None if node.links else node.op
    for index, source in enumerate(op.inputs if op else node.links):
        if not source.inexact or (op and op.name in axes.PAIRWISE and op.outputs[index] != node):
            continue
        if op and op.name == "reshape":
            yield source, _before_reshape(op, claim)
        else:
            yield source, _before(op, claim, functools.partial(axes.kept_axis, node, index))


def _before(op: Op | None, claim: Claim, kept: Callable[[int], int | None]) -> Claim:
    """The claim on an operand of `op`, whose axis `kept(axis)` becomes `axis` of the result."""
    name = op.name if op else ""
    if isinstance(claim, Examples):
        axis = kept(claim.axis)
        # With several examples, any value that they share may be a weight.
        weight = claim.number == 1 and name in axes.PRODUCTS
        return Mixed(claim.number, weight=weight) if axis is None else claim._replace(axis=axis)
    if claim.number == 1:
        return claim
    pooled = {axis for axis in map(kept, claim.pooled) if axis is not None}
    if op and name in axes.SUMS:
        pooled.update(int(axis) for axis in op.params["axes"] if hasattr(axis, "__index__"))
    normalises = claim.normalises or (name in _ROOTS and not claim.pooled)
    return Mixed(claim.number, frozenset(pooled), normalises)


def _before_reshape(op: Op, claim: Claim) -> Claim:
    before, after = axes.spans(op)
    if isinstance(claim, Mixed):
        spans = [(low, high) for axis, low, high in after if axis in claim.pooled]
        pooled = [i for i, x, y in before if any(x < high and low < y for low, high in spans)]
        return claim._replace(pooled=frozenset(pooled))
    stride = claim.inner * after[claim.axis][1]
    for axis, low, high in before:
        if stride and low and stride % low == 0 and high % (stride * claim.number) == 0:
            return Examples(axis, stride // low, claim.number)
    return Mixed(claim.number)


class _Derivatives:
    """Passes claims to where cotangents go, which through a custom rule is where the rule says."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pullback = functools.cache(self._pullback)
        self.reach = functools.cache(self._reach)

    def __call__(self, node: Node, claim: Claim) -> Iterator[tuple[Node, Claim]]:
        if not has_derivative(node):
            return
        op = node.op
        if op is None and node.links and node in self.guarded:
            return
        yield from _by_value(node, claim)
        if op and op.name in compat.CUSTOM_CALLS and not rules.is_own(op):
            for index in self._varied(op):
                yield from ((op.inputs[index], x) for x in self._through(op, node, index, claim))

    @functools.cached_property
    def guarded(self) -> set[Node]:
        """The inputs of the functions that have a user's rule. Their claims go no further."""
        calls = [op for op in walk(self.model.program.ops) if op.name in compat.CUSTOM_CALLS]
        return {x for op in calls if not rules.is_own(op) for x in op.bodies[0].inputs}

    def _varied(self, op: Op) -> list[int]:
        return [i for i, x in enumerate(op.inputs) if x.inexact and x in self.model.dependent]

    def _pullback(self, op: Op) -> Program | None:
        return rules.pullback(op, self._varied(op), self.model.axis_env)

    def _reach(self, op: Op, index: int, axis: int | None) -> list[set[Claim]]:
        """The claims on each result's cotangent, if an operand's has examples along `axis`."""
        program = self.pullback(op)
        if program is None:
            return [{Mixed(0)}] * len(op.outputs)
        start = Mixed(0) if axis is None else Examples(axis, 1, op.inputs[index].shape[axis])
        claims = _spread([(program.outputs[self._varied(op).index(index)], start)], _by_value)
        cotangents = iter(program.inputs)
        return [claims[next(cotangents)] if x.inexact else set() for x in op.outputs]

    def _through(self, op: Op, node: Node, index: int, claim: Claim) -> Iterator[Claim]:
        result = op.outputs.index(node)
        if not self.reach(op, index, None)[result]:
            return
        normalises = not _ROOTS.isdisjoint(compat.primitives_within(op.eqn))

        def kept(axis: int) -> int | None:
            length = node.shape[axis]
            for own, size in enumerate(op.inputs[index].shape):
                claims = self.reach(op, index, own)[result] if size == length else set()
                place = Examples(axis, 1, length)
                if place in claims and _agreed(claims, normalises) in (place, SINGLE):
                    return own
            return None

        new = _before(None, claim, kept)
        yield new
        mixes = isinstance(new, Examples) and len(self.reach(op, index, new.axis)[result]) > 1
        if isinstance(new, Examples) and mixes and new.number > 1:
            yield Mixed(new.number, frozenset([new.axis]), normalises=True)


class Flow:
    """Who uses each value, and whether a shared one can be made each example's own.

    A scale, or a table of positions, is computed once and then broadcast over the examples, so its
    cotangent arrives summed over them. To keep their parts apart, the few operations up to that
    broadcast are run once for each example.

    Attributes:
        places: Where the examples are, in each value that is proved to have them on one axis.
    """

    def __init__(self, model: Model, reached: set) -> None:
        starts = [
            (
                x.emit.inputs[0],
                Mixed(1) if x.example_axis is None else Examples(x.axis, 1, x.examples),
            )
            for x in model.marks
        ]
        self._claims = _spread(starts, _Derivatives(model))
        self.places = {x: y for x, claims in self._claims.items() if (y := _agreed(claims))}
        self._pooled = {
            x for x, y in self.places.items() if y != SINGLE and len(self._claims[x]) > 1
        }
        self.reached = reached
        self.users: dict[Node, list[tuple[Op, int]]] = defaultdict(list)
        self.returned: set[Node] = set()
        self._separable: dict[Node, bool] = {}
        ops = list(walk(model.program.ops))
        for op in ops:
            for index, node in enumerate(op.inputs):
                if self.is_user(op, index):
                    self.users[node].append((op, index))
            if op.name != "remat":
                for body in op.bodies:
                    self.returned.update(self._results(op, body.outputs))
        for op in reversed(ops):
            for node in op.outputs:
                self._separable[node] = node not in self.returned and all(
                    self.separates(*user) for user in self.users[node]
                )
                if node not in self.places and any(self.interacts(x) for x, _ in self.users[node]):
                    self._pooled.add(node)

    def _results(self, op: Op, results: list[Node]) -> list[Node]:
        takers = op.outputs
        if op.name == "scan":
            takers = op.bodies[0].inputs[: op.num_carry] + op.outputs[op.num_carry :]
        return [node for node, taker in zip(results, takers, strict=True) if taker in self.reached]

    def is_user(self, op: Op, index: int) -> bool:
        """Whether a cotangent comes back from `op` to its operand number `index`."""
        if op.name == "emit":
            return index == 0 and op.outputs[0] in self.reached
        return (
            op.bodies[0].inputs[index] in self.reached if op.name == "scan" else op in self.reached
        )

    def place(self, op: Op) -> Examples | None:
        """Where the examples are in the first result of `op` that has them."""
        return next((self.places[node] for node in op.outputs if node in self.places), None)

    def position(self, op: Op) -> Examples | None:
        """As `place`, but a sum over the batch may reach every example too, as in centring."""
        places = (_agreed(self._claims[node], normalises=True) for node in op.outputs)
        return next(filter(None, places), None)

    def interacts(self, op: Op) -> bool:
        """Whether batch norm comes after `op`, so that an example's part affects the others too."""
        return not self._pooled.isdisjoint(op.outputs)

    def is_shared(self, node: Node) -> bool:
        """Whether no path gives `node` an axis of examples, or would in a larger batch."""
        claims = [x for x in self._claims[node] if x.number > 1] or self._claims[node]
        return all(isinstance(x, Mixed) and (x.number > 1 or x.weight) for x in claims)

    def separable(self, node: Node) -> bool:
        """Whether every path from this shared value is cheap and ends in a broadcast."""
        return self._separable[node]

    def separates(self, op: Op, index: int) -> bool:
        """Whether `op` can take one copy of an operand for each example."""
        place, shape = self.place(op), op.inputs[index].shape
        if place is not None:
            if op.name == "broadcast_in_dim":
                return place == SINGLE or axes.kept_axis(op.outputs[0], index, place.axis) is None
            return op.name in BROADCASTING and (
                place == SINGLE or not shape or shape[place.axis] == 1
            )
        inner = set(compat.primitives_within(op.eqn))
        costly = inner & {*axes.PRODUCTS, "scan", "while", "cond"}
        shrinks = op.name.startswith("reduce_") and op.outputs[0].size < op.inputs[0].size
        mutates = any(node.mutable for node in op.inputs + op.outputs)
        cheap = not costly and not shrinks and not mutates and op.name != "emit"
        return cheap and all(self._separable.get(node, False) for node in op.outputs)
