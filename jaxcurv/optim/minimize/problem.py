"""Reads a fit's start, bounds and frozen entries as users give them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import Bundle, PyTree
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.closed import Closed
from jaxcurv.optim.minimize import result

# Each step decomposes a matrix with a row for each parameter.
MAX_SIZE = 4096
Named = dict[str, Any]


def _xp(*values: Any) -> Any:
    """NumPy where it will do, since each of JAX's operations outside `jit` is compiled."""
    return jnp if trees.is_traced(values) else np


def _as_array(x: Any) -> Any:
    """`x` as an array of the dtype that JAX would give it."""
    return x if isinstance(x, Array) and not x.weak_type else _xp(x).asarray(x, jnp.result_type(x))


def with_floats(tree: PyTree, f: Callable[[PyTree], Any]) -> PyTree:
    """`tree`, with floats for the integers that `f` does not need as such, say as indices."""

    def is_integer(x: Any) -> bool:
        whole = trees.is_array(x) and not trees.is_key(x) and jnp.issubdtype(x.dtype, jnp.integer)
        return whole or type(x) is int

    def takes(leaves: list) -> bool:
        return derivatives.works(lambda x: Bundle.of(f(x.open())), Bundle.of(replace(leaves)))

    found, replace = trees.select(tree, is_integer)
    floats = [float(x) if type(x) is int else _xp(x).asarray(x, float) for x in found]
    # If `f` fails either way, its error will come again.
    if not found or takes(floats) or not takes(found):
        return replace(floats)
    for i, x in enumerate(floats):
        found = trial if takes(trial := [*found[:i], x, *found[i + 1 :]]) else found
    return replace(found)


def spread(prefix: Any, tree: PyTree) -> PyTree:
    """An entry of `prefix` for each leaf of `tree`.

    A list and an array may stand for each other.
    """
    if type(prefix) in (list, tuple) and jax.tree_util.all_leaves([tree]):
        return prefix
    vector = trees.is_array(prefix) and prefix.ndim == 1
    if type(tree) in (list, tuple) and (
        type(prefix) in (list, tuple) or (vector and not any(map(np.shape, tree)))
    ):
        prefix = type(tree)(prefix)
    if prefix is None or jax.tree_util.all_leaves([prefix]):
        return jax.tree.map(lambda _: prefix, tree)
    return jax.tree.map(spread, prefix, tree, is_leaf=lambda x: x is not prefix)


def _by_name(what: str, given: Any, params: PyTree, prefix: str = "") -> Named:
    """The value for each leaf that a dictionary names, by its own name or by one above it."""
    names = list(trees.named_leaves(params))
    found: Named = {}
    for key, value in given.items():
        own = [k for k in names if f"{k}/".startswith(f"{prefix}{key}/")]
        if not own:
            raise ValueError(
                f"{what} names {f'{prefix}{key}'!r}, which is not in params. Use one of:"
                + trees.listing(names[:20]).rstrip()
            )
        if isinstance(value, Mapping):
            found |= _by_name(what, value, params, f"{prefix}{key}/")
        elif what == "frozen" and type(value) in (list, tuple) and own != [f"{prefix}{key}"]:
            found |= _by_name(what, dict(enumerate(value)), params, f"{prefix}{key}/")
        else:
            found |= dict.fromkeys(own, value)
    return found


def _by_leaf(what: str, prefix: Any, params: PyTree, remedy: str) -> Named:
    """The value for each leaf, from a prefix of `params`."""
    try:
        values = trees.leaves_like(params, spread(prefix, params))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} does not fit params. {remedy} ({error})") from None
    return dict(zip(trees.named_leaves(params), values, strict=True))


def _shaped(what: str, values: Named, start: Named, default: Any, remedy: str) -> Named:
    """An array like each leaf of the `start`, of its dtype unless the `default` is False."""
    found = {}
    for name, x in start.items():
        value = default if values.get(name) is None else values[name]
        if type(value) in (list, tuple):
            value = jax.tree.map(
                lambda y: default if y is None else y, value, is_leaf=lambda y: y is None
            )
        dtype = bool if default is False else x.dtype
        try:
            with np.errstate(over="ignore"):
                found[name] = _xp(value).broadcast_to(_xp(value).asarray(value, dtype), x.shape)
        except (TypeError, ValueError):
            raise ValueError(
                f"{what} does not fit params: {name} has the shape {x.shape}, and was given "
                f"{value!r}. {remedy}"
            ) from None
    return found


def read_frozen(frozen: Any, params: PyTree, start: Named) -> Named:
    """A mask of each leaf's entries."""
    remedy = "Pass booleans by name, or in a pytree like params or a prefix of it."
    frozen = frozen(params) if frozen is not None and trees.is_function(frozen) else frozen
    if isinstance(frozen, Mapping):
        values = _by_name("frozen", frozen, params)
    else:
        values = _by_leaf("frozen", frozen, params, remedy)
    for name, value in values.items():
        if value is not None and _xp(value).asarray(value).dtype != bool:
            raise TypeError(f"frozen gives {name} the value {value!r}. {remedy}")
    masks = _shaped("frozen", values, start, False, remedy)
    if all(map(is_whole, masks.values())):
        raise ValueError("frozen selects every parameter. Leave at least one to fit.")
    return masks


def is_whole(mask: Any) -> bool:
    """Whether it is known to select every entry."""
    return not trees.is_traced(mask) and bool(mask.all())


def _read_bounds(bounds: Any, params: PyTree, start: Named) -> list[Named]:
    remedy = (
        'Pass {"name": (lower, upper)}, or (lower, upper) with each a number or a pytree like '
        "params or a prefix of it."
    )

    def pair(x: Any, what: str) -> Any:
        if not (isinstance(x, tuple | list) or np.ndim(x)) or len(x) != 2:
            raise TypeError(f"{what} is not a pair. {remedy}")
        return x

    if isinstance(bounds, Mapping):
        pairs = {
            k: pair(x, f"The bounds of {k}") for k, x in _by_name("bounds", bounds, params).items()
        }
        sides = [{name: x[i] for name, x in pairs.items()} for i in range(2)]
    elif type(bounds) is list and all(type(x) is tuple for x in bounds):
        raise TypeError(f"bounds is a list of pairs, which could be read in two ways. {remedy}")
    else:
        given = (None, None) if bounds is None else pair(bounds, "bounds")
        sides = [_by_leaf("bounds", x, params, remedy) for x in given]
    ends = zip(sides, (-np.inf, np.inf), strict=True)
    return [_shaped("bounds", side, start, end, remedy) for side, end in ends]


def read_box(bounds: Any, masks: Named, params: PyTree, start: Named) -> list[list] | None:
    """The lower and the upper bounds of the leaves, which for a frozen entry are both its start."""
    if bounds is None and not any(trees.is_traced(masks[k]) or masks[k].any() for k in start):
        return None
    sides = [
        [_xp(masks[k], x, side[k]).where(masks[k], x, side[k]) for k, x in start.items()]
        for side in _read_bounds(bounds, params, start)
    ]
    for (name, x), lower, upper in zip(start.items(), *sides, strict=True):
        if trees.is_traced(lower, x, upper) or np.isnan(x).any():
            continue
        if not np.all(lower <= upper):
            raise ValueError(
                f"The lower bound of {name} is above its upper one, or is NaN. Swap them."
            )
        if np.any((np.asarray(x) < lower) | (np.asarray(x) > upper)):
            raise ValueError(f"{name} starts outside its bounds. Move the start inside them.")
    return sides


def read_start(params: PyTree) -> Named:
    """The floating-point leaves that have entries."""
    leaves = trees.named_leaves(params).items()
    start = {name: _as_array(x) for name, x in leaves if trees.is_inexact(x) and np.size(x)}
    if not start:
        raise ValueError("params holds no number to fit. Pass a start for each parameter.")
    return start


def closed(call: Callable, start: Named, f: Callable, data: PyTree) -> tuple[Closed, list]:
    """`call(leaves by name, f, data)` as a function of a list of leaves, and their start."""
    if (size := sum(x.size for x in start.values())) > MAX_SIZE:
        raise ValueError(
            f"params has {size:,} numbers, and a fit takes at most {MAX_SIZE:,}. Hold some "
            "constant, or train with natural_gradient."
        )

    def of_list(leaves: list, *rest: Any) -> PyTree:
        return call(dict(zip(start, leaves, strict=True)), *rest)

    with jax.default_matmul_precision("highest"):
        found = Closed.of(of_list, leaves := list(start.values()), f, data)
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return found, leaves
        # In `shard_map`, each device fits its own copy of the start to its own data.
        zero = sum(
            jnp.zeros_like(x, shape=()) for x in jax.tree.leaves(found) if trees.is_inexact(x)
        )
        leaves = [x + jnp.real(zero).astype(x.dtype) for x in leaves]
        return Closed.of(of_list, leaves, f, data), leaves


def check_start(reason: Any, loss: Any, broken: Any, start: Named) -> None:
    """Raises if a fit that is not traced has met a loss or a gradient that is not finite."""
    if trees.is_traced(reason):
        return
    if int(reason) == result.BAD_LOSS:
        raise ValueError(
            f"The loss at the start is {loss}. Look for NaN in the data, and start from params at "
            "which the model is finite."
        )
    if int(reason) == result.BAD_GRADIENT:
        owners = np.repeat(list(start), [x.size for x in start.values()])
        names = list(dict.fromkeys(owners[np.asarray(broken)])) or list(start)
        raise ValueError(
            f"The gradient is not finite for:{trees.listing(names)}Leave out the "
            "points at which the model has no slope, as a power or a root of zero has none, or "
            "move them by a tiny amount. Or start elsewhere."
        )
