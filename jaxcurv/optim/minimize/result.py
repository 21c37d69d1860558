"""How a fit ended."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree
from jaxcurv._matrices.display import shown

_SENTENCES = (
    "It converged: no step lowers the loss by more than rounding.",
    "It ran out of steps. Raise max_steps, or start nearer.",
    "It stalled: the slope promises a lower loss, and no step finds one. Look for a kink or a NaN "
    "nearby, and for a parameter that has run away or needs a bound.",
    "A parameter at its bound leaves others with no effect, as a height of 0 does a peak's place. "
    "Elsewhere they might lower the loss. Start them elsewhere, or freeze them.",
    "The loss at the start is not finite. Look for NaN or other invalid values in the data, and "
    "start from params at which the model is finite.",
    "The gradient is not finite. Leave out the points at which the model has no "
    "slope, or start elsewhere.",
    "The start is outside the bounds, or they cross. Move it inside them.",
)
CONVERGED, OUT_OF_STEPS, STALLED, MASKED, BAD_LOSS, BAD_GRADIENT, OUTSIDE = range(len(_SENTENCES))


@trees.record
class Reason:
    """An integer `code`, which is 0 for convergence, and prints as a sentence."""

    code: Array

    def __repr__(self) -> str:
        if not isinstance(self.code, Array | np.ndarray | np.generic) or trees.is_traced(self.code):
            return f"Reason({self.code})"
        codes, counts = np.unique(np.asarray(self.code), return_counts=True)
        if not self.code.shape:
            return _SENTENCES[codes[0]]
        return "\n".join(f"{n:,} × {_SENTENCES[i]}" for i, n in zip(codes, counts, strict=True))

    def __int__(self) -> int:
        return int(self.code)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __eq__(self, other: Any) -> Any:
        return self.code == getattr(other, "code", other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __getitem__(self, index: Any) -> "Reason":
        return Reason(self.code[index])


class _Fields(NamedTuple):
    params: PyTree
    loss: Array
    steps: Array
    converged: Array


@jax.tree_util.register_pytree_with_keys_class
@shown
class Minimum(_Fields):
    """What `minimize` returns. It unpacks as its first four attributes.

    Attributes:
        params: The best that were found.
        loss: Their loss.
        steps: How many steps it took.
        converged: Whether `params` are stationary, to within rounding.
        reason: Why it ended. It prints as a sentence; under `jit`, read `reason.code`.
    """

    reason: Any = None

    def tree_flatten_with_keys(self) -> tuple[list, None]:
        names = *self._fields, "reason"
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Minimum":
        *fields, reason = children
        made = cls(*fields)
        made.reason = reason
        return made
