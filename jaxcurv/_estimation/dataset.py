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
from jaxcurv._estimation.arguments import as_batch
from jaxcurv._matrices import health
from jaxcurv._matrices.factors import Factors
from jaxcurv._tracing.counts import Count

REPEATABLE = "Pass a list, or an object whose __iter__ starts the same pass afresh each time."


class Dataset:
    """Batches that count as one large batch.

    It stands in for `*args` in the operators, `ekfac`, `jacobian` and `laplace`, and for the
    examples in `influence`. `pool` serves all else.

    Args:
        batches: A finite iterable, each item the tuple `args` of `loss_fn(params, *args)`, or the
            only argument. Operators and `ekfac` go over it more than once.
        reduction: How `loss_fn` reduces a batch. "mean" weights batches by size; "sum" adds them.
        batch_size: A JAX function from a batch's `args` to the count by which its mean divides,
            such as a mask's sum. By default it is read off the function, and it is an error if no
            one count serves all its terms. Keys and state may stand anywhere in a batch.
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
        reduction: str = "mean",
        batch_size: Callable[[tuple], ArrayLike] | None = None,
        progress: bool = False,
    ) -> None:
        if trees.is_array(batches) or not isinstance(batches, Iterable):
            raise TypeError(
                f"batches is a {type(batches).__name__}. Pass an iterable of batches, such as "
                "[(x0, y0), (x1, y1)]."
            )
        if reduction not in ("mean", "sum"):
            raise ValueError(f'reduction={reduction!r} is not known. Use "mean" or "sum".')
        self._batches, self._mean, self._progress = batches, reduction == "mean", progress
        self._size = batch_size and _Given(batch_size)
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
            yield Bundle.of(as_batch(tuple(batch) if type(batch) in (tuple, list) else (batch,)))
        if not count:
            raise ValueError(f"batches is empty or exhausted. {REPEATABLE}")
        if self._count not in (None, count):
            raise ValueError(f"batches gave {self._count} batches, and now {count}. {REPEATABLE}")
        self._count = count

    def _counter(self, default: pooling.Counter) -> pooling.Counter | None:
        return (self._size or default) if self._mean else None

    def pool(self, f: Callable, *args: Any, key: Array | None = None) -> PyTree:
        """What `f(*args, *batch)` would give on all the batches joined.

        `f` returns a pytree of means (or sums, with `reduction="sum"`) and `Factors`, as an
        estimator does. It is jitted, and compiled once for each shape of batch. Given a `key`, it
        gets `key=` too, another for each batch.
        """
        counter = self._counter(pooling.by_results)
        result = pooling.pool(lambda bar: self._pass(bar and None), counter, f, args, key)
        for x in jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, Factors)):
            if isinstance(x, Factors):
                health.check_blocks(x.blocks)
        return result


@dataclasses.dataclass(frozen=True)
class _Given:
    batch_size: Callable

    def __call__(self, batch: Bundle, call: Bundle) -> list[Count | None]:
        return [Count(jnp.asarray(self.batch_size(batch.open()), float))]


def dataset_of(args: tuple) -> Dataset | None:
    """The `Dataset` that stands for `args`, if one does."""
    data = next((x for x in args if isinstance(x, Dataset)), None)
    if data and len(args) > 1:
        raise ValueError("A Dataset stands for all of *args. Put the others in its batches.")
    return data
