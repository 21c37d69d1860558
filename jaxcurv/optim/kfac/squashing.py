"""Finds the weights by which features in large units saturate a `tanh`, a gate or the like.

Saturated units have no gradient, so no step would bring them back. Dividing each row of the weights
by its input's size gives the start that standardized features would have had. Other layers are left
alone: large outputs do little harm there, and may be those of a pretrained model.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, downstream, has_derivative, walk
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.preconditioner import squared_outputs
from jaxcurv.optim.kfac.roles import MOVING, SUMMING
from jaxcurv.optim.kfac.stacks import Named

_BOUNDED = {"tanh", "logistic", "erf", "atan"}
_SQUASHING = {*_BOUNDED, "exp"}


class Layers(NamedTuple):
    """Blocks of a model. There are none of either kind unless there are both.

    Attributes:
        reading: Those that multiply the features themselves.
        squashed: Those whose inputs may be large, and whose outputs go only to a squashing
            function, with nothing on the way that shrinks them.
        least: The smallest share of their weights that a step's rounding error would not swamp.
    """

    reading: Sequence[Place] = ()
    squashed: Sequence[Place] = ()
    least: float = 0


def layers(plan: Plan, heads: Collection[str]) -> Layers:
    """Those of `plan`. No output layer is squashed, nor a weight that is scaled or transposed."""
    model = plan.model
    outputs = [mark.emit.inputs[0] for mark in model.marks]
    live = _behind(outputs, has_derivative)
    ends = [x.op for x in live if x.op and has_derivative(x) and not _keeps_size(x)]
    others = [x for op in ends if op.name not in _SQUASHING for x in op.inputs]
    squashed = _behind([op.inputs[0] for op in ends if op.name in _SQUASHING], _keeps_size)
    squashed -= _behind(outputs + others, _keeps_size)

    def places(accepts: Callable[[Node, Node], bool]) -> list[Place]:
        return [
            place
            for place, terms in plan.kronecker.items()
            if not terms.transposed
            and not any(x.tap.scale or x.tap.partner or x.tap.lookup for x in terms.direct)
            and any(
                accepts(x.tap.op.inputs[1 - x.tap.operand], x.tap.op.outputs[0])
                for x in terms.direct
            )
        ]

    found = places(lambda x, y: y in squashed and not _is_bounded(x))
    if not (found := [x for x in found if x.weight.name not in heads]):
        return Layers()
    moving = downstream(list(walk(model.program.ops)), model.params.values())
    if not (reading := places(lambda x, _: not _sources(x, MOVING) <= moving)):
        return Layers()
    eps = max(float(jnp.finfo(model.params[x.weight.name].aval.dtype).eps) for x in found)
    return Layers(reading, found, linalg.ROUNDING * eps)


def _keeps_size(node: Node) -> bool:
    """Whether it is a sum or an arrangement of its operands, or at least half of one."""
    if node.links or node.op is None:
        return True
    halves = node.op.name == "mul" and any(abs(literal(x) or 0) >= 1 / 2 for x in node.op.inputs)
    return halves or node.op.name in MOVING | SUMMING


def _is_bounded(node: Node) -> bool:
    return all(x.op and x.op.name in _BOUNDED for x in _sources(node, {*MOVING, *SUMMING, "mul"}))


def _sources(node: Node, names: set[str]) -> set[Node]:
    """The arrays, other than mere numbers, that operations of these `names` make into `node`."""

    def passes(x: Node) -> bool:
        return bool(x.links or (x.op and x.op.name in names))

    return {x for x in _behind([node], passes) if not passes(x) and literal(x) is None}


def _behind(roots: Iterable[Node], follow: Callable[[Node], bool]) -> set[Node]:
    """The real arrays behind `roots`. Unlike `needed`, it looks into calls with a custom rule."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node.inexact and node not in found:
            found.add(node)
            if follow(node):
                pending += node.links or (node.op.inputs if node.op else [])
    return found


def excess(found: Layers, statistics: Statistics, weights: Named, part: Array | float) -> Named:
    """For each `squashed` block, the share that each row of its weight is to lose.

    A row is divided by its input's size, but not below a new row on an input of size 1. That is
    done if the outputs' mean square is over ten times both 1 and what would be left; a `part` of a
    batch must show more. And some feature's mean square must be over ten, since with standardized
    features it is training that has saturated the units.
    """
    inputs = {x: Kronecker.load(statistics[x.name]).a for x in (*found.reading, *found.squashed)}
    raw = jnp.stack([linalg.diagonal(inputs[x]).max() for x in found.reading]).max() > DECADE
    shares = {}
    for place in found.squashed:
        a, (_, rows, width) = inputs[place], place.weight.shape
        w = place.take(weights).astype(a.dtype)
        sizes, squares = linalg.diagonal(a), jnp.mean(w**2, 2)
        kept = lax.rsqrt(sizes * (rows * squares).clip(max=1)).clip(found.least, 1)
        left = jnp.sum(kept**2 * sizes * squares, 1).clip(1)
        large = raw & (part * squared_outputs(a, w).sum((1, 2)) > DECADE * width * left)
        shares[place.name] = jnp.where(large[:, None], 1 - kept[:, :rows], 0)
    return shares
