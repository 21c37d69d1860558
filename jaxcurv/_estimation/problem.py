"""A function, its parameters and its data: the one way to read a batch or a `Dataset`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation import pooling
from jaxcurv._estimation.arguments import check_integers, one_batch
from jaxcurv._estimation.batches import Batches
from jaxcurv._estimation.dataset import dataset_of
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.joining import Joining
from jaxcurv._estimation.options import selection
from jaxcurv._matrices.base import Space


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
        if (data := dataset_of(args)) is None:
            batch = Bundle.of(one_batch(f, params, args, name))
            check_integers(batch)
        elif getattr(f, "axis_name", None) is not None:
            raise ValueError(
                "Every replica would read the same Dataset. Leave axis_name out, and shard each "
                "batch."
            )
        else:
            batches = Batches(data, progress)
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
        return self._pool(pooling.plain_sum, None, f, args, key)

    def pool(
        self,
        f: Callable,
        *args: Any,
        key: Array | None = None,
        whole_loss: bool = False,
        order: Callable[[Bundle], str] | None = None,
    ) -> PyTree:
        """The same for an `f` that is linear in the loss's terms: as on one batch.

        With `whole_loss` it has their second derivatives. `order` is that of `Batches.read`.
        """
        if self.batches is None:
            return self.sum(f, *args, key=key)
        data = self.batches.data
        if "_joined" not in vars(self):
            try:
                rule = data._given or _ByLoss(data._reduction, whole_loss)
                return self._pool(rule, order, f, args, key)
            except pooling.Unlike:
                pass
        options, params = self.call.open()
        source = _source(options)
        joined = vars(self).get("_joined") or data._joined(
            source.loss_fn, source.has_aux, params, self.batches.read
        )
        if not trees.is_traced(joined):  # Later products need no such pass.
            vars(self)["_joined"] = joined
        joined = dataclasses.replace(source, loss_fn=joined)
        joined = joined if source is options else dataclasses.replace(options, loss_fn=joined)
        shares = dataclasses.replace(self, call=Bundle.of((joined, params)))
        return shares._pool(pooling.plain_sum, order, f, args, key)

    def _pool(self, rule: Any, order: Any, f: Callable, args: tuple, key: Any) -> PyTree:
        if self.batches is None:
            return f(self.call, *args, *self.first().open(), key=key)
        read = functools.partial(self.batches.read, order=order)
        return pooling.pool(read, rule, f, (self.call, *args), key)


def _source(options: Any) -> Any:
    """What holds the user's `loss_fn` and `has_aux`: `options`, or a loss that is made of that."""
    return options.loss_fn if getattr(options.loss_fn, "wraps_loss", False) else options


@dataclasses.dataclass(frozen=True)
class _ByLoss:
    reduction: str | None
    whole_loss: bool

    def __call__(self, batch: Bundle, call: Bundle, result: PyTree) -> tuple:
        options, params = call.open()[1][0].open()
        own = Bundle.of((_source(options).loss_fn, (params,), {}))
        return pooling.by_loss(Joining(own, batch, self.reduction), result, self.whole_loss)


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
