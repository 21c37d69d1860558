"""A data set: batches that count as one, of which only one is in memory at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import trees
from jaxcurv._core.progress import with_progress, with_progress_if_slow
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import pooling
from jaxcurv._estimation.arguments import as_batch, check_integers
from jaxcurv._estimation.joining import Joining
from jaxcurv._estimation.streaming import Read
from jaxcurv._matrices import health
from jaxcurv._matrices.factors import Factors

REPEATABLE = "Pass a list, or an object whose __iter__ starts the same pass afresh each time."


class Dataset:
    """Batches that count as one large batch.

    It stands in for `*args` in the operators, `ekfac`, `jacobian` and `laplace`, and for the
    examples in `influence`. `pool` serves all else.

    Args:
        batches: A finite iterable, each item the tuple `args` of `loss_fn(params, *args)`, or the
            only argument. Operators and `ekfac` go over it more than once.
        reduction: By default it is read from the function, term by term. "mean" averages the
            batches even where it divides by no count, and "sum" adds them whatever it divides by.
        batch_size: A JAX function from a batch's `args` to its weight, such as a mask's sum. Whole
            results are then averaged by it. Keys and state may stand anywhere in a batch.
        progress: Whether each pass draws a progress bar, which needs tqdm.

    >>> import numpy as np, jaxcurv
    >>> data = jaxcurv.Dataset([np.array([1.0, 2.0, 3.0]), np.array([10.0])])
    >>> print(data.pool(lambda x: x.mean()))
    4.0
    """

    def __init__(
        self,
        batches: Iterable[Any],
        *,
        reduction: str | None = None,
        batch_size: Callable[[tuple], ArrayLike] | None = None,
        progress: bool = False,
    ) -> None:
        if trees.is_array(batches) or not isinstance(batches, Iterable):
            raise TypeError(
                f"batches is a {type(batches).__name__}. Pass an iterable of batches, such as "
                "[(x0, y0), (x1, y1)]."
            )
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f'reduction={reduction!r} is not known. Use "mean" or "sum".')
        self._batches, self._reduction, self._progress = batches, reduction, progress
        self._given = _Given(batch_size) if batch_size and reduction != "sum" else None
        self._count: int | None = None

    def _pass(self, progress: bool | None) -> Iterator[Bundle]:
        """Each batch. With `progress=None` there is a bar if it is asked for, or is slow."""
        total = len(self._batches) if isinstance(self._batches, Sized) else self._count
        asked, count = self._progress if progress is None else progress, 0
        batches = with_progress(self._batches, asked, total, "batches")
        if progress is None and not asked:
            batches = with_progress_if_slow(batches, total, "batches")
        for batch in batches:
            count += 1
            found = Bundle.of(as_batch(tuple(batch) if type(batch) in (tuple, list) else (batch,)))
            check_integers(found)
            yield found
        if not count:
            raise ValueError(f"batches is empty or exhausted. {REPEATABLE}")
        if self._count not in (None, count):
            raise ValueError(f"batches gave {self._count} batches, and now {count}. {REPEATABLE}")
        self._count = count

    def _read(self, bar: bool) -> Iterator[Bundle]:
        return self._pass(bar and None)

    def _joined(self, loss_fn: Callable, has_aux: bool, params: PyTree, read: Read) -> "Joined":
        """The loss whose values on the batches add up to the joined batch's, after one pass."""
        if isinstance(self._batches, Iterator):
            raise ValueError(
                "The terms of loss_fn have different counts, which take a pass of their own to add "
                f"up, and batches is an iterator. {REPEATABLE}"
            )
        rule = _ByResults(self._reduction, apart=True)
        total = pooling.totals(read, rule, _Sized(loss_fn), (params,), None)
        total = jax.lax.stop_gradient(total)
        return Joined(loss_fn, has_aux, self._reduction, total.sums, total.counts, total.result)

    def pool(self, f: Callable, *args: Any, key: Array | None = None) -> PyTree:
        """What `f(*args, *batch)` would give on all the batches joined.

        `f` returns a pytree of means, sums, functions of those and `Factors`, as an estimator does.
        It is jitted, and compiled once for each shape of batch. Given a `key`, it gets `key=` too,
        another for each batch.
        """
        if getattr(f, "takes_dataset", False) and len(args) == 1:
            return f(*args, self, key=key)
        rule = self._given or _ByResults(self._reduction)
        result = pooling.pool(self._read, rule, f, args, key)
        for x in jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, Factors)):
            if isinstance(x, Factors):
                health.check_blocks(x.blocks)
        return result


@dataclasses.dataclass(frozen=True)
class _Given:
    batch_size: Callable

    def __call__(self, batch: Bundle, call: Bundle, result: PyTree) -> tuple:
        count = jnp.asarray(self.batch_size(batch.open()), float)
        return pooling.by_count(result, count)


@dataclasses.dataclass(frozen=True)
class _ByResults:
    reduction: str | None
    apart: bool = False

    def __call__(self, batch: Bundle, call: Bundle, result: PyTree) -> tuple:
        joining = Joining(call, batch, self.reduction, self.apart)
        return pooling.by_results(joining, result)


@trees.record
class _Sized:
    """`f`, with the batch's length after its results."""

    f: Callable

    def __call__(self, params: PyTree, *batch: Any) -> tuple:
        size = pooling.Summed(jnp.asarray(trees.batch_length(batch), float))
        return jax.tree.map(jnp.asarray, self.f(params, *batch)), size


@trees.record
class Joined:
    """A batch's share of the loss of all batches joined, to first order in the sums over them.

    `sums` and `counts` are those of a pass of `_Sized(loss_fn)`, and `result` is the joined one.
    """

    loss_fn: Callable
    has_aux: bool
    reduction: str | None
    sums: list[Array]
    counts: Array
    result: PyTree

    def __call__(self, params: PyTree, *batch: Any) -> Any:
        call = Bundle.of((_Sized(self.loss_fn), (params,), {}))
        joining = Joining(call, Bundle.of(batch), self.reduction, apart=True)
        for node in joining.outputs[:-1]:
            joining.require(node)
        joining.require_factor(joining.outputs[-1], True)
        loss = joining.share(
            self.sums, self.counts, trees.batch_length(batch) / self.result[1].value
        )
        return (loss, None) if self.has_aux else loss


def dataset_of(args: tuple) -> Dataset | None:
    """The `Dataset` that stands for `args`, if one does."""
    data = next((x for x in args if isinstance(x, Dataset)), None)
    if data and len(args) > 1:
        raise ValueError("A Dataset stands for all of *args. Put the others in its batches.")
    return data
