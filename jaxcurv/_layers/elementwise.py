"""A parameter that meets the activations entry by entry: a scale, a shift, a bias, a scalar.

It gets the exact diagonal of the curvature, from each example's own gradient. A bias that is added
straight to a linear map's result joins that map's block instead.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._layers.linear import Linear
from jaxcurv._matrices.regions import Region, find_region, overlap
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.views import View, factorize, outer_sum


@dataclasses.dataclass(frozen=True, eq=False)
class Elementwise:
    """One use of `view` as operand number `index` of `op`.

    `joins` gives, for a bias, the region that is added to each linear use's result.
    """

    op: Op
    index: int
    view: View
    joins: dict[Linear, Region] = dataclasses.field(default_factory=dict)

    @property
    def scans(self) -> tuple[Op, ...]:
        return tuple(scan for scan, _ in self.view.scans)

    @property
    def core(self) -> tuple[int, ...]:
        """The operand's shape before it was broadcast."""
        return tuple(1 if self.view.repeats(i) else len(x) for i, x in enumerate(self.view.axes))

    def scatter(self, cotangents: Array, size: int) -> Array:
        """From `(*scans, examples, *core)` to `(examples, size)`, in the parameter's order."""
        axes = [x[:n] for x, n in zip(self.view.axes, self.core, strict=True)]
        offsets = self.view.base + outer_sum([*(steps for _, steps in self.view.scans), *axes])
        rows = jnp.moveaxis(cotangents, len(self.scans), 0).reshape(-1, len(offsets))
        if np.array_equal(offsets, np.arange(size)):
            return rows
        places = np.nan_to_num(offsets, nan=size).astype(np.int32)
        return jnp.zeros_like(rows, shape=(len(rows), size)).at[:, places].add(rows, mode="drop")


def join(bias: View, size: int, results: list[View]) -> dict[Linear, Region]:
    """The linear uses, among the `results` to which `bias` is added, that take up all of it."""
    joins: dict[Linear, Region] = {}
    covered = 0
    for result in reversed(results):
        region = _bias_region(bias, size, result)
        if region is not None and not overlap([*joins.values(), region]):
            joins[result.source] = region
            per_step = int(np.count_nonzero(~np.isnan(result.source.channels[0])))
            covered += result.footprint * (len(result.source.picks) // per_step)
    return joins if covered == bias.footprint else {}


def _bias_region(bias: View, size: int, result: View) -> Region | None:
    """The entries of the bias in the order of the use's channels, if each channel has its own."""
    use: Linear = result.source
    if use.tap.scans != tuple(scan for scan, _ in bias.scans):
        return None
    channels, entries = [], []
    for channel, entry in zip(result.axes, bias.axes, strict=True):
        channel, entry = channel[~np.isnan(channel)], entry[~np.isnan(channel)]
        distinct, first, inverse = np.unique(channel, return_index=True, return_inverse=True)
        if not np.array_equal(entry, entry[first][inverse]):
            return None
        channels.append(distinct)
        entries.append(entry[first])
    if math.prod(map(len, channels)) != np.count_nonzero(~np.isnan(outer_sum(use.channels))):
        return None
    found = dict(zip(result.base + outer_sum(channels), outer_sum(entries), strict=True))
    table = np.array([found.get(channel, np.nan) for channel in outer_sum(use.channels)])
    split = factorize(table, len(use.channels[0]))
    if split is None:
        return None
    stack = outer_sum([*(steps for _, steps in bias.scans), split[0]])[list(use.picks)]
    if np.isnan(stack).any() or np.isnan(split[1]).any():
        return None
    return find_region(bias.source, size, bias.base, (stack, np.zeros(1), split[1]))
