"""Gives a weight that is cut to the batch's length, such as `w[:T, :T]`, one block for all lengths.

One trace cannot tell that slice from a fixed one. So where a weight is used in part, the loss is
traced again on batches of other shapes. A block then spans each axis whose slice moved.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcurv._core import trees
from jaxcurv._layers.find import Uses
from jaxcurv._layers.linear import Linear, widen
from jaxcurv._matrices.regions import Region, find_region, locate
from jaxcurv._tracing import views
from jaxcurv._tracing.model import Model

# For each parameter whose slices move, the region that each of its uses as a weight grows to.
Spans = dict[str, list[Region | None]]


def _added(uses: Uses, name: str) -> list[views.View]:
    return [use.view for use in uses.elementwise[name] if use.op.name == "add"]


def _touched(uses: Uses, name: str) -> np.ndarray | None:
    """The entries that serve as weights or are added, unless those are all or none of them."""
    node, regions = uses.model.params[name], {use.region for use in uses.linear[name]}
    added = _added(uses, name)
    if name in uses.unsupported or not (regions or added) or any(x.whole for x in regions):
        return None
    mask = np.zeros(node.size, bool)
    for region in regions:
        mask.reshape(region.grid)[region.window] = True
    for view in added:
        mask[views.entries(view)] = True
    return None if mask.all() else mask.reshape(node.shape)


def _resized(args: Sequence, length: int, axis: int | None, new: int) -> Any:
    """The outline of `args`, with `new` in place of `length` along one axis or along all."""

    def resize(x: Any) -> Any:
        if not trees.is_array(x):
            return new if type(x) is int and x == length else x
        shape = [new if n == length and axis in (i, None) else n for i, n in enumerate(x.shape)]
        return jax.eval_shape(lambda x: x, x).update(shape=tuple(shape))

    return jax.tree.map(resize, args)


def _other_traces(trace: Callable[[Sequence], Model], args: Sequence) -> Iterator[Model]:
    """For each length in `args`, the model at another one, where it takes any."""

    def attempt(length: int, axis: int | None) -> Model | None:
        # A length of 1 would broadcast against the parameters.
        for new in dict.fromkeys(n for n in (2 * length, length + 1, length // 2) if n > 1):
            try:
                return trace(_resized(args, length, axis, new))
            except Exception:  # Most lengths are fixed by the parameters, in any kind of error.
                continue
        return None

    shapes = [x.shape for x in jax.tree.leaves(args) if trees.is_array(x)]
    for length in sorted({n for shape in shapes for n in shape}):
        axes = sorted({i for shape in shapes for i, n in enumerate(shape) if n == length})
        if model := attempt(length, None):
            yield model
        elif len(axes) > 1:
            yield from filter(None, (attempt(length, axis) for axis in axes))


def _spanning(region: Region, shape: tuple[int, ...], axes: set[int]) -> Region | None:
    """`region` grown to the whole of these axes of its parameter, if it runs along each."""
    base, offsets = region.offsets()
    for axis in axes:
        stride = math.prod(shape[axis + 1 :])
        positions = [(base + x) // stride % shape[axis] for x in offsets]
        along = [i for i, x in enumerate(positions) if np.ptp(x)]
        if len(along) != 1:
            return None
        (side,), first = along, positions[0][0]
        others = np.unique(offsets[side] - (positions[side] - first) * stride)
        offsets[side] = np.sort(np.add.outer(others, np.arange(shape[axis]) * stride).ravel())
        base -= first * stride
    return find_region(region.name, math.prod(shape), base, offsets)


def find_spans(uses: Uses, trace: Callable[[Sequence], Model], args: Sequence) -> Spans:
    """The parameters whose slices depend on the shapes of `args`, on which `uses` were traced."""
    touched = {name: x for name in uses.names if (x := _touched(uses, name)) is not None}
    moving: dict[str, set[int]] = {name: set() for name in touched}
    seen = {name: [uses.linear[name]] for name in touched}
    for model in _other_traces(trace, args) if touched else ():
        other = Uses(model, uses.names, routes=uses.routes)
        for name, mask in touched.items():
            used = other.linear[name] or _added(other, name)
            if name in other.unsupported or not used:
                continue
            now = _touched(other, name)
            now = np.ones_like(mask) if now is None else now
            for axis in range(mask.ndim):
                rest = tuple(i for i in range(mask.ndim) if i != axis)
                if not np.array_equal(mask.any(rest), now.any(rest)):
                    moving[name].add(axis)
            if len(other.linear[name]) == len(uses.linear[name]):
                seen[name].append(other.linear[name])

    def span(name: str, versions: Sequence[Linear]) -> Region | None:
        # At a length of 1, only another trace shows which side of the product an axis is on.
        spans = (_spanning(x.region, touched[name].shape, moving[name]) for x in versions)
        return next(filter(None, spans), None)

    return {k: [span(k, x) for x in zip(*seen[k], strict=True)] for k in touched if moving[k]}


def extend(uses: Uses, spans: Spans) -> None:
    """Grows each use as a weight to its span, and its bias with it."""
    grown: dict[Linear, Linear] = {}
    for name, regions in spans.items():
        if len(regions) == len(uses.linear[name]):
            pairs = zip(uses.linear[name], regions, strict=True)
            grown |= {use: widen(use, region) for use, region in pairs if region}
            uses.linear[name] = [grown.get(use, use) for use in uses.linear[name]]
    for name, additions in uses.elementwise.items():
        for i, added in enumerate(additions):
            size = uses.model.params[name].size
            joins = {
                grown.get(x, x): _bias(y, size, x, grown.get(x, x)) for x, y in added.joins.items()
            }
            sound = {use: region for use, region in joins.items() if region}
            additions[i] = dataclasses.replace(added, joins=sound if sound == joins else {})


def _bias(region: Region, size: int, old: Linear, new: Linear) -> Region | None:
    """The bias of `new`, if the rest of the parameter fits what was added to `old`."""
    stack, _, outputs = new.region.shape
    if (stack, 1, outputs) == region.shape:
        return region
    offsets = np.arange(stack) * outputs, np.zeros(1), np.arange(outputs)
    whole = find_region(region.name, size, 0, offsets)
    own, weights = whole and locate(region, whole), locate(old.region, new.region)
    fits = own and weights and all(np.array_equal(own[i], weights[i]) for i in (0, 2))
    return whole if fits else None
