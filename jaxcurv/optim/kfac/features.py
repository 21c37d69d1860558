"""Finds the weights that are far too large for features in large units, and by how much.

Before a squashing function, such as `tanh` or a gate, they saturate the units. Those then have no
gradient, so no step would bring them back. Before any function, a few large features drown the
others, and the layers above can hardly tell that these matter. Dividing each row of the weights by
its input's size gives the start that standardized features would have had.

Other large outputs are left alone. They do little harm, and may be a pretrained model's.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import kernels, linalg
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices import sums
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node, before, behind, has_derivative
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.preconditioner import squared_outputs
from jaxcurv.optim.kfac.recurrences import BOUNDED, SQUASHING
from jaxcurv.optim.kfac.roles import MOVING, SUMMING
from jaxcurv.optim.kfac.stacks import Named


class Layers(NamedTuple):
    """Blocks of a model that has features. None is an output layer, or has scaled weights.

    Attributes:
        reading: Those that multiply the features themselves.
        squashed: Those whose inputs may be large, and whose outputs go only to a squashing
            function, with nothing on the way that shrinks them.
        least: The smallest share of their weights that a step's rounding error would not swamp.
    """

    reading: Sequence[Place] = ()
    squashed: Sequence[Place] = ()
    least: float = 0

    @property
    def all(self) -> list[Place]:
        return list(dict.fromkeys([*self.reading, *self.squashed]))

    @property
    def shape(self) -> tuple[int, int]:
        """The number of their matrices, and the most rows that a weight has."""
        shapes = [x.weight.shape for x in self.all]
        return sum(x[0] for x in shapes), max((x[1] for x in shapes), default=0)

    def each(self, value: Callable[[Place], Any]) -> np.ndarray:
        """A column with `value(block)` for each of its matrices."""
        return np.repeat([[value(x)] for x in self.all], [x.weight.shape[0] for x in self.all], 0)


def layers(plan: Plan, heads: Collection[str]) -> Layers:
    """Those of `plan`, whose output layers are `heads`."""
    model = plan.model

    def places(accepts: Callable[[Node, Node], bool]) -> list[Place]:
        return [
            place
            for place, terms in plan.kronecker.items()
            if not (terms.transposed or place.weight.name in heads)
            and not any(x.tap.scale or x.tap.partner or x.tap.lookup for x in terms.direct)
            and any(
                accepts(x.tap.op.inputs[1 - x.tap.operand], x.tap.op.outputs[0])
                for x in terms.direct
            )
        ]

    if not (reading := places(lambda x, _: not _sources(x, MOVING) <= model.dependent)):
        return Layers()
    squashed = _squashed(model)
    found = places(lambda x, y: y in squashed and not _is_bounded(x))
    eps = max(jnp.finfo(model.params[x.weight.name].aval.dtype).eps for x in reading + found)
    return Layers(reading, found, linalg.ROUNDING * float(eps))


def _squashed(model: Model) -> set[Node]:
    """The arrays that go only to a squashing function, with nothing on the way to shrink them."""
    outputs = [mark.emit.inputs[0] for mark in model.marks]
    live = behind(outputs, has_derivative)
    ends = [x.op for x in live if x.op and has_derivative(x) and not _keeps_size(x)]
    others = [x for op in ends if op.name not in SQUASHING for x in op.inputs]
    squashed = behind([op.inputs[0] for op in ends if op.name in SQUASHING], _keeps_size)
    return squashed - behind(outputs + others, _keeps_size)


def _keeps_size(node: Node) -> bool:
    """Whether it is a sum or an arrangement of its operands, or at least half of one."""
    if node.links or node.op is None:
        return True
    halves = node.op.name == "mul" and any(abs(literal(x) or 0) >= 1 / 2 for x in node.op.inputs)
    return halves or node.op.name in MOVING | SUMMING


def _is_bounded(node: Node) -> bool:
    return all(x.op and x.op.name in BOUNDED for x in _sources(node, {*MOVING, *SUMMING, "mul"}))


def _sources(node: Node, names: set[str]) -> set[Node]:
    """The arrays, other than mere numbers, that operations of these `names` make into `node`."""

    def passes(x: Node) -> bool:
        # Features may come as integers, and so may the indices that pick among real arrays.
        whole = jnp.issubdtype(before(x, "convert_element_type").aval.dtype, jnp.integer)
        return not whole and bool(x.links or (x.op and x.op.name in names))

    return {x for x in {node} | behind([node], passes) if not passes(x) and literal(x) is None}


def excess(found: Layers, statistics: Statistics, weights: Named, part: Array | float) -> Array:
    """For each matrix of `all` the blocks, the share that each row of the weight is to lose.

    A row is divided by its input's size, but not below a new row on an input of size 1. That is
    done where the outputs' mean square is

    - in a `squashed` block, over ten times both 1 and what would be left. Some feature's must be
      over ten too, since with standardized features it is training that has saturated the units.
    - in a `reading` one, over a hundred times what features of their geometric mean would give.

    A `part` of a batch must show more. Blocks above wait until the `reading` ones are sound.
    """
    count, sizes, squares, outputs = _moments(found, statistics, weights)
    inputs, reading = found.each(lambda x: x.weight.shape[1]), found.each(found.reading.count) > 0
    own = np.arange(sizes.shape[1])[None] < inputs
    sound = jnp.minimum(sizes * squares, jnp.maximum(squares, 1 / inputs.astype(sizes.dtype)))
    parts: list = [jnp.log(sizes.clip(1)), own & (sizes > 0), squares, sound]
    logs, seen, total, left = jnp.stack(parts).sum(2, keepdims=True)
    most = jnp.where(reading, DECADE**2 * jnp.exp(logs / seen) * total, jnp.inf)
    if found.squashed:
        raw = jnp.max(reading * sizes.max(1, keepdims=True)) > DECADE
        squashed = raw & (found.each(found.squashed.count) > 0)
        most = jnp.where(squashed, jnp.minimum(most, DECADE * left.clip(1)), most)
    large = part * outputs > count * most
    large &= reading | ~jnp.any(reading & large)
    kept = lax.rsqrt(sizes * (inputs * squares).clip(max=1)).clip(found.least, 1)
    return jnp.where(large & own, 1 - kept, 0)[:, : found.shape[1]]


def _moments(found: Layers, statistics: Statistics, weights: Named) -> tuple[Array, ...]:
    """By matrix, in one padded array each, so that what follows compiles once.

    They are the count of rows, each input's mean square, that of its weights, and the sum over the
    rows of the outputs' mean square.
    """
    stored = [sums.terms(statistics[x.name])[0] for x in found.all]
    inputs = [x.a for x in stored]
    matrices = [x.take(weights).astype(a.dtype) for x, a in zip(found.all, inputs, strict=True)]
    count = jnp.concatenate([x.rows for x in stored])[:, None]
    sizes = kernels.together(list(map(linalg.diagonal, inputs))) * linalg.ratio(1, count)
    outputs = jnp.concatenate([x.mean(2).sum(1) for x in map(squared_outputs, inputs, matrices)])
    return count, sizes, kernels.together([jnp.mean(x**2, 2) for x in matrices]), outputs[:, None]
