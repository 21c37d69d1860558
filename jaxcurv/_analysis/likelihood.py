"""Turns a training loss into a negative log-likelihood, in which each observation counts once."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._analysis import links
from jaxcurv._core import compat, linalg, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import views
from jaxcurv._tracing.evaluate import Evaluator, Scope
from jaxcurv._tracing.graph import Node, Op, downstream, needed, walk
from jaxcurv._tracing.model import Mark, Model, trace

# Weights that differ by less than this share count as equal.
_ALIKE = 0.02


@trees.record
class Totals:
    """`Σℓ` over the observations, their number, and the names of their losses.

    The rest tell whether the weights differ. `uneven` counts the batches within which they do.
    `moments` sums the powers 0 to 2 of three numbers: a batch's weight, which is the same in all
    batches for a sum, and that times its observations or its examples, which is for a mean.
    """

    loss: Array
    count: Array
    uneven: Array
    moments: Array
    losses: tuple[str, ...] = jax.tree.static()

    def weights_differ(self) -> bool:
        batches, total, squares = np.asarray(self.moments, float)
        return bool(self.uneven or np.all(batches * squares > (1 + _ALIKE**2) * total**2))


@trees.record
class Likelihood:
    """The sum of those marked elements of `loss_fn` that have a positive weight in it.

    It is a loss function with the same marks, so every estimator and operator takes it. Whatever
    else `loss_fn` adds, such as weight decay, is left out. If `weighted`, the weights stay.
    """

    loss_fn: Callable
    has_aux: bool
    weighted: bool = False

    def __call__(self, params: PyTree, *args: Any) -> Array:
        return self.totals(params, *args).loss

    def totals(self, params: PyTree, *args: Any) -> Totals:
        """Those of one batch."""
        model = trace(self.loss_fn, params, args, self.has_aux)
        weights = dict(zip(model.marks, model.weights(), strict=True))
        marks = [x for x in model.marks if not _is_penalty(model, x)] or model.marks
        names = tuple(sorted({links.name_of(mark) for mark in marks}))
        # Terms on the same logits are one observation with a soft label, as in label smoothing.
        groups: dict[Any, list[Mark]] = defaultdict(list)
        for mark in marks:
            shape = mark.op.outputs[0].shape, mark.op.scans
            groups[(_origin(mark.emit.inputs[0]), shape) if mark.loss.saturates else mark].append(
                mark
            )
        sizes = {x: x.emit.inputs[0].shape[-1] if x.loss.variance else 1 for x in marks}
        losses = dict(
            zip(marks, _marked_losses(dataclasses.replace(model, marks=marks)), strict=True)
        )
        terms, counts, observed = [], [], []
        for group in groups.values():
            dtype = linalg.statistics_dtype(losses[group[0]].dtype)
            w = jnp.maximum(lax.stop_gradient(jnp.stack([weights[x] for x in group])), 0).astype(
                dtype
            )
            # With equal weights they are several observations, as of two raters.
            together = (w.min(0) < (1 - _ALIKE) * w.max(0))[None]
            whole = jnp.where(together, w.sum(0, keepdims=True), w)
            shares = w if self.weighted else linalg.ratio(w, whole)
            own = jnp.stack([losses[x] for x in group]).astype(dtype)
            terms.append(jnp.sum(shares * jnp.where(w > 0, own, 0)))
            counts.append(sizes[group[0]] * linalg.ratio(w, whole).sum())
            observed.append(whole.ravel())
        w, count = jnp.concatenate(observed), jnp.asarray(sum(counts))
        most, least = w.max(), jnp.where(w > 0, w, jnp.inf).min()
        scales = most * jnp.array([1, count, marks[0].examples], w.dtype)
        moments = jnp.stack([jnp.sign(scales), scales, scales**2])
        uneven = (least < (1 - _ALIKE) * most).astype(w.dtype)
        return Totals(jnp.asarray(sum(terms)), count, uneven, moments, names)


def _origin(node: Node) -> Node:
    """The value that `node` holds, in whatever arrangement."""
    while (
        node.op and node.op.name in views.RULES and [x.size for x in node.op.inputs] == [node.size]
    ):
        (node,) = node.op.inputs
    return node


def _is_penalty(model: Model, mark: Mark) -> bool:
    """Whether a marked loss is of the parameters themselves, scaled or shifted, and of no data."""
    params, behind = set(model.params.values()), needed([mark.emit.outputs[0]])
    if not behind.isdisjoint(set(model.program.inputs) - params):
        return False
    ops = [op for op in walk(model.program.ops) if op in behind and op is not mark.emit]
    moved, size = downstream(ops, params), sum(x.size for x in params & behind)
    plain = {*views.RULES, "add", "sub", "mul", "div", "neg"}
    return mark.emit.inputs[0].size <= size and all(
        op.name in plain for op in ops if not moved.isdisjoint(op.inputs)
    )


def _marked_losses(model: Model) -> list[Array]:
    """Each mark's ℓ, marked again and stacked over the scans around it. This uses `model` up."""
    # An "emit" carries its operands out of control flow, so each is rewired to carry ℓ.
    for mark in model.marks:
        mark.op.inputs, mark.emit.inputs = mark.op.inputs + mark.emit.inputs, mark.op.outputs
    return model.outputs({}, _Marker(model))[0]


class _Marker(Evaluator):
    """Keeps a model's marks, which an evaluator otherwise drops."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.live)
        self.marks = {mark.op for mark in model.marks}

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        return compat.bind(op.eqn, args) if op in self.marks else super().apply(op, args, scope)
