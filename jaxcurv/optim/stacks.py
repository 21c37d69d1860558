"""Lays the parameters out as a few stacks of like matrices, one for each shape of block.

The optimizer's work then compiles once for each shape instead of once for each layer, and equal
factors are inverted in one batch. A parameter without a Kronecker block is a matrix of one row,
whose `A` is 1 and whose `G` is its diagonal, or zero if it has no curvature.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv import trees
from jaxcurv.layout import Block, Layout, Statistics, kronecker_factors
from jaxcurv.regions import Region

Named = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Stack:
    """Blocks with the same shapes.

    Attributes:
        kind: "matrix"; "table", whose `A` is diagonal; or "vector", which is no Kronecker block.
        width: The length of the last axis of each member.
        members: The blocks, in the order of their names.
    """

    kind: str
    width: int
    members: tuple[Block, ...]


class Stacks:
    """The stacks, each named after its first block, for statistics and parameters like these."""

    def __init__(self, layout: Layout, statistics: Statistics, params: Mapping[str, Array]) -> None:
        self.layout = layout
        self.params = {k: jax.ShapeDtypeStruct(x.shape, x.dtype) for k, x in params.items()}
        groups: dict[tuple, list[Block]] = defaultdict(list)
        self.covered = dict.fromkeys(params, 0)
        for block in layout.blocks:
            sums = statistics[block.name]
            kind = "table" if sums["a"].ndim == 2 else "matrix"
            shapes = tuple((field, x.shape[1:], x.dtype) for field, x in sorted(sums.items()))
            groups[kind, block.weight.shape[2], shapes].append(block)
            for region in block.regions:
                self.covered[region.name] += math.prod(region.shape)
        for name, x in params.items():
            if self.covered[name] < x.size:
                whole = Region(name, (x.size,), ((0, x.size),), (0,), (1, 1, x.size))
                block = Block(f"{name}[rest]" if self.covered[name] else name, whole)
                groups["vector", (1, *x.shape)[-1], (x.size, x.dtype)].append(block)
        self.stacks: dict[str, Stack] = {}
        for (kind, width, _), members in groups.items():
            members.sort(key=lambda block: block.name)
            self.stacks[members[0].name] = Stack(kind, width, tuple(members))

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

    def sums(self, statistics: Statistics) -> Statistics:
        """Each stack's statistics, as those of one Kronecker block."""

        def of_vector(block: Block) -> Named:
            shape, dtype = (1, block.weight.shape[2]), self.params[block.weight.name].dtype
            known = block.name in self.layout.diagonals
            g = statistics[block.name]["diagonal"] if known else jnp.zeros(shape, dtype)
            return {"g": g.reshape(shape)}

        def of_stack(stack: Stack) -> Named:
            if stack.kind != "vector":
                return _concatenate([statistics[block.name] for block in stack.members])
            g = _concatenate([of_vector(block) for block in stack.members])["g"]
            return {"a": jnp.ones((len(g), 1), g.dtype), "rows": jnp.ones(len(g), g.dtype), "g": g}

        return {name: of_stack(stack) for name, stack in self.stacks.items()}

    def factors(self, statistics: Statistics) -> Statistics:
        """Each stack's `"a"` and `"g"`."""
        return {
            name: dict(zip("ag", kronecker_factors(sums), strict=True))
            for name, sums in self.sums(statistics).items()
        }


def _concatenate(parts: list[Named]) -> trees.PyTree:
    return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
