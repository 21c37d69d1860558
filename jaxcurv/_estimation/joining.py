"""What a function would give on all batches joined, from what it gives on each.

Its results are taken apart into *addends*: sums over the batch, each divided by one count. Those
add up over batches once they are multiplied by their counts. The operations after them then run
again, on the totals.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import compat, linalg, trees
from jaxcurv._core.trees import Bundle
from jaxcurv._tracing import growth
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.counts import EXAMPLES, EXTREMES, Counts, Factors, Part
from jaxcurv._tracing.evaluate import Evaluator, Scope, private_copies, read
from jaxcurv._tracing.graph import Node, Op, Program, build, downstream, needed, walk
from jaxcurv._tracing.growth import Length

# The name by which an estimator's trace shows its losses' weights, whose counts its factors have.
WEIGHTS = "jaxcurv_weights"
_BY_LENGTH: Factors = ((EXAMPLES, -1),)


class Addend(NamedTuple):
    """One batch's `value`, and its weight.

    Attributes:
        checksum: Of the ratios between its terms' counts. It must be the same in all batches.
        faulty: Whether no weight is right for it.
        extreme: The operation whose result it is, if that takes a maximum or a minimum.
    """

    value: Array
    count: Any  # type: ignore[assignment]
    checksum: Any = 0.0
    faulty: bool = False
    extreme: str = ""

    def weighted(self) -> Array:
        """`count · value`, in float32 at least. A batch of padding has a mean of 0 / 0."""
        count = jnp.asarray(self.count, linalg.statistics_dtype(jnp.result_type(self.value)))
        return jnp.where(count != 0, count * self.value, 0)

    def added(self, total: Array, own: Array, first: Any) -> Array:
        """The `total` of the earlier batches, with this one's."""
        if not self.extreme:
            return total + own
        pick = jnp.maximum if self.extreme in ("reduce_max", "reduce_or") else jnp.minimum
        return jnp.where(first, own, pick(total, own))


class _Leaf(NamedTuple):
    classes: list[Factors]
    faulty: bool = False
    extreme: str = ""


def _has_entries(factors: Factors) -> bool:
    """Whether the count is an array, as that of a mask for each column is."""
    return any(isinstance(key, Node) and key.size > 1 for key, _ in factors)


class _Inline(Evaluator):
    """Leaves in the scope what `remat` and the branches of `cond` compute."""

    def _remat(self, op: Op, args: list, scope: Scope) -> Iterable:
        self.run(op.bodies[0], scope)
        return ()

    def _cond(self, op: Op, args: list, scope: Scope) -> Iterable:
        for body in op.bodies:
            self.run(body, scope)
        return super()._cond(op, args, scope)


class Joining:
    """For `f(*args, *batch, **options)`, where `call` holds those three.

    With `apart`, scalars are taken apart even where their terms have one count in this batch.
    """

    def __init__(
        self, call: Bundle, batch: Bundle, reduction: str | None, apart: bool = False
    ) -> None:
        def run(arrays: list, call: Bundle) -> Any:
            f, args, options = call.open()
            own = Bundle(arrays, batch.structure, batch.others)
            return Bundle.of(f(*args, *own.open(), **options))

        def trace(arrays: list) -> Program:
            return build(jax.make_jaxpr(run)(arrays, call))

        self.program = program = trace(batch.arrays)
        self.batch, self.reduction, self.apart = batch, reduction, apart
        self.values, self.outputs = [*batch.arrays, *call.arrays], program.outputs
        inputs, others = program.inputs[: len(batch.arrays)], program.inputs[len(batch.arrays) :]
        grown = growth.measure(program, inputs, trace)
        self.counts = Counts(program, grown, inputs, others, divides=reduction != "sum")
        keys = others[len(others) - len(jax.tree.leaves(call.open()[2])) :]
        self.batched = downstream(self.counts.ops, [*inputs, *keys, *self.counts.varying])
        self.leaves: dict[Node | Length, _Leaf] = {}
        self.after: set[Op] = set()
        self.count = functools.cache(self._count)

    def _classes(self, parts: Iterable[Part]) -> list[Factors]:
        found = self.counts.classes(parts)
        return [_BY_LENGTH] if self.reduction == "mean" and found == [()] else found

    def _leaf(self, parts: frozenset[Part]) -> _Leaf:
        """The addend that a value of these `parts` is as a whole."""
        counts, classes = self.counts, self._classes(parts)
        if not classes:
            classes = [() if self.reduction == "sum" else _BY_LENGTH]
        nodes = [key for x in classes for key, _ in x if isinstance(key, Node)]
        lengths = [key for x in classes[1:] for key, _ in x if isinstance(key, Length)]
        once = [x for x in parts if x.once]
        faulty = (
            any(x.curved for x in parts)
            or any(x.op and x.op.scans for x in nodes)
            or len({counts.degree(x) for x in classes}) > 1
            or any(x.offset for x in lengths)
            or any(counts.simplified(x.factors) for x in once)
            or bool(once and classes == [()] and len(once) < len(parts))
        )
        return _Leaf([_BY_LENGTH] if faulty else classes, faulty)

    def _has_one_count(self, parts: frozenset[Part]) -> bool:
        leaf = self._leaf(parts)
        several = len(leaf.classes) > 1 or any(map(_has_entries, leaf.classes))
        return not (several or leaf.faulty or any(x.bent for x in parts))

    def _is_whole(self, node: Node, parts: frozenset[Part]) -> bool:
        """Whether `node` is an addend, and not to be computed from its operands' totals."""
        op, counts = node.op, self.counts
        if op is None or node in counts.rows or node in counts.whole or node not in counts.varying:
            return True
        if op.name in ("scan", "cond", "mark") or any(x.mutable for x in op.inputs):
            return True
        classes, once = self._classes(parts), [x for x in parts if x.once]
        if not classes or not self._has_one_count(parts):
            return False
        if self.apart and not node.shape and classes != [_BY_LENGTH]:
            return False
        return not once or counts.adds_up(classes[0])

    def require(self, node: Node) -> None:
        """Adds what the joined value of `node` is made of."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node in self.leaves or node.op in self.after or node not in self.batched:
                continue
            parts, op = self.counts.parts(node), node.op
            if (length := self.counts.lengths.get(node)) and length.power and not node.shape:
                self.leaves.setdefault(length._replace(power=1), _Leaf([()]))
            elif op and op.name in EXTREMES and node in self.counts.whole:
                self.leaves[node] = _Leaf([()], extreme=op.name)
            elif self._is_whole(node, parts):
                self._add(node, self._leaf(frozenset() if node in self.counts.rows else parts))
            elif op:
                self.after.add(op)
                pending += op.inputs[::-1]

    def require_factor(self, node: Node, of_rows: bool) -> None:
        """Adds a leaf of `Factors`, which either counts rows or has the counts of its loss."""
        self._add(node, _Leaf([()]) if of_rows else self._weights)

    @functools.cached_property
    def _weights(self) -> _Leaf:
        named = [op for op in self.counts.ops if op.name == "name" and op.params["name"] == WEIGHTS]
        parts = frozenset().union(*(self.counts.parts(op.outputs[0]) for op in named))
        return self._leaf(parts)

    def _add(self, node: Node, leaf: _Leaf) -> None:
        self.leaves[node] = leaf
        self.divide_by(leaf.classes[0])

    def divide_by(self, factors: Factors) -> None:
        """Adds what the joined batch's count `1 / factors` is made of."""
        for key, _ in () if self.counts.adds_up(factors) else factors:
            if isinstance(key, Length):
                self.leaves.setdefault(key, _Leaf([()]))
            else:
                self.require(key)

    def common_count(self, whole_loss: bool) -> Factors | None:
        """The inverse of the one count by which the first result divides, if it has one."""
        counts, parts = self.counts, self.counts.parts(self.outputs[0])
        keys = (key for x in parts for key, _ in x.factors)
        curved = any(x.curved for x in parts) or not counts.moving.isdisjoint(keys)
        if whole_loss and curved:
            raise ValueError(
                "The batches of this Dataset do not pool into the Hessian of one large batch: "
                "loss_fn is a function of means, such as a root, or divides by a sum that the "
                "parameters change. Use ggn, or pass batch_size= to average the batches' Hessians."
            )
        if curved or not self._has_one_count(parts):
            return None
        (factors,), once = self._leaf(parts).classes, any(x.once for x in parts)
        # The batches' counts add up to the whole one, or they would weigh such terms wrongly.
        exact = counts.adds_up(factors) or (not whole_loss and self._is_guarded(factors))
        return factors if exact or not once else None

    def _is_guarded(self, factors: Factors) -> bool:
        """Whether the count is a sum that is only kept from being zero."""
        (key, _), *others = factors or [(EXAMPLES, 0)]
        if others or isinstance(key, Length) or key.op is None:
            return False
        small = any(0 < (literal(x) or 0) <= 1e-6 for x in key.op.inputs)
        return key.op.name in ("max", "select_n") or (key.op.name == "add" and small)

    @functools.cached_property
    def _scope(self) -> Scope:
        """This batch's values of the addends, their counts, and what else comes after them."""
        roots = [x for x in self.leaves if isinstance(x, Node)]
        roots += [x for op in self.after for x in op.inputs if x not in self.batched]
        roots += [x for x in self.outputs if x not in self.batched]
        return self._evaluate(roots)

    def _evaluate(self, roots: Iterable[Node]) -> Scope:
        scope: dict = private_copies(self.program)
        scope.update(zip(self.program.inputs, self.values, strict=True))
        return _Inline(needed(roots)).run(self.program, scope)

    @functools.cached_property
    def _keys(self) -> Scope:
        """The values of all counts, some of which no addend needs."""
        parts = (x for node in self.counts.varying for x in self.counts.parts(node))
        keys = {key for x in parts for key, _ in x.factors if isinstance(key, Node)}
        return self._evaluate(x for x in keys if not (x.op and x.op.scans))

    def _own(self, key: Node | Length) -> Any:
        if isinstance(key, Node):
            return lax.stop_gradient(read(self._keys, key))
        return key.slope + key.offset or trees.batch_length(self.batch.arrays)

    def _entries(self, factors: Factors, value: Callable) -> Array:
        """The count `1 / factors`, which has an entry for each of several masks."""
        powers = (abs(jnp.ravel(value(key)).astype(float)) ** -power for key, power in factors)
        return functools.reduce(jnp.multiply, powers, jnp.ones(1))

    def _count(self, factors: Factors) -> Any:
        """This batch's `1 / factors`."""
        if self.counts.is_plain(factors):
            return math.prod(self._own(key) ** -power for key, power in factors)
        count = jnp.nan_to_num(self._entries(factors, self._own).max())
        for op in (key.op for key, _ in factors if isinstance(key, Node) and key.op):
            # `maximum(mask.sum(), 1)` only guards a batch of padding, which counts as nothing.
            sums = [x for x in op.inputs[op.name == "select_n" :] if x in self.counts.varying]
            if op.name in ("max", "select_n") and len(sums) == 1:
                count = jnp.where(jnp.any(read(self._keys, sums[0]) != 0), count, 0)
        return count

    def _checksum(self, classes: list[Factors]) -> Any:
        if len(classes) == 1 and not _has_entries(classes[0]):
            return 0.0
        every = jnp.nan_to_num(jnp.concatenate([self._entries(x, self._own) for x in classes]))
        logs = jnp.log(jnp.maximum(every / every.max(), 1e-30))
        return jnp.average(logs, weights=np.cos(np.arange(len(every))) + 2)

    def addends(self, known: Mapping[Node, Array]) -> list[Addend]:
        """This batch's. The values of some are `known` already."""

        def value(x: Node | Length) -> Any:
            if isinstance(x, Length):
                return x.slope or trees.batch_length(self.batch.arrays)
            return known[x] if x in known else read(self._scope, x)

        checksum = functools.cache(lambda classes: self._checksum(list(classes)))
        return [
            Addend(value(x), self.count(y.classes[0]), checksum(tuple(y.classes)), *y[1:])
            for x, y in self.leaves.items()
        ]

    def whole_count(self, factors: Factors, total: Array, joined: Callable) -> Array:
        """The joined batch's `1 / factors`, where `total` is the sum of the batches'."""
        return total if self.counts.adds_up(factors) else self._entries(factors, joined).max()

    def joined(self, sums: list[Array], counts: Array, alter: Callable | None = None) -> Callable:
        """The function from a node or a length that was required to its joined value.

        `alter(node, value, this batch's share of its count)` may change each addend's.
        """
        places, found = {x: i for i, x in enumerate(self.leaves)}, dict[Node | Length, Any]()

        def value(x: Node | Length) -> Any:
            if isinstance(x, Length):
                return (sums[places[x._replace(power=1)]] + x.offset) ** x.power
            if x not in found and x in places:
                factors, total = self.leaves[x].classes[0], sums[places[x]]
                whole = self.whole_count(factors, counts[places[x]], value)
                share = linalg.ratio(1, whole, jnp.nan)
                found[x] = share.astype(total.dtype) * total if factors else total
                if alter:
                    found[x] = alter(x, found[x], self.count(factors) * share)
            elif x not in found and x in self.counts.lengths:
                return value(self.counts.lengths[x])
            return found[x] if x in found else read(self._scope, x)

        def typed(x: Node) -> Any:
            if x not in self.batched:
                return value(x)
            return jnp.asarray(value(x) if x.inexact else jnp.round(value(x)), x.aval.dtype)

        for op in (x for x in self.counts.ops if x in self.after):
            args = list(map(typed, op.inputs))
            found.update(zip(op.outputs, compat.bind(op.eqn, args), strict=True))
        return value

    def share(self, sums: list[Array], counts: Array, weight: Array) -> Array:
        """`weight` times the joined first result, with the slopes that this batch gives it.

        The batches' weights add up to 1. The marks stay, so that it can serve as a loss.
        """
        ops = list(walk(self.program.ops))
        for i, op in enumerate(ops):
            if op.name == "mark":
                op.name, op.inputs = "marked", op.inputs + ops[i + 1].inputs

        def alter(node: Node, total: Array, share: Array) -> Array:
            if node not in self.counts.moving:
                return total
            own = read(self._scope, node)
            return total + (share / weight).astype(total.dtype) * (own - lax.stop_gradient(own))

        return weight * self.joined(sums, counts, alter)(self.outputs[0])
