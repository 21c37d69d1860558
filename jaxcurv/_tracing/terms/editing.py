"""Looks at a traced loss, and changes its graph in ways that change none of its values."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxcurv._core import compat
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, Op, Program, build, downstream, has_derivative, walk

# The libraries' functions with a custom rule that losses are made of. Their bodies are read.
_OPENED = {"_logsumexp_impl", "_softmax", "weighted_logsoftmax", "xlog1py", "xlogy"}
_COPIES = {"convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint"}


def operation(node: Node) -> str:
    """The name of what computes `node`; empty for an input, a constant and what is passed on."""
    op = node.op
    return op.name if op and (not node.links or op.name in compat.CUSTOM_CALLS) else ""


def operands(node: Node) -> list[Node]:
    """Those of the operation that computes `node`."""
    return node.op.inputs if node.op and operation(node) else []


def same(first: Node, second: Node) -> bool:
    """Whether two nodes are proved to hold one value, as when a program computes it twice."""
    pending, seen = [(first, second)], set()
    while pending:
        pair = x, y = pending.pop()
        if x is y or pair in seen:
            continue
        seen.add(pair)
        if x.shape != y.shape or operation(x) != operation(y):
            return False
        if not (x.op and y.op and operation(x)):
            shared = x.constant is not None and x.constant is y.constant
            if not shared and ((value := literal(x)) is None or value != literal(y)):
                return False
        elif _alike(x.op, y.op) and x.op.outputs.index(x) == y.op.outputs.index(y):
            pending += zip(x.op.inputs, y.op.inputs, strict=True)
        else:
            return False
    return True


def _alike(x: Op, y: Op) -> bool:
    if len(x.inputs) != len(y.inputs) or x.eqn.effects or x.parent is not y.parent:
        return False
    rule = compat.library_rule(x.eqn)
    return rule == compat.library_rule(y.eqn) if rule else x.params == y.params


class Editor:
    """A program, with the nodes that have a derivative with respect to `params` in `moving`."""

    def __init__(self, program: Program, params: Iterable[Node]) -> None:
        self.program = program
        self.moving = downstream(list(walk(program.ops)), params, has_derivative)

    def moved(self, node: Node) -> list[Node]:
        """The moving operands of `node`'s operation."""
        return [x for x in operands(node) if x in self.moving]

    def bare(self, node: Node, also: Sequence[str] = ()) -> Node:
        """What `node` is a copy or a cast of, looking through the operations `also` too."""
        while True:
            self.open(node)
            name = operation(node)
            if name not in _COPIES and name not in also:
                return node
            source = operands(node)[0]
            if source.size != node.size or not source.inexact:
                return node
            node = source

    def open(self, node: Node) -> None:
        """If one of the libraries' own rules computes `node`, puts its function in its place."""
        op = node.op
        if op and op.bodies and len(op.outputs) == 1 and compat.library_rule(op.eqn) in _OPENED:
            jaxpr, constants = compat.open_jaxpr(compat.body_of(op.eqn))
            self._replace(node, build(core.ClosedJaxpr(jaxpr, constants), op.inputs, op.parent))

    def respell(self, node: Node, f: Callable, inputs: Sequence[Node]) -> None:
        """Computes `node` as `f(*inputs)`."""
        assert node.op is not None
        self._replace(node, self.traced(f, inputs, node.op.parent))

    def traced(self, f: Callable, inputs: Sequence[Node], parent: Op | None) -> Program:
        """The operations of `f(*inputs)`, which are in no body yet."""
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return build(jax.make_jaxpr(f)(*(x.aval for x in inputs)), inputs, parent)

    def _replace(self, node: Node, new: Program) -> None:
        old = node.op
        assert old is not None
        ops = self.body_of(old).ops
        node.op, node.links = copy_of(new.outputs[0], old.eqn, old.parent), []
        node.op.outputs = [node]
        place = ops.index(old)
        ops[place : place + 1] = [*new.ops, node.op]
        sources = self.moving.intersection(new.inputs)
        self.moving |= downstream(list(walk(new.ops)), sources, has_derivative)

    def body_of(self, op: Op) -> Program:
        """The program that runs `op`."""
        return next(x for x in op.parent.bodies if op in x.ops) if op.parent else self.program


def copy_of(node: Node, context: Any, parent: Op | None) -> Op:
    """An identity on `node`, which runs in the same context as the equation `context`."""
    op = Op("copy", context.replace(primitive=lax.copy_p, params={}, effects=set()), parent, [node])
    op.outputs = [Node(node.aval, op)]
    return op
