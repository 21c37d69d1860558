"""Runs the live part of a program again, as ordinary JAX code."""

import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxcurv._core import compat
from jaxcurv._tracing.graph import Node, Op, Program, build, lengths, needed, walk, writes

Scope = MutableMapping[Hashable, Any]


def read(scope: Scope, node: Node) -> Any:
    """The value of `node`."""
    return scope[node] if node.constant is None or node.mutable else node.constant


def private_copies(program: Program) -> dict[Node, Any]:
    """Copies of the user's mutable arrays, which a rerun of `program` must not write to."""
    nodes = [x for op in writes(program) for x in op.inputs if x.mutable]
    originals = {id(x.constant): x.constant for x in nodes if x.constant is not None}
    copies = {key: jax.new_ref(ref[...]) for key, ref in originals.items()}
    return {x: copies[id(x.constant)] for x in nodes if x.constant is not None}


class Evaluator:
    """Evaluates the operations in `live`. Subclasses alter `operands` and `apply`.

    A scope maps nodes to values, and may hold extra inputs under other keys. `stacked` lists the
    scans over whose steps such an input is sliced. Each live "emit" leaves its operands in the
    outermost scope, stacked over the scans around it.
    """

    def __init__(self, live: set, stacked: Mapping[Any, Iterable[Op]] | None = None) -> None:
        self.live = live
        self.sliced = defaultdict(list)
        for key, scans in (stacked or {}).items():
            for scan in scans:
                self.sliced[scan].append(key)

    def operands(self, op: Op, scope: Scope) -> list:
        """The values that `op` takes; `None` for those that a scan does not need."""
        return [read(scope, node) if node in self.live else None for node in op.inputs]

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        """The results of an operation other than control flow."""
        if op.name == "emit":
            return [args]
        if op.name in compat.CUSTOM_CALLS:
            # A trace keeps constants as NumPy arrays, which the user's rule has never been given.
            pairs = zip(op.inputs, args, strict=True)
            args = [x if n.constant is None or n.mutable else jnp.asarray(x) for n, x in pairs]
        return args if op.name == "mark" else compat.bind(op.eqn, args)

    def run(self, program: Program, scope: Scope) -> Scope:
        """Adds the program's values to `scope`, and returns it."""
        control = {"scan": self._scan, "cond": self._cond, "remat": self._remat}
        for op in program.ops:
            if op not in self.live:
                continue
            args = self.operands(op, scope)
            if op.name in control:
                scope.update(control[op.name](op, args, scope))
            else:
                scope.update(zip(op.outputs, self.apply(op, args, scope), strict=True))
        return scope

    def _emits(self, op: Op) -> list[Op]:
        return [inner for inner in walk([op]) if inner.name == "emit" and inner in self.live]

    def _where_live(self, nodes: Sequence[Node], indices: Iterable[int]) -> list[int]:
        return [i for i in indices if nodes[i] in self.live]

    def _scan(self, op: Op, args: list, scope: Scope) -> Iterable:
        (body,) = op.bodies
        carried = self._where_live(body.inputs, range(op.num_carry))
        mapped = self._where_live(body.inputs, range(op.num_carry, len(args)))
        stacked = self._where_live(op.outputs, range(op.num_carry, len(op.outputs)))
        emitted = [emit.outputs[0] for emit in self._emits(op)]
        keys = [body.inputs[i] for i in carried + mapped] + self.sliced[op]
        ys = [body.outputs[i] for i in stacked] + emitted

        def step(carry: list, xs: list) -> tuple[list, list]:
            inner = self.run(body, ChainMap(dict(zip(keys, carry + xs, strict=True)), scope))
            return [read(inner, body.outputs[i]) for i in carried], [read(inner, y) for y in ys]

        carry, results = lax.scan(
            step,
            [args[i] for i in carried],
            [args[i] for i in mapped] + [scope[key] for key in self.sliced[op]],
            **{name: op.params[name] for name in ("length", "reverse", "unroll")},
        )
        nodes = [op.outputs[i] for i in carried + stacked] + emitted
        return zip(nodes, carry + results, strict=True)

    def _cond(self, op: Op, args: list, scope: Scope) -> Iterable:
        wanted = self._where_live(op.outputs, range(len(op.outputs)))
        emits = self._emits(op)

        def blank(emit: Op) -> list:
            stack = lengths(emit.scans[len(op.scans) :])
            return [lax.broadcast(ad.zeros_like_aval(node.aval), stack) for node in emit.inputs]

        def branch(body: Program) -> list:
            inner = self.run(body, ChainMap({}, scope))
            return [read(inner, body.outputs[i]) for i in wanted] + [
                inner[emit.outputs[0]] if emit.outputs[0] in inner else blank(emit)
                for emit in emits
            ]

        branches = [functools.partial(branch, body) for body in op.bodies]
        if platforms := op.params.get("branches_platforms"):
            # A plain switch would lower every platform's branch, which may hold its own kernels.
            pairs = zip(platforms, branches, strict=True)
            results = lax.platform_dependent(
                **{k: f for own, f in pairs for k in own or ["default"]}
            )
        else:
            results = lax.switch(args[0], branches)
        nodes = [op.outputs[i] for i in wanted] + [emit.outputs[0] for emit in emits]
        return zip(nodes, results, strict=True)

    def _remat(self, op: Op, args: list, scope: Scope) -> Iterable:
        made_here = [n for n in op.outputs if n in self.live and n.op and op in n.op.ancestors]
        nodes = made_here + [emit.outputs[0] for emit in self._emits(op)]

        def body() -> list:
            inner = self.run(op.bodies[0], ChainMap({}, scope))
            return [inner[node] for node in nodes]

        prevent_cse = bool(op.params.get("prevent_cse", True))
        results = jax.checkpoint(body, policy=op.params["policy"], prevent_cse=prevent_cse)()
        return zip(nodes, results, strict=True)


def rerun(f: Callable, kind: type[Evaluator] = Evaluator, alters: str = "") -> Callable:
    """`f`, a function of arrays, which now leaves the mutable arrays that it closes over unchanged.

    An evaluator of this `kind` runs it, if it has such arrays or an operation named `alters`.
    """

    def call(*args: Any) -> Any:
        compiled = jax.jit(lambda *args: f(*args))
        jaxpr, outline = jax.make_jaxpr(compiled, return_shape=True)(*args)
        program = build(jaxpr)
        scope: dict = private_copies(program)
        if not scope and all(op.name != alters for op in walk(program.ops)):
            return compiled(*args)
        scope.update(zip(program.inputs, jax.tree.leaves(args), strict=True))
        kind(needed(program.outputs + writes(program))).run(program, scope)
        return jax.tree.unflatten(
            jax.tree.structure(outline), [read(scope, y) for y in program.outputs]
        )

    return call
