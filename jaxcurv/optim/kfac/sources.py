"""Where an update of `kfac` gets its curvature: from the batch, or from ready factors."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas
from jaxcurv._core.shards import Shards
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes, outline
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.factors import Factors
from jaxcurv._matrices.sums import Statistics
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv.optim.inputs import check_args, whole_params
from jaxcurv.optim.kfac import outer, stand_ins
from jaxcurv.optim.kfac.centring import centred
from jaxcurv.optim.kfac.ready import conformed
from jaxcurv.optim.kfac.stacks import Named, Stacks

_NO_BATCH = """\
update needs the batch to estimate curvature from, but loss_args is missing. Call \
tx.update(grads, state, params, loss_args=(x, y)) with the arguments that follow params in \
loss_fn, or pass ready factors=. If you did, something on the way dropped them:
  Flax's TrainState.apply_gradients does. Call state.tx.update and optax.apply_updates yourself.
  optax.MultiSteps inside a chain does. Put it outermost: optax.MultiSteps(optax.chain(...), k).
  optax.lookahead does, and contrib.sam. Build it inside your step, around tx with the batch \
bound: tx._replace(update=functools.partial(tx.update, loss_args=(x, y)))."""


class Call(NamedTuple):
    """The arguments of `update` that follow the state."""

    params: PyTree
    loss_args: Any
    factors: Any
    loss_params: PyTree


@dataclasses.dataclass(frozen=True)
class Source:
    """Where one update gets its curvature.

    Attributes:
        stacks: The blocks.
        outline: The shapes of their statistics.
        estimate: Gives the statistics, averaged over the replicas, for a key and the steps taken.
        ready: Whether they were handed over, and so cost nothing.
        plan: The model on the batch, if there is one.
        axis_name: The axes over which the batch is split.
        every_row: Gives its statistics with `rows="all"`, so saturated units' inputs count too.
    """

    stacks: Stacks
    outline: Any
    estimate: Callable[[Array, Array], Statistics]
    ready: bool = False
    plan: Plan | None = None
    axis_name: replicas.AxisName = None
    every_row: Callable[[], Statistics] | None = None

    def loss(self) -> Array:
        """The batch's."""
        assert self.plan is not None
        model = self.plan.model
        found = channels_last(model.total)(model.param_values)[0]
        return jax.lax.stop_gradient(replicas.pmean(found, self.axis_name))

    def observed(self, layers: Collection[str]) -> Named:
        """By the bias of each of these output `layers`, the share of an output's losses that count.

        The others are masked, as missing targets are.
        """
        places = self.plan.kronecker if self.plan else ()
        names = {x.bias.name for x in places if x.bias and x.weight.name in layers}
        if self.plan is None or not names:
            return {}
        model = self.plan.model
        biases = {k: model.param_values[k] for k in sorted(names)}
        outputs, pull = jax.vjp(channels_last(lambda x: model.evaluated(x)[1]), biases)
        pairs = zip(outputs, model.weights(self.axis_name), strict=True)
        counted = [jnp.zeros_like(z) + (w != 0)[..., None] for z, w in pairs]
        sums = [pull(x)[0] for x in (counted, list(map(jnp.ones_like, counted)))]
        own, every = jax.lax.stop_gradient(replicas.pmean(sums, self.axis_name))
        return {k: linalg.ratio(abs(own[k]), abs(every[k])) for k in own}

    def outer(self) -> Named:
        """The curvature to step by, for each entry of the `Plan.outer` parameters."""
        if not (self.plan and self.plan.outer):
            return {}
        return outer.curvature(self.plan.model, self.plan.outer, self.axis_name)

    def penalty(self) -> Named:
        """The mean diagonal curvature, by parameter, of the penalties that are in no factor."""
        model = self.plan and self.plan.model
        terms = [x for x in model.terms if x.penalty and not x.emit] if model else []
        return (
            replicas.pmean(model.mean_curvature(terms), self.axis_name) if model and terms else {}
        )


def source(
    options: Options, grads: Named, call: Call, example: Callable[[PyTree], Plan], any_scale: bool
) -> Source:
    """Reads `update`'s arguments, for an optimizer of the parameters that have `grads`.

    `example` gives the plan on the example batch, for some parameters. `stand_ins.directions`
    explains `any_scale`.
    """
    axis_name = options.axis_name
    replicas.check_bound(axis_name)
    if call.loss_args is None:
        if call.factors is None:
            raise ValueError(_NO_BATCH)

        def planned() -> Plan:
            return example(call.factors.space.write({}) if call.params is None else call.params)

        return _ready(conformed(call.factors, grads, options, planned), grads)
    args = check_args("loss_args", call.loss_args)
    whole = whole_params(call.params, call.loss_params, "Call update(..., loss_params=params).")
    plan = options.plan(own_params(whole, axis_name), args, list(grads))

    @channels_last
    def every_row() -> Statistics:
        unmasked = dataclasses.replace(options, rows="all", sharing="expand")
        passes = Passes(unmasked, plan, jax.random.key(0), shards=Shards.of(list(grads.values())))
        return replicas.pmean(passes.statistics(), axis_name)

    if call.factors is not None:
        ready = _ready(conformed(call.factors, grads, options, lambda: plan), grads)
        return dataclasses.replace(ready, plan=plan, axis_name=axis_name, every_row=every_row)

    @channels_last
    def estimate(key: Array, count: Array) -> Statistics:
        passes = Passes(options, plan, key, shards=Shards.of(list(grads.values())))
        if options.for_steps:
            passes.directions = stand_ins.directions(passes, key, any_scale, count)
        return centred(replicas.pmean(passes.statistics(), axis_name), passes)

    shapes: Any = outline(options, plan)
    stacks = Stacks(plan.layout, shapes, grads)
    return Source(stacks, shapes, estimate, plan=plan, axis_name=axis_name, every_row=every_row)


def _ready(factors: Factors, grads: Named) -> Source:
    stacks = Stacks(factors.layout, factors.blocks, grads)
    return Source(stacks, factors.blocks, lambda *_: factors.blocks, ready=True)
