"""Puts what the head's patterns find together into terms."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from jaxcurv._core import compat
from jaxcurv._tracing import axes, families
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import (
    CONTROL_FLOW,
    Node,
    Op,
    Program,
    before,
    downstream,
    has_derivative,
    needed,
    walk,
)
from jaxcurv._tracing.marks import mark_p
from jaxcurv._tracing.terms import patterns, penalties
from jaxcurv._tracing.terms.editing import Editor, operands, operation, same
from jaxcurv._tracing.terms.head import Head, Region, above, separate, users_of
from jaxcurv._tracing.terms.patterns import Match, Piece
from jaxcurv._tracing.terms.term import Site, Term

# Operations that say nothing of a term that ends in them.
_UNTELLING = {"add", "sub", "mul", "div", "neg", "reduce_sum", "select_n"}
_UNTELLING |= {"reshape", "slice", "squeeze"}


def read_terms(program: Program, params: Mapping[str, Node]) -> list[Term]:
    """The terms of the program's first output. Those that have a loss are in the order they run.

    The program is changed, so that each term has its sites. No value or derivative is.
    """
    editor, marks = Editor(program, params.values()), _find_marks(program)
    head = Head(editor, downstream(list(walk(program.ops)), (x.outputs[0] for x, _ in marks)))
    region, matches = _settle(head)
    reader = _Reader(head, region, params)
    terms = [reader.marked(*x) for x in marks]
    terms += filter(None, (reader.recognised(x) for x in matches))
    claimed = {x.node for term in terms if term.match for x in term.match.pieces}
    region = _pruned(region, claimed | {x.outputs[0] for x, _ in marks})
    others = [reader.other(x) for x in _loose_ends(head, region, claimed, set(params.values()))]
    if all(x.penalty for x in terms + others):  # Then whatever data there are, they hold.
        for term in terms:
            term.penalty = False
    if claimed or others:
        sites = separate(editor, region, [*claimed, *(x.z for x in others)])
        for term in (x for x in terms + others if not x.emit):
            pieces = term.match.pieces if term.match else [Piece(term.z)]
            term.sites = [Site(sites[x.node], x.a, x.b, x.logarithm) for x in pieces]
    order = {op: i for i, op in enumerate(walk(program.ops))}
    return sorted(terms, key=lambda x: order[x.sites[0].op]) + others


def _find_marks(program: Program) -> list[tuple[Op, Op]]:
    """The "mark" and the "emit" of each marked loss on which the total depends."""

    def outside_marks(node: Node) -> bool:
        # A mark inside another's loss would count twice, so the outer one stands for both.
        return has_derivative(node) and (node.op is None or node.op.name != "mark")

    reached = needed(program.outputs, outside_marks)
    ops = list(walk(program.ops))
    marks = []
    for i, op in enumerate(ops):
        if op.name == "mark" and op.outputs[0] in reached:
            marks.append((op, ops[i + 1]))
        opaque = op in reached and op.name not in (*CONTROL_FLOW, "mark")
        if opaque and mark_p.name in compat.primitives_within(op.eqn):
            raise ValueError(
                f"A marked loss sits inside `{op.name}`, which jaxcurv cannot enter. Return the "
                "model's outputs from it, and apply the loss outside."
            )
    return marks


def _settle(head: Head) -> tuple[Region, list[Match]]:
    """The head as far as the pieces of its losses, and each loss with the pieces that it has."""
    region = head.walk(head.total, ())
    candidates = _merged(head, region)
    while True:
        complete = dict(_complete(candidates, region))
        candidates, found = [candidates[i] for i in complete], list(complete.values())
        stops = {x.node for match in found for x in match.pieces}
        if (shorter := head.walk(head.total, stops)).keys() == region.keys():
            return shorter, found
        region = shorter


def _merged(head: Head, region: Region) -> list[Match]:
    """Each loss with all that may be its pieces. Cross-entropies of one `z` are one loss."""
    editor, losses = head.editor, list[Match]()
    matches = [x for x in map(head.matches.get, region) if x]
    # A rate belongs to the loss that takes its logarithm, even if it is a softplus.
    for new in sorted(matches, key=lambda x: (bool(x.pieces[0].a), not x.partial, bool(x.classes))):
        for i, old in enumerate(losses if new.labelled else ()):
            alike = (old.loss, old.classes) == (new.loss, new.classes)
            pairs = zip((old.z, *old.operands), (new.z, *new.operands), strict=False)
            alike = alike and len(old.operands) == len(new.operands) and _scans(old) == _scans(new)
            if alike and all(same(editor.bare(x), editor.bare(y)) for x, y in pairs):
                losses[i] = old._replace(pieces=old.pieces + new.pieces)
                break
        else:
            losses.append(new)
    for i, match in enumerate(losses):
        if match.labelled:
            own = list(patterns.aliases(editor, match.z))
            if match.partial and not any(x.b and x.node in region for x in (*match.pieces, *own)):
                own += [x._replace(node=y) for x in own for y in region if same(x.node, y)]
            own = [x for x in own if (x.node.op.scans if x.node.op else ()) == _scans(match)]
            losses[i] = match._replace(pieces=(*match.pieces, *own))
    return losses


def _scans(match: Match) -> tuple[Op, ...]:
    op = match.pieces[0].node.op
    return op.scans if op else ()


def _complete(matches: list[Match], region: Region) -> Iterator[tuple[int, Match]]:
    """The number of each match that is a whole loss, and that with its pieces in `region`."""
    taken: set[Node] = set()
    for i, match in enumerate(matches):
        own = {x.node: x for x in match.pieces[::-1] if x.node in region and x.node not in taken}
        pieces = sorted([*own.values()][::-1], key=lambda x: not x.a)
        if not any(x.a and x.kink for x in pieces):
            pieces = [x for x in pieces if not x.kink]
        # Where two kinds of loss read one `z`, the first gets the labels of both.
        linear = any(x.b and x.node in region for x in match.pieces)
        if any(x.a for x in pieces) and (linear or not match.partial):
            taken.update(x.node for x in pieces)
            yield i, match._replace(pieces=tuple(pieces))


def _pruned(region: Region, ends: set[Node]) -> Region:
    """`region` without the arrays that lead to none of `ends`, as in a model's last layer."""
    users, leads, pending = users_of(region), set(), [x for x in ends if x in region]
    while pending:
        if (node := pending.pop()) not in leads:
            leads.add(node)
            pending += users.get(node, ())
    kept: Region = {}
    pending = list(region)[:1]
    while pending:
        if (node := pending.pop()) not in kept:
            scalars = operation(node) and all(x.size == 1 for x in region[node])
            kept[node] = region[node] if node in leads or scalars else []
            pending += kept[node]
    return kept


def _loose_ends(head: Head, region: Region, claimed: set[Node], params: set[Node]) -> list[Node]:
    """What the total has beside its losses: other terms, and the weights that move."""
    ends = [x for x, sources in region.items() if not sources and x not in claimed]
    weights = [y for x in region if region[x] for y in head.editor.moved(x) if y not in region]

    def moves_by_itself(node: Node) -> bool:
        if node not in head.marked:
            return True
        behind = needed([node], lambda x: has_derivative(x) and operation(x) != "mark")
        return not behind.isdisjoint(params)

    return list(filter(moves_by_itself, dict.fromkeys(ends + weights)))


@dataclasses.dataclass
class _Reader:
    """Makes terms, without their sites, of the values in a head."""

    head: Head
    region: Region
    params: Mapping[str, Node]

    def __post_init__(self) -> None:
        self.editor, program = self.head.editor, self.head.editor.program
        self.names = {node: name for name, node in self.params.items()}
        self.data = [x for x in program.inputs if x not in self.names]
        self.ops = list(walk(program.ops))
        self.batched = downstream(self.ops, self.data)
        self.scales, self.users = self.head.scales(self.region), users_of(self.region)

    def _term(self, name: str, z: Node, scale: float | None, **fields: object) -> Term:
        term = Term(name, [], z, self.editor, scale=scale, **fields)  # type: ignore[arg-type]
        term.reads_batch = z in self.batched
        if not term.reads_batch:
            term.penalty = penalties.is_direct(z, self.editor.moving, term.loss is None)
        if term.penalty and term.loss and term.loss.variance and scale is not None:
            term.whole, term.shifted = penalties.whole_parameters(z, self.names)
        return term

    def marked(self, op: Op, emit: Op) -> Term:
        loss, z = op.params["loss"], emit.inputs[0]
        if jnp.issubdtype(z.aval.dtype, jnp.complexfloating):
            raise TypeError(
                f"{loss} was given complex outputs, and jaxcurv's curvature is real. Apply it to "
                "their real and imaginary parts."
            )
        if not z.size:
            raise ValueError(
                f"{loss} was given an array with no entries, which hides the layers before it. "
                "Skip that batch or loss, or pad it and give the padding a weight of zero."
            )
        term = self._term(loss.name, z, self.scales.get(op.outputs[0]), loss=loss, emit=emit)
        term.reads_batch = not self.batched.isdisjoint(emit.inputs)
        term.penalty &= not term.reads_batch and not loss.scored
        term.sites = [Site(op, 1.0)]
        return term

    def recognised(self, match: Match) -> Term | None:
        """`None` if it is concave or empty, or a penalty that is no square."""
        main = [x for x in match.pieces if x.a]
        if match.loss is families.SQUARED_ERROR and self._is_halved(main[0].node):
            match = match._replace(loss=families.L2, pieces=tuple(main := [main[0]._replace(a=2)]))
        scales = [None if (y := self.scales[x.node]) is None else x.a * y for x in main]
        scale = None if None in scales else math.fsum(scales)  # type: ignore[arg-type]
        if not match.z.size or (scale is not None and scale < 0):
            return None
        term = self._term(match.loss.name, match.z, scale, loss=match.loss, match=match)
        meetings = [x for piece in match.pieces for x in self._meetings(piece.node)]
        if not match.loss.variance and term.penalty:
            if not meetings:
                return None
            term.penalty = False
        if match.labelled or match.operands:
            term.reads_batch |= not self.batched.isdisjoint([*meetings, *match.operands])
            term.penalty &= not term.reads_batch
        if match.labelled and meetings:
            alone = match.classes and len(match.classes) == len(match.z.shape)
            sizes = (x.shape[0] if alone and x.shape else x.size // match.z.size for x in meetings)
            term.repeats = max(1, *sizes)
        term.factors = any(map(self._may_be_negative, meetings))
        term.first = self._example_axis(match)
        return term

    def other(self, node: Node) -> Term:
        last = node
        while operation(last) in _UNTELLING or self.editor.bare(last) is not last:
            if not (moved := self.editor.moved(last)):
                break
            last = max(moved, key=lambda x: x.size)
        op = last.op
        name = op and (compat.library_rule(op.eqn) or op.name)
        return self._term(name or operation(node) or "a parameter", node, self.scales.get(node))

    def _is_halved(self, node: Node) -> bool:
        """Whether a half multiplies each example's squares, as in `optax.l2_loss`."""
        for source, user in above(self.users, node):
            if source.size == 1 < node.size and operation(source) != "copy":
                return False
            is_mean = (
                operation(source) == "reduce_sum" and operands(source)[0].size == 2 * source.size
            )
            scales = operation(user) == "mul" or (operation(user) == "div" and not is_mean)
            if scales and abs(self.head.factor(user, source) or 0) == 0.5:
                return True
        return False

    def _meetings(self, node: Node) -> Iterator[Node]:
        """The values of the head at which arrays of data meet `node`."""
        pending, seen = [node], set()
        while pending:
            for user in self.users.get(pending.pop(), ()):
                if user not in seen and (user.size > 1 or self._data(user)):
                    seen.add(user)
                    yield from [user] * bool(self._data(user))
                    pending.append(user)

    def _data(self, node: Node) -> list[Node]:
        others = [x for x in operands(node) if x not in self.editor.moving]
        return [x for x in others if x.size > 1 and literal(x) is None]

    def _may_be_negative(self, node: Node) -> bool:
        def is_mask(x: Node) -> bool:
            mask = before(x, "broadcast_in_dim", "convert_element_type", "reshape")
            return mask.aval.dtype == bool

        multiplies = operation(node) in ("mul", "div", "dot_general")
        return multiplies and not all(map(is_mask, self._data(node)))

    def _example_axis(self, match: Match) -> int:
        """The first axis of the losses, unless only another proves to be that of the batch.

        `vmap` leaves its axis wherever an operation has put it.
        """
        own = [axis for axis in range(len(match.z.shape)) if axis not in match.classes]
        if len(own) < 2:
            return 0
        closed = [x for op in self.ops for x in op.inputs if x.constant is not None]
        arrays = [x for x in self.data if x.shape] or [x for x in closed if x.shape]
        length = max(arrays, key=lambda x: x.size).shape[0] if arrays else None
        leading = {(x, 0) for x in arrays if x.shape[0] == length}
        leads = (not leading.isdisjoint(axes.origins(match.z, axis)) for axis in own)
        return next((i for i, found in enumerate(leads) if found), 0)
