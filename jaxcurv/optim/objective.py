"""The loss as a Gauss-Newton step sees it: its terms' rows, the rest, and trial values."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, replicas, trees, vectors
from jaxcurv._core.sharding import replicated, sharded_like
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import rows
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.evaluate import Evaluator, Scope, rerun
from jaxcurv._tracing.graph import Node, Op, downstream, has_derivative, needed, walk
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import losses_of, read_loss
from jaxcurv._tracing.repeats import merge_repeats
from jaxcurv._tracing.terms import Mark, Term
from jaxcurv.optim.inputs import Named

_PAIR = "jaxcurv: before and after"


def checked_trace(
    caller: str, options: Options, params: PyTree, args: tuple, penalties: bool = True
) -> Model:
    """The model, with rows from its marked and recognised terms, and from `penalties` or not.

    Weight decay has a diagonal curvature, and needs no rows.
    """
    unbound = replicas.unbound_axes(options.axis_name)
    model = read_loss(options.loss_fn, params, args, options.has_aux, unbound)
    terms = [
        x for x in losses_of(model.terms) if x.emit or not x.penalty or (penalties and not x.whole)
    ]
    for loss in (x.loss for x in terms if x.loss and x.loss.hessian_root is None):
        raise ValueError(
            f"{loss} has no Gauss-Newton matrix, which {caller} needs. Leave the mark out if the "
            "loss is a square or a cross-entropy, or mark your own with jaxcurv.losses.convex."
        )
    return model.only(terms)


def _shifts_logits(node: Node) -> bool:
    """Whether `node` is the maximum that a softmax subtracts, which changes no value."""
    while node.op and node.op.inputs and node.op.name != "reduce_max":
        varying = [x for x in node.op.inputs if x.inexact and x.constant is None and x.size > 1]
        if node.op.name not in ("max", "select_n", "broadcast_in_dim", "reshape") or not varying:
            return False
        node = max(varying, key=lambda x: x.op is not None and x.op.name != "broadcast_in_dim")
    return bool(node.op and node.op.name == "reduce_max")


def _held(model: Model, names: Collection[str]) -> set[Op]:
    """The `stop_gradient`s by which the loss computes constants from the parameters `names`.

    JAX's linear solves have one too, before a factorisation that must follow the matrix.
    """
    ops, factors = list(walk(model.program.ops)), set[Node]()
    for op in (x for x in ops if x.name == "custom_linear_solve"):
        counts = op.params["const_lengths"]
        first = counts.matvec + counts.vecmat
        factors |= set(op.inputs[first : sum(counts)]) - set(op.inputs[:first])
    live = needed(model.program.outputs, lambda x: x not in factors)
    moving = downstream(ops, [model.params[name] for name in names])
    stops = (op for op in ops if op.name == "stop_gradient" and op in live and op.inputs[0].inexact)
    return {op for op in stops if op.inputs[0] in moving and not _shifts_logits(op.inputs[0])}


class _Holding(Evaluator):
    """Under a map over a pair of parameters, gives the `held` operations the first one's value."""

    def __init__(self, held: set[Op], live: set) -> None:
        super().__init__(live)
        self.held = held

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        if op in self.held:
            return [lax.psum(jnp.where(lax.axis_index(_PAIR) == 0, args[0], 0), _PAIR)]
        return super().apply(op, args, scope)


class Objective:
    """`loss_fn` on one batch, around the parameters `whole`, as a function of those `names`."""

    def __init__(
        self,
        caller: str,
        options: Options,
        whole: PyTree,
        args: tuple,
        names: Collection[str],
        penalties: bool = True,
    ) -> None:
        self.options, self.whole, self.args, self.names = options, whole, args, list(names)
        own = own_params(whole, options.axis_name)
        self.model = checked_trace(caller, options, own, args, penalties)
        merge_repeats(self.model.program, self.model.live)
        self.values = {name: self.model.param_values[name] for name in names}
        self.dtype = linalg.statistics_dtype(*(x.dtype for x in self.values.values()))
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in self.values.values())
        self.held = _held(self.model, self.names)

    def ravel(self, leaves: Named) -> Array:
        """The entries of the parameters `names` as one vector, which is not sharded."""
        return replicated(vectors.ravel)([leaves[name].astype(self.dtype) for name in self.names])

    def unravel(self, x: Array, exactly: bool = False) -> Named:
        """The inverse of `ravel`. Its dtypes are the parameters' `exactly`, or float32 at least."""
        like = [
            y if exactly else y.astype(linalg.statistics_dtype(y.dtype))
            for y in self.values.values()
        ]
        found = map(sharded_like, vectors.unravel(x, like), map(jax.typeof, like))
        return dict(zip(self.names, found, strict=True))

    def _loss(self, values: Named) -> Array:
        own = own_params(self.whole, self.options.axis_name)
        leaves = trees.named_leaves(own)
        params = trees.with_leaves(own, {k: x.astype(leaves[k].dtype) for k, x in values.items()})
        return self.options.total(params, self.args)[0]

    def _reversible(self, f: Callable[[Named], Array]) -> Callable[[Named], Array]:
        if not self.model.forward_only:
            return f
        return lambda x: derivatives.with_reverse_mode(lambda x: (f(x), None))(x)[0]

    def gradient(self) -> Array:
        """As the user would compute it, averaged over the replicas."""
        grads = jax.grad(self._reversible(rerun(self._loss)))(self.values)
        return replicas.pmean(self.ravel(grads), self.options.axis_name)

    def _others(self, marks: Collection[Mark]) -> list[Term]:
        """The terms, but for those of `marks`, that depend on the parameters."""
        taken, params = {x.term for x in marks}, {self.model.params[k] for k in self.names}
        others = (x for x in self.model.terms if x not in taken)
        return [x for x in others if not params.isdisjoint(needed([x.z], has_derivative))]

    def without(self, marks: Collection[Mark]) -> Callable[[Named], Array] | None:
        """What has the derivatives of the loss less the terms of `marks`, if any are left."""
        others = self._others(marks)
        return self._reversible(self.model.part(others)) if others else None

    @property
    def height(self) -> int:
        """The number of this replica's rows."""
        return sum(mark.examples * mark.outputs_per_example for mark in self.marks)

    def _has_fixed_weights(self) -> bool:
        return all((mark.term.scale or 0) > 0 for mark in self.marks)

    @property
    def is_least_squares(self) -> bool:
        """Whether the loss is proved to be `‖ρ‖² / 2` and a constant."""
        squares = all(mark.loss.variance for mark in self.marks) and self._has_fixed_weights()
        return squares and not self.held and not self._others(self.marks)

    def beside_residuals(self) -> tuple[Array | None, Array | bool]:
        """The gradient less `Rᵀρ`, unless they are equal; and whether it does split so.

        Rows have no negative weights. With such weights, this is the whole gradient.
        """
        others, rest = self.without([mark for mark in self.marks if mark.loss.residual]), None
        if others:
            rest = replicas.pmean(self.ravel(jax.grad(others)(self.values)), self.options.axis_name)
        if self._has_fixed_weights():
            return rest, True
        negative = sum(jnp.sum(w < 0) for w in self.model.weights(self.options.axis_name))
        splits = replicas.pmean(1.0 * negative, self.options.axis_name) == 0
        return jnp.where(splits, 0 if rest is None else rest, self.gradient()), splits

    def penalty_curvature(self) -> Array | None:
        """For each entry, its parameter's mean curvature in the penalties that have no rows."""
        penalties = [x for x in self._others(self.model.marks) if x.penalty]
        found = self.model.mean_curvature(penalties) if penalties else {}
        if found.keys().isdisjoint(self.names):
            return None
        own = {k: jnp.full(x.shape, found.get(k, 0)) for k, x in self.values.items()}
        return replicas.pmean(self.ravel(own), self.options.axis_name)

    def at(self, x: Array) -> tuple[Array, list[Array]]:
        """The loss at other values, of which the gradient is the true one, and each mark's outputs.

        So what the loss computes under `stop_gradient`, such as weights, keeps its present value.
        """
        values = replicas.vary(self.unravel(x, exactly=True), self.options.axis_name)
        if not self.held:
            loss, outputs = channels_last(self.model.total)(values)
        else:
            pair = jax.tree.map(lambda *x: jnp.stack(x), self.values, values)
            kind = functools.partial(_Holding, self.held)
            both = functools.partial(self.model.total, kind=kind)
            loss, outputs = jax.tree.map(lambda x: x[1], jax.vmap(both, axis_name=_PAIR)(pair))
        return replicas.pmean(loss, self.options.axis_name), outputs

    def sources(self) -> list[rows.RowSource]:
        """Those of the rows of each loss."""
        return [rows.RowSource(self.options, self.model, x, self.names) for x in self.marks]

    @functools.cached_property
    def marks(self) -> list[Mark]:
        """Each takes a pass for each output of an example. So an axis that is over twice as long
        counts as that of the examples, if the entries along it prove to be independent."""

        def widest(mark: Mark) -> Mark:
            shape = mark.op.outputs[0].shape
            if max(shape, default=0) <= 2 * mark.examples:
                return mark
            other = dataclasses.replace(mark, axis=shape.index(max(shape)))
            plan = rows.exact_plan(dataclasses.replace(self.model, marks=[other]), self.names)
            return mark if plan.probed else other

        return list(map(widest, self.model.marks))
