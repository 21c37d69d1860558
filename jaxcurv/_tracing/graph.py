"""A jaxpr as one graph, in which a value keeps its identity across `jit`, `remat` and `scan`.

Inner `jit` calls are inlined. Bodies of control flow refer to outer nodes directly, as closures do,
so only what changes on the way in or out (a carry, a slice of `xs`, a branch's result) is a new
node, and it lists where it comes from.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcurv._core import compat
from jaxcurv._tracing.marks import mark_p

CONTROL_FLOW = ("scan", "cond", "remat")
_FLAT = {"stop_gradient", "round", "floor", "ceil", "sign"}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A value: made by `op`, passed on from `links` by control flow, a constant, or an input.

    A mutable array also lists its `writers`, the operations that may put something into it.
    """

    aval: Any
    op: Op | None = None
    links: list[Node] = dataclasses.field(default_factory=list)
    constant: Any = None
    writers: list[Op] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inexact(self) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    @property
    def mutable(self) -> bool:
        return isinstance(self.aval, jax.ref.AbstractRef)


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    """One equation. A mark is two: "mark" passes ℓ on, and "emit" takes its outputs and targets."""

    name: str
    eqn: core.JaxprEqn
    parent: Op | None
    inputs: list[Node]
    outputs: list[Node] = dataclasses.field(default_factory=list)
    bodies: list[Program] = dataclasses.field(default_factory=list)

    @property
    def params(self) -> dict[str, Any]:
        return compat.params_of(self.eqn)

    @property
    def ancestors(self) -> tuple[Op, ...]:
        """The enclosing operations, outermost first."""
        return (*self.parent.ancestors, self.parent) if self.parent else ()

    @property
    def scans(self) -> tuple[Op, ...]:
        """The enclosing scans, outermost first."""
        return tuple(op for op in self.ancestors if op.name == "scan")

    @property
    def num_carry(self) -> int:
        return compat.scan_counts(self.params)[1]


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """Operations in the order in which they run."""

    inputs: list[Node]
    ops: list[Op]
    outputs: list[Node]


def lengths(scans: Iterable[Op]) -> tuple[int, ...]:
    """The leading axes that a value gains by being stacked over `scans`."""
    return tuple(scan.params["length"] for scan in scans)


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Each operation, followed by those in its bodies."""
    for op in ops:
        yield op
        for body in op.bodies:
            yield from walk(body.ops)


def build(jaxpr: Any, inputs: Sequence[Node] | None = None, parent: Op | None = None) -> Program:
    """Converts `jaxpr`, which reads `inputs` if they are given."""
    jaxpr, constants = compat.open_jaxpr(jaxpr)
    outermost = inputs is None
    inputs = [Node(v.aval) for v in jaxpr.invars] if inputs is None else list(inputs)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    nodes |= {v: Node(v.aval, constant=c) for v, c in zip(jaxpr.constvars, constants, strict=True)}

    def read(atom: Any) -> Node:
        return Node(atom.aval, constant=atom.val) if isinstance(atom, core.Literal) else nodes[atom]

    ops: list[Op] = []
    for eqn in jaxpr.eqns:
        args = [read(atom) for atom in eqn.invars]
        if compat.name_of(eqn) in compat.PLAIN_CALLS:
            body = build(compat.body_of(eqn), args, parent)
            ops += body.ops
            results = body.outputs
        else:
            op = Op(compat.name_of(eqn), eqn, parent, args)
            op.outputs = [Node(v.aval, op) for v in eqn.outvars]
            ops.append(op)
            if eqn.primitive is mark_p:
                op.name, op.inputs = "mark", args[:1]
                emit = Op("emit", eqn, parent, args[1:])
                emit.outputs = [Node(None, emit)]
                ops.append(emit)
            _open_bodies(op)
            results = op.outputs
        nodes.update(zip(eqn.outvars, results, strict=True))
    program = Program(inputs, ops, [read(atom) for atom in jaxpr.outvars])
    if outermost:
        _list_writers(program)
    return program


def _list_writers(program: Program) -> None:
    writers: dict[int, list[Op]] = {}
    for op in writes(program):
        for node in (x for x in op.inputs if x.mutable):
            origin = node
            while origin.links:
                origin = origin.links[0]
            identity = id(origin if origin.constant is None else origin.constant)
            node.writers = writers.setdefault(identity, [])
            if op.name != "get":
                node.writers.append(op)


def _open_bodies(op: Op) -> None:
    if op.name == "scan":
        _open_scan(op)
    elif op.name == "cond":
        op.bodies = [build(branch, op.inputs[1:], op) for branch in op.params["branches"]]
        op.inputs = op.inputs[:1]
        for i, node in enumerate(op.outputs):
            node.links = [body.outputs[i] for body in op.bodies]
    elif op.name == "remat":
        op.bodies = [build(compat.body_of(op.eqn), op.inputs, op)]
        op.inputs, op.outputs = [], op.bodies[0].outputs
    elif op.name in compat.CUSTOM_CALLS:
        inner = [Node(node.aval, links=[node]) for node in op.inputs]
        op.bodies = [build(compat.body_of(op.eqn), inner, op)]
        for node, result in zip(op.outputs, op.bodies[0].outputs, strict=True):
            node.links = [result]


def _open_scan(op: Op) -> None:
    num_constants, num_carry = compat.scan_counts(op.params)
    constants, op.inputs = op.inputs[:num_constants], op.inputs[num_constants:]
    variables = compat.open_jaxpr(op.params["jaxpr"])[0].invars[num_constants:]
    inner = [Node(v.aval, op, [node]) for v, node in zip(variables, op.inputs, strict=True)]
    body = build(op.params["jaxpr"], constants + inner, op)
    body.inputs, op.bodies = inner, [body]
    for i, (node, result) in enumerate(zip(op.outputs, body.outputs, strict=True)):
        node.links = [inner[i] if i < num_carry else result]
        if i < num_carry:
            inner[i].links.append(result)


def needed(roots: Iterable[Node | Op], follow: Callable[[Node], bool] = lambda node: True) -> set:
    """The nodes and operations behind `roots`, looking past only the nodes that `follow` accepts.

    The body of a custom derivative rule is left out: its call needs all of its inputs.
    """
    live: set[Node | Op] = set()
    pending: list[Node | Op | None] = list(roots)
    while pending:
        item = pending.pop()
        if item is None or item in live:
            continue
        live.add(item)
        if isinstance(item, Op):
            pending += [item.parent] if item.name == "scan" else [item.parent, *item.inputs]
        elif follow(item):
            custom = item.op is not None and item.op.name in compat.CUSTOM_CALLS
            pending += [item.op] if custom else [item.op, *item.links, *item.writers]
    return live


def behind(roots: Iterable[Node], follow: Callable[[Node], bool]) -> set[Node]:
    """The real arrays behind `roots`. Unlike `needed`, it looks into calls with a custom rule."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node.inexact and node not in found:
            found.add(node)
            if follow(node):
                pending += node.links or (node.op.inputs if node.op else [])
    return found


def before(node: Node, *names: str) -> Node:
    """The value from which operations of these `names`, each of one operand, lead to `node`."""
    while node.op and node.op.name in names:
        node = node.op.inputs[0]
    return node


def has_derivative(node: Node) -> bool:
    """Whether a cotangent goes on from `node` to what it was made of."""
    return node.inexact and (node.op is None or node.op.name not in _FLAT)


def writes(program: Program) -> list[Op]:
    """The operations on mutable arrays, which matter even when nothing reads their results."""
    ops = [op for op in walk(program.ops) if any(x.mutable for x in op.inputs)]
    return [op for op in ops if all(x.name not in compat.CUSTOM_CALLS for x in op.ancestors)]


def downstream(
    ops: Sequence[Op], sources: Iterable[Node], follow: Callable[[Node], bool] = lambda node: True
) -> set[Node]:
    """`sources`, and every value that is computed from one by way of nodes that `follow` takes."""
    found, known = set(sources), 0
    mutates = any(x.writers for op in ops for x in op.inputs)
    # Each further round carries the news back to the start of the loops, and out of the branches.
    while known < len(found):
        known = len(found)
        for op in ops:
            if op.bodies:
                inner = [node for body in op.bodies for node in body.inputs] + op.outputs
                found.update(x for x in inner if not found.isdisjoint(x.links))
            if mutates:
                found.update(
                    x for x in op.inputs for w in x.writers if not found.isdisjoint(w.inputs)
                )
            if op.name == "optimization_barrier":
                found.update(y for x, y in zip(op.inputs, op.outputs, strict=True) if x in found)
            elif op.name not in CONTROL_FLOW and not found.isdisjoint(op.inputs):
                found.update(filter(follow, op.outputs))
    return found
