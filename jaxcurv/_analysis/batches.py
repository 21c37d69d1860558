"""One batch or a `Dataset`, behind one interface."""

import functools
from collections.abc import Callable, Iterator, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.progress import with_progress_if_slow
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._estimation.dataset import Dataset, find_dataset
from jaxcurv._operators.jacobian import Ordered


class Batches:
    """The batches of `args`, each a tuple of arguments. They add, whatever their `reduction`.

    Args:
        args: A batch, or one `Dataset` in a tuple.
        progress: Whether a pass over a data set draws a bar. `None` draws one if the data set
            asks for it, or once a pass proves slow.
    """

    def __init__(self, args: tuple, progress: bool | None) -> None:
        self.data, self.progress = find_dataset(args, None), progress
        self.args = (Dataset(self, reduction="sum"),) if self.data else tuple(map(_as_array, args))

    @classmethod
    def of(cls, name: str, data: Any, progress: bool | None) -> "Batches":
        """From the parameter `name`: a tuple of arguments, the only argument, or a data set."""
        if type(data) is list and any(type(x) is tuple for x in data):
            raise TypeError(
                f"{name} is a list of tuples. If those are batches, pass jaxcurv.Dataset({name}); "
                "if they are the arguments of one batch, pass a tuple."
            )
        several = type(data) is tuple or (type(data) is list and not _holds_numbers(data))
        return cls(tuple(data) if several else (data,), progress)

    def __iter__(self) -> Iterator[tuple]:
        if self.data is None:
            return iter([self.args])
        asked = self.data._progress if self.progress is None else self.progress
        batches: Any = self.data._pass(asked)
        if self.progress is None and not asked:
            source = self.data._batches
            total = len(source) if isinstance(source, Sized) else None
            batches = with_progress_if_slow(batches, total, "batches")
        return (tuple(map(_as_array, batch.open())) for batch in batches)

    def in_order(self) -> Iterator[Bundle]:
        """One pass, which raises if it differs from an earlier one."""
        return self._ordered.batches(False) if self.data else iter([Bundle.of(self.args)])

    @functools.cached_property
    def _ordered(self) -> Ordered:
        return Ordered(self.args[0])

    def first(self) -> tuple:
        """The first batch."""
        return next(iter(Batches((self.data,), False))) if self.data else self.args

    def sum(self, f: Callable, *args: Any, key: Array | None = None) -> PyTree:
        """`Σ f(*args, *batch, key=...)`, for an `f` that compiles itself."""
        if self.data is None:
            return f(*args, *self.args, key=key)
        return self.args[0].pool(f, *args, key=key)


def join(parts: list[Array], axis: int = 0) -> Array:
    """The batches' results as one array."""
    if len(parts) == 1 or any(isinstance(x, jax.core.Tracer) for x in parts):
        return jnp.concatenate(parts, axis)
    # JAX would compile a program for each number of parts.
    return jnp.asarray(np.concatenate(parts, axis))


def _holds_numbers(x: list) -> bool:
    leaves = jax.tree.leaves(x)
    return bool(leaves) and all(isinstance(leaf, int | float | np.number) for leaf in leaves)


def _as_array(x: Any) -> Any:
    """Lists of numbers, and other libraries' tensors, become NumPy's arrays."""
    foreign = hasattr(x, "__array__") and not trees.is_array(x)
    return np.asarray(x) if foreign or (type(x) is list and _holds_numbers(x)) else x
