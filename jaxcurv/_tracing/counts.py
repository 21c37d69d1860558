"""Reads each value of a program as sums over the batch, each divided by its counts.

A *count* is a length that grows with the batch, or a sum over it such as a mask's. Counts follow
products and sums forward, so they are found in a backward pass too, whose first cotangent they
divide. A mean that goes back into the examples, as in batch norm, uses up its own count.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxcurv._core import compat
from jaxcurv._tracing import axes, views
from jaxcurv._tracing.constants import exponent, literal
from jaxcurv._tracing.graph import (
    CONTROL_FLOW,
    Node,
    Op,
    Program,
    before,
    downstream,
    has_derivative,
    walk,
)
from jaxcurv._tracing.growth import Growth, Length

# The batch's own length, by which whatever mixes its examples is averaged.
EXAMPLES = Length(0.0)
EXTREMES = ("reduce_max", "reduce_min", "reduce_or", "reduce_and")
_SUMS = {"reduce_sum", "scatter-add", "scatter_add", *axes.PRODUCTS}
_ADDITIONS = {"add", "add_any", "sub", "concatenate", "stack", "complex"}
_LINEAR = {
    *views.RULES,
    *("conj", "cumsum", "dynamic_slice", "dynamic_update_slice", "gather", "imag", "neg", "pad"),
    *("real", "reduce_sum", "scatter", "scatter-add", "scatter_add", "stop_gradient"),
}
# Past this many parts, as in a loop that divides at each step, a value counts as `bent`.
_MOST_PARTS = 64

Factors = tuple[tuple[Length | Node, float], ...]


class Part(NamedTuple):
    """One addend of a value: the product of `factors`, each a count with its power, and of `sums`
    sums over the batch.

    Attributes:
        once: Whether it has nothing of the batch but those factors.
        bent: Whether it has a function of sums too, such as the root of a mean.
        curved: Whether the parameters move those.
        term: The term of a loss that it comes from, where those are followed.
    """

    factors: Factors = ()
    sums: int = 0
    once: bool = False
    bent: bool = False
    curved: bool = False
    term: Any = None

    def times(self, other: "Part") -> "Part":
        sums = self.sums + other.sums
        return Part(
            self.factors + other.factors,
            sums=min(sums, 2),
            once=self.once and other.once,
            bent=self.bent or other.bent or sums > 1,
            curved=self.curved or other.curved,
            term=self.term or other.term,
        )


Parts = frozenset[Part]
_PLAIN, _ONCE = frozenset([Part()]), frozenset([Part(once=True)])
_AVERAGED = frozenset([Part(((EXAMPLES, -1),), 1)])


def _local(power: float) -> Parts:
    """A factor that grows as the batch's length to this `power`, and is no sum to add up."""
    return frozenset([Part(((EXAMPLES, power),), once=True)]) if power else _ONCE


def _product(first: Parts, second: Parts) -> Parts:
    if first in (_PLAIN, _ONCE) and all(x.once <= (first == _ONCE) for x in second):
        return second
    return frozenset(itertools.starmap(Part.times, itertools.product(first, second)))


class Counts:
    """Those of a program with the inputs `batch` and `params`. `terms` names some nodes' parts.

    Attributes:
        whole: The values that have no meaning for several batches but a weighted sum of theirs.
        moving: Those that have a derivative with respect to `params`.
        varying: Those that change as the batch grows.
    """

    def __init__(
        self,
        program: Program,
        grown: Growth,
        batch: Sequence[Node],
        params: Iterable[Node],
        terms: Mapping[Node, Any] | None = None,
        divides: bool = True,
    ) -> None:
        self.rows, self.lengths, self.terms = grown.rows, grown.lengths, terms or {}
        self.batch, self.divides = set(batch), divides
        self.ops = [op for op in walk(program.ops) if self._is_read(op)]
        self.moving = downstream(self.ops, (x for x in params if x.inexact), has_derivative)
        self.varying = downstream(self.ops, [*self.lengths, *self.rows, *self.terms])
        # The second have a statistic of the batch in them, such as its mean or its maximum.
        self.whole, self._mixed = set[Node](), set[Node]()
        self._parts: dict[Node, Parts] = dict.fromkeys(self.rows & self.batch, _PLAIN)
        self._of_sums: set[Length | Node] = set()  # The counts that divide a sum of losses.
        self._degrees: dict[Node, float] = {}
        # Each further round carries the news back to the start of the loops.
        for _ in range(4 if any(op.name == "scan" for op in self.ops) else 1):
            known = dict(self._parts)
            self._run(program)
            if known == self._parts:
                break

    def _is_read(self, op: Op) -> bool:
        calls = (x for x in op.ancestors if x.name in compat.CUSTOM_CALLS)
        return op.name != "emit" and all(map(self._mixes, calls))

    @functools.cached_property
    def _mixes(self) -> Callable[[Op], bool]:
        """Whether a call with its own derivative, such as a softmax, takes examples together."""

        def mixes(call: Op) -> bool:
            ops = (x for x in walk(call.bodies[0].ops) if x.name == "reduce_sum")
            sums = any(x.inputs[0] in self.rows and x.outputs[0] not in self.rows for x in ops)
            return sums and self.rows.issuperset(call.outputs)

        return functools.cache(mixes)

    def parts(self, node: Node) -> Parts:
        """The addends of `node`. Zero has none."""
        if node in self._parts:
            return self._parts[node]
        if (length := self.lengths.get(node)) and self.divides:
            if length.power == 1 and node not in self.rows:
                return frozenset([Part(sums=1)])
            return frozenset([Part(((self._key(node), length.power or 1),), once=True)])
        if node in self.varying and node.op:
            return frozenset()  # A loop has yet to reach it.
        return frozenset() if literal(node) == 0 else _ONCE

    def degree(self, x: Node | Length | Factors) -> float:
        """The power of `k` by which it grows if the batch is repeated `k` times."""
        if isinstance(x, Length):
            return 1
        if not isinstance(x, Node):
            factors: Factors = x
            return sum(power * self.degree(key) for key, power in factors)
        if x in self.lengths:
            return self.lengths[x].power or 1
        return self._degrees.get(x, int(x in self.batch and not x.inexact))

    def classes(self, parts: Iterable[Part]) -> list[Factors]:
        """The distinct inverse counts of those `parts` that are of the examples."""
        return sorted({self.simplified(x.factors) for x in parts if not x.once}, key=self._order)

    def simplified(self, factors: Factors) -> Factors:
        """`factors`, with each count once. What divides by two, as a mean over pairs does, or by
        the root of one, mixes the examples."""
        powers: dict[Length | Node, float] = {}
        for key, power in factors:
            powers[key] = powers.get(key, 0) + power
        own = tuple((key, power) for key, power in powers.items() if power)
        if self.is_plain(own):
            degree = self.degree(own)
            return () if not degree else own if degree == -1 else ((EXAMPLES, -1),)
        return tuple(sorted(own, key=lambda x: self._order((x,))))

    def _order(self, factors: Factors) -> list:
        """By the program alone, so that all batches have one order."""
        ops = (key.op if isinstance(key, Node) else None for key, _ in factors)
        return [self.ops.index(op) if op else -1 for op in ops]

    def adds_up(self, factors: Factors) -> bool:
        """Whether the count `1 / factors` of several batches is the sum of theirs."""
        nodes = [(key, power) for key, power in factors if isinstance(key, Node)]
        exact = not any(key.offset for key, _ in factors if isinstance(key, Length))
        parts = [x for key, _ in nodes if key in self.varying for x in self.parts(key)]
        plain = all(x.sums == 1 and not x.bent and self.is_plain(x.factors) for x in parts)
        powers = [power for _, power in nodes]
        return exact and plain and powers in ([], [-1]) and self.degree(factors) == -1

    @staticmethod
    def is_plain(factors: Factors) -> bool:
        """Whether they are lengths in proportion to the batch's."""
        return all(isinstance(key, Length) and not key.offset for key, _ in factors)

    def _key(self, node: Node) -> Length | Node:
        length = self.lengths.get(node)
        return node if length is None else length._replace(power=1) if length.power else EXAMPLES

    def _run(self, program: Program) -> None:
        for op in program.ops:
            if op.name in CONTROL_FLOW:
                for body in op.bodies:
                    for node in body.inputs if op.name == "scan" else ():
                        self._set(node, op, node.links)
                    self._run(body)
                for node in op.outputs if op.name != "remat" else ():
                    self._set(node, op, node.links)
            elif op.name in compat.CUSTOM_CALLS and self._mixes(op):
                self._run_call(op)
            elif op.name != "emit":
                for i, node in enumerate(op.outputs):
                    self._set(node, op, op.inputs[i : i + 1] if op.name in axes.PAIRWISE else None)

    def _run_call(self, op: Op) -> None:
        """The sums inside it cannot be read, so its results keep only how they scale."""
        for node in op.bodies[0].inputs:
            self._set(node, op, node.links)
        self._run(op.bodies[0])
        for node in op.outputs:
            self._set(node, op, node.links)
            self._mixed.add(node)
            own = ((x, self.degree(x.factors)) for x in self.parts(node))
            self._parts[node] = frozenset(
                x._replace(factors=((EXAMPLES, power),) if power else ()) for x, power in own
            )

    def _set(self, node: Node, op: Op, sources: list[Node] | None) -> None:
        if node not in self.varying or node in self.batch:
            return
        inputs = op.inputs if sources is None else sources
        into_rows = node in self.rows or not self.rows.isdisjoint(inputs)
        if not self._mixed.isdisjoint(inputs) or (op.name == "sort" and not op.params["dimension"]):
            self._mixed.add(node)
        if sources is None:
            parts = self._compute(node, op, into_rows)
        else:
            parts = frozenset().union(*(self._read(x, node, into_rows) for x in sources))
        if into_rows and node not in self.rows:
            parts = self._summed(node, op, parts)
        elif into_rows:
            parts = frozenset(x._replace(once=False) if x.once else x for x in parts)
        if node in self.terms:
            parts = frozenset([Part(once=node not in self.rows, term=self.terms[node])])
        if len(parts) > _MOST_PARTS + len(self.terms):
            parts = frozenset([Part(bent=True)])
        self._parts[node] = parts
        if node not in self.rows and node not in self._degrees:
            own = [x.sums + self.degree(x.factors) for x in parts]
            linear = own and not any(x.bent for x in parts)
            self._degrees[node] = max(own if linear else map(self.degree, inputs), default=0)

    def _summed(self, node: Node, op: Op, parts: Parts) -> Parts:
        """Those of a value that takes the examples' values together."""
        self.whole.add(node)
        adds = op.name in _SUMS or any(x.factors for x in parts)
        if op.name == "scan" and node in op.outputs:
            last = op.bodies[0].outputs[op.outputs.index(node)]
            adds |= bool(last.op and last.op.name in _ADDITIONS)
        if adds or (not self.divides and op.name not in EXTREMES):
            return frozenset(x._replace(sums=1, once=False) for x in parts)
        self._mixed.add(node)
        terms = {x.term for x in parts} or {None}
        if op.name in EXTREMES:
            return frozenset(Part(bent=True, curved=node in self.moving, term=x) for x in terms)
        return frozenset(x._replace(term=term) for x in _AVERAGED for term in terms)

    def _read(self, source: Node, node: Node, into_rows: bool) -> Parts:
        """The parts of an operand. What is of the whole batch is, in an example, a number."""
        parts = self.parts(source)
        if not into_rows or source in self.rows or source not in self.varying:
            return parts
        keys = (key for x in parts for key, _ in x.factors if isinstance(key, Node))
        if any(key.size > 1 and key not in self._of_sums for key in keys):
            self._mixed.add(node)  # Class weights that are counted in the batch.
            return _local(self.degree(source))
        if all(x.once for x in parts):
            return parts
        counts = self._is_count(source) and source not in self.moving
        if counts and self.degree(source) > 0 and source.size == 1:
            return self._count(source, 1)
        self._mixed.add(node)
        # The slope of a function of sums scales with the batch, and a batch's deviation does not.
        scales = bool(self.degree(source))

        def curved(x: Part) -> bool:
            return any(key in self.moving for key, _ in x.factors) if x.sums else x.curved

        return frozenset(
            Part(x.factors[: len(x.factors) - x.sums], curved=scales and curved(x)) for x in parts
        )

    def _is_count(self, node: Node) -> bool:
        if (
            not self.divides
            or node in self._mixed
            or (node in self.rows and node not in self.lengths)
        ):
            return False
        if node in self.lengths or node not in self.varying:
            return bool(self.degree(node)) and (node in self.lengths or not node.shape)
        is_mean = node.size == 1 and all(not x.bent for x in self.parts(node))
        return bool(self.degree(node)) or (is_mean and any(x.sums for x in self.parts(node)))

    def _count(self, source: Node, power: float) -> Parts:
        """The part that is `source` to a `power`."""
        while source.op and source.op.name in views.RULES and len(source.op.inputs) == 1:
            if source.op.name in ("slice", "split", "unstack"):
                break
            source = source.op.inputs[0]
        power *= self.lengths[source].power or 1 if source in self.lengths else 1
        return frozenset([Part(((self._key(source), power),), once=True)])

    def _compute(self, node: Node, op: Op, into_rows: bool) -> Parts:
        name, inputs = op.name, op.inputs[: 1 if op.name == "mark" else None]
        power = exponent(op)
        inputs = inputs[:1] if power else inputs
        if power == 2 and (root := _under_root(inputs[0])):  # A squared norm.
            return self._read(root, node, into_rows)
        if name == "div" or (power and power < 0):
            above = self._read(inputs[0], node, into_rows) if name == "div" else _ONCE
            below = self._inverse(inputs[-1], power or -1, node, into_rows)
            if not into_rows and inputs[0] in self.moving:
                self._of_sums.update(key for x in below for key, _ in x.factors)
            return _product(above, below)
        if name == "mul" or name in axes.PRODUCTS:
            product = _product(*(self._factor(x, node, into_rows) for x in inputs[:2]))
            curved = not into_rows and all(map(self._moves_with_sums, inputs))
            return frozenset(x._replace(curved=True) for x in product) if curved else product
        inputs = inputs[name == "select_n" :]
        numbers = [x for x in inputs if x.inexact or not node.inexact] or inputs[:1]
        own = [self._read(x, node, into_rows) for x in numbers]
        if name in _ADDITIONS or name == "select_n":
            return frozenset().union(*own) if own else _PLAIN
        if not into_rows and name in _LINEAR:
            return frozenset().union(*own)
        if not into_rows:
            return self._bent(node, numbers, power)
        if power:
            scaled = ((tuple((k, p * power) for k, p in x.factors), x.term) for x in own[0])
            return frozenset(Part(factors, term=term) for factors, term in scaled)
        if name not in _LINEAR and name in axes.ENTRYWISE:
            return frozenset(Part(term=x.term) for x in own[0]) or _PLAIN
        ranks = (
            name.startswith("scatter") and inputs[1] in self._mixed and inputs[1] not in self.rows
        )
        if ranks and node in self.rows and not any(x.factors for x in own[-1]):
            return _local(-1)  # The cotangent of a batch's hardest examples.
        # Any other operation is taken to be linear in an operand that a count divides.
        counted = frozenset(x for parts in own for x in parts if x.factors or x.term or x.curved)
        return counted or (_PLAIN if any(own) or name not in _LINEAR else frozenset())

    def _moves_with_sums(self, node: Node) -> bool:
        return node in self.moving and any(not x.once for x in self.parts(node))

    def _factor(self, source: Node, node: Node, into_rows: bool) -> Parts:
        if source in self.lengths and self.divides:
            return self._count(source, 1)
        return self._read(source, node, into_rows)

    def _inverse(self, source: Node, power: float, node: Node, into_rows: bool) -> Parts:
        bare = before(source, "broadcast_in_dim", "convert_element_type")
        length = self.lengths.get(bare)
        if length and length.offset and node in self._mixed:  # As of all but the hardest example.
            return _local(power)
        fits = (bare.size == 1 and bare in self.varying) or bare in self.lengths or not into_rows
        if self._is_count(bare) and fits:
            self.whole.update([node] * (bare not in self.varying))
            return self._count(bare, power)
        if bare in self.rows or bare not in self.varying:
            return _ONCE
        if into_rows or not self.divides or (bare in self._mixed and bare not in self.moving):
            # A batch's variance or maximum is a part of its weights.
            (self._mixed if into_rows else self.whole).add(node)
            return _local(power * self.degree(bare) * self.divides)
        return self._bent(node, [source], power)

    def _bent(self, node: Node, inputs: list[Node], power: float | None) -> Parts:
        """Those of a nonlinear function of values that are of the whole batch."""
        curved = any(map(self._moves_with_sums, inputs))
        if power and len(inputs) == 1 and node.op and node.op.name != "div":
            self._degrees[node] = power * self.degree(inputs[0])
        elif node.op and node.op.name == "div":
            self._degrees[node] = self.degree(node.op.inputs[0]) - self.degree(inputs[0])
        named = [x for source in inputs for x in self.parts(source) if x.term]
        return frozenset(x._replace(bent=True, curved=curved) for x in named or [Part()])


def _under_root(node: Node) -> Node | None:
    op = before(node, "copy").op
    return op.inputs[0] if op and op.name == "sqrt" else None
