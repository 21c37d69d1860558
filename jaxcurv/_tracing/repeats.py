"""Makes a program compute each of its values once.

Nested derivatives repeat a network: `u`, `uₓₓ` and `u_yy` take nine passes through each layer, of
which five differ. XLA merges them on the way forward, but each would send back its own cotangent.
"""

from collections.abc import Hashable

import jax
import numpy as np

from jaxcurv._core import compat
from jaxcurv._tracing.graph import Node, Op, Program

# The terms of a loss know these by their identity.
_KEPT = ("copy", "mark", "emit")
# Larger constants are told apart by their identity, and not by their entries.
_SMALL = 1024


def merge_repeats(program: Program, live: set) -> None:
    """Has the outermost operations in `live` read the first of the nodes that hold one value."""
    first: dict[Hashable, Op] = {}
    stands_for: dict[Node, Node] = {}
    for op in program.ops:
        if op not in live or op.name in _KEPT or op.eqn.effects:
            continue
        rule = compat.library_rule(op.eqn)
        if op.bodies and not rule:
            continue
        op.inputs = [stands_for.get(x, x) for x in op.inputs]
        for body in op.bodies:
            for inner, node in zip(body.inputs, op.inputs, strict=True):
                inner.links = [node]
        key = op.name, rule or tuple(sorted(op.params.items())), *map(_identity, op.inputs)
        stands_for.update(zip(op.outputs, first.setdefault(key, op).outputs, strict=True))


def _identity(node: Node) -> Hashable:
    value = node.constant
    if value is None:
        return node
    if isinstance(value, jax.Array) or node.mutable or node.size > _SMALL:
        return id(value)
    return node.aval, np.asarray(value).tobytes()
