"""The preconditioner: the inverses of the damped factors (Martens and Grosse, 2015)."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcurv._core import linalg
from jaxcurv._core.replicas import AxisName
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.inverses import invert, shifted
from jaxcurv.optim.stacks import Named

# For each stack, the fields of a `Kronecker`.
Inverses = dict[str, Named]


@dataclasses.dataclass(frozen=True)
class FactorInverses:
    """Inverts each factor with its share of the damping; replicas share out the work."""

    axis_name: AxisName = None

    def init(self, factors: dict[str, Kronecker]) -> Inverses:
        """Zeros, for factors of these shapes."""
        fields = {name: dict(vars(x)) for name, x in factors.items()}
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), fields)

    def refresh(
        self, state: Inverses, factors: dict[str, Kronecker], dampings: Named, vectors: set[str]
    ) -> Inverses:
        """New inverses, or the old ones where a decomposition fails.

        The stacks in `vectors` have no `A` of their own, so their `G` takes all the damping.
        """
        damped = {}
        for name, block in factors.items():
            on_a, on_g = linalg.split_damping(block.a, block.g, dampings[name])
            if name in vectors:
                on_a, on_g = jnp.zeros_like(on_a), jnp.zeros_like(on_g) + dampings[name]
            damped[name] = Kronecker(shifted(block.a, on_a), shifted(block.g, on_g))
        leaves, structure = jax.tree.flatten(damped)
        inverses = jax.tree.unflatten(structure, invert(leaves, self.axis_name))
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
