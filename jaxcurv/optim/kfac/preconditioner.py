"""The preconditioner: the inverses of the damped factors (Martens and Grosse, 2015)."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import kernels, linalg
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.shards import Shards, pinned
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.kfac.inverses import invert, is_sound, shifted
from jaxcurv.optim.kfac.stacks import Named, Stacks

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
        return jax.tree.map(lambda x: kernels.zeros(x.shape, x.dtype), fields)

    def refresh(
        self,
        stacks: Stacks,
        state: Inverses,
        factors: dict[str, Kronecker],
        shifts: dict[str, Kronecker],
    ) -> Inverses:
        """The inverses of `factors` with `shifts` on their diagonals, or else the old ones."""
        a, g = map(stacks.split, stacks.traces(factors))
        damped = jax.tree.map(shifted, factors, shifts, {k: Kronecker(a[k], g[k]) for k in a})
        leaves, structure = jax.tree.flatten(damped)
        old = jax.tree.leaves({k: Kronecker(**x) for k, x in state.items()}) if self.lazy else None
        new = jax.tree.unflatten(structure, invert(leaves, self.axis_name, old))
        return {name: _where_sound(x, state[name]) for name, x in new.items()}

    def apply(self, state: Inverses, v: Named) -> Named:
        """`F⁻¹v` for the stacked `v`: two matrix products for each stack."""
        return {k: Kronecker(**state[k]).multiply(x) for k, x in v.items()}


def precondition(
    preconditioner: FactorInverses, stacks: Stacks, state: Inverses, v: Named, shards: Shards | None
) -> tuple[Named, Named, Array]:
    """The stacked `v` and `F⁻¹v`, and each matrix's share of `vᵀF⁻¹v`, inside `divided`.

    A NaN or an infinity anywhere in either vector reaches the shares.
    """
    # Each matrix moves to the device that has its factors.
    v = pinned(stacks.gather(v), shards)
    direction = pinned(preconditioner.apply(state, v), shards)
    return v, direction, stacks.inner(direction, v)


def decoupled(
    stacks: Stacks, factors: dict[str, Kronecker], separate: Collection[str]
) -> dict[str, Kronecker]:
    """`factors` with only the diagonal of `G` for these weights, or the same of their inverses.

    The rest of it is sampling noise, which would carry the steps of a large target over to a small
    one. A stack of such matrices alone then needs no inversion of `G`, and no product with it.
    """
    found = dict(factors)
    for k, own in stacks.split(stacks.among(separate)).items():
        a, g = factors[k].a, factors[k].g
        if own.all():
            found[k] = Kronecker(a, linalg.diagonal(g))
        elif own.any() and g.ndim == 3:
            alone = linalg.add(jnp.zeros_like(g), linalg.diagonal(g))
            found[k] = Kronecker(a, jnp.where(own[:, :, None], alone, g))
    return found


def _where_sound(new: Kronecker, old: Named) -> Named:
    """The two factors of a matrix share its damping, so they are kept or replaced together."""
    sound = is_sound(new.a) & is_sound(new.g)
    # A `decoupled` factor is stored in the shape of a whole one.
    new = Kronecker(new.a, linalg.add(jnp.zeros_like(old["g"]), new.g))
    return {
        field: jnp.where(sound.reshape(-1, *[1] * (x.ndim - 1)), x, old[field])
        for field, x in vars(new).items()
    }


def squared_output_change(direction: Array, v: Array, g_inverse: Array) -> Array:
    """The terms of `tr(DᵀAD)` for `D = A⁻¹VG⁻¹`: the mean of `‖aᵀD‖²` over a layer's inputs `a`."""
    # The direction began with this product, so the compiler has it already.
    return linalg.on_columns(v, g_inverse) * direction


def squared_outputs(a: Array, weights: Array) -> Array:
    """The terms of `tr(WᵀAW)`: the mean of `‖aᵀW‖²` over a layer's inputs."""
    return linalg.on_rows(a, weights) * weights
