"""Evaluates a traced loss function, split at its losses: the model before, the weights after."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxcurv._core import linalg, replicas
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import derivatives, graph
from jaxcurv._tracing.evaluate import Evaluator, Scope, private_copies, read
from jaxcurv._tracing.families import UNRECOGNISED
from jaxcurv._tracing.graph import Node, Op, Program, lengths, needed, walk, writes
from jaxcurv._tracing.linearity import check_linear, has_custom_vjp
from jaxcurv._tracing.terms import Mark, Site, Term


@dataclasses.dataclass(frozen=True)
class Model:
    """A traced loss function.

    Attributes:
        program: The graph. Its first output is the total loss.
        params: The node of each floating-point parameter, by name.
        values: The value of each input node.
        terms: All of the total's.
        marks: Those of the terms that give curvature.
        axis_env: The named axes, with their sizes, that the trace had to assume.
        any_loss: Whether unrecognised losses were sought, for parameters that the others miss.
    """

    program: Program
    params: dict[str, Node]
    values: dict[Node, Any]
    terms: list[Term]
    marks: list[Mark]
    axis_env: Any = None
    any_loss: bool = False

    @property
    def live(self) -> set:
        """What the marks' outputs and targets need. Regularisers and `aux` are not among it."""
        return needed([mark.emit.outputs[0] for mark in self.marks] + writes(self.program))

    @functools.cached_property
    def dependent(self) -> set[Node]:
        """The parameters, and every value that is computed from them."""
        return graph.downstream(list(walk(self.program.ops)), self.params.values())

    @functools.cached_property
    def batched(self) -> set[Node]:
        """The other inputs, and every value that is computed from them."""
        data = set(self.program.inputs).difference(self.params.values())
        return graph.downstream(list(walk(self.program.ops)), data)

    @property
    def unmarked(self) -> list[Term]:
        """The terms that give no curvature."""
        marked = [mark.term for mark in self.marks]
        return [x for x in self.terms if x not in marked]

    @property
    def param_values(self) -> dict[str, Array]:
        return {name: jnp.asarray(self.values[node]) for name, node in self.params.items()}

    def own(self, zeros: PyTree) -> PyTree:
        """`zeros`, which in `shard_map` differ between the devices wherever the parameters do.

        Their cotangents would otherwise be summed over the devices.
        """
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return zeros
        first = next(iter(self.param_values.values()))
        return jax.tree.map(lambda x: x + jnp.zeros_like(first, x.dtype, shape=()), zeros)

    def _scope(self) -> dict:
        """The inputs, and copies of the user's mutable arrays."""
        return self.values | private_copies(self.program)

    @functools.cached_property
    def forward_only(self) -> bool:
        """Whether JAX has only forward mode from the parameters to the marks."""
        live = self.live
        if not derivatives.has_loop([op for op in self.program.ops if op in live]):
            return False
        return self._asks(derivatives.is_forward_only)

    def transposes(self) -> bool:
        """Whether a product with the Jacobian is to be had without building that."""

        def transposes(f: Callable, x: PyTree) -> bool:
            return derivatives.transposed(*jax.vjp(f, x)[::-1]) is not None

        return self.forward_only or self._asks(transposes)

    def _asks(self, question: Callable[[Callable, PyTree], bool]) -> bool:
        """`question(f, params)` for the function to the marks' outputs, without computing it."""
        found = []

        def look(values: list) -> None:
            scope = dict(zip(self.values, values, strict=True))
            params = {name: scope.pop(node) for name, node in self.params.items()}
            found.append(question(lambda x: self._outputs(x, None, scope)[0], params))

        jax.make_jaxpr(look, axis_env=self.axis_env)([x.aval for x in self.values])
        return found[0]

    def check_rules(self) -> None:
        """Raises if a backward rule between the parameters and the marks is not linear."""

        def check(params: dict) -> None:
            outputs, pullback = jax.vjp(lambda params: self.outputs(params)[0], params)
            check_linear(pullback, outputs)

        live = self.live
        if has_custom_vjp([op for op in self.program.ops if op in live]):
            jax.eval_shape(check, self.param_values)

    def outputs(
        self, params: Mapping[str, Array], evaluator: Evaluator | None = None, extra: Any = ()
    ) -> tuple[list[Array], list[list[Array]]]:
        """Each mark's model outputs and targets at `params`. `extra` joins the scope."""
        f = functools.partial(self._outputs, evaluator=evaluator, extra=dict(extra))
        return (derivatives.with_reverse_mode(f) if params and self.forward_only else f)(params)

    def _outputs(
        self, params: Mapping[str, Array], evaluator: Evaluator | None, extra: dict
    ) -> tuple:
        scope = self._scope() | {self.params[name]: x for name, x in params.items()} | extra
        (evaluator or Evaluator(self.live)).run(self.program, scope)
        return self._emitted(scope)

    def _emitted(self, scope: dict) -> tuple[list[Array], list[list[Array]]]:
        emitted = [scope[mark.emit.outputs[0]] for mark in self.marks]
        outputs = [jnp.asarray(x[0]) for x in emitted]
        return outputs, [list(map(jnp.asarray, x[1:])) for x in emitted]

    def total(
        self, params: Mapping[str, Array], kind: Callable[[set], Evaluator] = Evaluator
    ) -> tuple[Array, list[Array]]:
        """The loss at `params` and each mark's outputs, by an evaluator of this `kind`."""
        return self.evaluated(params, kind)[:2]

    def evaluated(
        self, params: Mapping[str, Array], kind: Callable[[set], Evaluator] = Evaluator
    ) -> tuple[Array, list[Array], list[list[Array]]]:
        """`total`, and each mark's targets."""
        scope = self._scope() | {self.params[name]: x for name, x in params.items()}
        kind(needed(self.program.outputs) | self.live).run(self.program, scope)
        return read(scope, self.program.outputs[0]), *self._emitted(scope)

    def of_only(self, names: Collection[str]) -> Callable[[Mapping[str, Array]], Array]:
        """The total as a function of some parameters. What does not depend on them is run once."""
        (total, *_), every = self.program.outputs, self.program.ops
        evaluator = Evaluator(needed([total, *writes(self.program)]))
        later = graph.downstream(list(walk(every)), [self.params[name] for name in names])
        again = [op for op in every if any(later.intersection(x.outputs) for x in walk([op]))]
        early = evaluator.run(Program([], [x for x in every if x not in again], []), self._scope())

        def evaluate(params: Mapping[str, Array]) -> Array:
            own: dict = {
                self.params[k]: x.astype(self.params[k].aval.dtype) for k, x in params.items()
            }
            return read(evaluator.run(Program([], again, []), {**early, **own}), total)

        return evaluate

    def only(self, terms: Iterable[Term]) -> "Model":
        """The same, with curvature from `terms`."""
        return dataclasses.replace(self, marks=[x.mark for x in terms])

    def part(self, terms: Collection[Term]) -> Callable[[Mapping[str, Array]], Array]:
        """A function of the parameters that has the derivatives of `terms` in the total."""
        if all(x.scale is not None for x in terms):
            # The total is linear in these terms, so the others need not be computed.
            return self.alone(terms)
        cut = {site.op for x in self.terms if x not in terms for site in x.sites}
        return lambda x: self.only([]).total(x, lambda live: _Without(live, cut))[0]

    def alone(self, terms: Collection[Term]) -> Callable[[Mapping[str, Array]], Array]:
        """The total as a function of the parameters, with zeros for the other terms."""
        cut = {site.op for x in self.terms if x not in terms for site in x.sites}
        live = needed([*self.program.outputs, *writes(self.program)], lambda x: x.op not in cut)
        live |= {op for op in cut if op.outputs[0] in live}
        return lambda x: self.only([]).total(x, lambda _: _Without(live, cut))[0]

    def diagonal(self, terms: Collection[Term], probes: int = 1) -> dict[str, Array]:
        """That of the Hessian of `terms`, from products with random signs (Hutchinson, 1989).

        Each probe takes every `probes`-th entry, so a narrower band than that is exact.
        """
        behind = needed(x.z for x in terms)
        x = {k: y for k, y in self.param_values.items() if y.size and self.params[k] in behind}
        product = jax.linearize(jax.grad(self.part(terms)), x)[1]
        if all(term.whole for term in terms):
            return product({name: jnp.ones_like(y) for name, y in x.items()})
        keys = jax.random.split(jax.random.key(0), len(x))
        starts = np.cumsum([0, *(y.size for y in x.values())]) % probes

        def add(index: Array, found: dict[str, Array]) -> dict[str, Array]:
            probe = {}
            for key, start, (name, y) in zip(keys, starts, x.items(), strict=False):
                own = (int(start) + jnp.arange(y.size).reshape(y.shape)) % probes == index
                probe[name] = jnp.zeros_like(y) + own * jax.random.rademacher(key, y.shape, y.dtype)
            return {k: found[k] + probe[k] * y for k, y in product(probe).items()}

        return lax.fori_loop(0, probes, add, {name: 0 * y for name, y in x.items()})

    def mean_curvature(self, terms: Collection[Term]) -> dict[str, Array]:
        """The mean of `diagonal` over each parameter's entries, or 0 if that is negative."""
        own = self.diagonal(terms).items()
        means = {k: jnp.mean(x, dtype=linalg.statistics_dtype(x.dtype)) for k, x in own}
        return {name: jnp.maximum(jnp.nan_to_num(x), 0) for name, x in means.items()}

    def weights(self, axis_name: replicas.AxisName = None) -> list[Array]:
        """Each mark's `w = ∂(total)/∂ℓ`; its magnitude, where `ℓ` is not known to be a loss."""
        terms = [mark.term for mark in self.marks]
        slopes = self.slopes([x for term in terms for x in term.sites if x.a], axis_name)
        found = [_combined(term, slopes, lambda x: x.a).sum(-1) for term in terms]
        return [abs(w) if x.loss is UNRECOGNISED else w for x, w in zip(terms, found, strict=True)]

    def with_labels(self, targets: list[list[Array]], axis_name: replicas.AxisName) -> list:
        """`targets`, with the labels of the recognised losses, which the total's slopes tell."""
        terms = [x.term for x in self.marks if x.term.match and x.term.match.labelled]
        slopes = self.slopes([x for term in terms for x in term.sites], axis_name) if terms else {}

        def labels(term: Term) -> Array:
            weights = _combined(term, slopes, lambda x: x.a).sum(-1, keepdims=True)
            linear = _combined(term, slopes, lambda x: -x.b)
            return jnp.where(weights == 0, 0, linear / jnp.where(weights == 0, 1, weights))

        pairs = zip(self.marks, targets, strict=True)
        return [[own[0] + labels(x.term), *own[1:]] if x.term in terms else own for x, own in pairs]

    def slopes(self, sites: list[Site], axis_name: replicas.AxisName = None) -> dict[Site, Array]:
        """The total's derivative at each site, stacked over the scans around it."""
        total, ops = self.program.outputs[0], [site.op for site in sites]
        evaluator = _Weigher(needed([total, *writes(self.program)]), sites)

        # What comes before the losses runs outside the differentiation, which would otherwise
        # give every mutable array a tangent, and go back through the model from there.
        every = self.program.ops
        later = graph.downstream(list(walk(every)), [op.outputs[0] for op in ops])
        cut = [any(later.intersection(x.outputs) for x in walk([op])) for op in every].index(True)
        early = evaluator.run(Program([], every[:cut], []), self._scope())

        def evaluate(sinks: list[Array]) -> Array:
            scope: dict[Any, Any] = {**early}
            scope.update(zip(ops, sinks, strict=True))
            return read(evaluator.run(Program([], every[cut:], []), scope), total)

        sinks = [replicas.zeros(axis_name, lengths(op.scans), op.outputs[0].aval) for op in ops]
        return dict(zip(sites, jax.grad(evaluate)(self.own(sinks)), strict=True))


def _combined(term: Term, slopes: dict[Site, Array], factor: Callable[[Site], float]) -> Array:
    """The sum over a term's sites of `factor(site)` times its slope, laid out as the outputs."""
    parts = [factor(x) * term.arranged(x, slopes[x]) for x in term.sites if factor(x)]
    if len({x.shape for x in parts}) > 1:
        parts = [x.sum(-1, keepdims=True) for x in parts]
    return functools.reduce(jnp.add, parts) if parts else jnp.zeros(())


class _Without(Evaluator):
    """Keeps the gradient from passing through some sites, and has zeros at those not computed."""

    def __init__(self, live: set, sites: Collection[Op]) -> None:
        super().__init__(live)
        self.sites = sites

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if op not in self.sites:
            return super().apply(op, args, scope)
        blank = args[0] is None
        return [ad.zeros_like_aval(op.outputs[0].aval)] if blank else lax.stop_gradient(args)


class _Weigher(Evaluator):
    """Adds a zero at each site, whose gradient is then the total's slope there."""

    def __init__(self, live: set, sites: list[Site]) -> None:
        super().__init__(live, {site.op: site.op.scans for site in sites})
        self.sites = {site.op: site for site in sites}

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if op not in self.sites:
            return super().apply(op, args, scope)
        # These zeros give the sink the sharding that its cotangent will have.
        sink = jnp.zeros_like(args[0]) + scope[op]
        return [_divert(args[0], sink * args[0] if self.sites[op].logarithm else sink)]


@jax.custom_vjp
def _divert(value: Array, sink: Array) -> Array:
    """`value + sink`, whose cotangent goes to `sink` alone.

    Unlike `stop_gradient`, it hides `value` from one differentiation, and not from those around it.
    """
    return value + sink


_divert.defvjp(lambda value, sink: (value + sink, None), lambda _, g: (None, g))
