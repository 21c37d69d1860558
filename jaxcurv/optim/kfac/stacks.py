"""Arranges the parameters as a few stacks of like matrices, one for each shape of block.

The optimizer's work then compiles once for each shape instead of once for each layer, and equal
factors are inverted in one batch. A parameter without a Kronecker block is a matrix of one row,
whose `A` is 1 and whose `G` is its diagonal, or zero if it has no curvature.

What is one number for each matrix is kept in one vector over all stacks, and compiles only once.
"""

import dataclasses
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg
from jaxcurv._core.sharding import replicated
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal, Kronecker
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.regions import Region
from jaxcurv._matrices.sums import Statistics

Named = dict[str, Array]

# From this many entries on, a matrix's copy into a stack costs more than the kernels that the stack
# saves, for work that is only a pass over memory.
_LARGE = 2**16


@dataclasses.dataclass(frozen=True)
class Stack:
    """Blocks with the same shapes.

    Attributes:
        kind: "matrix"; "table", whose `A` is a diagonal; or "vector", which is no Kronecker block.
        width: The length of the last axis of each member.
        members: The blocks, in the order of their names.
    """

    kind: str
    width: int
    members: tuple[Place, ...]

    @property
    def size(self) -> int:
        """The number of its matrices."""
        return sum(place.weight.shape[0] for place in self.members)


def row_squares(stacked: Named) -> Named:
    """The squared length of each row of each matrix."""
    return {name: jnp.sum(x**2, 2) for name, x in stacked.items()}


class Stacks:
    """The stacks, each named after its first block, for statistics and parameters like these.

    With `tables_apart`, each large table has one of its own. The state is never stacked like that.
    """

    def __init__(
        self,
        layout: Layout,
        statistics: Statistics,
        params: Mapping[str, Array],
        tables_apart: bool = False,
    ) -> None:
        self.layout = layout
        self.params = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in params.items()}
        groups: dict[tuple, list[Place]] = defaultdict(list)
        self.covered = dict.fromkeys(params, 0)
        for block in layout.blocks:
            stored = statistics[block.name]
            a = sums.terms(stored)[0].a
            kind = "table" if a.ndim == 2 else "matrix"
            shapes = tuple((field, x.shape[1:], x.dtype) for field, x in sorted(stored.items()))
            # The answer is the same for all the blocks that would share a stack.
            alone = tables_apart and a.ndim == 2 and a.shape[1] * block.weight.shape[2] >= _LARGE
            groups[kind, block.weight.shape[2], block.name if alone else shapes].append(block)
            for region in block.regions:
                self.covered[region.name] += math.prod(region.shape)
        for name, x in params.items():
            if self.covered[name] < x.size:
                whole = Region(name, (x.size,), ((0, x.size),), (0,), (1, 1, x.size))
                block = Place(f"{name}[rest]" if self.covered[name] else name, whole)
                groups["vector", (1, *x.shape)[-1], (x.size, x.dtype)].append(block)
        self.stacks: dict[str, Stack] = {}
        for (kind, width, _), members in groups.items():
            members.sort(key=lambda block: block.name)
            self.stacks[members[0].name] = Stack(kind, width, tuple(members))
        self.vectors = {name for name, stack in self.stacks.items() if stack.kind == "vector"}
        self.is_vector = self.each(lambda stack, _: stack.kind == "vector")
        self.is_biased = self.each(lambda _, place: place.bias is not None)
        # The rows of each matrix, with its bias, and its columns.
        self.shapes = self.each(
            lambda _, x: (x.weight.shape[1] + (x.bias is not None), x.weight.shape[2])
        )

    def each(self, value: Callable[[Stack, Place], Any]) -> np.ndarray:
        """`value(stack, member)`, once for each of the member's matrices."""
        members = [(stack, place) for stack in self.stacks.values() for place in stack.members]
        return np.repeat([value(*x) for x in members], [x.weight.shape[0] for _, x in members], 0)

    def among(self, names: Collection[str]) -> np.ndarray:
        """For each matrix, whether its weight is one of `names`."""
        return self.each(lambda _, place: place.weight.name in names)

    def sums(self, stacked: Named) -> Array:
        """The sum of each matrix's entries."""
        return kernels.row_sums([stacked[name] for name in self.stacks])

    def inner(self, x: Named, y: Named) -> Array:
        """The inner product of each pair of matrices."""
        return self.sums({name: x[name] * y[name] for name in x})

    def traces(self, factors: dict[str, Kronecker]) -> list[Array]:
        """Those of each matrix's `A`, and of its `G`."""
        sides = [factors[k].a for k in self.stacks] + [factors[k].g for k in self.stacks]
        return jnp.split(kernels.row_sums(list(map(linalg.diagonal, sides))), 2)

    def split(self, numbers: Any) -> dict[str, Any]:
        """Each stack's part of a number for each matrix, in shape `(stack, 1)`."""
        ends = np.cumsum([x.size for x in self.stacks.values()]).tolist()
        parts = zip(self.stacks.items(), ends, strict=True)
        return {name: numbers[end - x.size : end].reshape(-1, 1) for (name, x), end in parts}

    def gather(self, leaves: Named) -> Named:
        """From parameters by name to each stack's matrices."""
        # What Kronecker blocks take of a parameter must not count again in the rest of it.
        rest = dict(leaves)
        for region in (region for block in self.layout.blocks for region in block.regions):
            if self.covered[region.name] < leaves[region.name].size:
                rest[region.name] = region.put(rest[region.name], jnp.zeros(region.shape))
        return {
            name: jnp.concatenate(
                [block.take(rest if stack.kind == "vector" else leaves) for block in stack.members]
            )
            for name, stack in self.stacks.items()
        }

    def weight_squares(self, leaves: Named) -> Named:
        """`row_squares(gather(leaves))`, with no copy of a large matrix."""
        found = row_squares(self.gather(leaves))
        for name, stack in self.stacks.items():
            if stack.kind != "vector" and math.prod(stack.members[0].weight.shape) >= _LARGE:
                parts = [
                    [jnp.sum(x.take(leaves[x.name]) ** 2, 2) for x in place.regions]
                    for place in stack.members
                ]
                found[name] = jnp.block(parts)
        return found

    def scatter(self, stacked: Named) -> Named:
        """The inverse of `gather`."""
        leaves = {name: jnp.zeros(x.shape, x.dtype) for name, x in self.params.items()}
        for name, stack in sorted(self.stacks.items(), key=lambda x: x[1].kind != "vector"):
            ends = np.cumsum([block.weight.shape[0] for block in stack.members])[:-1].tolist()
            for block, part in zip(stack.members, jnp.split(stacked[name], ends), strict=True):
                block.put(leaves, part)
        return leaves

    def by_parameter(self, stacked: Named, like: Named) -> Named:
        """`scatter`, with the results sharded `like` these parameters."""
        return replicated(self.scatter, like)(stacked)

    def regrouped(self, stacked: dict[str, Any], source: "Stacks") -> dict[str, Any]:
        """Trees of arrays for the stacks of `source`, of which each of these is a part."""
        found = {}
        for name, stack in source.stacks.items():
            start = 0
            for own in (x.name for x in stack.members if x.name in self.stacks):
                part = slice(start, start := start + self.stacks[own].size)
                found[own] = jax.tree.map(operator.itemgetter(part), stacked[name])
        return found

    def factors(self, statistics: Statistics) -> dict[str, Kronecker]:
        """Each stack's factors."""

        def diagonal(place: Place) -> Array:
            shape, dtype = (1, place.weight.shape[2]), self.params[place.weight.name].dtype
            if place.name not in self.layout.diagonals:
                return jnp.zeros(shape, dtype)
            return Diagonal.load(statistics[place.name]).diagonal.reshape(shape)

        def of_stack(stack: Stack) -> Kronecker:
            if stack.kind == "vector":
                g = jnp.concatenate([diagonal(place) for place in stack.members])
                return Kronecker(jnp.ones((len(g), 1), g.dtype), g)
            parts = [statistics[place.name] for place in stack.members]
            return Kronecker.load(jax.tree.map(lambda *x: jnp.concatenate(x), *parts))

        return {name: of_stack(stack) for name, stack in self.stacks.items()}

    def rows(self, statistics: Statistics, terms: float = math.inf) -> Array:
        """Each matrix's rows in a batch, at least 1.

        Rows that share one of the loss's `terms`, as an image's positions do, are neither
        independent nor alike. They count as the geometric mean of the two numbers.
        """
        rows = jnp.concatenate(
            [
                np.zeros(1, np.float32) if name in self.vectors else statistics[x.name]["rows"]
                for name, stack in self.stacks.items()
                for x in stack.members
            ]
        )
        # Vectors count no rows, and take those of the busiest matrix.
        busiest = terms if self.is_vector.all() else rows.max()
        rows = jnp.maximum(jnp.where(self.is_vector, busiest, rows), 1)
        return jnp.minimum(rows, jnp.sqrt(rows * terms))
