"""Which entries of which parameters each block of the curvature covers."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from jaxcurv._matrices.regions import Region


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a Kronecker block lies: a stack of matrices, each with its bias as a last row.

    It is `routed` if a traced index picks among its matrices.
    """

    name: str
    weight: Region
    bias: Region | None = None
    routed: bool = False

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
        blocks: The places of the Kronecker blocks.
        diagonals: The parameters that have a diagonal block. All other entries have no curvature.
    """

    blocks: tuple[Place, ...]
    diagonals: tuple[str, ...]

    def map(
        self,
        leaves: Mapping[str, Array],
        inside: Callable[[str, Array], Array],
        outside: Callable[[Array], Array],
    ) -> dict[str, Array]:
        """Applies `inside` to each block's name and entries, and `outside` to all other entries."""
        results = {
            k: inside(k, x) if k in self.diagonals else outside(x) for k, x in leaves.items()
        }
        for place in self.blocks:
            place.put(results, inside(place.name, place.take(leaves)))
        return results

    def uncovered(self, sizes: Mapping[str, int]) -> int:
        """How many entries have no curvature, given the size of every parameter."""
        covered = sum(math.prod(region.shape) for place in self.blocks for region in place.regions)
        return sum(n for name, n in sizes.items() if name not in self.diagonals) - covered
