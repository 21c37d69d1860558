"""Tells softplus, Huber's loss and output links by their values, since each has many spellings.

A node that is computed from one array, entry by entry and with no data, is a function of one
number. It is evaluated here at some points, and compared with them.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import special

from jaxcurv._core import compat
from jaxcurv._tracing.constants import literal
from jaxcurv._tracing.graph import Node
from jaxcurv._tracing.terms.editing import operands, operation, same

_FUNCTIONS: dict[str, Callable] = {
    **dict.fromkeys(("convert_element_type", "copy", "pvary"), lambda x: x),
    **{
        name: getattr(np, name)
        for name in ["abs", "add", "exp", "expm1", "log", "log1p", "sign", "sqrt", "square"]
    },
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "pow": np.power, "tanh": np.tanh},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "logistic": special.expit,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    # These two have custom rules.
    "logaddexp": np.logaddexp,
    "relu": lambda x: np.maximum(x, 0),
}
# The most operations from the array to the node.
_DEPTH = 12
_LOGITS = np.linspace(-7, 7, 29) + 0.01
_SOFTPLUS = np.stack([np.logaddexp(_LOGITS, 0), _LOGITS, abs(_LOGITS), np.ones(29)], 1)
_FIT = np.linalg.pinv(_SOFTPLUS)
# A guard of up to 1e-6 on a probability stays within this at those logits.
_GUARD = 2e-3
_NEAR, _FAR = np.linspace(-2, 2, 5), np.array([-1e15, 0, 1e15])
_TAILS = np.array([-60.0, -30, 20, 40, 60])
_RESIDUALS = np.outer([1, -1], np.geomspace(1e-12, 1e12, 97))


def _name(node: Node) -> str:
    return compat.library_rule(node.op.eqn) if node.op and node.op.bodies else operation(node)


def _values(node: Node, base: Node, points: np.ndarray) -> np.ndarray | None:
    """Those of `node` where `base` is `points`, if nothing else decides them."""
    known: dict[Node, np.ndarray | float | None] = {}

    def value(x: Node, depth: int) -> np.ndarray | float | None:
        if x not in known:
            known[x] = points if same(x, base) else literal(x)
            name = _name(x)
            if known[x] is None and depth and (name in _FUNCTIONS or name == "integer_pow"):
                found = []
                for y in operands(x):
                    if (own := value(y, depth - 1)) is None:
                        return None
                    found.append(own)
                power = x.op.params.get("y") if x.op else None
                known[x] = _FUNCTIONS[name](*found) if power is None else found[0] ** power
        return known[x]

    with np.errstate(all="ignore"):
        found = value(node, _DEPTH)
    return found if isinstance(found, np.ndarray) and np.isfinite(found).all() else None


def _bases(node: Node, moving: set[Node], needs: set[str]) -> Iterator[Node]:
    """The arrays that `node` may be a function of, by way of one of `needs`, nearest first."""
    passed = False
    for _ in range(_DEPTH):
        name, sources = _name(node), [x for x in operands(node) if x in moving]
        if name not in (*_FUNCTIONS, "integer_pow") or not sources:
            return
        passed |= name in needs
        if sources[0].shape != node.shape:
            return
        node = sources[0]
        if passed:
            yield node


def softplus(node: Node, moving: set[Node]) -> tuple[Node, float, float, float] | None:
    """`(z, a, b, c)` if `node` is `a softplus(z) + b z + c |z|` and a constant."""
    needs = {"exp", "logaddexp", "logistic", "abs", "max", "min", "relu", "select_n"}
    # The furthest is the logits, and not their negative or their magnitude.
    for base in reversed([*_bases(node, moving, needs)]):
        if (found := _values(node, base, _LOGITS)) is None:
            continue
        # A guard must not move the coefficients, which are halves in any spelling.
        fitted = np.round(2 * (_FIT @ found)) / 2
        fitted[3] = np.mean(found - _SOFTPLUS[:, :3] @ fitted[:3])
        if fitted[[0, 2]].any() and abs(_SOFTPLUS @ fitted - found).max() < _GUARD:
            return base, *map(float, fitted[:3])  # type: ignore[return-value]
    return None


def huber(node: Node, moving: set[Node]) -> tuple[Node, float, float] | None:
    """`(r, δ, a)` if `node` is `a r² / 2` up to `|r| = δ`, and goes on along its tangent."""
    for base in _bases(node, moving, {"abs", "clamp", "max", "min", "select_n"}):
        if (found := _values(node, base, _RESIDUALS)) is None or found[0, 0] <= 0:
            continue
        a = 2 * found[0, 0] / _RESIDUALS[0, 0] ** 2
        delta, size = found[0, -1] / _RESIDUALS[0, -1] / a, abs(_RESIDUALS)
        inner = np.minimum(size, delta)
        fits = np.allclose(found, a * inner * (size - inner / 2), rtol=1e-4, atol=0)
        if fits and 1e-9 < delta < 1e9:
            return base, float(f"{delta:.6g}"), float(f"{a:.6g}")
    return None


def bend(node: Node, moving: set[Node]) -> tuple[Node, bool] | None:
    """`(z, rectifies)` if `node` is affine in `z` but for a bend.

    It is a guard, which is straight near zero and flatter far out, or else it `rectifies`: it rises
    along a line for large `z`, and under half as steeply for small.
    """
    for base in _bases(node, moving, set(_FUNCTIONS)):
        near, far = (_slopes(node, base, x) for x in (_NEAR, _FAR))
        if np.ptp(near) < abs(near[0]) / 50 and abs(far).min() < abs(near[0]) / 2:
            return base, False
        low, _, high, highest = _slopes(node, base, _TAILS)
        if abs(highest - high) < high / 1000 and -high / 1000 < low < high / 2:
            return base, True
    return None


def _slopes(node: Node, base: Node, points: np.ndarray) -> np.ndarray:
    """Those between the `points`; NaN where `_values` knows none."""
    found = _values(node, base, points)
    return np.diff(np.nan * points if found is None else found) / np.diff(points)
