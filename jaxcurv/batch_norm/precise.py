"""Recomputes a model's batch-norm statistics with its parameters held fixed.

A layer stores `decay * old + gain * batch`, where `gain = 1 - decay`. Started from zeros, it gives
`gain * batch` free of cancellation. Started from a huge power of two, it gives `decay` to the bit.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv._core import kernels, trees
from jaxcurv._core.progress import with_progress
from jaxcurv._core.replicas import AxisName, axis_names, check_bound, pmean, vary
from jaxcurv._core.trees import PyTree, is_traced, listing, promoting
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv.batch_norm import frameworks
from jaxcurv.batch_norm.frameworks import Layer, Leaves

__all__ = ["update_bn_stats"]

_IDLE = (
    "forward updates none of the statistics. Run the model in training mode, with a momentum that "
    "lets them move, and return its new statistics."
)
# Faults that only values can show. The greatest is reported, since it may have caused the others.
_DRIFTS, _WOKE, _STRAYS, _NOT_FINITE, _BAD_SIZE = range(1, 6)
_FAULTS = {
    _DRIFTS: "These are not moving averages of values that depend on the batch alone:{names}"
    "Make every layer that forward updates normalise by the batch's own statistics.",
    _WOKE: "The batch at index {index} updates statistics that the first left alone:{names}"
    "Start with a batch that reaches every layer.",
    _STRAYS: "forward changes leaves of stats that belong to no known batch-norm layer:{names}"
    "Describe them with layers=[(mean, variance), ...], or keep them as they are with ignore=.",
    _NOT_FINITE: "The batch at index {index} gives non-finite statistics:{names}"
    "Remove the NaN or infinite values from that batch or from the parameters.",
    _BAD_SIZE: "The batch at index {index} has a negative or non-finite size. Correct batch_size.",
}


@promoting
def update_bn_stats(
    forward: Callable[[PyTree, Any], PyTree],
    stats: PyTree,
    batches: Iterable[Any],
    num_iters: int | None = 200,
    estimator: str = "average",
    axis_name: AxisName = None,
    *,
    batch_size: Callable[[Any], ArrayLike] | None = None,
    layers: Sequence[Sequence[str]] = (),
    ignore: Sequence[str] = (),
    progress: bool = False,
) -> PyTree:
    """Returns `stats` with each moving average replaced by a true average over `batches`.

    Each batch takes one jitted pass, and the first up to three more, which measure every layer's
    momentum. Layers that `forward` does not update keep their statistics and normalise by them.
    This is PreciseBN, of Wu and Johnson (2021), "Rethinking 'batch' in BatchNorm".

    Args:
      forward: `forward(stats, batch)` runs the model in training mode and returns its new running
        statistics. It must be pure. It is traced anew on each call, so it may close over parameters
        that change between calls, and is compiled only if the computation has changed.
      stats: the running statistics of a jaxcurv, Flax, Haiku or Equinox model.
      batches: any iterable of pytrees of arrays, endless ones too.
      num_iters: exactly how many batches to take; `None` takes all.
      estimator: `"average"` is the mean over batches, weighted by their size, of the statistic that
        the layer stores. `"population"` is the mean and biased variance of all rows pooled.
      axis_name: the mapped axis or axes over whose replicas the batches are pooled.
      batch_size: a function from a batch to its size, by default the length of its array with
        the most axes. For `"population"`, jaxcurv's layers count their own rows instead.
      layers: describes further layers, each by the slash-joined names of its mean and biased
        variance, or of its mean, unbiased variance and count of rows.
      ignore: the names of floating-point leaves that `forward` changes and that are not batch-norm
        statistics. They come back as they were, as do counters and random keys.
      progress: whether to draw a progress bar, which needs tqdm.

    Raises:
      ValueError: for too few batches, a non-finite batch, an unknown structure or a model that
        updates nothing. Inside `jit` or a map, where a fault that only values show cannot raise,
        every mean and variance comes back NaN on every replica.

    >>> from jaxcurv import batch_norm
    >>> params, stats = batch_norm.init(1)
    >>> forward = lambda stats, x: batch_norm.apply(params, stats, x)[1]
    >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[4.0], [6.0]])]
    >>> for estimator in "average", "population":
    ...     new = update_bn_stats(forward, stats, batches, None, estimator)
    ...     print(f"{new.mean[0]:.3f} {new.var[0]:.3f}")
    3.000 2.000
    3.000 5.000
    """
    if estimator not in ("average", "population"):
        raise ValueError(f"estimator={estimator!r} is unknown. Pass 'average' or 'population'.")
    if num_iters is not None and not (isinstance(num_iters, int | np.integer) and num_iters > 0):
        raise ValueError(f"num_iters={num_iters!r}. Pass a positive integer, or None for all.")
    check_bound(axis_name)
    old = trees.named_leaves(stats)
    found = frameworks.find_layers(stats, layers)
    if isinstance(ignore, str) or not set(ignore) <= old.keys():
        raise ValueError(f"ignore={ignore!r} must be a list of these names:{listing(list(old))}")
    known = set(ignore).union(*(layer.names() for layer in found))
    others = tuple(
        name for name, leaf in old.items() if trees.is_inexact(leaf) and name not in known
    )
    moments = [name for layer in found for name in layer.moments]
    population, axes = estimator == "population", axis_names(axis_name)

    @_jit_afresh
    def run(start: Array, batch: Any) -> _Pass:
        before = frameworks.restarted(found, old, start)
        after = forward(trees.with_leaves(stats, before), batch)
        after = trees.matching_leaves(
            after, trees.shapes_of(stats), "The result of forward", "stats"
        )
        if all(after[name] is before[name] for name in moments):
            raise ValueError(_IDLE)
        _check_precision(found, after)
        strays = [((after[n] != old[n]) & ~jnp.isnan(old[n])).any() for n in others]
        packed = frameworks.pack(found, after), frameworks.pack_rows(found, after)
        return _Pass(*packed, jnp.array(strays, bool))

    def add(pool: _Pool, batch: Any) -> _Pool:
        size = _size(batch, batch_size)
        return _add(population, pool, start, gains, run(start, batch), size)

    def check(pool: _Pool, index: int) -> None:
        if not is_traced(pool.fault) and (fault := int(np.asarray(pool.fault))):
            owners = [layer.moments for layer in found for _ in range(old[layer.moments[0]].size)]
            at_fault = np.asarray(pool.faults) == fault
            names = itertools.compress([*map(", ".join, owners), *others], at_fault)
            message = _FAULTS[fault]
            raise ValueError(message.format(index=index, names=listing(list(dict.fromkeys(names)))))

    stream = iter(with_progress(_take(batches, num_iters), progress, num_iters, "batch norm"))
    first = next(stream)
    size = _size(first, batch_size)
    gains, start, from_one = _probe(found, old, axes, lambda start: run(start, first))
    pool = _begin(population, start, gains, run(start, first), from_one, size)
    if isinstance(batches, jax.core.Tracer):
        # A traced stack of batches becomes a loop rather than one copy of the model per batch.
        rest = batches[1 : 1 + sum(1 for _ in stream)]  # type: ignore[index]
        pool = lax.scan(lambda pool, batch: (add(pool, batch), None), pool, rest)[0]
    index = 0
    for index, batch in enumerate(stream, 1):
        # Checking one batch behind keeps the device busy and the queue of batches short.
        previous, pool = pool, add(pool, batch)
        check(previous, index - 1)
    check(pool, index)
    new, updated = _finish(population, found, axes, old, pool)
    if not is_traced(updated) and not updated:
        raise ValueError(f"{_IDLE} Batches of size zero do not count.")
    return trees.with_leaves(stats, new)


class _Pass(NamedTuple):
    """What one call of `forward` left behind."""

    moments: Array  # (2, features)
    rows: Array  # (features,)
    strays: Array  # Whether it changed each leaf that belongs to no layer.


class _Pool(NamedTuple):
    """The statistics of the batches so far."""

    moments: Array
    error: Array  # What rounding has dropped from `moments`.
    weight: Array
    faults: Array  # For each feature and stray leaf, a key of `_FAULTS` or 0.
    fault: Array  # The greatest of `faults`.


def _take(batches: Iterable[Any], num_iters: int | None) -> Iterator[Any]:
    count = 0
    for batch in itertools.islice(batches, num_iters):
        count += 1
        # A loader may refill its buffers while the device is still reading them.
        yield trees.copied(batch)
    if count < (num_iters or 1):
        raise ValueError(
            f"num_iters={num_iters}, but batches ended after {count}. Pass more batches"
            + (", or num_iters=None to take all of them." if count else ".")
        )


def _size(batch: Any, batch_size: Callable[[Any], ArrayLike] | None) -> ArrayLike:
    if batch_size is not None:
        if shape := np.shape(size := batch_size(batch)):
            raise ValueError(f"batch_size returned shape {shape}. Return one number per batch.")
        return size
    return trees.batch_length(batch)


def _check_precision(layers: Sequence[Layer], leaves: Leaves) -> None:
    for layer in layers:
        for name in layer.moments:
            if (dtype := leaves[name].dtype) != frameworks.working_dtype(layer, leaves[name]):
                raise ValueError(
                    f"forward returns {name} as {dtype}, which is too coarse to undo a moving "
                    "average. Keep the running statistics in float32."
                )


def _probe(
    layers: tuple[Layer, ...], old: Leaves, axes: tuple, run: Callable[[Array], _Pass]
) -> tuple[Array, Array, Array]:
    """Returns the gains, the start of every pass, and what a pass from ones gives."""
    huge, limits = _first_probe(layers, old)
    gains, starts, all_move = _gains(axes, limits, huge, run(huge).moments)
    # Probing a layer in evaluation mode spoils those after it, so such layers are found first.
    if is_traced(all_move) or not all_move:
        gains, starts, _ = _gains(axes, limits, starts[0], run(starts[0]).moments)
    return gains, starts[2], run(starts[1]).moments


@jax.jit(static_argnums=0)
def _first_probe(layers: tuple[Layer, ...], old: Leaves) -> tuple[Array, tuple]:
    """Returns huge moments, and what `_gains` needs to know of each feature."""
    huge, slack = {}, {}
    for layer in layers:
        for name in layer.moments:
            info = jnp.finfo(dtype := frameworks.working_dtype(layer, old[name]))
            huge[name] = jnp.full_like(old[name], 2.0 ** min(100, info.maxexp - 1), dtype)
            # A layer that restarts has a gain of exactly 1, which a negative slack stands for.
            slack[name] = jnp.full_like(old[name], -1 if layer.restart else info.eps / 4, dtype)
    limits = tuple(frameworks.pack(layers, leaves) for leaves in (old, huge, slack))
    return limits[1], limits


@jax.jit(static_argnums=0)
def _gains(axes: tuple, limits: tuple, start: Array, probed: Array) -> tuple[Array, tuple, Array]:
    """Returns the gains, which are zero where no replica moves, and starts of huge, 1 and 0."""
    old, huge, slack = limits
    measured = jnp.where(slack < 0, probed != huge, 1 - probed / huge)
    gains = measured = jnp.where(start == huge, measured, 0)
    # Frameworks subtract the momentum from 1 before rounding it. Doing so after is off by 2e-4 for
    # 0.9999 in float32, so take the shortest decimal that rounds to the measured momentum.
    for digits in range(7, 0, -1):
        short = jnp.round(measured, digits)
        gains = jnp.where(jnp.abs(short - measured) <= slack, short, gains)
    gains = jnp.where(jnp.isfinite(gains), gains, -1)
    if axes:  # One replica's batch may be empty.
        most, least = lax.pmax(vary(gains, axes), axes), lax.pmin(vary(gains, axes), axes)
        gains = jnp.where(most > 0, most, least)
    moves = gains != 0
    # An update turns -0 into +0 at least, so -0 marks a layer that a batch did not reach.
    starts = tuple(jnp.where(moves, level, old) for level in (huge, 1.0, -0.0))
    return jnp.where(gains < 0, jnp.nan, gains), starts, moves.all()


@jax.jit(static_argnums=0)
def _begin(
    population: bool, start: Array, gains: Array, new: _Pass, from_one: Array, size: Array
) -> _Pool:
    """Pools the first batch, and checks that it gives the same statistics from another start."""
    mean, var = jnp.abs(new.moments)
    scale = jnp.stack([mean + jnp.sqrt(var * gains[1]), var + mean * mean / gains[1]])
    gap = jnp.abs(from_one - new.moments - (1 - gains))
    drifts = _reached(gains, new) & (size > 0) & ~(gap <= 1e-2 * scale + 1e-6).all(0)
    faults = jnp.pad(_DRIFTS * drifts.astype(jnp.int32), (0, len(new.strays)))
    zeros = jnp.zeros_like(new.moments)
    empty = _Pool(zeros, zeros, zeros[0], faults, faults.max())
    return _add(population, empty, start, gains, new, size)


def _reached(gains: Array, new: _Pass) -> Array:
    return (gains[1] != 0) & ~((new.moments[1] == 0) & jnp.signbit(new.moments[1]))


@jax.jit(static_argnums=0)
def _add(
    population: bool, pool: _Pool, start: Array, gains: Array, new: _Pass, size: Array
) -> _Pool:
    """Adds a batch that took the moments from `start` to `new`, by Welford's recurrence."""
    value, weight = new.moments / gains, jnp.asarray(size, gains.dtype)
    if population:
        weight = jnp.where(new.rows < 0, weight, new.rows)
        value = value.at[1].multiply(jnp.where(new.rows < 0, 1, (weight - 1) / weight))
    live = _reached(gains, new) & (size > 0) & (weight > 0)
    total = pool.weight + jnp.where(live, weight, 0)
    share, delta = weight / total, value - pool.moments - pool.error
    if population:
        delta = delta.at[1].add((1 - share) * delta[0] * delta[0])
    # Kahan's summation keeps the small late steps from being rounded away.
    step = jnp.where(live[None], share[None] * delta, 0) + pool.error
    moments = pool.moments + step
    woke = (gains == 0) & (size > 0) & (new.moments != start) & ~jnp.isnan(start)
    bad_size = ~(jnp.isfinite(size) & (size >= 0))
    faults = jnp.where(jnp.isfinite(moments).all(0), _WOKE * woke.any(0), _NOT_FINITE)
    faults = jnp.where(bad_size, _BAD_SIZE, faults)
    faults = jnp.concatenate([faults, _STRAYS * new.strays]).astype(jnp.int32)
    faults = jnp.maximum(faults, pool.faults)
    return _Pool(moments, step - (moments - pool.moments), total, faults, faults.max())


@jax.jit(static_argnums=(0, 1, 2))
def _finish(
    population: bool, layers: tuple[Layer, ...], axes: tuple, old: Leaves, pool: _Pool
) -> tuple[Leaves, Array]:
    """Pools the replicas. Returns the leaves to replace, and whether any batch counted."""
    total, fault = pmean((pool.weight, pool.fault.astype(float)), axes)
    live = total > 0
    share = jnp.where(live, pool.weight / total, 0)
    mean, var = pmean(share[None] * pool.moments, axes)
    if population and axes:
        var += pmean(share * jnp.square(pool.moments[0] - mean), axes)
    failed = (fault > 0) | ~live.any()
    moments = jnp.where(failed, jnp.nan, jnp.stack([mean, jnp.maximum(var, 0)]))
    return frameworks.settled(layers, old, moments, live | failed), live.any()


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function, equal to any other that lowers to the same code."""

    digest: bytes
    call: Callable = dataclasses.field(compare=False)


@kernels.jit(static_argnums=0)
def _execute(program: _Program, consts: list, args: list) -> list:
    return program.call(consts, args)


def _jit_afresh(f: Callable) -> Callable:
    """Like `jax.jit`, but shares compiled code by what `f` computes rather than by its identity.

    A cache keyed on `forward` would go on using the parameters that it closed over in an earlier
    epoch. Here they become arguments, so new values need no new compilation.
    """
    programs: dict[Any, tuple] = {}

    def prepare(args: tuple, leaves: list) -> tuple:
        traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
        call = functools.partial(jax.core.eval_jaxpr, traced.jaxpr)
        consts = [jnp.asarray(c) if isinstance(c, np.ndarray) else c for c in traced.consts]

        def evaluate(consts: list, args: list) -> list:
            return call(consts, *args)

        compiled: Any = jax.jit(evaluate if traced.effects else channels_last(evaluate))
        if not traced.effects and not is_traced((consts, leaves)):
            code = compiled.lower(consts, leaves).as_text()
            if "callback" not in code:  # The code does not show what a callback does.
                digest = hashlib.sha256(code.encode()).digest()
                compiled = functools.partial(_execute, _Program(digest, compiled.__wrapped__))
        return compiled, consts, jax.tree.structure(shapes)

    def run(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        key = structure, tuple(map(jax.typeof, leaves))
        if key not in programs:
            programs[key] = prepare(args, leaves)
        compiled, consts, results = programs[key]
        return results.unflatten(compiled(consts, leaves))

    return run
