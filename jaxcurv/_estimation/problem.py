"""A function, its parameters and its data: the one way to read a batch or a `Dataset`."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import pooling
from jaxcurv._estimation.batches import Batches
from jaxcurv._estimation.dataset import Dataset, as_batch, holds_numbers
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.options import selection
from jaxcurv._matrices.base import Space
from jaxcurv._tracing.counts import Count, Means


@trees.record
class Problem:
    """`f(params, *batch)`, on one batch or on many. Its methods take functions of `call`.

    Attributes:
        call: `(f, params)`.
        batch: The batch, if there is one alone.
        batches: Otherwise, the data set.
        selected: The parameters that `wrt` selects, and that have entries.
    """

    call: Bundle
    batch: Bundle | None
    batches: Batches | None = jax.tree.static()
    selected: tuple[str, ...] = jax.tree.static()
    space: Space = jax.tree.static()

    @classmethod
    def of(
        cls,
        f: Callable,
        params: PyTree,
        args: tuple,
        wrt: PyTree = None,
        progress: bool | None = None,
        name: str = "batches",
    ) -> "Problem":
        """From what the user gave. `name` stands for `args` in messages."""
        if not callable(f):
            raise TypeError(
                f"f is a {type(f).__name__}. Pass the function f(params, *batch) first."
            )
        space = Space.of(params := as_arrays(params))
        selected = tuple(k for k in selection("wrt", wrt, params) if space.sizes[k])
        batch, batches = None, None
        if not any(isinstance(x, Dataset) for x in args):
            batch = Bundle.of(one_batch(f, params, args, name))
        elif len(args) > 1:
            raise ValueError("A Dataset stands for all of *args. Put the others in its batches.")
        elif getattr(f, "axis_name", None) is not None:
            raise ValueError(
                "Every replica would read the same Dataset. Leave axis_name out, and shard each "
                "batch."
            )
        else:
            batches = Batches(args[0], progress)
        # NumPy's arrays go to the device once, and not with each batch or product.
        call, batch = jax.tree.map(jnp.asarray, (Bundle.of((f, params)), batch))
        return cls(call, batch, batches, selected, space)

    @property
    def names(self) -> tuple[str, ...]:
        """`selected`, for who needs at least one."""
        if not self.selected:
            raise ValueError("wrt leaves out every parameter. Select at least one.")
        return self.selected

    def first(self) -> Bundle:
        """The first batch."""
        return next(self.batches.read(False)) if self.batches else self.batch  # type: ignore[return-value]

    def each(self, bar: bool = True) -> Iterator[Bundle]:
        """The batches, in an order that proves to be the same each time."""
        return self.batches.in_order(bar) if self.batches else iter([self.first()])

    def map(self, f: Callable, *args: Any) -> PyTree:
        """`f(call, batch, *args)`, joined along the examples."""
        # Waiting keeps a fast loader from queueing every batch on the device.
        return join([jax.block_until_ready(f(self.call, batch, *args)) for batch in self.each()])

    def sum(self, f: Callable, *args: Any, key: Array | None = None) -> PyTree:
        """`Σ f(call, *args, *batch, key=...)`, whatever the data set's `reduction`."""
        return self._pool(None, None, f, args, key)

    def pool(
        self,
        f: Callable,
        *args: Any,
        key: Array | None = None,
        only_marked: bool = True,
        order: Callable[[Bundle], str] | None = None,
    ) -> PyTree:
        """The same for an `f` that is linear in the loss, or in its marked terms: as on one batch.

        `order` is that of `Batches.read`.
        """
        counter = self.batches and self.batches.data._counter(_BY_LOSS[only_marked])
        return self._pool(counter, order, f, args, key)

    def _pool(self, counter: Any, order: Any, f: Callable, args: tuple, key: Any) -> PyTree:
        if self.batches is None:
            return f(self.call, *args, *self.first().open(), key=key)
        read = functools.partial(self.batches.read, order=order)
        return pooling.pool(read, counter, f, (self.call, *args), key)


def _by_loss(only_marked: bool, batch: Bundle, pooled: Bundle) -> list[Count | None]:
    f, params = pooled.open()[1][0].open()
    return [Means(Bundle.of((f, (params,), {})), batch).of_loss(only_marked)]


_BY_LOSS = {flag: functools.partial(_by_loss, flag) for flag in (False, True)}


def one_batch(f: Callable, params: PyTree, args: tuple, name: str = "batches") -> tuple:
    """The first reading of `args` on which `f` can be traced, where there are several.

    A list of numbers is an array, or else stays as it is. A lone tuple or list is one argument, or
    else all of them. A `Dataset` gives its first batch.
    """
    lone = args[0] if len(args) == 1 else None
    if isinstance(lone, Dataset):
        return next(lone._pass(False)).open()
    readings = [as_batch(args)]
    if any(map(holds_numbers, jax.tree.leaves(args, is_leaf=holds_numbers))):
        readings.append(as_batch(args, lists=False))
    tuples = type(lone) is list and tuple in map(type, lone)
    readings += [as_batch(tuple(lone))] if type(lone) in (tuple, list) and not tuples else []  # type: ignore[arg-type]
    if len(readings) == 1 and not _may_be_batches(lone):
        return readings[0]
    errors = []
    for batch in readings:
        try:
            jax.eval_shape(
                lambda x: Bundle.of(f(x.open()[0], *x.open()[1])), Bundle.of((params, batch))
            )
            return batch
        except Exception as error:  # If no reading fits, the error of the first comes again.
            errors.append(error)
    if _may_be_batches(lone):
        raise TypeError(
            f"The function fails on the data, which are a {type(lone).__name__}. If that holds "
            f"batches, pass jaxcurv.Dataset({name}); if the arguments of one batch, pass a tuple."
        ) from errors[0]
    return readings[0]


def _may_be_batches(x: Any) -> bool:
    """Whether `x` is a loader, or a list such as one gives."""
    if type(x) is list:
        return not holds_numbers(x) and any(isinstance(y, tuple | list | dict) for y in x)
    iterable = isinstance(x, Iterable) and not isinstance(x, str) and not hasattr(x, "shape")
    return iterable and jax.tree_util.all_leaves([x])


def join(parts: list[PyTree], axis: int = 0) -> PyTree:
    """The batches' results as one."""

    def concatenate(*arrays: Array) -> Array:
        if len({x.shape[:axis] + x.shape[axis + 1 :] for x in arrays}) > 1:
            raise ValueError(
                f"The results have the shapes {sorted({x.shape for x in arrays})}, which do not "
                "join along the examples' axis. Pad the batches to one length, or return one value "
                "an example."
            )
        if trees.is_traced(arrays):
            return jnp.concatenate(arrays, axis)
        # JAX would compile a program for each number of parts.
        return jnp.asarray(np.concatenate(arrays, axis))

    return parts[0] if len(parts) == 1 else jax.tree.map(concatenate, *parts)
