"""Works out, while tracing, the numbers that do not depend on any input."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcurv._tracing.graph import Node, Op


def _spread(x: np.ndarray, axes: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    sizes = dict(zip(axes, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _iota(op: Op) -> np.ndarray:
    axis, shape = op.params["dimension"], op.outputs[0].shape
    return _spread(np.arange(shape[axis], dtype=float), (axis,), shape)


def _select(op: Op, which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which == i for i in range(len(cases))], cases, np.nan)


def _convert(op: Op, x: np.ndarray) -> np.ndarray:
    dtype = op.outputs[0].aval.dtype
    return np.where(np.nan_to_num(x).astype(dtype) == x, x, np.nan)


# What `jax.numpy`'s indexing does to an array of indices.
_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda op, x, y: x + y,
    "broadcast_in_dim": lambda op, x: _spread(
        x, op.params["broadcast_dimensions"], op.outputs[0].shape
    ),
    "concatenate": lambda op, *parts: np.concatenate(parts, op.params["dimension"]),
    "convert_element_type": _convert,
    "iota": _iota,
    "lt": lambda op, x, y: np.where(np.isnan(x + y), np.nan, x < y),
    "reshape": lambda op, x: x.transpose(op.params["dimensions"] or range(x.ndim)).reshape(
        op.outputs[0].shape
    ),
    "select_n": _select,
    "squeeze": lambda op, x: x.reshape(op.outputs[0].shape),
    "transpose": lambda op, x: x.transpose(op.params["permutation"]),
}


def known_entries(node: Node, depth: int = 12) -> np.ndarray:
    """The entries of an array of integers, with NaN for those that only a run would tell."""
    value = np.array(np.nan)
    if node.inexact:
        pass
    elif node.constant is not None and not isinstance(node.constant, jax.core.Tracer):
        value = np.asarray(node.constant, float)
    elif depth and node.op and node.op.name in _RULES:
        operands = (known_entries(x, depth - 1) for x in node.op.inputs)
        value = _RULES[node.op.name](node.op, *operands)
    return np.broadcast_to(value, node.shape)


# The operations whose result has one value throughout if their operands have.
_FOLDS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(
        ("broadcast_in_dim", "convert_element_type", "copy", "pvary", "reshape", "squeeze"), float
    ),
    **{"add": np.add, "div": np.divide, "max": np.maximum, "mul": np.multiply, "sub": np.subtract},
    **{"log": np.log, "neg": np.negative, "sqrt": np.sqrt, "square": np.square},
}


def literal(node: Node, depth: int = 8) -> float | None:
    """The real number that every entry of `node` is, if that is known while tracing."""
    value, op = node.constant, node.op
    if value is not None:
        if node.mutable or isinstance(value, jax.core.Tracer) or not 0 < node.size <= 2**16:
            return None
        if not any(jnp.issubdtype(node.aval.dtype, x) for x in (jnp.floating, jnp.integer, bool)):
            return None
        entries = np.asarray(value, float).ravel()
        return float(entries[0]) if (entries == entries[0]).all() else None
    if not depth or op is None or node.links or op.name not in _FOLDS:
        return None
    operands = []
    for x in op.inputs:
        if (found := literal(x, depth - 1)) is None:
            return None
        operands.append(found)
    with np.errstate(all="ignore"):
        found = float(_FOLDS[op.name](*operands))
    return found if node.inexact else float(np.trunc(found))


def exponent(op: Op) -> float | None:
    """The known power to which `op` raises its first operand, if that is what it does."""
    if op.name == "pow":
        return literal(op.inputs[1])
    roots = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
    return op.params["y"] if op.name == "integer_pow" else roots.get(op.name)
