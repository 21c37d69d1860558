"""Finds layers by how each parameter is used, whatever subgraph a framework builds around it."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

from jaxcurv._core import compat
from jaxcurv._layers import experts
from jaxcurv._layers.conv import convolution
from jaxcurv._layers.dense import dense
from jaxcurv._layers.elementwise import Elementwise, join
from jaxcurv._layers.embedding import embedding, positions
from jaxcurv._layers.guards import Guards
from jaxcurv._layers.linear import Linear, Unsupported
from jaxcurv._tracing import derivatives, rules, views
from jaxcurv._tracing.example_axis import SINGLE, Flow
from jaxcurv._tracing.graph import Node, Op, has_derivative, needed, walk
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.views import View

_LINEAR_MAPS = {
    "dot_general": dense,
    "conv_general_dilated": convolution,
    "gather": embedding,
    "dynamic_slice": embedding,
}
_ADDITIONS = ("add", "add_any")
_ARITHMETIC = (*_ADDITIONS, "sub", "mul", "div")
# After these, a linear map's result would no longer meet its bias row for row.
_REGROUPING = ("concatenate", "stack", "split", "unstack", "tile", "mark")


class Uses:
    """Every use, on the way to a marked loss, of the parameters `names`.

    Attributes:
        linear: Each parameter's uses as a weight.
        elementwise: Its uses entry by entry.
        unsupported: Why a parameter has a use that is neither.
        tangled: Why a parameter's uses, each of them sound, make no Kronecker block together.
        entered: The calls with a custom derivative rule that hold a weight.
        flow: Where the examples are.
        layers: The products of two parameters that prove to be layers, not weights.
        cut: The parameters that are known to be sliced to a length of the batch.
        routes: Whether experts that are picked by a traced index count as weights.
    """

    def __init__(
        self,
        model: Model,
        names: Iterable[str],
        layers: Iterable[Op] = (),
        cut: Iterable[str] = (),
        routes: bool = True,
    ) -> None:
        self.routes = routes
        self.model, self.names, self.layers, self.cut = model, list(names), set(layers), set(cut)
        self.linear: dict[str, list[Linear]] = defaultdict(list)
        self.elementwise: dict[str, list[Elementwise]] = defaultdict(list)
        self.unsupported: dict[str, str] = {}
        self.tangled: dict[str, str] = {}
        self.entered: set[Op] = set()
        self._guards = Guards(model)
        self._views: dict[Node, list[View]] = defaultdict(list)
        self._results: dict[Node, list[View]] = defaultdict(list)
        self._parameters = set(model.params.values())

        reached = needed([mark.emit.inputs[0] for mark in model.marks], has_derivative)
        reached |= {mark.emit.outputs[0] for mark in model.marks}
        ops = list(walk(model.program.ops))
        for op in ops:
            if op.name in compat.CUSTOM_CALLS and op in reached:
                reached |= _inside(op)
        self.flow = Flow(model, reached)
        for name in self.names:
            node = model.params[name]
            if model.forward_only and node in reached:
                self.unsupported[name] = derivatives.FORWARD_ONLY
            elif node.size:
                self._views[node].append(views.whole(name, node.shape))
        for op in ops:
            self._visit(op)
        for node in self.flow.returned:
            for view in self._views[node]:
                self.unsupported.setdefault(view.source, "control flow returns it before any use")

    def _visit(self, op: Op) -> None:
        indices = [i for i in range(len(op.inputs)) if self.flow.is_user(op, i)]
        if not all(node.size for node in op.outputs):
            indices = [i for i in indices if op.bodies or op.name in views.RULES]
        if op.name in compat.CUSTOM_CALLS and indices and self._enter(op):
            return
        for index in indices:
            self._follow_results(op, index)
        for index in indices:
            for view in self._views[op.inputs[index]]:
                try:
                    self._use(op, index, view)
                except Unsupported as reason:
                    self.unsupported.setdefault(view.source, str(reason))
                    if view.factor:
                        self.layers.add(view.factor[1])

    def _enter(self, op: Op) -> bool:
        """Follows parameters into the body of a custom rule, if a weight can be tapped there."""
        (body,) = op.bodies
        pairs = [(x, y) for x, y in zip(op.inputs, body.inputs, strict=True) if self._views[x]]
        holds_weight = any(view.rank > 1 for x, _ in pairs for view in self._views[x])
        if not holds_weight or not all(y in self.flow.reached for _, y in pairs):
            return False
        for x, y in pairs:
            self._views[y] = self._views[x]
        held = [i for i, x in enumerate(op.inputs) if self._views[x]]
        wrong = [] if rules.is_own(op) else rules.departures(op, held)
        verdict = "cannot be checked against" if wrong is None else "is not the derivative of"
        for view in (
            x for i in (held if wrong is None else wrong) for x in self._views[op.inputs[i]]
        ):
            self.unsupported.setdefault(
                view.source, f"its custom rule {verdict} the rule's function"
            )
        self.entered.add(op)
        return True

    def _follow_results(self, op: Op, index: int) -> None:
        """Tracks a linear map's result while its cotangent is that of a bias added next."""
        node = op.inputs[index]
        if len(self.flow.users[node]) != 1 or node in self.flow.returned:
            return
        if op.name in _REGROUPING or not op.outputs or op.outputs[0].size > node.size:
            return
        for result in self._results[node]:
            added = [(op.outputs[0], result)] if op.name in _ADDITIONS else []
            for target, view in views.rearrange(result, op, index) or added:
                if len(view.axes) == len(target.shape):
                    self._results[target].append(view)

    def _use(self, op: Op, index: int, view: View) -> None:
        parameter = self.model.params[view.source]
        if op.name == "dot_general" and not self._makes_weight(op):
            # A power series in a matrix, such as `expm`, has no rows that examples could own.
            other = self._views[op.inputs[1 - index]]
            if any(view.source == x.source and views.may_overlap(view, x) for x in other):
                self.tangled.setdefault(view.source, "it is multiplied by itself")
        if (moved := self._move(op, index, view)) is not None:
            for node, new in moved:
                self._views[node].append(new)
        elif experts.is_routed(op, index, view):
            self._add_routed(op, index, view)
        elif view.factor and (op.name != "dot_general" or self._is_activation(op, index, view)):
            raise Unsupported(f"its product with another parameter passes through `{op.name}`")
        elif op.name in _LINEAR_MAPS and not self._is_activation(op, index, view):
            self._add_linear(_LINEAR_MAPS[op.name](op, index, view, parameter.size))
        elif view.scale:
            if not self._add_positions(op, index, view):
                raise Unsupported(f"it is scaled and then passes through `{op.name}`")
        else:
            joins = self._join(op, view, parameter.size) if op.name in _ADDITIONS else {}
            if joins or not self._add_positions(op, index, view):
                self.elementwise[view.source].append(Elementwise(op, index, view, joins))

    def _move(self, op: Op, index: int, view: View) -> list[tuple[Node, View]] | None:
        """Where `op` takes the view, if its result still stands for the parameter."""
        if op.name == "scan" and index >= op.num_carry:
            return [(op.bodies[0].inputs[index], views.step(view, op))]
        if self._makes_weight(op) and not view.factor:
            product = views.whole(view.source, op.outputs[0].shape)
            return [(op.outputs[0], dataclasses.replace(product, factor=(view, op, index)))]
        if op.name == "select_n":
            guarded = self._guards.follow(op, index, view)
            # A frozen scale or bias is better read at the selection, entry by entry.
            fits = guarded is view or view.is_matrix or self._is_weight(op.outputs[0])
            return [(op.outputs[0], guarded)] if guarded and fits else None
        if op.name not in _ARITHMETIC:
            return views.rearrange(view, op, index)
        node, other, (result,) = op.inputs[index], op.inputs[1 - index], op.outputs
        if len(view.varying) < 2 and (other.shape or not self._is_weight(result)):
            return None
        if op.name in ("mul", "div"):
            power = 1 if op.name == "mul" else -1
            scaled = view.with_axes(view.axes, scale=(*view.scale, (other, power)))
            return [(result, scaled)] if not other.shape and (index == 0 or power == 1) else None
        # A weight plus anything of its own shape, such as an adapter or noise, is still a weight.
        # With one example, a bias has the activations' shape too, but by a new leading axis.
        place, rank = self.flow.place(op), len(self.model.params[view.source].shape)
        batched = len(result.shape) > rank - len(view.scans) and result.shape[0] == 1
        alone = place == SINGLE and self._is_weight(result)
        is_weight = not batched and (self.flow.is_shared(result) or alone)
        same = node.shape == other.shape and len(view.varying) == sum(n > 1 for n in node.shape)
        return [(result, view)] if is_weight and same and (op.name, index) != ("sub", 1) else None

    def _is_parameter(self, node: Node) -> bool:
        """Whether `node` is a parameter, rearranged or scaled at most."""
        while node not in self._parameters:
            sources = node.links or (node.op.inputs if node.op else [])
            sources = [source for source in sources if source.shape]
            passes_on = node.links or (node.op and node.op.name in (*views.RULES, "mul", "div"))
            if len(sources) != 1 or not passes_on:
                return False
            (node,) = sources
        return True

    def _is_weight(self, node: Node) -> bool:
        """Whether `node`, once rearranged, scaled or added to, serves only as a layer's weight."""
        pending, seen = [node], {node}
        while pending:
            for op, index in self.flow.users[pending.pop()]:
                scales = op.name in _ARITHMETIC and not op.inputs[1 - index].shape
                if scales or op.name in (*views.RULES, *_ADDITIONS, "sub"):
                    pending += [x for x in op.outputs if x not in seen]
                    seen.update(op.outputs)
                elif op.name not in _LINEAR_MAPS or any(
                    self._is_parameter(x) for i, x in enumerate(op.inputs) if i != index
                ):
                    return False
        return seen.isdisjoint(self.flow.returned)

    def _makes_weight(self, op: Op) -> bool:
        """Whether `op` multiplies two parameters into a weight, as merged LoRA does."""
        return (
            op.name == "dot_general"
            and op not in self.layers
            and all(len(node.shape) == 2 for node in (*op.inputs, *op.outputs))
            and not op.params["dimension_numbers"][1][0]
            and all(map(self._is_parameter, op.inputs))
            and self._is_weight(op.outputs[0])
        )

    def _is_activation(self, op: Op, index: int, view: View) -> bool:
        """Whether this operand of a product is a parameter broadcast to stand for input rows."""
        if op.name != "dot_general":
            return False
        batch = op.params["dimension_numbers"][1][index]
        sizes = op.inputs[index].shape
        # One example hides the broadcast, but the other operand is then plainly the weight.
        like_rows = view.rank < 2 or (len(sizes) > 2 and sizes[0] == 1 and 0 not in batch)
        if like_rows and any(other.rank > 1 for other in self._views[op.inputs[1 - index]]):
            return True
        return any(n > 1 and i not in batch and view.repeats(i) for i, n in enumerate(sizes))

    def _add_linear(self, use: Linear) -> None:
        self.linear[use.region.name].append(use)
        if not (use.tap.lookup or use.tap.partner or use.tap.route):
            result = dataclasses.replace(use.result, source=use)
            self._results[use.tap.op.outputs[0]].append(result)

    def _add_routed(self, op: Op, index: int, view: View) -> None:
        if not self.routes:
            raise Unsupported(f"`{op.name}` picks whole matrices from it, and experts=False")
        found = experts.route(op, index, view, self.model.params[view.source].size)
        if isinstance(found, View):
            self._views[op.outputs[0]].append(found)
        else:
            self._add_linear(found)

    def _add_positions(self, op: Op, index: int, view: View) -> bool:
        if op.name not in _ADDITIONS or view.rank < 2:
            return False
        use = positions(
            op, index, view, self.model.params[view.source].shape, view.source in self.cut
        )
        if use is not None:
            self._add_linear(use)
        return use is not None

    def _join(self, op: Op, view: View, size: int) -> dict:
        (total,) = op.outputs
        if len(view.varying) < view.rank and (view.rank > 1 or view.source not in self.cut):
            return {}
        bias = views.broadcast(view, total.shape, range(len(view.axes)))
        joins = join(bias, size, self._results[total])
        self._results[total] = [x for x in self._results[total] if x.source not in joins]
        return joins


def _inside(op: Op) -> set:
    """What autodiff would reach in the body of a custom rule, if that holds a linear map."""
    (body,) = op.bodies
    inner = set(compat.primitives_within(op.eqn))
    if not inner & _LINEAR_MAPS.keys() or inner & {
        "while",
        "pure_callback",
        "ffi_call",
        "pallas_call",
    }:
        return set()
    return needed(body.outputs, lambda node: has_derivative(node) and node not in body.inputs)
