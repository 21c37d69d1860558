"""Which entries of which parameters each block of the curvature covers."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcurv import linalg
from jaxcurv.regions import Region

Statistics = dict[str, dict[str, Array]]


@dataclasses.dataclass(frozen=True)
class Block:
    """A Kronecker block: a stack of matrices, each with its bias as a last row."""

    name: str
    weight: Region
    bias: Region | None = None

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)

    def take(self, leaves: Mapping[str, Array]) -> Array:
        """The block's entries, of shape `(stack, inputs, outputs)`."""
        return jnp.concatenate([region.take(leaves[region.name]) for region in self.regions], 1)

    def put(self, leaves: dict[str, Array], matrices: Array) -> None:
        """Replaces the block's entries in `leaves`."""
        parts = jnp.split(matrices, [self.weight.shape[1]], axis=1)
        for region, part in zip(self.regions, parts, strict=False):
            leaves[region.name] = region.put(leaves[region.name], part)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static description of a block-diagonal matrix over a pytree of parameters.

    Attributes:
        blocks: The Kronecker blocks.
        diagonals: The parameters that have a diagonal block. All other entries have no curvature.
    """

    blocks: tuple[Block, ...]
    diagonals: tuple[str, ...]

    def map(
        self,
        leaves: Mapping[str, Array],
        kronecker: Callable[[Block, Array], Array],
        diagonal: Callable[[str | None, Array], Array],
    ) -> dict[str, Array]:
        """Applies `kronecker` to each block's matrices, and `diagonal` to the other entries.

        `diagonal` gets the parameter's name if it has a diagonal block, and `None` if not.
        """
        results = {k: diagonal(k if k in self.diagonals else None, x) for k, x in leaves.items()}
        for block in self.blocks:
            block.put(results, kronecker(block, block.take(leaves)))
        return results

    def uncovered(self, sizes: Mapping[str, int]) -> int:
        """How many entries have no curvature, given the size of every parameter."""
        covered = sum(math.prod(region.shape) for block in self.blocks for region in block.regions)
        return sum(n for name, n in sizes.items() if name not in self.diagonals) - covered


def kronecker_factors(statistics: Mapping[str, Any]) -> tuple[Array, Array]:
    """A block's `A` and `G`, from its stored sums."""
    a, g = linalg.scale(statistics["a"], linalg.ratio(1, statistics["rows"])), statistics["g"]
    if "a_transposed" not in statistics:
        return a, g
    # In a transposed use the cotangents lie along the block's inputs, and the inputs along its
    # outputs. One product with the trace of both weights each factor by its partner's trace.
    other_a = statistics["g_transposed"]
    other_g = linalg.scale(
        statistics["a_transposed"], linalg.ratio(1, statistics["rows_transposed"])
    )
    bias = a.shape[1] - other_a.shape[1]
    other_a = jnp.pad(other_a, [(0, 0)] + [(0, bias)] * (other_a.ndim - 1))
    merged_a = linalg.add(
        linalg.scale(a, linalg.trace(g)), linalg.scale(other_a, linalg.trace(other_g))
    )
    merged_g = linalg.add(
        linalg.scale(g, linalg.trace(a)), linalg.scale(other_g, linalg.trace(other_a))
    )
    return linalg.scale(merged_a, linalg.ratio(1, linalg.trace(merged_a))), merged_g
