"""Reads off a traced function the count by which its mean over a batch divides.

A mean is a sum of terms, each `Σ (what an example gives) · factor`. The factor is made of numbers
that the shapes fix, such as `1/n`, and of sums over the batch, such as a mask's. Its inverse is the
term's count, up to a constant that all batches share. So no one division is taken for the mean's.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle
from jaxcurv._tracing import axes, views
from jaxcurv._tracing.evaluate import Evaluator, Scope, private_copies, read
from jaxcurv._tracing.graph import (
    Node,
    Op,
    build,
    downstream,
    has_derivative,
    lengths,
    needed,
    walk,
)

_MOVES = {*views.RULES, "neg", "stop_gradient"} - {"mark"}
_SUMS = {"add", "add_any", "sub", "select_n", "reduce_sum", "cumsum", "pad"}
_PRODUCTS = {"mul", "dot_general"}


class _Term(NamedTuple):
    """`number / Π divisors`, times a sum over examples if it is `summed`.

    `within` is the part of `number` that takes means along other axes than the first, and `size`
    that of the marked losses in the term. `sound` is false if it is not of this form.
    """

    number: float | None = None
    within: float = 1.0
    divisors: tuple[Node, ...] = ()
    size: int = 0
    summed: bool = False
    sound: bool = True

    def times(self, other: "_Term") -> "_Term":
        numbers = [x for x in (self.number, other.number) if x is not None]
        return _Term(
            math.prod(numbers) if numbers else None,
            self.within * other.within,
            self.divisors + other.divisors,
            max(self.size, other.size),
            self.summed or other.summed,
            self.sound and other.sound and not (self.summed and other.summed),
        )


class Count(NamedTuple):
    """How much a batch counts, and what must be the same in all batches for that to be right.

    Attributes:
        count: The batch's weight.
        within: The factor of it that comes from the lengths of the examples themselves.
        ratios: A checksum of the ratios between the counts of the terms.
        size: The number of marked losses, or 0 if the count is seen to be of something else.
        per_loss: The count over that number, where all arrays have one length; otherwise 1.
        is_sum: Whether a term divides by nothing.
        is_mean: Whether all terms are means or sums at all.
    """

    count: Array  # type: ignore[assignment]
    within: Any = 1.0
    ratios: Any = 0.0
    size: Any = 0
    per_loss: Any = 1.0
    is_sum: Any = False
    is_mean: Any = True


class _Inline(Evaluator):
    """Leaves in the scope what `remat` computes."""

    def _remat(self, op: Op, args: list, scope: Scope) -> Iterable:
        self.run(op.bodies[0], scope)
        return ()


def _literal(node: Node) -> float | None:
    """The factor of a value that is the same for all batches of one shape, if it has one."""
    op, known = node.op, node.constant is not None and not node.mutable
    if known and not isinstance(node.constant, jax.core.Tracer):
        values = np.unique(abs(np.asarray(node.constant)))
        return float(values[0]) if len(values) == 1 else None
    if op is None or node.links or op.name not in (*_MOVES, "mul", "div", "reduce_sum", "max"):
        return None
    x, *rest = map(_literal, op.inputs)
    if op.name == "reduce_sum":
        return (x or 1) * op.inputs[0].size / max(node.size, 1)
    if op.name in _MOVES or rest == [None]:
        return x
    y, x = rest[0] or 0.0, 1.0 if x is None else x
    return {"mul": x * y, "div": x / (y or 1), "max": max(x, y)}[op.name]


def _differentiates(nodes: Iterable[Node], sources: Iterable[Node]) -> bool:
    """Whether any of `nodes` has a derivative with respect to one of `sources`."""
    return not needed(nodes, has_derivative).isdisjoint(x for x in sources if x.inexact)


class Means:
    """The means that `f(*args, *batch, **options)` takes. `call` holds those three."""

    def __init__(self, call: Bundle, batch: Bundle) -> None:
        def run(batch: Bundle, call: Bundle) -> Any:
            f, args, options = call.open()
            return Bundle.of(f(*args, *batch.open(), **options))

        self.batch, self.values = batch, jax.tree.leaves((batch, call))
        jaxpr, self.outline = jax.make_jaxpr(run, return_shape=True)(batch, call)
        self.program = program = build(jaxpr)
        self.ops, self.inputs = list(walk(program.ops)), program.inputs[: len(batch.arrays)]
        self.varying = downstream(self.ops, self.inputs)
        self.marks = {op.outputs[0] for op in self.ops if op.name == "mark"} & self.varying
        self.marked = downstream(self.ops, self.marks)
        f, args, _ = call.open()
        start, stop = (len(Bundle.of((batch, f, args[:n])).arrays) for n in (0, 1))
        self.params = program.inputs[start:stop]
        self._found: dict[tuple[Node, bool], list[_Term]] = {}
        self._pools, self._leads = functools.cache(self._pools), functools.cache(self._leads)  # type: ignore[method-assign]

    def _leads(self, node: Node, axis: int) -> bool:
        """Whether this axis is proved to be the first of one of the batch's arrays."""
        op = node.op
        for i, x in enumerate(node.links[:1] or (op.inputs if op else ())):
            compares = op and op.name in ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not")
            own = axis if compares and x.shape == node.shape else axes.kept_axis(node, i, axis)
            if own is not None and own >= 0 and x in self.varying and self._leads(x, own):
                return True
        return axis == 0 and node in self.inputs

    def _pools(self, node: Node) -> bool:
        """Whether each entry of a value that depends on the batch belongs to all of it."""
        op = node.op
        if not node.shape and not (op and (op.scans or op.name == "scan")):
            return True
        if op and op.name == "reduce_sum":
            return any(self._leads(op.inputs[0], axis) for axis in op.params["axes"])
        if not op or node.links or op.name not in (*_MOVES, "mul", "add", "max", "select_n"):
            return False
        # A selection's first operand only guards it.
        operands = op.inputs[op.name == "select_n" :]
        return all(self._pools(x) for x in operands if x in self.varying)

    def _inverse(self, node: Node, within: bool) -> _Term:
        """`1 / node`."""
        op = node.op
        if node not in self.varying:
            number = 1 / (_literal(node) or 1)
            return _Term(number, number if within else 1)
        if op and op.name == "broadcast_in_dim":
            return self._inverse(op.inputs[0], within)
        if self._pools(node) or (op and op.name == "scan" and not op.scans and not node.shape):
            hidden = any(x.name != "remat" for x in op.ancestors) if op else False
            sound = not hidden and not _differentiates([node], self.marks)
            return _Term(divisors=(node,) if sound else (), sound=sound)
        if op and op.name == "mul":
            return _Term.times(*(self._inverse(x, within) for x in op.inputs))
        return _Term()

    def _terms(self, node: Node, top: bool) -> list[_Term]:
        """Those of `node`. At the `top`, no sum over examples lies between it and the result."""
        if (node, top) not in self._found and node in self.varying:
            self._found[node, top] = []  # A loop's carry leads back to itself.
            self._found[node, top] = self._expand(node, top)
        return self._found.get((node, top), [])

    def _expand(self, node: Node, top: bool) -> list[_Term]:
        op, name = node.op, node.op.name if node.op else ""

        def terms(nodes: Iterable[Node], top: bool = top) -> list[_Term]:
            return [*dict.fromkeys(x for y in nodes for x in self._terms(y, top))]

        def factors(x: Node, top: bool = top) -> list[_Term]:
            return terms([x], top) if x in self.varying else [_Term(_literal(x))]

        # Below the top, an unmarked sum is the model's own.
        adds = top or node in self.marked or name in ("select_n", "reduce_sum")
        if node.links and adds:
            return terms(node.links)
        if op and name == "reduce_sum":
            summed = self._pools(node)
            return [
                x._replace(summed=x.summed or summed) for x in terms(op.inputs, top and not summed)
            ]
        if op and (name in _MOVES or (name in _SUMS and adds)):
            return terms(op.inputs[name == "select_n" :])
        if op and name in _PRODUCTS and (name == "mul" or adds or not node.shape):
            sides = (factors(x, top and name == "mul") for x in op.inputs)
            return list(itertools.starmap(_Term.times, itertools.product(*sides)))
        if op and name == "div":
            source = op.inputs[0].op
            within = bool(source and source.name == "reduce_sum" and 0 not in source.params["axes"])
            return [x.times(self._inverse(op.inputs[1], within)) for x in factors(op.inputs[0])]
        if op and name == "integer_pow" and op.params["y"] == -1:
            return [self._inverse(op.inputs[0], False)]
        size = node.size * math.prod(lengths(op.scans)) if op and node in self.marked else 0
        if not (op and top and name != "mark" and self._pools(node)):
            return [_Term(size=size, sound=not self._ranks(node))]
        # A function of a sum, such as a squared norm, may be a sum too. One of a mean is no mean.
        summed = any(map(self._is_total, needed([node]) & self.varying))
        return [_Term(size=size, summed=summed, sound=not (size or self._is_mean(node)))]

    def _ranks(self, node: Node) -> bool:
        """Whether `node` orders the examples of a batch, as to keep the hardest."""
        op = node.op
        if op is None or op.name not in ("sort", "top_k") or op.scans:
            return False
        axis = op.params.get("dimension", op.params.get("axis", -1)) % len(node.shape)
        return len(node.shape) == 1 or self._leads(op.inputs[0], axis)

    def _is_statistic(self, divisor: Node) -> bool:
        """Whether it is a maximum or a variance: no sum of what each example gives by itself."""
        own = needed([divisor]) & self.varying
        names = {x: x.op.name for x in own if x.op and not x.shape and self._pools(x)}
        totals = [x for x, name in names.items() if name == "reduce_sum"]
        fed_back = (x for x in downstream(self.ops, totals) & own if x.shape and self._leads(x, 0))
        return any(name in ("reduce_max", "reduce_min") for name in names.values()) or any(fed_back)

    def _is_total(self, node: Node) -> bool:
        """Whether `node` is a sum, or one beside a size, as in `size - padding.sum()`."""
        op = node.op
        if op and op.name == "add":
            length = trees.batch_length(self.batch.arrays) or 1
            return any(x and x % length == 0 for x in map(_literal, op.inputs))
        if op and op.name == "sub":
            return _literal(op.inputs[0]) is not None
        return bool(op and op.name == "reduce_sum")

    def _counts_another_array(self, count: float) -> bool:
        """Whether the losses are divided by some array's length, as a graph's nodes by graphs."""
        ops = [op for op in self.ops if op.name == "div" and op.outputs[0] in self.marked]
        divisors = [count, *filter(None, (_literal(op.inputs[1]) for op in ops))]
        sizes = [len(x) for x in trees.batch_arrays(self.batch.arrays) if len(x)]
        return any(round(x, 3) % n == 0 for x in divisors for n in sizes if n > 1 or x == 1)

    def _is_mean(self, node: Node, depth: int = 8) -> bool:
        """Whether `node` is made, entry by entry, of a sum over the batch and a division."""
        op = node.op
        if not depth or node not in self.varying:
            return False
        if op is None or (node.links and op.name != "scan"):
            return any(self._is_mean(x, depth - 1) for x in node.links)
        if op.name in ("reduce_max", "reduce_min"):
            return self._pools(node)
        if not node.shape and any(x.divisors for x in self._terms(node, True)):
            return True
        sums = [x.op for x in op.inputs if x.op and x.op.name == "reduce_sum" and x in self.varying]
        if op.name in ("div", "mul") and sums:
            shape, terms = sums[0].inputs[0].shape, self._terms(node, True)
            counts = [math.prod(x) for x in itertools.product(*((1, n) for n in shape))]
            numbers = [x.number or 0 for x in terms] + [1 / (_literal(op.inputs[1]) or np.inf)]
            if any(x.divisors for x in terms) or np.isclose(np.outer(counts, numbers), 1).any():
                return True
        entrywise = [x for x in op.inputs if x.size <= node.size and op.name not in axes.PRODUCTS]
        return any(self._is_mean(x, depth - 1) for x in entrywise)

    def _count(self, node: Node | None, only_marked: bool = False, derived: bool = False) -> Count:
        """If the result is `derived` from `node`, the parameters must not move its divisors."""
        terms = [x for x in self._terms(node, True) if x.number != 0] if node else []
        terms = [x for x in terms if x.size or not only_marked or not self.marked]
        moves = derived and _differentiates([y for x in terms for y in x.divisors], self.params)
        is_mean = all(x.sound for x in terms) and not moves
        is_sum = is_mean and any(x.size > 1 and x.number is None and not x.divisors for x in terms)
        terms = [x for x in terms if x.size or x.number or x.divisors]
        shared = len({len(x) for x in trees.batch_arrays(self.batch.arrays)}) < 2
        if not terms or (shared and not any(x.size or x.divisors for x in terms)):
            return Count(jnp.asarray(trees.batch_length(self.batch.arrays), float), is_mean=is_mean)
        scope: dict = private_copies(self.program)
        scope.update(zip(self.program.inputs, self.values, strict=True))
        live = needed(x for term in terms for x in term.divisors)
        _Inline(live).run(self.program, scope)
        counts, ratios = [], []
        for term in terms:
            count = jnp.asarray(1 / (term.number or 1), float)
            for divisor in term.divisors:
                count *= abs(jnp.ravel(read(scope, divisor))).astype(float)
            own = needed(term.divisors, lambda x: not self._is_total(x)) & self.varying
            if len(sums := [x for x in own if self._is_total(x) and x in scope]) == 1:
                # `maximum(mask.sum(), 1)` only guards a batch of padding, which counts as nothing.
                total = abs(jnp.ravel(scope[sums[0]])).astype(float)
                count = jnp.where(total.any(), count, 0)
                # An epsilon may move a count by a thousandth, ten times what the checksum may move.
                ratios += [jnp.log(count.sum() / total.sum()) / 10] * (sums[0].op.name != "sub")
            if len(term.divisors) == 1 and self._is_statistic(*term.divisors):
                ratios += [jnp.log(abs(read(scope, *term.divisors)).sum())]
            counts.append(jnp.ravel(count))
        every = jnp.nan_to_num(jnp.concatenate(counts))
        logs = jnp.log(jnp.maximum(every / every.max(), 1e-30))
        shares = np.cos(np.arange(len(every))) + 2
        checksum = jnp.average(logs, weights=shares)
        checksum += jnp.nan_to_num(sum(ratios)) / max(len(ratios), 1)
        fixed, size = max(1 / (x.number or 1) for x in terms), max(x.size for x in terms)
        if any(x.divisors for x in terms) or (not shared and self._counts_another_array(fixed)):
            size = 0
        within, per_loss = 1 / min(x.within for x in terms), fixed / size if size and shared else 1
        found = Count(every.max(), within, checksum, size, per_loss, is_sum, is_mean)
        return jax.lax.stop_gradient(found)

    def of_loss(self, only_marked: bool) -> Count:
        """That of the first result, or of its marked terms."""
        return self._count(self.program.outputs[0], only_marked, derived=not only_marked)

    def _divisors(self, node: Node | None) -> frozenset[Node]:
        return frozenset(y for x in (self._terms(node, True) if node else ()) for y in x.divisors)

    def _losses(self) -> tuple[Node | None, list[Node]]:
        """The loss behind the gradients, and all totals that are results or served nothing else."""
        outputs = self.program.outputs
        used = {*outputs, *(x for op in self.ops for x in op.inputs)}
        # The backward pass of a quotient or of a function of the loss may use the total itself.
        last = [x for op in self.program.ops for x in op.outputs if not x.shape][::-1]
        fits = (lambda x: x in self.marked) if self.marked else self._is_mean
        behind = needed(x for x in outputs if x.shape)

        def distance(x: Node) -> int:
            """A metric may be unused too, but gradients divide by their own loss's counts."""
            return 1 if not self._divisors(x) else 0 if self._divisors(x) <= behind else 2

        unused = sorted((x for x in last if x not in used), key=distance)
        totals = [x for x in (*outputs[:1], *unused, *outputs) if not x.shape]
        return next(filter(fits, totals + last), None), totals

    def of_results(self, of_loss: list[bool]) -> list[Count | None]:
        """That of the loss, if a result needs it, and each result's own where it has another.

        `of_loss` says which results are known to need it.
        """
        loss, totals = self._losses()
        after = functools.cache(lambda x: downstream(self.ops, [x]))
        derived = functools.cache(lambda total: self._count(total, derived=True))
        # `remat` computes a divisor anew for the backward pass.
        divisors = {op.inputs[-1] for op in self.ops if op.name in ("div", "integer_pow")}
        divided = downstream(self.ops, filter(self._pools, divisors & self.varying))

        def own(x: Node) -> Count | None:
            odd = not x.shape and (
                x in self.marked or not all(y.sound for y in self._terms(x, True))
            )
            if odd or self._is_mean(x):
                return self._count(x)
            for total in filter(self._divisors, [loss, *totals]):
                if all(x in after(y) for y in self._divisors(total)):
                    return None if total is loss else derived(total)
            plain = self._divisors(loss) and x in self.varying and x not in divided
            return self._count(None) if plain else None

        found = [None if y else own(x) for x, y in zip(self.program.outputs, of_loss, strict=True)]
        return [derived(loss) if None in found else None, *found]
