"""The preconditioner: the inverses of the damped factors (Martens and Grosse, 2015)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._core.replicas import AxisName
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.inverses import invert, shifted
from jaxcurv.optim.stacks import Named

# For each stack, the fields of a `Kronecker`.
Inverses = dict[str, Named]


@dataclasses.dataclass(frozen=True)
class FactorInverses:
    """Inverts each factor with its share of the damping; replicas share out the work.

    If `lazy`, wide factors are inverted only once they have drifted.
    """

    axis_name: AxisName = None
    lazy: bool = False

    def init(self, factors: dict[str, Kronecker]) -> Inverses:
        """Zeros, for factors of these shapes."""
        fields = {name: dict(vars(x)) for name, x in factors.items()}
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), fields)

    def refresh(
        self, state: Inverses, factors: dict[str, Kronecker], shifts: dict[str, Kronecker]
    ) -> Inverses:
        """The inverses of `factors` with `shifts` on their diagonals, or else the old ones."""
        damped = jax.tree.map(shifted, factors, shifts)
        leaves, structure = jax.tree.flatten(damped)
        old = jax.tree.leaves({k: Kronecker(**x) for k, x in state.items()}) if self.lazy else None
        inverses = jax.tree.unflatten(structure, invert(leaves, self.axis_name, old))
        return {name: _where_sound(x, state[name]) for name, x in inverses.items()}

    def apply(self, state: Inverses, v: Named) -> Named:
        """`F⁻¹v` for the stacked `v`: two matrix products for each stack."""
        return {name: Kronecker(**state[name]).multiply(x) for name, x in v.items()}


def _where_sound(new: Kronecker, old: Named) -> Named:
    """The two factors of a matrix share its damping, so they are kept or replaced together."""
    sound = jnp.isfinite(linalg.trace(new.a)) & jnp.isfinite(linalg.trace(new.g))
    return {
        field: jnp.where(sound.reshape(-1, *[1] * (x.ndim - 1)), x, old[field])
        for field, x in vars(new).items()
    }


def output_change(direction: Array, v: Array, g_inverse: Array) -> Array:
    """`√tr(DᵀAD)` for `D = A⁻¹VG⁻¹`: the root mean square of `‖aᵀD‖` over a layer's inputs `a`."""
    inputs_times_direction = linalg.sandwich(jnp.ones_like(v[:, :, 0]), v, g_inverse)
    return jnp.sqrt(abs(jnp.sum(inputs_times_direction * direction, (1, 2), keepdims=True)))
