"""The examples' own gradients: the rows of a matrix, kept as outer products where they are such."""

import math
from collections.abc import Collection, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._core.pieces import total
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer, products

# The most numbers that are ever held as whole rows: 4 GiB in float32.
MAX_DENSE_ROWS = 2**30


@trees.record
class Gradients:
    """The rows of `n` examples in `k` passes. Every leaf has the examples on its leading axis.

    Attributes:
        outers: The rows of each Kronecker block, as outer products.
        dense: Those of other parameters, each `(n, k, *shape)`. A parameter in neither has zeros.
        places: Where each of `outers` lies.
        shapes: The name and shape of each parameter that has rows.
    """

    outers: tuple[Outer, ...]
    dense: dict[str, Array]
    places: tuple[Place, ...] = jax.tree.static()
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = jax.tree.static()

    @property
    def size(self) -> tuple[int, int]:
        """`(n, k)`."""
        if self.outers:
            return self.outers[0].examples, self.outers[0].passes
        return next(iter(self.dense.values())).shape[:2]  # type: ignore[return-value]

    @property
    def width(self) -> int:
        """The entries of one row."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.result_type(*(x.dtype for x in self.outers), *self.dense.values())

    def _blocks(self) -> Iterable[tuple[Place, Outer]]:
        return zip(self.places, self.outers, strict=True)

    def outer(self, place: Place) -> Outer | None:
        """The rows at `place`, which any layout may name, if they are outer products there."""
        return next((x for own, x in self._blocks() if own.regions == place.regions), None)

    def leaves(self, names: Collection[str] | None = None) -> dict[str, Array]:
        """The rows of the parameters `names`, by default all, each `(n, k, *shape)`."""
        shapes = {k: shape for k, shape in self.shapes if names is None or k in names}
        check_size(self.size, shapes)
        leaves = {k: jnp.zeros((*self.size, *shape), self.dtype) for k, shape in shapes.items()}
        leaves |= {k: x for k, x in self.dense.items() if k in shapes}
        for place, outer in self._blocks():
            for region, start in zip(place.regions, (0, place.weight.shape[1]), strict=False):
                if region.name in shapes:
                    part = outer.columns(start, region.shape[1]).matrices()
                    leaves[region.name] = jax.vmap(jax.vmap(region.put))(leaves[region.name], part)
        return leaves

    def dot(self, v: Mapping[str, Array]) -> Array:
        """`R v`, of shape `(n, k)`."""
        parts = [outer.dot(place.take(v)) for place, outer in self._blocks()]
        for name, x in self.dense.items():
            parts.append(linalg.einsum("nkp,p->nk", x.reshape(*self.size, -1), v[name].ravel()))
        return total(parts)

    def combine(self, u: Array) -> dict[str, Array]:
        """`Rᵀ u`, for `u` of shape `(n, k)`."""
        # Zeros made from `u` vary over replicas as it does.
        zeros = {k: jnp.zeros_like(u, shape=shape) for k, shape in self.shapes}
        return jax.vjp(lambda v: self.dot(v).astype(u.dtype), zeros)[1](u)[0]

    def squared_norms(self) -> Array:
        """Each row's squared length: `(n, k)`."""
        dense = [jnp.sum(x.reshape(*self.size, -1) ** 2, -1) for x in self.dense.values()]
        return total([outer.squared_norms() for outer in self.outers] + dense)

    def kernel_cost(self) -> float:
        """About how many multiplications `kernel(self)` takes."""
        by_layers = sum(x.examples**2 * min(x.kernel_costs(x)) for x in self.outers)
        return by_layers + math.prod(self.size) * sum(x.size for x in self.dense.values()) / 2

    def kernel(self, other: "Gradients") -> Array:
        """`R Sᵀ` for the rows `S` of `other`: `(n, k, m, l)`."""
        sides = [self] if other is self else [self, other]
        blocks = [{place.regions: x for place, x in side._blocks()} for side in sides]
        if blocks[0].keys() != blocks[-1].keys():
            # Two functions may share a weight and not its bias, as a network and its derivative do.
            blocks = [
                {regions[:1]: x.columns(0, regions[0].shape[1]) for regions, x in own.items()}
                for own in blocks
            ]
        unlike = {regions[0].name for regions in blocks[0].keys() ^ blocks[-1].keys()}
        alike = [regions for regions in blocks[0] if regions[0].name not in unlike]
        parts = [blocks[0][regions].kernel(blocks[-1][regions]) for regions in alike]
        done = {region.name for regions in alike for region in regions}
        rest = set.intersection(*(side._reached() for side in sides)) - done
        if rest:
            flat = [side.flat(rest) for side in sides]
            parts.append(products(flat[0], flat[-1]).reshape(*self.size, *other.size))
        return total(parts or [jnp.zeros((*self.size, *other.size), self.dtype)])

    def flat(self, names: Collection[str] | None = None) -> Array:
        """`leaves(names)` side by side in one matrix, with `n · k` rows."""
        leaves = self.leaves(names).values()
        return jnp.concatenate([x.reshape(math.prod(self.size), -1) for x in leaves], 1)

    def _reached(self) -> set[str]:
        return {*self.dense, *(region.name for place in self.places for region in place.regions)}


def check_size(size: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises if rows of these parameters, as many as `size` has entries, are too large to hold."""
    numbers = math.prod(size) * sum(map(math.prod, shapes.values()))
    if numbers > MAX_DENSE_ROWS:
        largest = sorted(shapes, key=lambda name: -math.prod(shapes[name]))[:5]
        raise ValueError(
            f"{math.prod(size):,} whole rows would take {numbers:,} numbers (the limit is "
            f"{MAX_DENSE_ROWS:,}). The largest parameters are:{trees.listing(largest)}"
            "Use fewer examples or outputs at a time, or leave parameters out with wrt."
        )
