"""The transform from a loss function to its Kronecker factors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxcurv._core import replicas, trees
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import pooling
from jaxcurv._estimation.arguments import has_foreign, one_batch
from jaxcurv._estimation.dataset import Dataset, dataset_of
from jaxcurv._estimation.joining import Joining
from jaxcurv._estimation.options import MAX_FACTOR_SIZE, Options
from jaxcurv._estimation.passes import Passes
from jaxcurv._matrices import health
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.factors import Factors
from jaxcurv._tracing import derivatives


class Estimate(NamedTuple):
    """What an estimator returns. `aux` and `params_stats` are `None` unless they were asked for."""

    loss: Array
    aux: Any
    grads: PyTree
    factors: Factors
    params_stats: PyTree


def own_params(params: PyTree, axis_name: AxisName) -> PyTree:
    """`params` as this replica's own, so that their cotangents are too."""
    replicas.check_bound(axis_name)
    floats, with_floats = trees.select(params, trees.is_inexact)
    return with_floats(replicas.vary(floats, axis_name))


def fisher_estimator(
    loss_fn: Callable,
    mode: str = "gradients",
    has_aux: bool = False,
    axis_name: AxisName = None,
    sharing: str = "expand",
    rows: str = "live",
    num_samples: int = 1,
    compute_params_stats: bool = False,
    wrt: PyTree = None,
    allow_unused: bool = False,
    *,
    strict: bool = False,
    max_factor_size: int = MAX_FACTOR_SIZE,
    block_size: int | None = None,
    fallback: str = "diagonal",
) -> Callable[..., Estimate]:
    """Makes `estimate(params, *args, key=None)`, which gives a loss with its gradient and factors.

    `args` are those of `loss_fn`, or one `Dataset`, over which all results are pooled.
    The factors are K-FAC's (Martens and Grosse, 2015), and for convolutions those of Grosse and
    Martens (2016). Curvature propagation is due to Martens, Sutskever and Swersky (2012), and the
    two kinds of `sharing` to Eschenhagen and others (2023).

    Args:
        loss_fn: `loss_fn(params, *args)`, a scalar with a marked or a recognised loss in it.
        mode: What is sent back from the model's outputs, in any letter case. "gradients" draws
            targets from the model and "empirical" takes the data's. "curvature_prop" sends a square
            root of the loss's Fisher times random signs, and "exact" each of its columns in turn;
            "curvature_prop_GGN" and "exact_GGN" do so with its Hessian. Random modes need `key`.
        has_aux: Whether `loss_fn` returns `(scalar, aux)`.
        axis_name: The mapped axis or axes over which to average. `loss_fn` returns the replica's
            own loss; all results but `aux` are means over the replicas.
        sharing: "expand" makes each position, time step and use of a weight a row of its own.
            "reduce" first averages inputs and sums cotangents within each example.
        rows: "live" leaves rows that no cotangent reaches, such as padding, out of `A`;
            "all" counts them.
        num_samples: How many passes the random modes average.
        compute_params_stats: Whether to carry `w · s` to the parameters too.
        wrt: A mask, as `optax.masked` takes one, of the parameters that get curvature.
        allow_unused: Whether parameters on which no such loss depends get zero curvature, instead
            of an error.
        strict: Whether a fallback to a diagonal block or factor is an error.
        max_factor_size: The size beyond which only a factor's diagonal is kept.
        block_size: If given, a larger factor is kept as diagonal blocks of this size and a shorter
            last one, even beyond `max_factor_size`, which then limits the blocks instead.
        fallback: What a weight gets that is transformed before its layer, as by weight norm or
            into a complex matrix: its "diagonal", or "kronecker" factors of its own gradients.

    >>> import jax, jax.numpy as jnp, jaxcurv
    >>> def loss_fn(params, x, y):
    ...     logits = x @ params["w"] + params["b"]
    ...     return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    >>> params = {"w": jnp.zeros((4, 3)), "b": jnp.zeros(3)}
    >>> estimate = jaxcurv.fisher_estimator(loss_fn)
    >>> out = estimate(params, jnp.ones((8, 4)), jnp.zeros(8, int), key=jax.random.key(0))
    >>> out.factors
    block  bias  factors    memory
    w      b     5×5 ⊗ 3×3  140 B
    Factors: 140 B
    """
    options = Options(
        loss_fn,
        mode=mode,
        has_aux=has_aux,
        axis_name=axis_name,
        sharing=sharing,
        rows=rows,
        num_samples=num_samples,
        wrt=wrt,
        allow_unused=allow_unused,
        strict=strict,
        max_factor_size=max_factor_size,
        block_size=block_size,
        fallback=fallback,
    )

    @trees.jit_arrays
    def compute(params: PyTree, args: tuple, key: Array | None) -> tuple[Estimate, Any]:
        args = one_batch(loss_fn, params, args)  # Here a lone tuple costs a trace only once.
        result = estimate_batch(options, compute_params_stats, params, args, key)
        return result, health.finite(result.factors.blocks)

    def estimate(params: PyTree, *args: Any, key: Array | None = None) -> Estimate:
        if data := dataset_of(args):
            out = _over(data, options, compute_params_stats, as_arrays(params), key)
            health.check_blocks(out.factors.blocks)
            return out
        args = one_batch(loss_fn, params, args) if has_foreign(args) else args
        out, finite = compute(as_arrays(params), args, key if options.kind.random else None)
        health.check_blocks(out.factors.blocks, finite)
        return _like(params, out)

    estimate.takes_dataset = True  # type: ignore[attr-defined]
    return estimate


def _like(params: PyTree, out: Estimate) -> Estimate:
    """`out`, with pytrees like `params` in place of its lists."""
    stats = out.params_stats and trees.fill(params, out.params_stats)
    return out._replace(grads=trees.fill(params, out.grads), params_stats=stats)


def _estimate(options: Options, stats: bool, params: PyTree, *args: Any, key: Any = None) -> Any:
    return estimate_batch(options, stats, params, one_batch(options, params, args), key)


def _over(data: Dataset, options: Options, stats: bool, params: PyTree, key: Any) -> Estimate:
    """The estimate of all batches joined."""
    run = functools.partial(pooling.pool, data._read, key=key if options.kind.random else None)
    try:
        out = run(data._given or _ByLoss(data._reduction), _estimate, (options, stats, params))
    except pooling.Unlike:
        joined = data._joined(options.loss_fn, options.has_aux, params, data._read)
        shares = dataclasses.replace(options, loss_fn=joined)
        out = run(pooling.plain_sum, _estimate, (shares, stats, params))
        out = out._replace(aux=joined.result[0][1] if options.has_aux else None)
    return _like(params, out)


@dataclasses.dataclass(frozen=True)
class _ByLoss:
    reduction: str | None

    def __call__(self, batch: Bundle, call: Bundle, out: Estimate) -> tuple:
        options, _, params = call.open()[1]

        def arrays(*args: Any) -> PyTree:
            return jax.tree.map(jax.numpy.asarray, options(*args))

        joining = Joining(Bundle.of((arrays, (params,), {})), batch, self.reduction)
        return pooling.by_loss(joining, out._replace(aux=None), whole_loss=False, aux=True)


def estimate_batch(
    options: Options, with_stats: bool, params: PyTree, args: tuple, key: Array | None
) -> Estimate:
    """One batch's estimate, with lists of the floating-point leaves in place of pytrees."""
    params = own_params(params, options.axis_name)
    plan = options.plan(params, args)
    passes = Passes(options, plan, key)
    floats, with_floats = trees.select(params, trees.is_inexact)

    def total(floats: list[Array]) -> tuple[Array, Any]:
        return options.total(with_floats(floats), args)

    reversible = derivatives.with_reverse_mode(total) if plan.model.forward_only else total
    (loss, aux), grads = jax.value_and_grad(reversible, has_aux=True)(floats)
    stats = list(map(passes.params_stats().get, plan.model.params)) if with_stats else None
    loss, grads, blocks, stats = replicas.pmean(
        (loss, grads, passes.statistics(), stats), options.axis_name
    )
    return Estimate(loss, aux, grads, Factors(blocks, plan.layout, Space.of(params)), stats)


def as_arrays(params: PyTree) -> PyTree:
    """`params` with its Python floats as arrays."""
    return jax.tree.map(lambda x: jax.numpy.asarray(x) if isinstance(x, float) else x, params)
