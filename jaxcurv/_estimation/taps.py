"""Runs the model with taps, so that autodiff carries the statistics.

A tap is an identity on a layer's result that also takes zeros, its "sink". The sink's cotangent is
the layer's statistics. The backward pass then sums them over time steps, stacks them over scanned
layers and recomputes activations under `remat`, as it does for any gradient.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import linalg, replicas
from jaxcurv._core.sharding import explicit_mesh, replicated, sharded_like
from jaxcurv._core.shards import Shards, divided
from jaxcurv._layers import conv, experts
from jaxcurv._layers.elementwise import Elementwise
from jaxcurv._layers.linear import Rows, Saved, Tap, read_rows, summarize, summary_outline
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing.evaluate import Evaluator, Scope, read
from jaxcurv._tracing.example_axis import SINGLE, Examples
from jaxcurv._tracing.graph import Node, Op, lengths, needed


class Copies(NamedTuple):
    """One copy for each example, along a new leading axis, of a value that they share."""

    array: Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(statistics: Callable, y: Array, saved: Saved, sink: Any) -> Array:
    return y


_tap.defvjp(
    lambda statistics, y, saved, sink: (y, saved),
    lambda statistics, saved, g: (g, None, statistics(saved, g)),
)


@jax.custom_jvp
def _graft(value: Array, twin: Array) -> Array:
    """`value`, whose cotangent also goes to `twin`."""
    return value


_graft.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))


@jax.custom_vjp
def _hold(values: list) -> list:
    """`stop_gradient` for the passes alone, so that their statistics can be differentiated."""
    return values


_hold.defvjp(lambda values: (values, None), lambda _, g: (None,))


def _assign(copies: Array, place: Examples, shape: tuple[int, ...]) -> Array:
    """Gives each index along the examples' axis of `shape` its own example's copy."""
    if place == SINGLE:
        return copies[0]
    copies = copies.reshape(len(copies), *(copies.shape[1:] or [1] * len(shape)))
    examples = np.arange(shape[place.axis]) // place.inner % place.number
    if not np.array_equal(examples, np.arange(len(copies))):
        copies = copies[examples]
    return jnp.moveaxis(copies.squeeze(place.axis + 1), 0, place.axis)


class Tapped(Evaluator):
    """Evaluates a model with a tap on each use in `plan`.

    Args:
        plan: The uses.
        cap: How much of a factor is kept.
        keep_all: Whether rows that no cotangent reaches count.
        by_example: Whether every tap hands over its rows, for the caller to group by example.
        pooled: Whether that caller only sums each example's rows, so that a tap may begin to.
        shards: The explicit axes, if any, over which the sums are divided.
    """

    def __init__(
        self,
        plan: Plan,
        cap: linalg.Cap,
        *,
        keep_all: bool,
        by_example: bool,
        pooled: bool,
        shards: Shards | None,
    ) -> None:
        self.pooled, self.shards = pooled, shards
        self.plan, self.cap, self.keep_all, self.by_example = plan, cap, keep_all, by_example
        self.flow = plan.uses.flow
        self.dtypes: dict[Tap | Elementwise, Any] = {}
        self.taps: dict[Op, list[Tap]] = defaultdict(list)
        self.additions: dict[Op, list[Elementwise]] = defaultdict(list)
        stacked: dict[Tap | Elementwise, tuple[Op, ...]] = {}
        for block, terms in plan.kronecker.items():
            for tap in (use.tap for use in terms.uses):
                if tap not in stacked:
                    self.taps[tap.op].append(tap)
                    stacked[tap] = tap.op.scans if self.hands_over_rows(tap) else tap.scans
                    self.dtypes[tap] = plan.dtype(block.weight.name)
        for name, uses in plan.elementwise.items():
            for use in uses:
                self.additions[use.op].append(use)
                stacked[use] = use.scans
                self.dtypes[use] = plan.model.params[name].aval.dtype
        self.stacked = stacked
        inside = needed(node for op in plan.uses.entered for node in op.bodies[0].outputs)
        super().__init__(plan.model.live | inside, stacked)

    def hands_over_rows(self, tap: Tap) -> bool:
        """Whether the sink receives the rows themselves, instead of their sums."""
        # One large product after a loop beats a small one in each of its steps, unless the user
        # has asked to save memory there, or the rows would have to be gathered from devices.
        recurrent = len(tap.op.scans) > len(tap.scans)
        saving = any(op.name == "remat" for op in tap.op.ancestors)
        few = tap.num_rows < max(tap.width, len(tap.outputs))
        sharded = explicit_mesh(tap.op.outputs[0].aval) is not None
        return self.by_example or (recurrent and few and not (saving or sharded or tap.route))

    def _of_tile(self, tap: Tap) -> Callable[[Rows], Any] | None:
        """What to sum over the tiles of a convolution whose patches are too large to build."""
        if not conv.is_large(tap, self.cap) or self.plan.spreads(tap.op):
            return None
        if not self.hands_over_rows(tap):
            return functools.partial(summarize, tap, cap=self.cap)
        pools = self.pooled and conv.can_pool(tap, self.flow.place(tap.op))
        return functools.partial(conv.pool, tap) if pools else None

    def sinks(self, axis_name: replicas.AxisName) -> list:
        """The zeros of each use, in the order of `stacked`."""
        sinks = []
        for use, scans in self.stacked.items():
            outline = self._outline(use)
            sink = jax.tree.map(
                functools.partial(replicas.zeros, axis_name, lengths(scans)), outline
            )
            sinks.append(shards.stacked(sink, outline) if (shards := self._shards(use)) else sink)
        return sinks

    def _shards(self, use: Tap | Elementwise) -> Shards | None:
        return self.shards if isinstance(use, Tap) and not self.hands_over_rows(use) else None

    def _outline(self, use: Tap | Elementwise) -> Any:
        def array(*shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, self.dtypes[use])

        if isinstance(use, Elementwise):
            return array(self.plan.examples, *use.core)
        if self.hands_over_rows(use):
            count = use.num_rows * (self.plan.examples if self.plan.spreads(use.op) else 1)
            count = use.op.outputs[0].shape[use.row_axes[0]] if self._of_tile(use) else count
            widths = 2 if use.lookup else use.width, len(use.outputs), 1
            return Rows(*(array(count, use.stack, width) for width in widths))
        return summary_outline(use, self.cap, bool(use.lookup), use.stack, self.dtypes[use])

    def operands(self, op: Op, scope: Scope) -> list:
        args = super().operands(op, scope)
        for use in self.additions.get(op, ()):
            node, x = op.inputs[use.index], args[use.index]
            sink = scope[use].astype(node.aval.dtype)
            if node in self.flow.places:
                args[use.index] = x + _assign(sink, self.flow.places[node], node.shape)
            else:
                args[use.index] = Copies((x.array if isinstance(x, Copies) else x[None]) + sink)
        # Where no cotangent comes back, any one copy will do.
        return [
            x.array[0] if isinstance(x, Copies) and not self.flow.is_user(op, i) else x
            for i, x in enumerate(args)
        ]

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if any(isinstance(x, Copies) for x in args):
            results = self._apply_to_copies(op, args, scope)
        else:
            results = super().apply(op, args, scope)
        if op in self.plan.uses.entered:
            results = self._enter(op, args, results, scope)
        for tap in self.taps.get(op, ()):
            results = [self._attach(tap, args, results[0], scope)]
        return results

    def _apply_to_copies(self, op: Op, args: list, scope: Scope) -> list:
        place, shape = self.flow.place(op), op.outputs[0].shape
        plain = functools.partial(super().apply, op, scope=scope)
        if place is None:
            axes = [0 if isinstance(x, Copies) else None for x in args]
            arrays = [x.array if isinstance(x, Copies) else x for x in args]
            results = jax.vmap(plain, in_axes=(axes,))(arrays)
            return [Copies(x) for x in results]
        if op.name == "broadcast_in_dim":
            sizes = dict(zip(op.params["broadcast_dimensions"], op.inputs[0].shape, strict=True))
            copies = args[0].array.reshape(-1, *(sizes.get(i, 1) for i in range(len(shape))))
            result = jnp.broadcast_to(_assign(copies, place, shape), shape)
            return [sharded_like(result, op.outputs[0].aval)]
        return plain([_assign(x.array, place, shape) if isinstance(x, Copies) else x for x in args])

    def _enter(self, op: Op, args: list, results: list, scope: Scope) -> list:
        """Taps the body of a custom rule, while the rule itself still serves the layers before."""
        (body,) = op.bodies
        scope.update(zip(body.inputs, args, strict=True))
        floats = [node for node in body.inputs if node.inexact and not node.mutable]
        scope.update(zip(floats, _hold([scope[node] for node in floats]), strict=True))
        self.run(body, scope)
        return [
            _graft(x, read(scope, node)) if node.inexact else x
            for x, node in zip(results, body.outputs, strict=True)
        ]

    def _attach(self, tap: Tap, args: list, y: Any, scope: Scope) -> Any:
        def value(node: Node) -> Array:
            x = read(scope, node)
            return jnp.asarray(x.array[0] if isinstance(x, Copies) else x, self.dtypes[tap])

        scale = jnp.ones((), self.dtypes[tap])
        for node, power in tap.scale:
            scale *= value(node) ** power if power else 1 - value(node)
        source = (replicated(tap.source) if tap.lookup else tap.source)(args)
        saved = Saved(jnp.asarray(source), scale, value(tap.partner.node) if tap.partner else None)
        if tap.route:
            indices = [read(scope, node) for node in tap.route.nodes]
            saved = saved._replace(experts=replicated(tap.route.experts)(indices))
        spreads = self.plan.spreads(tap.op)

        def statistics(saved: Saved, g: Array) -> Any:
            if tiled := self._of_tile(tap):
                return conv.sum_over_tiles(tiled, tap, saved, g, self.keep_all, self.cap)
            if tap.route and not spreads and not self.hands_over_rows(tap):
                return experts.summarize(tap, saved, g, self.keep_all, self.cap)
            reader = experts.read_rows if tap.route else read_rows
            rows_of = functools.partial(reader, tap, saved, keep_all=self.keep_all)
            if spreads:
                rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.vmap(rows_of)(g))
            else:
                rows = rows_of(g)
            return rows if self.hands_over_rows(tap) else summarize(tap, rows, self.cap)

        if spreads:
            shape = (self.plan.examples, *tap.op.outputs[0].shape)
            y = y.array if isinstance(y, Copies) else jnp.broadcast_to(y, shape)
        y = _tap(divided(statistics, self._shards(tap)), y, saved, scope[tap])
        return Copies(y) if spreads else y
