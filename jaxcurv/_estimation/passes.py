"""Sends a mode's cotangents back through the tapped model, and sums what the taps catch."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxcurv._core import linalg, replicas
from jaxcurv._core.pieces import sum_in_loop, total
from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._core.shards import Shards, divided
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.joining import WEIGHTS
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.taps import Tapped
from jaxcurv._layers import transformed
from jaxcurv._layers.linear import Linear, Rows, pick, sum_inputs, summarize, summary_outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal
from jaxcurv._matrices.sums import Statistics, Sums
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.evaluate import rerun
from jaxcurv._tracing.graph import lengths
from jaxcurv._tracing.linearity import has_custom_vjp

# A probed diagonal takes this many passes over separate groups of examples, at most. A small
# problem takes one for each example, if examples² × parameters is within the second number.
MAX_PROBES, _SMALL_PROBLEM = 32, 2**24
# A factor sums over one side of each gradient too, and so needs fewer.
_FOR_TRACES = 8


def sum_over(count: int, f: Callable[[Any], PyTree]) -> PyTree:
    """`f(0) + ... + f(count - 1)`, with `f` compiled once."""
    return f(0) if count == 1 else sum_in_loop(channels_last(f), count)


class Passes:
    """One forward pass of this replica's batch, ready to be pulled back."""

    def __init__(
        self,
        options: Options,
        plan: Plan,
        key: Array | None,
        by_example: bool = False,
        shards: Shards | None = None,
    ) -> None:
        self.options, self.plan = options, plan
        self.mode = modes.for_marks(options.kind, plan.model.marks, options.for_steps)
        model, axis_name = plan.model, options.axis_name
        modes.check_marks(self.mode, model.marks)
        modes.check_key(self.mode, key)
        model.check_rules()
        # Batch norm cancels what all examples send alike, and a row that they share adds it up.
        # Signs turn either into independent noise, and change nothing elsewhere.
        shared = any(map(plan.unmatched, plan.kronecker))
        self.signed = self.mode.exact or (shared and not self.mode.random)
        pooled = options.sharing == "reduce" and not by_example
        self.tapped = Tapped(
            plan,
            options.cap,
            keep_all=options.rows == "all",
            by_example=by_example or pooled,
            pooled=pooled,
            shards=shards,
        )

        def forward(params: dict, sinks: list) -> tuple[list, list]:
            return model.outputs(params, self.tapped, zip(self.tapped.stacked, sinks, strict=True))

        self.weights = [checkpoint_name(w, WEIGHTS) for w in model.weights(axis_name)]
        self.outputs, self._pullback, self.targets = jax.vjp(
            forward, model.param_values, model.own(self.tapped.sinks(axis_name)), has_aux=True
        )
        if has_custom_vjp(model.program.ops):
            # A backward rule may record its cotangents in a mutable array of the user's.
            self._pullback = rerun(self._pullback)
        if self.mode.needs == "gradient":
            self.targets = model.with_labels(self.targets, axis_name)
        marked = model.marks, self.outputs, self.targets
        self.directions = modes.directions(
            self.mode, *marked, key, replicas.replica_index(axis_name)
        )

    @property
    def count(self) -> int:
        """The number of passes."""
        return modes.count_passes(self.mode, self.plan.model.marks, self.options.num_samples)

    def pull_back(self, seeds: list[Array]) -> tuple[dict[str, Array], dict]:
        """The cotangents of the parameters, and of each use's sink."""
        params, sinks = self._pullback(list(map(typed_like, seeds, self.outputs)))
        return params, dict(zip(self.tapped.stacked, sinks, strict=True))

    def per_example(self, values: Callable[[Array], Array], seeds: list[Array]) -> list[Array]:
        """`seeds` times `values(examples' numbers over all replicas)`."""
        replica = replicas.replica_index(self.options.axis_name)
        scaled = []
        for mark, seed in zip(self.plan.model.marks, seeds, strict=True):
            examples = replica * mark.examples + jnp.arange(mark.examples)
            scaled.append(seed * modes.along_examples(mark, values(examples), seed.ndim))
        return scaled

    def seeds(self, index: Any) -> list[Array]:
        """`√w · s` of one pass, scaled so that the passes' outer products add."""
        share = 1 / math.sqrt(self.count) if self.mode.random else 1
        pairs = zip(self.weights, self.directions(index), strict=True)
        seeds = [modes.weigh(share * modes.root_weight(w), s) for w, s in pairs]
        return self.per_example(modes.signs, seeds) if self.signed else seeds

    def params_stats(self) -> dict[str, Array]:
        """`w · s`, over all passes, carried to the parameters."""
        share = 1 / self.count if self.mode.random else 1
        pairs = zip(self.weights, sum_over(self.count, self.directions), strict=True)
        return self.pull_back([modes.weigh(w, share * s) for w, s in pairs])[0]

    def statistics(self) -> Statistics:
        """This replica's sums, for every block."""

        def one_pass(index: Any) -> tuple[PyTree, Statistics]:
            seeds = self.seeds(index)
            params, sinks = self.pull_back(seeds)
            return self._parts(sinks), self.diagonals(seeds, params, sinks)

        if self.count == 1:
            return self._statistics(*one_pass(0))
        each = functools.partial(jax.tree.map, is_leaf=lambda x: isinstance(x, Sums))

        def without_inputs(index: Array) -> tuple[PyTree, Statistics, list[Array]]:
            parts, diagonals = one_pass(index)
            mix = jax.random.normal(jax.random.fold_in(jax.random.key(0), index), (), jnp.float32)
            return each(lambda x: x.g, parts), diagonals, [mix * x for x in self.seeds(index)]

        # A random mixture of the passes reaches exactly the rows that any one of them does.
        totals, diagonals, mixture = sum_over(self.count, without_inputs)
        parts = self._parts(self.pull_back(mixture)[1])
        return self._statistics(each(lambda x, g: x._replace(g=g), parts, totals), diagonals)

    def _parts(self, sinks: dict) -> dict[str, list[list[Sums]]]:
        """The sums of each block's terms: one for each use if they are to be weighed, else one."""

        def term(uses: list[Linear]) -> list[Sums]:
            reduces = self.options.sharing == "reduce" and self.plan.reducible(uses)
            combine = self._reduce if reduces else self._expand
            caught = [sinks[use.tap] for use in uses]
            return divided(functools.partial(combine, uses), self.tapped.shards)(caught)

        blocks = self.plan.kronecker.items()
        return {place.name: [term(uses) for uses in terms if uses] for place, terms in blocks}

    def _statistics(self, parts: dict[str, list[list[Sums]]], diagonals: Statistics) -> Statistics:
        weighted = functools.partial(sums.weighted, axis_name=self.options.axis_name)

        def merged(term: list[Sums]) -> Sums:
            return term[0] if len(term) == 1 else divided(weighted, self.tapped.shards)(term)

        for place, rows in self.plan.transformed.items():
            found = transformed.as_sums(*diagonals[place.name], rows)  # type: ignore[call-arg, arg-type]
            diagonals = diagonals | {place.name: sums.store(found)}
        return {name: sums.store(*map(merged, terms)) for name, terms in parts.items()} | diagonals

    def _expand(self, uses: list[Linear], caught: list) -> list[Sums]:
        parts = []
        for use, own in zip(uses, caught, strict=True):
            if isinstance(own, Rows):
                rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_step(use, own))
                parts.append(summarize(use.tap, rows, self.options.cap))
            else:
                flat = (x.reshape(-1, *x.shape[len(use.tap.scans) + 1 :]) for x in own)
                parts.append(Sums(*(pick(x, use.picks, 0) for x in flat)))
        weigh = self.options.for_steps and self.options.rows == "live"
        return parts if weigh else [sums.total(parts)]

    def _reduce(self, uses: list[Linear], caught: list[Rows]) -> list[Sums]:
        totals = []
        for use, rows in zip(uses, caught, strict=True):
            rows = self.by_example(use, rows, by_position=True)
            a = jax.vmap(functools.partial(sum_inputs, use.tap))(rows)
            totals.append((a, rows.g.sum(1), rows.live.sum(1)))
        a, g, count = map(total, zip(*totals, strict=True))
        cap, lookup = self.options.cap, all(use.tap.lookup for use in uses)
        means = linalg.ratio(a, count)
        a = linalg.gram(means, dense=False) if lookup else cap.gram(means)
        return [Sums(a, jnp.sum(count > 0, (0, 2), dtype=g.dtype), cap.gram(g))]

    def by_example(self, use: Linear, rows: Rows, by_position: bool = False) -> Rows:
        """A use's rows as `(examples, rows of one example, stack, features)`."""
        place = self.plan.row_examples(use, by_position)
        assert place is not None
        # A tap that has pooled the positions of each image hands over fewer rows.
        inner = place.inner // max(1, use.tap.num_rows // max(1, rows.live.shape[-3]))

        def regroup(x: Array) -> Array:
            x = x.reshape(-1, place.number, inner, *x.shape[2:]).swapaxes(0, 1)
            x = x.reshape(place.number, -1, *x.shape[3:])
            return jnp.pad(x, [(0, self.plan.examples - place.number), *[(0, 0)] * 3])

        return jax.tree.map(regroup, by_step(use, rows))

    def by_entry(self, name: str, sinks: dict, then: Callable | None = None) -> Array:
        """The examples' gradients of an elementwise parameter, or `then` of them, flattened."""
        node, uses = self.plan.model.params[name], self.plan.elementwise[name]

        def add(caught: list[Array]) -> Array:
            rows = sum(use.scatter(x, node.size) for use, x in zip(uses, caught, strict=True))
            return then(rows) if then else jnp.reshape(rows, (-1, *node.shape))

        return replicated(add)([sinks[use].astype(self.plan.dtype(name)) for use in uses])

    def diagonals(self, seeds: list[Array], params: dict[str, Array], sinks: dict) -> Statistics:
        """One pass's share of each block without taps: the examples' gradients, squared."""
        diagonals, probed = {}, [k for k in self.plan.probed if k in self.plan.layout.diagonals]
        if probed:
            square = functools.partial(jax.tree.map, jnp.square)
            # A random pass has the right mean as it is.
            whole = self.mode.random
            diagonals = (
                self._total(params, probed, square) if whole else self.probe(seeds, probed, square)
            )
        parts = self._apart(seeds)
        every = [sinks] if len(parts) == 1 else [self.pull_back(x)[1] for x in parts]
        for name in self.plan.elementwise:
            squares = total(self.by_entry(name, x, lambda y: jnp.sum(y**2, 0)) for x in every)
            diagonals[name] = squares.reshape(self.plan.model.params[name].shape)
        stored: dict[str, Any] = {name: Diagonal(x).store() for name, x in diagonals.items()}
        if places := self.plan.transformed:

            def traces(gradient: dict[str, Array]) -> dict:
                return {
                    x.name: transformed.partial_traces(x.take(gradient), self.options.cap)
                    for x in places
                }

            stored |= self.probe(seeds, [x.name for x in places], traces, _FOR_TRACES)
        return stored

    def _apart(self, seeds: list[Array]) -> list[list[Array]]:
        """Losses with different numbers of examples share none, though a pass may send them all."""
        counts = [mark.examples for mark in self.plan.model.marks]
        if self.mode.exact or self.mode.random:
            return [seeds]
        pairs = list(zip(counts, seeds, strict=True))
        return [[x if n == count else 0 * x for n, x in pairs] for count in sorted(set(counts))]

    def _total(self, params: dict[str, Array], names: Collection[str], square: Callable) -> PyTree:
        """`square` of the gradient's sum over replicas, which is what one device would give."""
        axis_name = self.options.axis_name
        mean = replicas.pmean({k: params[k].astype(self.plan.dtype(k)) for k in names}, axis_name)
        return jax.tree.map(
            lambda x: replicas.replica_count(axis_name) * x, replicated(square)(mean)
        )

    def probe(
        self, seeds: list[Array], names: Collection[str], square: Callable, most: int = MAX_PROBES
    ) -> PyTree:
        """`Σ square(gradient)` over the examples, for a quadratic function of some parameters'.

        It needs no proof of which rows belong together. Examples share a backward pass in groups,
        with random signs, so that their cross terms vanish on average.
        """
        groups = self.plan.examples * replicas.replica_count(self.options.axis_name)
        if groups**2 * sum(x.size for x in self.plan.model.params.values()) > _SMALL_PROBLEM:
            groups = min(groups, most)
        parts = self._apart(seeds if self.signed else self.per_example(modes.signs, seeds))

        def one(group: Array) -> PyTree:
            own = (self.per_example(lambda i: i % groups == group, x) for x in parts)
            found = [self._total(self.pull_back(x)[0], names, square) for x in own]
            return jax.tree.map(lambda *x: total(x), *found)

        return sum_over(groups, one)


def by_step(use: Linear, rows: Rows) -> Rows:
    """From `(*scans, rows, stack, features)` to `(steps, rows, the block's stack, features)`."""
    scans = use.tap.op.scans
    stacking = [i for i, scan in enumerate(scans) if scan in use.tap.scans]
    repeating = [i for i in range(len(scans)) if i not in stacking]
    steps = math.prod(lengths(scans[i] for i in repeating))

    def rearrange(x: Array) -> Array:
        x = x.transpose(*repeating, x.ndim - 3, *stacking, x.ndim - 2, x.ndim - 1)
        return pick(x.reshape(steps, x.shape[len(repeating)], -1, x.shape[-1]), use.picks, 2)

    return jax.tree.map(rearrange, rows)


def outline(options: Options, plan: Plan) -> Statistics:
    """The shapes and dtypes of the statistics, without tracing a backward pass."""
    cap, dtype = options.cap, plan.dtype

    def term(uses: list[Linear]) -> Sums:
        region, lookup = uses[0].region, all(use.tap.lookup for use in uses)
        return summary_outline(uses[0].tap, cap, lookup, region.shape[0], dtype(region.name))

    blocks = {
        place.name: sums.store(*(term(uses) for uses in terms if uses))
        for place, terms in plan.kronecker.items()
    }
    for place in plan.transformed:
        stack, inputs, outputs = place.weight.shape
        shapes = options.cap.shape(inputs), (), options.cap.shape(outputs)
        outlines: list = [jax.ShapeDtypeStruct((stack, *x), dtype(place.name)) for x in shapes]
        blocks[place.name] = sums.store(Sums(*outlines))
    for name in plan.layout.diagonals:
        diagonal: Any = jax.ShapeDtypeStruct(plan.model.params[name].shape, dtype(name))
        blocks[name] = Diagonal(diagonal).store()
    return blocks
