"""Walks back from the total through what is linear in the parameters' values: the loss's *head*.

Each nonlinear value that the walk reaches ends a term. The head then gets its own copy of its
operations, which reads each such value through an identity, a *site*. Cutting the gradient at a
site takes one term out of the total, and leaves all other uses of its value alone.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from jaxcurv._tracing import families, views
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import CONTROL_FLOW, Node, Op, Program, needed
from jaxcurv._tracing.terms import patterns
from jaxcurv._tracing.terms.editing import Editor, copy_of, operands, operation
from jaxcurv._tracing.terms.patterns import Match

# These give all entries of an operand the weight that they give any one.
_EVEN = {*views.RULES, "add", "add_any", "neg", "real", "reduce_sum", "sub"}
_EVEN -= {"mark", "slice", "split", "unstack"}
_LINEAR = _EVEN | {
    *("cumsum", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "scatter", "select_n"),
    *("scatter-add", "scatter_add", "slice", "sort", "split", "top_k", "unstack"),
    *("psum", "psum_invariant"),
}
# The root or the logarithm of a whole sum of losses has their minimum. Its slope is a weight.
_RISING = ("sqrt", "log")

# Each value of a head, and the values that it is linear in.
Region = dict[Node, list[Node]]


class Head:
    """That of the program in `editor`. `marked` holds the values that depend on a mark."""

    def __init__(self, editor: Editor, marked: set[Node]) -> None:
        self.editor, self.marked = editor, marked
        self.total = editor.program.outputs[0]
        self.matches: dict[Node, Match | None] = {}
        self._paths: Region = {}
        self._weighed: dict[Node, list[Node]] = {}

    def _match(self, node: Node) -> Match | None:
        if node not in self.matches:
            found = None if node in self.marked else patterns.match(self.editor, node)
            self.matches[node] = found
            path = found.path if found else ()
            self._paths |= {x: [y] for x, y in itertools.pairwise(path)}
        return self.matches[node]

    def _sources(self, node: Node, nested: bool) -> list[Node]:
        """The values that `node` is linear in; none if a term ends there."""
        found = self._match(node)
        name, moved = operation(node), self.editor.moved(node)
        # Any logarithm may be a rate's, until the rate proves to be missing from the total.
        if node in self._paths or (found and (name, found.loss) != ("log", families.POISSON)):
            return self._paths.get(node, [])
        if not name:
            return [x for x in node.links if x in self.editor.moving]
        if name in _LINEAR:
            return moved
        product = name in ("mul", "dot_general")
        if len(moved) == 1 and (product or (name == "div" and moved[0] is operands(node)[0])):
            return moved
        weighs = len(moved) == 2 and (name in ("mul", "div") or (product and node.size == 1))
        if nested or not (weighs or (name in _RISING and node.size == 1)):
            return []
        if node not in self._weighed:
            self._weighed[node] = self._losses_among(moved[:1] if name == "div" else moved, node)
        return self._weighed[node]

    def _losses_among(self, sides: list[Node], node: Node) -> list[Node]:
        """The one operand that holds losses. The rest of `node` is their weight."""

        def losses(side: Node) -> list[Match]:
            region = self.walk(side, (), nested=True)
            found = [x for x in map(self.matches.get, region) if x and x.pieces[0].a]
            # A factor for each class is a label, and one that moves makes an entropy.
            found = [x for x in found if not x.classes or side.size < x.z.size]
            return [x for x in found if x.loss is not families.POISSON and x.z.size > 1]

        held = {side: own for side in sides if (own := losses(side))}
        if len(held) == 2:  # A focal loss's weight is a square of the same logits' probability.
            zs = {side: {x.z for x in own if x.labelled} for side, own in held.items()}
            pairs = zip(sides, sides[::-1], strict=True)
            return [x for x, y in pairs if not zs[y] and not zs[x].isdisjoint(needed([y]))]
        return [] if not self.marked.isdisjoint(operands(node)) else list(held)

    def walk(self, start: Node, stops: Iterable[Node], nested: bool = False) -> Region:
        """The values that `start` is linear in, as far as `stops`."""
        region: Region = {}
        pending, stops = [start] if start in self.editor.moving else [], set(stops)
        while pending:
            if (node := pending.pop()) not in region:
                region[node] = [] if node in stops else self._sources(node, nested)
                pending += region[node]
        return region

    def scales(self, region: Region) -> dict[Node, float | None]:
        """Each value's weight in the total: NaN if only a run would tell it, and `None` unless it
        is proved to be the same for all entries."""
        waiting: dict[Node, int] = defaultdict(int)
        for source in (x for sources in region.values() for x in set(sources)):
            waiting[source] += 1
        sums: dict[Node, float | None] = defaultdict(float, {self.total: 1.0})
        found, ready = dict.fromkeys(region), [self.total] * bool(region)
        while ready:
            node = ready.pop()
            found[node] = scale = sums[node]
            for source in set(region[node]):
                factor, own = self.factor(node, source), sums[source]
                known = scale is not None and factor is not None and own is not None
                sums[source] = own + scale * factor if known else None  # type: ignore[operator]
                waiting[source] -= 1
                ready += [source] * (not waiting[source])
        return found

    def factor(self, node: Node, source: Node) -> float | None:
        """The weight that `node` gives each entry of `source`, as in `scales`."""
        name, inputs = operation(node), operands(node)
        spreads = name in ("add", "add_any", "sub", "mul", "div", "broadcast_in_dim", "tile")
        copies = node.size / max(source.size, 1) if spreads else 1
        if name in _EVEN:
            signs = [-1 if name == "neg" or (name, i) == ("sub", 1) else 1 for i in range(2)]
            return copies * sum(signs[min(i, 1)] for i, x in enumerate(inputs) if x is source)
        if name not in ("mul", "div") or len(self.editor.moved(node)) > 1:
            return math.nan if name.startswith("psum") else None
        other = inputs[inputs[0] is source]
        if (value := literal(other)) is None:
            return math.nan if other.size == 1 else None
        return copies * value if name == "mul" else copies / value if value else math.nan


def users_of(region: Region) -> dict[Node, list[Node]]:
    """The values of a head that read each one."""
    users = defaultdict(list)
    for node, sources in region.items():
        for source in dict.fromkeys(sources):
            users[source].append(node)
    return users


def above(users: Mapping[Node, list[Node]], node: Node) -> Iterator[tuple[Node, Node]]:
    """Each value with its one user, from `node` toward the total, as far as there is only one."""
    seen = set()
    while len(users.get(node, ())) == 1 and node not in seen:
        seen.add(node)
        yield node, users[node][0]
        node = users[node][0]


def separate(editor: Editor, region: Region, ends: Iterable[Node]) -> dict[Node, Op]:
    """Gives the head its own operations, and returns the site of each of its `ends`."""
    sites = dict.fromkeys(ends)
    new: dict[Node, Node] = {}
    inner = {x.op: None for x, sources in region.items() if sources and x.op and operation(x)}

    def site(node: Node, context: Op, parent: Op | None) -> list[Op]:
        if node not in sites or sites[node]:
            return []
        sites[node] = op = copy_of(node, context.eqn, parent)
        new[node] = op.outputs[0]
        return [op]

    def copy(body: Program, parent: Op | None, own: Iterable[Node]) -> None:
        ops = [x for node in own for x in site(node, (body.ops or [parent])[0], parent)]  # type: ignore[list-item]
        for op in body.ops:
            ops.append(op)
            if op.name in CONTROL_FLOW:
                for nested in op.bodies:
                    copy(nested, op, nested.inputs if op.name == "scan" else ())
                _relink(op, region, new)
            elif op in inner:
                ops.append(twin := dataclasses.replace(op, inputs=[]))
                twin.inputs = [new.get(x, x) for x in op.inputs]
                twin.outputs = [Node(x.aval, twin) for x in op.outputs]
                new.update(
                    x for x in zip(op.outputs, twin.outputs, strict=True) if region.get(x[0])
                )
            ops += [x for node in op.outputs for x in site(node, op, parent)]
        body.ops[:] = ops

    program = editor.program
    copy(program, None, program.inputs)
    program.outputs[0] = new.get(program.outputs[0], program.outputs[0])
    return sites  # type: ignore[return-value]


def _relink(op: Op, region: Region, new: dict[Node, Node]) -> None:
    """Makes control flow pass on the head's own values."""
    body = op.bodies[0]
    if op.name == "remat":
        made = [x for x in new.values() if x.op and op in x.op.ancestors and not _within(x.op, op)]
        body.outputs += made
        return
    for node in [*op.outputs, *(body.inputs if op.name == "scan" else ())]:
        if region.get(node):
            node.links = [new.get(x, x) for x in node.links]
    if op.name == "cond":
        for i, branch in enumerate(op.bodies):
            branch.outputs = [x.links[i] for x in op.outputs]
        return
    carried = op.num_carry
    op.inputs = [x.links[0] for x in body.inputs]
    body.outputs = [x.links[1] for x in body.inputs[:carried]]
    body.outputs += [x.links[0] for x in op.outputs[carried:]]


def _within(op: Op, remat: Op) -> bool:
    """Whether a loop or a branch inside `remat` holds `op`."""
    return any(x.name != "remat" for x in op.ancestors[len(remat.ancestors) + 1 :])
