"""Turns a training loss into a negative log-likelihood, in which each observation counts once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import compat
from jaxcurv._tracing.evaluate import Evaluator, Scope
from jaxcurv._tracing.graph import Op
from jaxcurv._tracing.model import Model, trace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """`Σℓ` over the observations, their number, and the names of their losses."""

    loss: Array
    count: Array
    losses: tuple[str, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The sum of those marked elements of `loss_fn` that have a positive weight in it.

    It is a loss function with the same marks, so every estimator and operator takes it. Whatever
    else `loss_fn` adds, such as weight decay, is left out.
    """

    loss_fn: Callable
    has_aux: bool

    def __call__(self, params: PyTree, *args: Any) -> Array:
        return self.totals(params, *args).loss

    def totals(self, params: PyTree, *args: Any) -> Totals:
        """Those of one batch."""
        model = trace(self.loss_fn, params, args, self.has_aux)
        observed = [lax.stop_gradient(w) > 0 for w in model.weights()]
        losses = [x.astype(linalg.statistics_dtype(x.dtype)) for x in _marked_losses(model)]
        loss = jnp.asarray(
            sum(jnp.where(m, x, 0).sum() for m, x in zip(observed, losses, strict=True))
        )
        count = jnp.asarray(sum(m.sum() for m in observed), loss.dtype)
        return Totals(loss, count, tuple(sorted({mark.loss.name for mark in model.marks})))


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
