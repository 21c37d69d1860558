"""Spellings that compile quickly. XLA's time goes by the number of kernels and their length."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from jaxcurv._core import compat

# XLA's CPU sums an array of this size by a library call, and a smaller one by two or three kernels.
LARGE = 4096

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def jit(f: Callable | None = None, **options: Any) -> Any:
    """`jax.jit`, with a CPU's quicker options wherever no transformation encloses the call.

    `f` may mix dtypes even where the user has made their promotion strict.
    """
    if f is None:
        return functools.partial(jit, **options)
    inner = jax.jit(f, **options)
    outer = jax.jit(f, compiler_options=compat.COMPILER_OPTIONS, **options)

    @functools.wraps(f)
    @jax.numpy_dtype_promotion("standard")
    def call(*args: Any, **kwargs: Any) -> Any:
        quicker = get_opaque_trace_state() == _UNTRANSFORMED and jax.default_backend() == "cpu"
        return (outer if quicker else inner)(*args, **kwargs)

    return call


def is_staging() -> bool:
    """Whether operations are being recorded for a compiler, instead of run."""
    return isinstance(lax.add(0, 0), jax.core.Tracer)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """`jnp.zeros`, which outside `jit` would compile a program for each shape."""
    return jnp.zeros(shape, dtype) if is_staging() else jax.device_put(np.zeros(shape, dtype))


def total(arrays: Iterable[Array], power: int = 1) -> Array:
    """`Σ|x|ᵖ` over the entries of all arrays, of which the small ones are summed as one."""
    arrays = list(arrays)
    parts = [x for x in arrays if x.size >= LARGE]
    if small := [x.ravel() for x in arrays if x.size < LARGE]:
        parts.append(jnp.concatenate(small))
    return jnp.asarray(sum(jnp.sum(abs(x) ** power) for x in parts))


def together(stacks: Sequence[Array]) -> Array:
    """Stacks of one rank, padded with zeros to one shape and joined along their first axis."""
    sizes = np.max([x.shape for x in stacks], 0)

    def pad(x: Array) -> Array:
        widths = [(0, int(n), 0) for n in (0, *(sizes - x.shape)[1:])]
        return lax.pad(x, np.zeros((), x.dtype), widths) if np.any(widths) else x

    return jnp.concatenate(list(map(pad, stacks)))


def apart(x: Array, stacks: Sequence[Array]) -> list[Array]:
    """The inverse of `together(stacks)`."""
    starts = np.cumsum([0, *map(len, stacks)]).tolist()
    return [
        lax.slice(x, (i, *[0] * (x.ndim - 1)), (i + len(own), *own.shape[1:]))
        for i, own in zip(starts, stacks, strict=False)
    ]


def row_sums(stacks: Sequence[Array]) -> Array:
    """The sums over all but the first axis of each stack, joined. Small ones are summed as one."""
    found = {i: x.sum(range(1, x.ndim)) for i, x in enumerate(stacks) if x.size >= LARGE}
    small = {i: x.reshape(len(x), -1) for i, x in enumerate(stacks) if i not in found}
    owners = np.concatenate([[i] * len(stacks[i]) for i in (*found, *small)])
    rest = [together(list(small.values())).sum(1)] if small else []
    sums, order = jnp.concatenate([*found.values(), *rest]), np.argsort(owners, kind="stable")
    return sums if np.all(np.diff(order) > 0) else sums.at[order].get(mode="clip")


def groups(
    stacks: Sequence[Array], power: int, slack: int, kind: Callable[[int], Hashable] = bool
) -> list[list[int]]:
    """The numbers of the `stacks` to take `together`, largest first, for work of `width ** power`.

    Padding may add `slack` to a group's work, and half of the work itself. A group has one dtype,
    and one `kind(width)`.
    """
    found: dict[Hashable, list[list[int]]] = {}
    for i in sorted(range(len(stacks)), key=lambda i: -stacks[i].shape[1]):
        own = found.setdefault((stacks[i].dtype, kind(stacks[i].shape[1])), [[]])
        counts, widths = np.array([stacks[j].shape[:2] for j in (*own[-1], i)], float).T
        if counts.sum() * widths[0] ** power > slack + 1.5 * counts @ widths**power:
            own.append([])
        own[-1].append(i)
    return [group for own in found.values() for group in own]


def length(vector: dict[str, Array]) -> Array:
    """The length, even where its square is out of range."""
    size = lax.stop_gradient(total(vector.values()))
    unit = jnp.where(size > 0, size, 1)
    return unit * jnp.sqrt(total((x / unit for x in vector.values()), 2))
