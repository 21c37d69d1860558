"""Where an update of `kfac` gets its curvature: from the batch, or from ready factors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from jaxcurv._core import replicas, trees
from jaxcurv._core.shards import Shards
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes, outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.factors import Factors, without_experts
from jaxcurv._matrices.layout import Layout
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv.optim.inputs import check_args, whole_params
from jaxcurv.optim.kfac.centring import centred
from jaxcurv.optim.kfac.stacks import Named, Stacks

_NO_BATCH = """\
update needs the batch to estimate curvature from, but loss_args is missing. Call \
tx.update(grads, state, params, loss_args=(x, y)) with the arguments that follow params in \
loss_fn, or pass ready factors=. If you did, something on the way dropped them:
  Flax's TrainState.apply_gradients does. Call state.tx.update and optax.apply_updates yourself.
  optax.MultiSteps inside a chain does. Put it outermost: optax.MultiSteps(optax.chain(...), k).
  optax.lookahead does, and contrib.sam. Build it inside your step, around tx with the batch \
bound: tx._replace(update=functools.partial(tx.update, loss_args=(x, y)))."""


@dataclasses.dataclass(frozen=True)
class Source:
    """Where one update gets its curvature.

    Attributes:
        stacks: The blocks.
        outline: The shapes of their statistics.
        estimate: Gives the statistics, averaged over the replicas, for a random key.
        ready: Whether they were handed over, and so cost nothing.
        loss: Gives the batch's loss before and after a step, if there is a batch.
        plan: The model on that batch.
        axis_name: The axes over which the batch is split.
    """

    stacks: Stacks
    outline: Any
    estimate: Callable[[Array], Statistics]
    ready: bool
    loss: Callable[[Named], Array] | None
    plan: Plan | None
    axis_name: replicas.AxisName = None

    def penalty(self) -> Named:
        """The mean diagonal curvature, by parameter, of the penalties that are in no factor."""
        model = self.plan and self.plan.model
        terms = [x for x in model.terms if x.penalty and not x.emit] if model else []
        return (
            replicas.pmean(model.mean_curvature(terms), self.axis_name) if model and terms else {}
        )


def before_and_after(options: Options, whole: PyTree, args: tuple, step: Named) -> Array:
    """The losses around `step`, averaged over the replicas, from a loop that compiles one."""
    axis_name = options.axis_name
    leaves = trees.named_leaves(whole)
    moved = trees.with_leaves(
        whole, {k: (leaves[k] + x).astype(leaves[k].dtype) for k, x in step.items()}
    )
    before, with_floats = trees.select(own_params(whole, axis_name), trees.is_inexact)
    after, _ = trees.select(own_params(moved, axis_name), trees.is_inexact)
    loss = channels_last(lambda floats: options.total(with_floats(floats), args)[0])
    return replicas.pmean(lax.scan(lambda x, _: (after, loss(x)), before, length=2)[1], axis_name)


def source(
    options: Options, grads: Named, params: PyTree, loss_args: Any, factors: Any, loss_params: Any
) -> Source:
    """Reads `update`'s arguments, for an optimizer of the parameters that have `grads`."""
    axis_name = options.axis_name
    replicas.check_bound(axis_name)
    if isinstance(factors, Factors) and not options.experts:
        factors = without_experts(factors)
    if loss_args is None:
        if factors is None:
            raise ValueError(_NO_BATCH)
        return _ready(factors, grads, None, None)
    args = check_args("loss_args", loss_args)
    whole = whole_params(params, loss_params, "Call update(..., loss_params=params).")
    loss = functools.partial(before_and_after, options, whole, args)
    plan = options.plan(own_params(whole, axis_name), args, list(grads))
    if factors is not None:
        return dataclasses.replace(_ready(factors, grads, loss, plan), axis_name=axis_name)

    @channels_last
    def estimate(key: Array) -> Statistics:
        passes = Passes(options, plan, key, shards=Shards.of(list(grads.values())))
        return centred(replicas.pmean(passes.statistics(), axis_name), passes)

    shapes: Any = outline(options, plan)
    stacks = Stacks(plan.layout, shapes, grads)
    return Source(stacks, shapes, estimate, False, loss, plan, axis_name)


def _ready(factors: Any, grads: Named, loss: Callable | None, plan: Plan | None) -> Source:
    if not isinstance(factors, Factors):
        raise TypeError(
            f"factors is a {type(factors).__name__}. Pass the `factors` of what "
            "jaxcurv.fisher_estimator returns, or a sum or mean of them."
        )
    blocks = tuple(block for block in factors.layout.blocks if block.weight.name in grads)
    diagonals = tuple(name for name in factors.layout.diagonals if name in grads)
    if hidden := [x.bias.name for x in blocks if x.bias and x.bias.name not in grads]:
        raise ValueError(
            f"factors holds biases that are hidden from this optimizer:{trees.listing(hidden)}"
            "Estimate them with the optimizer's mask as wrt."
        )
    own = {name: factors.blocks[name] for name in (*(block.name for block in blocks), *diagonals)}
    stacks = Stacks(Layout(blocks, diagonals), own, grads)
    return Source(stacks, own, lambda key: own, True, loss, plan)
