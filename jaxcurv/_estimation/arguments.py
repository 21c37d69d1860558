"""Reads one batch's arguments as users give them: lists, other libraries' tensors, or a tuple."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree


def holds_numbers(x: Any) -> bool:
    """Whether `x` is a list of Python's numbers, or of such lists of one length."""
    if type(x) is not list or not x:
        return False
    if all(isinstance(y, int | float | np.number) for y in x):
        return True
    return all(map(holds_numbers, x)) and len(set(map(np.shape, x))) == 1


def _is_foreign(x: Any) -> bool:
    return holds_numbers(x) or (hasattr(x, "__array__") and not trees.is_array(x))


def has_foreign(args: tuple) -> bool:
    """Whether `args` hold other libraries' tensors, or lists of numbers."""
    return any(map(_is_foreign, jax.tree.leaves(args, is_leaf=holds_numbers)))


def as_batch(args: tuple, lists: bool = True) -> tuple:
    """`args`, with NumPy's arrays for other libraries' tensors, and for `lists` of numbers."""
    is_leaf = holds_numbers if lists else None
    return jax.tree.map(lambda x: np.asarray(x) if _is_foreign(x) else x, args, is_leaf=is_leaf)


def check_integers(batch: Bundle) -> None:
    """Refuses NumPy's integers, such as times, where JAX would wrap them to 32 bits."""
    for x in batch.arrays:
        if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu" and x.dtype.itemsize > 4:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            if (lost := np.extract(x.astype(dtype) != x, x)).size:
                raise ValueError(
                    f"The data hold the integer {lost[0]}, which does not fit in JAX's {dtype}. "
                    'Subtract an offset, or call jax.config.update("jax_enable_x64", True).'
                )


def check_resolution(what: str, data: PyTree) -> None:
    """Refuses NumPy's float64 where JAX's float32 would lose how its entries differ."""
    for x in jax.tree.leaves(data):
        if not isinstance(x, np.ndarray) or x.dtype != float or not (x := x[np.isfinite(x)]).size:
            continue
        with np.errstate(over="ignore"):
            kept = x.astype(jax.dtypes.canonicalize_dtype(float))
        lost = abs(np.where(abs(kept) < np.finfo(kept.dtype).tiny, 0, kept) - x).max()
        # Entries that differ by float64's own rounding are meant to be equal.
        if 1e-12 * abs(x).max() < np.ptp(x) < lost / max(1e-3, 0.1 / x.size):
            raise ValueError(
                f"{what}: the numbers from {x.min():.12g} to {x.max():.12g} change by up to "
                f"{lost:.2g} in JAX's float32. Subtract an offset or change the unit, or call "
                'jax.config.update("jax_enable_x64", True).'
            )


def one_batch(f: Callable, params: PyTree, args: tuple, name: str = "batches") -> tuple:
    """The first reading of `args` on which `f` can be traced, where there are several.

    A list of numbers or a table is an array, or else stays as it is. A lone tuple or list is one
    argument, or else all of them.
    """
    lone = args[0] if len(args) == 1 else None
    readings = [as_batch(args), as_batch(args, lists=False), args] if has_foreign(args) else [args]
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
