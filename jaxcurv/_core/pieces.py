"""Large work in pieces of bounded memory."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# The most numbers that an intermediate result should hold; larger work is done in pieces.
PIECE = 2**23


def map_in_pieces(f: Callable, xs: Any, numbers: int) -> Any:
    """`vmap(f)(xs)` in bounded memory, where one call of `f` holds about that many `numbers`."""
    count = len(jax.tree.leaves(xs)[0])
    size = math.ceil(count / math.ceil(count / max(PIECE // max(numbers, 1), 1)))
    # A size that divides the count spares compiling `f` again for the remainder.
    size = next((n for n in range(size, size // 2, -1) if count % n == 0), size)
    try:
        return jax.vmap(f)(xs) if size == count else lax.map(f, xs, batch_size=size)
    except (NotImplementedError, TypeError):  # `vmap` fails on `ragged_dot`, and on some kernels.
        return lax.map(f, xs)


def map_alone(f: Callable, xs: Any, numbers: int) -> Any:
    """The same, for an `f` that takes each item with a leading axis of 1."""
    return map_in_pieces(lambda x: f(jax.tree.map(lambda y: y[None], x)), xs, numbers)


def sum_in_pieces(
    f: Callable[[Any, int], Array], count: int, numbers: int, add: Callable = jnp.add
) -> Array:
    """The sum of `f(start, size)` over pieces of `count` items, which hold `numbers` each."""
    size = min(max(PIECE // numbers, 1), count)
    first = count % size or size
    if first == count:
        return f(0, count)
    starts = jnp.arange(first, count, size, dtype=jnp.int32)
    return lax.scan(lambda x, start: (add(x, f(start, size)), None), f(0, first), starts)[0]


def sum_in_loop(f: Callable[[Array], Any], count: int) -> Any:
    """`f(0) + ... + f(count - 1)`, for an `f` that gives a pytree and is traced once."""
    f = jax.jit(f)

    def add(total: Any, index: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, f(index)), None

    zeros = jax.tree.map(jnp.zeros_like, f(jnp.int32(0)))
    return lax.scan(add, zeros, jnp.arange(count, dtype=jnp.int32))[0]


def total(parts: Iterable[Array]) -> Array:
    """The sum of one or more arrays."""
    return functools.reduce(jnp.add, parts)
