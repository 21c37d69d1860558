"""The primitive that marks a loss: `mark(ℓ, outputs, *targets) → ℓ`.

It is the identity under every transformation and compiles to nothing. It exists so that a trace
shows which values are losses, and of which model outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Root = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """What the Fisher modes need to know about one kind of loss.

    Each function takes `outputs` of shape `ℓ.shape + (k,)` and then the mark's targets. It must
    allow further leading axes on all of them, since `vmap` and `scan` add some.

    Attributes:
        name: The public function, for messages.
        gradient: `∂ℓ/∂outputs` at the data's targets.
        sample: Takes a key first; `∂ℓ/∂outputs` at targets drawn from the model.
        fisher_root: Gives the map `z ↦ S z` over the last axis, where `S Sᵀ` is ℓ's Fisher.
        hessian_root: The same for ℓ's Hessian.
    """

    name: str
    gradient: Callable[..., Array]
    sample: Callable[..., Array] | None = None
    fisher_root: Callable[..., Root] | None = None
    hessian_root: Callable[..., Root] | None = None

    def __repr__(self) -> str:
        return self.name


mark_p = Primitive("jaxcurv_mark")


def mark(loss: Loss, values: Array, outputs: Array, *targets: Array) -> Array:
    """Returns `values`, marked as losses of the kind `loss`."""
    return mark_p.bind(values, outputs, *targets, loss=loss)


def _jvp(primals: Sequence, tangents: Sequence, *, loss: Loss) -> tuple[Array, Any]:
    return mark(loss, *primals), tangents[0]


def _batch(args: Sequence, axes: Sequence, *, loss: Loss) -> tuple[Array, int]:
    # The mapped axis goes first on every operand, so the outermost one runs over examples.
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
    return mark(loss, *leading), 0


def _transpose(cotangent: Any, *args: Any, loss: Loss) -> list:
    return [cotangent, *[None] * (len(args) - 1)]


mark_p.def_impl(lambda values, *_, loss: values)
mark_p.def_abstract_eval(lambda values, *_, loss: values)
mlir.register_lowering(mark_p, lambda context, values, *_, loss: [values])
ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
batching.primitive_batchers[mark_p] = _batch
