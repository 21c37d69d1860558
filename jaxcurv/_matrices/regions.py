"""The part of a parameter that a Kronecker block covers, read as a stack of matrices."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Region:
    """`parameter.reshape(grid)[window].transpose(order).reshape(shape)`.

    Attributes:
        name: The parameter.
        grid: A shape for the parameter in which the region is a box.
        bounds: The start and stop of that box on each axis.
        order: The axes of the stack, then those of the inputs, then those of the outputs.
        shape: `(stack, inputs, outputs)`.
    """

    name: str
    grid: tuple[int, ...]
    bounds: tuple[tuple[int, int], ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def window(self) -> tuple[slice, ...]:
        return tuple(slice(*bound) for bound in self.bounds)

    @property
    def whole(self) -> bool:
        return math.prod(self.shape) == math.prod(self.grid)

    def entries(self) -> np.ndarray:
        """The offset in the flattened parameter of each of the region's entries."""
        offsets = np.arange(math.prod(self.grid)).reshape(self.grid)
        return offsets[self.window].transpose(self.order).reshape(self.shape)

    def offsets(self) -> tuple[int, list[np.ndarray]]:
        """The `base` and the `offsets` from which `find_region` gives this region."""
        x = self.entries()
        return int(x[0, 0, 0]), [y - x[0, 0, 0] for y in (x[:, 0, 0], x[0, :, 0], x[0, 0])]

    def take(self, leaf: Array) -> Array:
        """The region's entries of `leaf`."""
        return jnp.reshape(leaf, self.grid)[self.window].transpose(self.order).reshape(self.shape)

    def put(self, leaf: Array, matrices: Array) -> Array:
        """`leaf` with the region's entries replaced."""
        sizes = [self.bounds[axis][1] - self.bounds[axis][0] for axis in self.order]
        box = matrices.astype(leaf.dtype).reshape(sizes).transpose(np.argsort(self.order).tolist())
        if not self.whole:
            box = leaf.reshape(self.grid).at[self.window].set(box)
        return box.reshape(leaf.shape)


def find_region(name: str, size: int, base: float, offsets: Sequence[np.ndarray]) -> Region | None:
    """The region at `base + stack[s] + inputs[i] + outputs[o]`, for those three `offsets`.

    `None` unless the offsets ascend and make up a box in a parameter of `size` entries.
    """
    start = int(base + sum(x[0] for x in offsets))
    axes: list[tuple[int, int]] = []
    for x in offsets:
        found = _axes((x - x[0]).astype(np.int64))
        if found is None:
            return None
        axes += found
    if all(stride != 1 for stride, _ in axes):
        axes.append((1, 1))
    nested = sorted(axes, reverse=True)
    grid, bounds, span = [], [], size
    for stride, length in nested:
        first = start % span // stride
        if span % stride or first + length > span // stride:
            return None
        grid.append(span // stride)
        bounds.append((first, first + length))
        span = stride
    order = tuple(nested.index(axis) for axis in axes)
    return Region(name, tuple(grid), tuple(bounds), order, tuple(len(x) for x in offsets))


def _axes(offsets: np.ndarray) -> list[tuple[int, int]] | None:
    """The strides and lengths, outermost first, of nested axes that give `offsets`."""
    axes: list[tuple[int, int]] = []
    while len(offsets) > 1:
        stride = int(offsets[1])
        breaks = np.flatnonzero(offsets != stride * np.arange(len(offsets)))
        length = int(breaks[0]) if len(breaks) else len(offsets)
        outer = offsets[::length]
        if stride <= 0 or not np.array_equal(
            np.add.outer(outer, offsets[:length]).ravel(), offsets
        ):
            return None
        axes.insert(0, (stride, length))
        offsets = outer
    return axes


def locate(part: Region, whole: Region) -> list[np.ndarray] | None:
    """The stack, inputs and outputs of `whole` that make up `part`, if any do."""
    own, others = part.entries(), whole.entries()
    numbers = np.zeros(math.prod(whole.grid), np.int64)
    numbers[others.ravel()] = np.arange(others.size)
    stack, inputs, outputs = np.unravel_index(numbers[own], whole.shape)
    found = [stack[:, 0, 0], inputs[0, :, 0], outputs[0, 0]]
    return found if np.array_equal(others[np.ix_(*found)], own) else None


def overlap(regions: Sequence[Region]) -> bool:
    """Whether any entry lies in two of these regions of one parameter."""
    if len(regions) < 2:
        return False
    taken = np.zeros(math.prod(regions[0].grid), bool)
    for region in regions:
        box = taken.reshape(region.grid)[region.window]
        if box.any():
            return True
        box[...] = True
    return False
