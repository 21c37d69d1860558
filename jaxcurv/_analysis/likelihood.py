"""Reads a training loss as a negative log posterior: observations, penalties and weight decay."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import compat, linalg, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.pooling import Summed
from jaxcurv._tracing import families, marks, views
from jaxcurv._tracing.evaluate import Evaluator, Scope
from jaxcurv._tracing.graph import Node, Op
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import losses_of, read_loss
from jaxcurv._tracing.terms import Mark, Term

# Weights that differ by less than this share count as equal.
_ALIKE = 0.02
# Each term that may have a noise of its own keeps a share of the curvature. Past this number, as
# where a loop in Python adds one for each step, they count as one.
MAX_NOISES = 8
_PROBES = 64


class Totals(NamedTuple):
    """Sums over the observations. The vectors have an entry for each of `parts_of`.

    Attributes:
        losses: `Σ w ℓ`.
        weight: `Σ w`, whatever `unit` says.
        precisions: `Σ w / variance`, over those that are normal.
        counts: Their number in the terms that read the batch.
        fixed: And in the others.
        decay: The curvature of plain weight decay, by parameter.
        batches: The number of batches.
    """

    losses: Array
    weight: Array
    precisions: Array
    counts: Summed
    fixed: Array
    decay: dict[str, Array]
    batches: Summed


def parts_of(terms: list[Term]) -> list[list[Term]]:
    """The terms that a noise scales, each by itself, and last all those that none does."""
    normal = [x for x in terms if x.loss and x.loss.variance and not x.penalty]
    groups = [[x] for x in normal] if len(normal) <= MAX_NOISES else [normal]
    return [*groups, [x for x in terms if x not in normal]]


@trees.record
class Likelihood:
    """`loss_fn` with a mark on each term that has a loss, less its plain weight decay.

    It is a loss function, so every estimator and operator takes it.

    Attributes:
        unit: Whether each observation has the weight 1, whatever `loss_fn` gives it.
        penalties: Whether those are kept.
        scale: Multiplies the weights that stay.
        once: Multiplies the observations that read no batch, if they have the weight 1.
        shares: Multiplies each of its parts.
    """

    loss_fn: Callable
    has_aux: bool
    unit: bool = False
    penalties: bool = True
    scale: Any = 1.0
    once: Any = 1.0
    shares: Any = None

    wraps_loss = True

    def kept(self, terms: list[Term]) -> list[Term]:
        """Those that add to the curvature, if they have a loss; the others, if it is full."""
        return [x for x in terms if not x.is_decay and (self.penalties or not x.penalty)]

    def __call__(self, params: PyTree, *args: Any) -> Array:
        losses = self.totals(params, *args, decay=False).losses
        return losses.sum() if self.shares is None else jnp.sum(self.shares * losses)

    def constraints(self, params: PyTree, *args: Any) -> dict[str, Array]:
        """The diagonal curvature of the penalties that have a loss, by parameter."""
        model = read_loss(self.loss_fn, params, args, self.has_aux)
        terms = [x for x in self.kept(model.terms) if x.loss and x.penalty]
        found = model.diagonal(terms, _PROBES) if terms else {}
        return {name: self._of_rest * jnp.maximum(x, 0) for name, x in found.items()}

    @property
    def _of_rest(self) -> Any:
        return self.scale * (1 if self.shares is None else self.shares[-1])

    def others(self, params: PyTree, *args: Any) -> Array:
        """What has the derivatives of the terms that have no loss."""
        model = read_loss(self.loss_fn, params, args, self.has_aux)
        others = model.part([x for x in self.kept(model.terms) if not x.loss])
        return self._of_rest * others(model.param_values)

    def totals(self, params: PyTree, *args: Any, decay: bool = True) -> Totals:
        """Those of one batch."""
        model = read_loss(self.loss_fn, params, args, self.has_aux)
        model = model.only(terms := self.kept(losses_of(model.terms)))
        decays = [x for x in model.terms if x.is_decay and decay and self.penalties]
        curvature = model.mean_curvature(decays) if decays else {}
        dtype = linalg.statistics_dtype(*(x.aval.dtype for x in model.params.values()))
        weights = [jnp.maximum(lax.stop_gradient(w), 0).astype(dtype) for w in model.weights()]
        numbers = _observations(model, weights)
        # A complex residual is two observations.
        sizes = {x.term: x.emit.inputs[0].shape[-1] if x.loss.variance else 1 for x in model.marks}
        variances, rows = {x.term: x.loss.variance or jnp.inf for x in model.marks}, {}
        for term, w, number, own in zip(terms, weights, numbers, _losses(model), strict=True):
            size = sizes[term]
            count = size * number.sum() * (not term.penalty)
            weight = size * w.sum() * (not term.penalty)
            # Where batches are added as they are, what reads none is in each.
            once = 1 if term.reads_batch else self.once
            w = once * number if self.unit and not term.penalty else self.scale * w
            loss = jnp.sum(w * jnp.where(w > 0, own.reshape(w.shape).astype(dtype), 0))
            precision = size * w.sum() / variances[term]
            both = (count, 0) if term.reads_batch else (0, count)
            rows[term] = [jnp.asarray(x, dtype) for x in (loss, weight, precision, *both)]
        zeros = [jnp.zeros((), dtype)] * 5
        sums = [
            [sum(y) for y in zip(zeros, *map(rows.get, x), strict=True)] for x in parts_of(terms)
        ]
        losses, weight, precisions, counts, fixed = map(jnp.stack, zip(*sums, strict=True))
        return Totals(
            losses=losses,
            weight=weight.sum(),
            precisions=precisions,
            counts=Summed(counts),
            fixed=fixed,
            decay=curvature,
            batches=Summed(jnp.ones((), dtype)),
        )


def _observations(model: Model, weights: list[Array]) -> list[Array]:
    """How many observations each loss stands for.

    Cross-entropies of the same logits are one with a soft label, as in label smoothing. With equal
    weights they are several, as of two raters.
    """

    def shares(weights: list[Array]) -> Array:
        w = jnp.stack(weights)
        together = (w.min(0) < (1 - _ALIKE) * w.max(0))[None]
        return linalg.ratio(w, jnp.where(together, w.sum(0, keepdims=True), w))

    groups: dict[Any, list[int]] = defaultdict(list)
    for i, mark in enumerate(model.marks):
        logits = _origin(mark.emit.inputs[0]), weights[i].shape, mark.op.scans
        groups[logits if mark.loss.saturates else i].append(i)
    found: dict[int, Array] = {}
    for group in groups.values():
        found.update(zip(group, shares([weights[i] for i in group]), strict=True))
    for i, term in enumerate(mark.term for mark in model.marks):
        sites = [x for x in term.sites if x.a]
        # A sigmoid's has a piece for each of its two labels, unless it has one for the logits.
        size = 2 if term.loss is families.BERNOULLI and len({bool(x.b) for x in sites}) > 1 else 1
        if len(sites) > size and len(sites) % size == 0:
            slopes = model.slopes(sites)
            own = [x.a * term.arranged(x, slopes[x]).sum(-1) for x in sites]
            raters = [total(own[j : j + size]) for j in range(0, len(own), size)]
            found[i] *= shares(lax.stop_gradient(raters)).sum(0).astype(found[i].dtype)
    return [found[i] * mark.term.repeats for i, mark in enumerate(model.marks)]


def _origin(node: Node) -> Node:
    """The value that `node` holds, in whatever arrangement."""
    while (
        node.op and node.op.name in views.RULES and [x.size for x in node.op.inputs] == [node.size]
    ):
        (node,) = node.op.inputs
    return node


def _losses(model: Model) -> list[Array]:
    """Each mark's ℓ, marked again and stacked over the scans around it. This uses `model` up."""
    given = [mark for mark in model.marks if mark.term.emit]
    labels = model.with_labels([[jnp.zeros((), bool)]] * len(model.marks), None)
    # An "emit" carries its operands out of control flow, so each is rewired to carry ℓ.
    for mark in given:
        mark.op.inputs, mark.emit.inputs = mark.op.inputs + mark.emit.inputs, mark.op.outputs

    def marked(mark: Mark, outputs: Array, targets: list[Array], labels: list) -> Array:
        if mark in given:
            return outputs
        targets = [x + lax.stop_gradient(labels[0]) for x in targets[:1]] + targets[1:]
        axis = mark.example_axis
        if mark.op.scans:  # The steps of a scan belong to the same examples.
            own = (
                x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x in (outputs, *targets)
            )
            outputs, *targets = own
        assert mark.loss.value is not None
        losses = marks.mark(mark.loss, mark.loss.value(outputs, *targets), outputs, *targets)
        return jnp.moveaxis(losses, 0, axis or 0) if mark.op.scans else losses

    return list(map(marked, model.marks, *model.outputs({}, _Marker(model, given)), labels))


class _Marker(Evaluator):
    """Keeps a model's marks, which an evaluator otherwise drops."""

    def __init__(self, model: Model, kept: list[Mark]) -> None:
        super().__init__(model.live)
        self.marks = {mark.op for mark in kept}

    def apply(self, op: Op, args: list, scope: Scope) -> list:
        return compat.bind(op.eqn, args) if op in self.marks else super().apply(op, args, scope)
