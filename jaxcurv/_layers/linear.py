"""What dense maps, convolutions and embeddings share: input rows `a` and cotangent rows `g`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core.linalg import Cap, einsum
from jaxcurv._matrices.regions import Region, find_region, locate
from jaxcurv._matrices.sums import Sums
from jaxcurv._tracing.graph import Node, Op
from jaxcurv._tracing.views import View, outer_sum


class Unsupported(Exception):
    """A use of a parameter that has no Kronecker form. The message says why."""


class Partner(NamedTuple):
    """The other matrix of a weight that is a product, and its axis that the product sums over."""

    node: Node
    axis: int
    comes_first: bool


class Route(NamedTuple):
    """Which matrix of a stack each row meets: `experts` of the values of `nodes`, or -1 for none.

    Each row of the result is the sum of `copies` such rows.
    """

    nodes: tuple[Node, ...]
    experts: Callable[[list], Array]
    copies: int = 1


@dataclasses.dataclass(frozen=True)
class Tap:
    """How to read rows off one operation. Uses whose taps are equal share the work.

    Attributes:
        kind: "dense", "conv", "embedding" or "experts".
        op: The operation, whose result `y` has the cotangent `g`.
        operand: Which of its operands is the weight.
        row_axes: The axes of `y` that run over rows.
        channel_axes: Its other axes: those of the stack, then those of the outputs.
        stack: How many separate matrices the operation applies.
        scans: The scans that apply another matrix at each step.
        inputs: The input features that the parameter multiplies, in the parameter's order.
        outputs: The same for the output features.
        scale: The scalars by which the weight's derivative was multiplied, as in `View`.
        source: Picks what `arrange` needs from the operands, in the forward pass.
        arrange: Turns that into input rows of shape `(rows, stack, features)`.
        partner: The matrix that lies between the parameter and the inputs or the outputs.
        lookup: For one-hot rows, which `arrange` gives as indices, the table that they index.
        view: For one-hot rows, where the operand holds that table. No two such uses are one.
        bias: What to append to the input rows: 1 for a bias, 0 for a use without the block's bias.
        route: For experts, of which each row meets only one.
    """

    kind: str
    op: Op
    operand: int
    row_axes: tuple[int, ...]
    channel_axes: tuple[int, ...]
    stack: int
    scans: tuple[Op, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    scale: tuple[tuple[Node, int], ...]
    source: Callable[[list], Array] = dataclasses.field(compare=False)
    arrange: Callable[[Array], Array] = dataclasses.field(compare=False)
    partner: Partner | None = None
    lookup: str | None = None
    view: View | None = None
    bias: int | None = None
    route: Route | None = None

    @property
    def num_rows(self) -> int:
        copies = self.route.copies if self.route else 1
        return copies * math.prod(self.op.outputs[0].shape[axis] for axis in self.row_axes)

    @property
    def width(self) -> int:
        """The size of the factor `A`."""
        return len(self.inputs) + (self.bias is not None)


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """One use of a parameter as the weight of a linear map.

    Attributes:
        tap: Where its rows come from.
        region: The entries used.
        picks: The region's matrices among all those of the tap's scans and stack.
        channels: The parameter's offsets along the tap's stack, and along the region's outputs.
        result: The same offsets as they lie in `y`, for finding the bias that is added to them.
    """

    tap: Tap
    region: Region
    picks: tuple[int, ...]
    channels: tuple[np.ndarray, np.ndarray]
    result: View


def _ascending(offsets: np.ndarray) -> np.ndarray:
    return np.argsort(offsets)[: np.count_nonzero(~np.isnan(offsets))]


def linear_use(
    kind: str,
    op: Op,
    operand: int,
    view: View,
    size: int,
    offsets: Sequence[np.ndarray],
    channels: dict[int, np.ndarray],
    *,
    arrange: Callable[[Array], Array],
    look_up: Callable[[list], Array] | None = None,
    partner: Partner | None = None,
) -> Linear:
    """Describes a use of `view`, part of a parameter of `size` entries.

    `offsets` are the parameter's along the stack, the inputs and the outputs. `channels` gives
    them for each axis of the result that is not one of rows, the stack's axes first. `arrange`
    takes the other operand, or for a table the indices that `look_up` finds from the operands.
    """
    if jnp.issubdtype(op.outputs[0].aval.dtype, jnp.complexfloating):
        raise Unsupported(f"its `{op.name}` is complex")
    for node in [node for node, _ in view.scale] + ([partner.node] if partner else []):
        if node.op and node.op.parent not in (None, *op.ancestors):
            raise Unsupported("it is multiplied inside `remat`, and used as a weight outside")
    stack = outer_sum([*(steps for _, steps in view.scans), offsets[0]])
    # Sorting by offset makes every spelling of a layer give the same block.
    picks, inputs, outputs = (_ascending(x) for x in (stack, offsets[1], offsets[2]))
    ordered = stack[picks], offsets[1][inputs], offsets[2][outputs]
    region = find_region(view.source, size, view.base, ordered)
    if region is None:
        raise Unsupported(f"its entries reach `{op.name}` repeated or in an irregular pattern")
    shape = op.outputs[0].shape
    tap = Tap(
        kind=kind,
        op=op,
        operand=operand,
        row_axes=tuple(axis for axis in range(len(shape)) if axis not in channels),
        channel_axes=tuple(channels),
        stack=len(offsets[0]),
        scans=tuple(scan for scan, _ in view.scans),
        inputs=tuple(inputs.tolist()),
        outputs=tuple(outputs.tolist()),
        scale=view.scale,
        source=look_up or (lambda args: args[1 - operand]),
        arrange=arrange,
        partner=partner,
        lookup=view.source if look_up else None,
        view=view if look_up else None,
    )
    result = View(None, tuple(channels.get(axis, np.zeros(n)) for axis, n in enumerate(shape)))
    return Linear(tap, region, tuple(picks.tolist()), (offsets[0], ordered[2]), result)


def widen(use: Linear, region: Region) -> Linear:
    """`use` as that of a larger region, whose other entries get zeros; if it lies in that one."""
    found = locate(use.region, region)
    # A lookup numbers its rows from the first.
    if found is None or use.tap.route or (use.tap.lookup and found[1][-1] >= len(found[1])):
        return use
    picks, inputs, outputs = (np.full(n, -1) for n in region.shape)
    picks[found[0]] = use.picks
    inputs[found[1]] = use.tap.inputs
    outputs[found[2]] = use.tap.outputs
    tap = dataclasses.replace(
        use.tap, inputs=tuple(inputs.tolist()), outputs=tuple(outputs.tolist())
    )
    return dataclasses.replace(use, tap=tap, region=region, picks=tuple(picks.tolist()))


class Rows(NamedTuple):
    """`a` and `g` of shape `(rows, stack, features)`, and 1 in `live` for the rows that count."""

    a: Array
    g: Array
    live: Array


def pick(x: Array, indices: tuple[int, ...], axis: int) -> Array:
    """`x` at `indices` along `axis`, as a slice where they are consecutive. -1 gives zeros."""
    if -1 in indices:
        x = jnp.pad(x, [(int(i == axis % x.ndim), 0) for i in range(x.ndim)])
        indices = tuple(i + 1 for i in indices)
    if indices == tuple(range(indices[0], indices[0] + len(indices))):
        return jax.lax.slice_in_dim(x, indices[0], indices[0] + len(indices), axis=axis % x.ndim)
    return jnp.take(x, np.array(indices), axis=axis, mode="clip")


class Saved(NamedTuple):
    """What a tap keeps from the forward pass: its source, scale, partner and route."""

    source: Array
    scale: Array
    partner: Array | None
    experts: Array | None = None


def read_rows(tap: Tap, saved: Saved, cotangent: Array, keep_all: Any) -> Rows:
    """The rows of one application, in the dtype of the scale. Rows that do not count are zero."""
    a, scale = tap.arrange(saved.source), saved.scale
    g = cotangent.transpose(tap.row_axes + tap.channel_axes).reshape(len(a), tap.stack, -1)
    if tap.partner and saved.partner is not None:
        matrix = jnp.moveaxis(saved.partner, tap.partner.axis, 1).astype(scale.dtype)
        if tap.partner.comes_first:
            a = einsum("rsi,ik->rsk", a, matrix)
        else:
            g = einsum("rso,ok->rsk", g, matrix)
    g = pick(g, tap.outputs, -1).astype(scale.dtype)
    live = (jnp.sum(abs(g), -1, keepdims=True) != 0) | keep_all
    if tap.lookup:
        live &= a >= 0
        # Rows travel as cotangents, which are floats; two digits keep a large index exact.
        a = jnp.concatenate(jnp.divmod(a, _RADIX), -1).astype(g.dtype)
        g = jnp.where(live, scale * g, 0)
    else:
        a = scale * pick(a, tap.inputs, -1).astype(g.dtype)
        if tap.bias is not None:
            a = jnp.pad(a, [(0, 0), (0, 0), (0, 1)], constant_values=tap.bias)
    return Rows(jnp.where(live, a, 0), g, live.astype(g.dtype))


_RADIX = 2**16


def indices(rows: Rows) -> Array:
    """The indices that a lookup's rows stand for."""
    return rows.a[..., 0].astype(jnp.int32) * _RADIX + rows.a[..., 1].astype(jnp.int32)


def sum_inputs(tap: Tap, rows: Rows) -> Array:
    """`Σa` over the rows."""
    if not tap.lookup:
        return rows.a.sum(0)
    counts = jnp.zeros_like(rows.live, shape=(rows.live.shape[1], tap.width))
    return counts.at[jnp.arange(len(counts)), indices(rows)].add(rows.live[..., 0])


def summarize(tap: Tap, rows: Rows, cap: Cap) -> Sums:
    """The sums over `rows`, for each matrix of the stack."""
    a = sum_inputs(tap, rows) if tap.lookup else cap.gram(rows.a)
    return Sums(a, rows.live.sum((0, 2)), cap.gram(rows.g))


def summary_outline(tap: Tap, cap: Cap, lookup: bool, stack: int, dtype: Any) -> Sums:
    """The shapes and dtypes of what `summarize` gives for a `stack` of matrices."""
    a, g = (tap.width,) if lookup else cap.shape(tap.width), cap.shape(len(tap.outputs))
    outlines: list = [jax.ShapeDtypeStruct((stack, *shape), dtype) for shape in (a, (), g)]
    return Sums(*outlines)
