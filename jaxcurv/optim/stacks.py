"""Arranges the parameters as a few stacks of like matrices, one for each shape of block.

The optimizer's work then compiles once for each shape instead of once for each layer, and equal
factors are inverted in one batch. A parameter without a Kronecker block is a matrix of one row,
whose `A` is 1 and whose `G` is its diagonal, or zero if it has no curvature.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal, Kronecker
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.regions import Region
from jaxcurv._matrices.sums import Statistics

Named = dict[str, Array]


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

    def _each(self, values: list) -> np.ndarray:
        """Each member's value, once for each of its matrices."""
        return np.repeat(values, [place.weight.shape[0] for place in self.members])

    @property
    def biased(self) -> np.ndarray:
        """For each matrix, whether its last row is a bias."""
        return self._each([place.bias is not None for place in self.members])

    def among(self, names: Collection[str]) -> np.ndarray:
        """For each matrix, whether its weight is one of `names`, in shape `(stack, 1, 1)`."""
        return self._each([place.weight.name in names for place in self.members])[:, None, None]


class Stacks:
    """The stacks, each named after its first block, for statistics and parameters like these."""

    def __init__(self, layout: Layout, statistics: Statistics, params: Mapping[str, Array]) -> None:
        self.layout = layout
        self.params = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in params.items()}
        groups: dict[tuple, list[Place]] = defaultdict(list)
        self.covered = dict.fromkeys(params, 0)
        for block in layout.blocks:
            stored = statistics[block.name]
            kind = "table" if sums.terms(stored)[0].a.ndim == 2 else "matrix"
            shapes = tuple((field, x.shape[1:], x.dtype) for field, x in sorted(stored.items()))
            groups[kind, block.weight.shape[2], shapes].append(block)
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

    def scatter(self, stacked: Named) -> Named:
        """The inverse of `gather`."""
        leaves = {name: jnp.zeros(x.shape, x.dtype) for name, x in self.params.items()}
        for name, stack in sorted(self.stacks.items(), key=lambda x: x[1].kind != "vector"):
            ends = np.cumsum([block.weight.shape[0] for block in stack.members])[:-1].tolist()
            for block, part in zip(stack.members, jnp.split(stacked[name], ends), strict=True):
                block.put(leaves, part)
        return leaves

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

    def rows(self, statistics: Statistics, terms: float = math.inf) -> Named:
        """Each matrix's rows in a batch, at least 1, in shape `(stack, 1, 1)`.

        Rows that share one of the loss's `terms`, as an image's positions do, are neither
        independent nor alike. They count as the geometric mean of the two numbers.
        """
        rows = {
            name: jnp.concatenate([sums.terms(statistics[x.name])[0].rows for x in stack.members])
            for name, stack in self.stacks.items()
            if stack.kind != "vector"
        }
        # Vectors count no rows, and take those of the busiest matrix.
        busiest = jnp.concatenate(list(rows.values()) or [jnp.ones(1) * terms]).max(keepdims=True)
        rows = {name: jnp.maximum(rows.get(name, busiest), 1) for name in self.stacks}
        return {k: jnp.minimum(x, jnp.sqrt(x * terms))[:, None, None] for k, x in rows.items()}


def inner(x: Named, y: Named) -> Array:
    """The inner product of two vectors."""
    return jnp.asarray(sum(jnp.sum(x[name] * y[name]) for name in x))
