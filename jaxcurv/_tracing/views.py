"""Follows a parameter's entries through the operations that only rearrange them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxcurv._tracing.graph import Node, Op


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Where the entries of one parameter lie in an array.

    Entry `[i, j, ...]` of the array is entry `base + axes[0][i] + axes[1][j] + ...` of the
    flattened parameter, or belongs to something else if that sum is NaN. One vector for each axis
    describes any reshape, transpose, slice, broadcast or concatenation, at next to no memory.

    Attributes:
        source: The parameter's name.
        axes: The offsets along each axis.
        rank: How many of the parameter's axes longer than 1 have not been indexed away.
        base: The offset that all entries share.
        scans: The scans that slice the parameter, each with the offsets of its steps.
        scale: The scalars by which its derivative was multiplied (1) or divided (-1), and the
            flags that freeze it when they are false (1) or true (0).
        cut: The axes that the last operation sliced down to one entry.
        factor: If the offsets are instead those of a product of two parameters: this one's view,
            the product, and which operand of it this one is.
        picked: If matrices were picked from the parameter by a traced index: how.
    """

    source: Any
    axes: tuple[np.ndarray, ...]
    rank: int = 0
    base: float = 0.0
    scans: tuple[tuple[Op, np.ndarray], ...] = ()
    scale: tuple[tuple[Node, int], ...] = ()
    cut: frozenset[int] = frozenset()
    factor: tuple[View, Op, int] | None = None
    picked: Any = None

    def with_axes(self, axes: Sequence[np.ndarray], **changes: Any) -> View:
        return dataclasses.replace(self, axes=tuple(axes), **{"cut": frozenset(), **changes})

    def repeats(self, axis: int) -> bool:
        """Whether every index along `axis` gives the same entries."""
        return bool(np.all(self.axes[axis] == self.axes[axis][0]))

    def offsets(self, axes: Sequence[int]) -> np.ndarray:
        """The offsets along `axes`, flattened into one."""
        return outer_sum([self.axes[axis] for axis in axes])

    def origin_along(self, axes: Sequence[int]) -> float:
        """The base, once `axes`, along which the view repeats, are dropped."""
        return self.base + sum(self.axes[axis][0] for axis in axes)

    @property
    def varying(self) -> list[int]:
        """The axes along which the view does not repeat."""
        return [axis for axis in range(len(self.axes)) if not self.repeats(axis)]

    @property
    def is_matrix(self) -> bool:
        """Whether the parameter, or what has been made of it, has more than one long axis."""
        return max(self.rank, sum(np.nanmax(x) > np.nanmin(x) for x in self.axes)) > 1

    @property
    def footprint(self) -> int:
        """How many entries of the array hold the parameter, over all steps of its scans."""
        vectors = [*self.axes, *(steps for _, steps in self.scans)]
        return math.prod(int(np.count_nonzero(~np.isnan(x))) for x in vectors)


def entries(view: View) -> np.ndarray:
    """The offsets that a view holds, over all steps of its scans."""
    vectors = [*view.axes, *(steps for _, steps in view.scans)]
    return (view.base + outer_sum([np.unique(x[~np.isnan(x)]) for x in vectors])).astype(np.int64)


def may_overlap(first: View, second: View) -> bool:
    """False if two views of one parameter are sure to hold different entries."""
    return bool(first.factor or second.factor or np.isin(entries(first), entries(second)).any())


def outer_sum(vectors: Sequence[np.ndarray]) -> np.ndarray:
    """All sums of one entry from each vector, the last vector varying fastest."""
    return functools.reduce(lambda x, y: np.add.outer(x, y).ravel(), vectors, np.zeros(1))


def strided(shape: Sequence[int]) -> list[np.ndarray]:
    """The offsets along each axis of a contiguous array."""
    return [np.arange(size) * np.prod(shape[i + 1 :], dtype=float) for i, size in enumerate(shape)]


def whole(name: str, shape: Sequence[int]) -> View:
    """A parameter as it is passed in."""
    return View(name, tuple(strided(shape)), rank=sum(size > 1 for size in shape))


def factorize(offsets: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Two vectors, the first of `size` entries, whose outer sum is `offsets`; if there are any."""
    table = offsets.reshape(size, -1)
    i, j = np.unravel_index(np.argmax(~np.isnan(table)), table.shape)
    first, second = table[:, j], table[i] - table[i, j]
    exact = np.array_equal(outer_sum([first, second]), offsets, equal_nan=True)
    return (first, second) if exact else None


def reshape(view: View, shape: Sequence[int]) -> View | None:
    """The view after a reshape, or `None` if that mixes its axes beyond description."""
    old, new, pending = list(view.axes), [], np.zeros(1)
    for size in shape:
        while len(pending) % size:
            pending = outer_sum([pending, old.pop(0)])
        parts = factorize(pending, size)
        if parts is None:
            return None
        new.append(parts[0])
        pending = parts[1]
    return view.with_axes(new, base=view.base + outer_sum([pending, *old])[0])


def broadcast(view: View, shape: Sequence[int], kept: Sequence[int]) -> View:
    """The view broadcast to `shape`, its axes going to the places `kept`."""
    old = dict(zip(kept, view.axes, strict=True))
    return view.with_axes([np.broadcast_to(old.get(i, 0.0), (n,)) for i, n in enumerate(shape)])


def step(view: View, scan: Op) -> View:
    """What the body of `scan` sees of a view among its `xs`."""
    if view.repeats(0):
        return view.with_axes(view.axes[1:], base=view.base + view.axes[0][0])
    rank = view.rank - (np.count_nonzero(~np.isnan(view.axes[0])) > 1)
    return view.with_axes(view.axes[1:], scans=(*view.scans, (scan, view.axes[0])), rank=rank)


def _along(view: View, axis: int, offsets: np.ndarray) -> View:
    return view.with_axes([*view.axes[:axis], offsets, *view.axes[axis + 1 :]])


def _padded(view: View, axis: int, start: int, size: int) -> View:
    offsets = np.full(size, np.nan)
    offsets[start : start + len(view.axes[axis])] = view.axes[axis]
    return _along(view, axis, offsets)


def _slice(view: View, slices: Sequence[slice]) -> View:
    axes = [offsets[part] for offsets, part in zip(view.axes, slices, strict=True)]
    cut = [i for i, x in enumerate(axes) if len(x) == 1 and not view.repeats(i)]
    return view.with_axes(axes, cut=frozenset(cut))


def _squeeze(view: View, dropped: Sequence[int]) -> View:
    return view.with_axes(
        [x for i, x in enumerate(view.axes) if i not in dropped],
        base=view.base + view.offsets(dropped)[0],
        rank=view.rank - len(view.cut.intersection(dropped)),
    )


def _parts(view: View, axis: int, sizes: Sequence[int]) -> list[View]:
    ends, before = np.cumsum(sizes), [slice(None)] * axis
    after = [slice(None)] * (len(view.axes) - axis - 1)
    return [
        _slice(view, [*before, slice(end - size, end), *after])
        for size, end in zip(sizes, ends, strict=True)
    ]


def _concatenate(view: View, op: Op, index: int) -> list[View]:
    axis = op.params["dimension"]
    start = sum(node.shape[axis] for node in op.inputs[:index])
    return [_padded(view, axis, start, op.outputs[0].shape[axis])]


def _stack(view: View, op: Op, index: int) -> list[View]:
    axis = op.params["axis"]
    view = view.with_axes([*view.axes[:axis], np.zeros(1), *view.axes[axis:]])
    return [_padded(view, axis, index, len(op.inputs))]


def _unstack(view: View, op: Op, index: int) -> list[View]:
    axis = op.params["axis"]
    return [_squeeze(part, [axis]) for part in _parts(view, axis, [1] * len(op.outputs))]


def _sliced(view: View, op: Op, index: int) -> list[View]:
    strides = op.params["strides"] or [1] * len(view.axes)
    bounds = zip(op.params["start_indices"], op.params["limit_indices"], strides, strict=True)
    return [_slice(view, [slice(*bound) for bound in bounds])]


def _reshaped(view: View, op: Op, index: int) -> list[View | None]:
    order = op.params["dimensions"] or range(len(view.axes))
    return [reshape(view.with_axes([view.axes[i] for i in order]), op.outputs[0].shape)]


def _reversed(view: View, op: Op, index: int) -> list[View]:
    flipped = op.params["dimensions"]
    return [view.with_axes([x[::-1] if i in flipped else x for i, x in enumerate(view.axes)])]


def _tiled(view: View, op: Op, index: int) -> list[View]:
    return [view.with_axes([np.tile(*x) for x in zip(view.axes, op.params["reps"], strict=True)])]


_IDENTITIES = (
    "convert_element_type",
    "copy",
    "device_put",
    "mark",
    "name",
    "optimization_barrier",
    "pvary",
    "reduce_precision",
    "reshard",
    "sharding_constraint",
)


def _same(view: View, op: Op, index: int) -> list[View | None]:
    absent = dataclasses.replace(view, base=np.nan)
    return [view if i == index else absent for i in range(len(op.outputs))]


# Each rule takes a view of operand `index`, and gives its view in each of the results.
RULES: dict[str, Callable[[View, Op, int], Sequence[View | None]]] = {
    **dict.fromkeys(_IDENTITIES, _same),
    "broadcast_in_dim": lambda view, op, _: [
        broadcast(view, op.outputs[0].shape, op.params["broadcast_dimensions"])
    ],
    "concatenate": _concatenate,
    "reshape": _reshaped,
    "rev": _reversed,
    "slice": _sliced,
    "split": lambda view, op, _: _parts(view, op.params["axis"], op.params["sizes"]),
    "squeeze": lambda view, op, _: [_squeeze(view, op.params["dimensions"])],
    "stack": _stack,
    "tile": _tiled,
    "transpose": lambda view, op, _: [
        view.with_axes([view.axes[i] for i in op.params["permutation"]])
    ],
    "unstack": _unstack,
}


def rearrange(view: View, op: Op, index: int) -> list[tuple[Node, View]] | None:
    """The results of `op` that hold any of `view`, or `None` if `op` does more than rearrange."""
    if op.name not in RULES or not all(node.inexact for node in op.outputs):
        return None
    results = RULES[op.name](view, op, index)
    if any(result is None for result in results):
        return None
    pairs = zip(op.outputs, results, strict=True)
    return [(node, new) for node, new in pairs if new is not None and _holds_any(new)]


def _holds_any(view: View) -> bool:
    return not np.isnan(view.base) and not any(np.isnan(x).all() for x in view.axes)
