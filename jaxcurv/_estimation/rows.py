"""The one source of rows: each example's own gradient, from one backward pass of the whole batch.

A marked loss has `n` examples, and takes `k` passes to send back every column of its `√w · s`. The
`n · k` gradients that result are the rows of a matrix `R`, and `RᵀR` is that loss's curvature. For
`l2_loss(f).sum()`, `R` is the Jacobian of `f`.

Rows are read off the taps only where the examples are proved not to interact. Every other
parameter takes the slow way: a backward pass for each row, or a forward one for each entry.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxcurv._core import linalg, trees
from jaxcurv._core.pieces import map_in_pieces
from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes
from jaxcurv._layers.linear import Linear, indices
from jaxcurv._layers.plan import Plan, Terms
from jaxcurv._matrices.gradients import Gradients, check_size
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.graph import lengths, walk
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import trace
from jaxcurv._tracing.terms import Mark
from jaxcurv.losses import l2_loss


def sides(passes: Passes, terms: Terms, sinks: dict) -> tuple[list[Array], list[Array]]:
    """What one pass left in a block's taps: each use's `a` and `g`, by example."""
    uses = terms.uses

    def read(caught: list) -> tuple[list[Array], list[Array]]:
        rows = [passes.by_example(use, x) for use, x in zip(uses, caught, strict=True)]
        pairs = zip(uses, rows, strict=True)
        inputs = [indices(x)[..., None] if use.tap.lookup else x.a for use, x in pairs]
        return inputs, [x.g for x in rows]

    return replicated(read)([sinks[use.tap] for use in uses])


def as_outer(place: Place, terms: Terms, inputs: list[Array], cotangents: list[Array]) -> Outer:
    """Joins what `sides` gives, each with an axis of passes after that of examples."""
    stack, width, outputs = place.weight.shape
    width += place.bias is not None
    pairs = []
    for use, a, g in zip(terms.uses, inputs, cotangents, strict=True):
        left, right = (g, a) if use in terms.transposed else (a, g)
        if left is g or not use.tap.lookup:
            left = jnp.pad(left, [*[(0, 0)] * 4, (0, width - left.shape[-1])])
        pairs.append((left, right))
    return Outer.of(pairs, (stack, width, outputs))


def exact_plan(model: Model, names: Collection[str]) -> Plan:
    """A plan whose taps give exact rows, with every other parameter in `probed`."""
    plan = Plan(model, names)
    uses = plan.uses

    def is_exact(use: Any) -> bool:
        if isinstance(use, Linear):
            return plan.row_examples(use) is not None and not uses.flow.interacts(use.tap.op)
        return plan._keeps_examples_apart(use) and not uses.flow.interacts(use.op)

    used = [k for k in names if k in uses.unsupported or uses.linear[k] or uses.elementwise[k]]
    faulty = {
        place.weight.name
        for place, terms in plan.kronecker.items()
        if not all(map(is_exact, terms.uses))
    }
    # A parameter is in blocks with all of its entries, or else with none.
    for _ in plan.kronecker:
        spoiled = [x for x in plan.kronecker if any(r.name in faulty for r in x.regions)]
        faulty |= {region.name for place in spoiled for region in place.regions}
    blocks = {x: terms for x, terms in plan.kronecker.items() if x.weight.name not in faulty}
    others = [k for k in used if all(r.name != k for place in blocks for r in place.regions)]
    plan.probed = [
        name
        for name in others
        if name in uses.unsupported
        or not all(map(is_exact, uses.linear[name] + uses.elementwise[name]))
    ]
    # Uses that make no one Kronecker block, as in a derivative of the model, still add up.
    mixed = [name for name in others if name not in plan.probed]
    plan.elementwise = {name: uses.elementwise[name] for name in mixed if uses.elementwise[name]}
    loose = [use for name in mixed for use in uses.linear[name]]
    plan.kronecker = blocks | {
        Place(f"#{i}", x.region): Terms([x], []) for i, x in enumerate(loose)
    }
    return plan


class RowSource:
    """One marked loss of a traced model, ready to give the rows of the parameters `names`.

    `options.mode` is an exact one.

    Attributes:
        count: The passes `k`, one for each output of an example.
        by_columns: Whether all rows come at once, from a forward pass for each parameter entry.
        slow: The parameters that take the slow way.
        root_weight: `√w` for each element of the loss.
    """

    def __init__(self, options: Options, model: Model, mark: Mark, names: Collection[str]) -> None:
        self.model, self.mark = dataclasses.replace(model, marks=[mark]), mark
        self.shapes = {name: model.params[name].shape for name in names}
        self.plan = exact_plan(self.model, names)
        self.count = mark.outputs_per_example
        size = sum(map(math.prod, self.shapes.values()))
        if min(size, self.count) > modes.MAX_EXACT_PASSES:
            raise ValueError(
                f"f gives {self.count:,} outputs for each example, and each takes a backward pass "
                f"(the limit is {modes.MAX_EXACT_PASSES:,}). Return fewer, such as one loss for "
                "each example, or select fewer parameters with wrt."
            )
        self.by_columns = size < self.count * (mark.examples if self.plan.probed else 1)
        if self.by_columns:
            # A forward pass for each entry gives all the rows at once.
            self.plan.kronecker, self.plan.elementwise, self.plan.probed = {}, {}, list(names)
        self.passes = Passes(
            dataclasses.replace(options, rows="all"), self.plan, key=None, by_example=True
        )
        self.slow = self.plan.probed
        self.root_weight = modes.root_weight(self.passes.weights[0])

    def seed(self, index: Any) -> Array:
        """The cotangent `√w · s` of the mark's outputs in one pass."""
        return modes.weigh(self.root_weight, self.passes.directions(index)[0])

    def along_seeds(self, tangent: Array) -> Array:
        """The inner products of a change in the outputs with each seed: `(examples, passes)`."""
        (y,), (targets,) = self.passes.outputs, self.passes.targets
        y = y.astype(linalg.statistics_dtype(y.dtype))
        root = getattr(self.mark.loss, self.passes.mode.needs)(y, *targets)
        return self.by_example(jax.vjp(root, y)[1](typed_like(tangent, y))[0])

    def by_example(self, x: Array) -> Array:
        """`√w · x` for an array like the outputs, as `(examples, passes)`."""
        x = jnp.moveaxis(modes.weigh(self.root_weight, x), self.mark.example_axis or 0, 0)
        return x.reshape(self.mark.examples, -1)

    def residuals(self) -> Array:
        """The `ρ` for which the loss's gradient is `Rᵀρ`; zeros for a loss that has none."""
        (outputs,), (targets,) = self.passes.outputs, self.passes.targets
        residual = self.mark.loss.residual or (lambda x, *_: jnp.zeros_like(x))
        return self.by_example(
            residual(outputs, *targets).astype(linalg.statistics_dtype(outputs.dtype))
        )

    def rows(self, which: Array | None = None) -> Gradients:
        """The rows of the passes numbered `which`, by default all."""
        which = jnp.arange(self.count, dtype=jnp.int32) if which is None else which
        blocks = self.plan.kronecker
        if not blocks and not self.plan.elementwise:
            inputs: list = []
            cotangents, dense = [], {}
        elif len(which) == 1:
            inputs, rest = self._caught(which[0])
            cotangents, dense = jax.tree.map(lambda x: x[:, None], rest)
        else:
            # The inputs are the same in every pass, so they are kept once.
            inputs = self._caught(which[0])[0]
            one_pass = channels_last(lambda index: self._caught(index)[1])
            rest = map_in_pieces(one_pass, which, self.footprint)
            cotangents, dense = jax.tree.map(lambda x: x.swapaxes(0, 1), rest)
        inputs = jax.tree.map(lambda x: x[:, None], inputs)
        outers = {
            place: as_outer(place, terms, a, g)
            for (place, terms), a, g in zip(blocks.items(), inputs, cotangents, strict=True)
        }
        dense |= self._slowly(which) if self.slow else {}
        shapes = tuple(self.shapes.items())
        for place in [x for x in outers if x.name.startswith("#")]:
            name = place.weight.name
            part = Gradients((outers.pop(place),), {}, (place,), shapes).leaves([name])[name]
            dense[name] = dense.get(name, 0) + part
        if not outers and not dense:
            name, shape = min(shapes, key=lambda x: math.prod(x[1]))
            dense[name] = jnp.zeros((self.mark.examples, len(which), *shape), self.plan.dtype(name))
        return Gradients(tuple(outers.values()), dense, tuple(outers), shapes)

    @property
    def footprint(self) -> int:
        """About how many numbers one backward pass holds."""
        live = self.model.live
        ops = [op for op in walk(self.model.program.ops) if op in live and op.outputs]
        return 4 * max(math.prod(lengths(op.scans)) * op.outputs[0].size for op in ops)

    @property
    def held(self) -> int:
        """About how many numbers `rows()` gives."""
        taps = [x.tap for terms in self.plan.kronecker.values() for x in terms.uses]
        sizes = [math.prod(lengths(tap.op.scans)) * tap.op.outputs[0].size for tap in taps]
        dense = sum(math.prod(self.shapes[name]) for name in (*self.slow, *self.plan.elementwise))
        return self.count * (sum(sizes) + self.mark.examples * dense)

    def _caught(self, index: Any) -> tuple[list, tuple[list, dict[str, Array]]]:
        """One pass's inputs and cotangents of each block, and its rows of the other parameters."""
        sinks = self.passes.pull_back([self.seed(index)])[1]
        blocks = [sides(self.passes, terms, sinks) for terms in self.plan.kronecker.values()]
        dense = {name: self.passes.by_entry(name, sinks) for name in self.plan.elementwise}
        return [a for a, _ in blocks], ([g for _, g in blocks], dense)

    def linearized(self, names: Collection[str]) -> derivatives.Linearized:
        """The mark's outputs, as a function of the parameters `names`."""
        x = {name: self.model.param_values[name] for name in names}
        found = derivatives.linearize(lambda x: (self.model.outputs(x)[0][0], None), x)

        def push(v: dict[str, Array]) -> Array:
            return found.push({k: typed_like(v[k], y) for k, y in x.items()})

        return found._replace(push=push)

    def _slowly(self, which: Array) -> dict[str, Array]:
        """The rows of the parameters that the taps cannot give, by plain autodiff."""
        mark, size = self.mark, (self.mark.examples, len(which))
        check_size(size, {name: self.shapes[name] for name in self.slow})
        flat, unravel = ravel_pytree(
            {k: jnp.zeros(self.shapes[k], self.plan.dtype(k)) for k in self.slow}
        )
        backward = math.prod(size) <= len(flat)
        push = None if backward else self.linearized(self.slow).push

        def row(number: Array) -> dict[str, Array]:
            seed = self.seed(which[number % len(which)])
            own = jnp.arange(mark.examples) == number // len(which)
            seed = jnp.where(modes.along_examples(mark, own, seed.ndim), seed, 0)
            return {k: x for k, x in self.passes.pull_back([seed])[0].items() if k in self.slow}

        def column(number: Array) -> Array:
            tangent = push(unravel((jnp.arange(len(flat)) == number).astype(flat.dtype)))  # type: ignore[misc]
            return replicated(lambda x, i: x[:, i])(self.along_seeds(tangent), which)

        numbers = jnp.arange(min(math.prod(size), len(flat)), dtype=jnp.int32)
        found = map_in_pieces(channels_last(row if backward else column), numbers, self.footprint)
        if not backward:
            found = replicated(
                lambda x: jax.vmap(unravel, 1)(x.reshape(len(flat), -1).astype(flat.dtype))
            )(found)
        return {
            k: y.reshape(size + self.shapes[k]).astype(self.plan.dtype(k)) for k, y in found.items()
        }


def checked_output(f: Callable, params: PyTree, *args: Any) -> Array:
    """`f(params, *args)`, once it proves to be a real array with an axis of examples."""
    out = f(params, *args)
    if not trees.is_array(out) or not jnp.issubdtype(out.dtype, jnp.floating):
        found = out.dtype if trees.is_array(out) else f"a {type(out).__name__}"
        raise TypeError(
            f"f must return one array of real floating-point numbers, but it returned {found}. "
            "Stack several results, or real and imaginary parts, along a last axis."
        )
    if not out.shape or not out.size:
        raise ValueError(
            f"f returned an array of shape {out.shape}. Return at least one value for each "
            "example, with the examples on the leading axis; do not sum or average over them."
        )
    return out


def jacobian_source(call: Bundle, batch: Bundle, names: Collection[str]) -> RowSource:
    """The source whose rows are those of `f`'s Jacobian; pass `i` is output `i` of each example."""
    f, params = call.open()

    def loss_fn(params: PyTree, *args: Any) -> Array:
        return l2_loss(checked_output(f, params, *args)).sum()

    model = trace(loss_fn, params, batch.open(), has_aux=False)
    return RowSource(Options(loss_fn, mode="exact_GGN"), model, model.marks[0], names)
