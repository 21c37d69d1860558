"""The primitive that marks a loss: `mark(ℓ, outputs, *targets) → ℓ`.

It is the identity under every transformation and compiles to nothing. It exists so that a trace
shows which values are losses, and of which model outputs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Root = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Noise:
    """The randomness of one pass through one marked loss.

    Attributes:
        key: The same on every replica.
        replica: This replica's number.
        axis: Where the examples are in the loss's outputs, unless there is only one.
    """

    key: Array
    replica: Array | int
    axis: int | None

    @property
    def own_key(self) -> Array:
        """A key for this replica alone."""
        return jax.random.fold_in(self.key, self.replica)

    def draw(self, sampler: Callable[[Array, Array], Array], x: Array) -> Array:
        """`sampler(key, x)` for each example's part of `x`.

        The key depends on the example's place in the whole batch, so neither padding at the end
        nor the number of replicas changes what an example draws.
        """
        if self.axis is None:
            return sampler(self.own_key, x)
        count = x.shape[self.axis]
        others = [axis for axis in range(x.ndim) if axis != self.axis]
        # Adding to zeros made from `x` shards the keys as the examples are.
        numbers = jnp.zeros_like(x.sum(others), jnp.int32) + jnp.arange(count, dtype=jnp.int32)

        def one(number: Array, x: Array) -> Array:
            return sampler(jax.random.fold_in(self.key, self.replica * count + number), x)

        return jax.vmap(one, (0, self.axis), self.axis)(numbers, x)


@dataclasses.dataclass(frozen=True, repr=False)
class Loss:
    """What the Fisher modes need to know about one kind of loss.

    Each function takes `outputs` of shape `ℓ.shape + (k,)` and then the mark's targets. It must
    allow further leading axes on all of them, since `vmap` and `scan` add some.

    Attributes:
        name: The public function, for messages.
        gradient: `∂ℓ/∂outputs` at the data's targets.
        sample: Takes a `Noise` first; `∂ℓ/∂outputs` at targets drawn from the model.
        fisher_root: Gives the map `z ↦ S z` over the last axis, where `S Sᵀ` is ℓ's Fisher.
        hessian_root: The same for ℓ's Hessian.
        scored: Whether it is `score_function`'s, whose value says nothing about a step.
        centered: Whether the weighted mean of its outputs' gradients is to be taken off them.
        link: From its outputs to the mean of its targets: "softmax", "sigmoid" or "identity".
        variance: That of the normal of which it is the negative log-likelihood, if it is.
        residual: Gives the `z` with `S z = ∂(total)/∂outputs / w`, where that is well scaled.
        value: ℓ itself, for the kinds that are recognised without a mark.
        excess: ℓ in its usual form, which is zero at best, where `value` is not.
    """

    name: str
    gradient: Callable[..., Array]
    sample: Callable[..., Array] | None = None
    fisher_root: Callable[..., Root] | None = None
    hessian_root: Callable[..., Root] | None = None
    scored: bool = False
    centered: bool = False
    link: str | None = None
    variance: float | None = None
    residual: Callable[..., Array] | None = None
    value: Callable[..., Array] | None = None
    excess: Callable[..., Array] | None = None

    @property
    def saturates(self) -> bool:
        """Whether it nears its least value only as its outputs grow without bound."""
        return self.link in ("softmax", "sigmoid")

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
