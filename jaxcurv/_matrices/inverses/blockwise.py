"""Block-diagonal curvature plus a shift, solved exactly in the blocks' eigenbases."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import kernels, linalg, trees
from jaxcurv._core.linalg import einsum
from jaxcurv._core.pieces import map_alone, total
from jaxcurv._matrices import blocks
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.blocks import Eigen
from jaxcurv._matrices.gradients import Gradients
from jaxcurv._matrices.inverses import Definite, Shift, Vector, inner, log_of_finite, shift_of
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.outer import Outer
from jaxcurv._matrices.sums import Statistics


class _Layer:
    """A Kronecker block plus a shift `λ` for its weight and another for its bias.

    The bias is the block's last input. So in the eigenbasis the sum is, for each output,
    `D + δuuᵀ`: `D` is the eigenvalues plus `λ`, `δ` the bias's excess over `λ`, and `u` that
    input's coordinates. Its determinant is `c det D` with `c = 1 + δuᵀD⁻¹u`, and by Sherman and
    Morrison its inverse is `D⁻¹ − gain · zzᵀ`, with `z = D⁻¹u` and `gain = δ / c`.

    Otherwise the shift may vary only where the basis does not mix entries. If it does, it is NaN.
    """

    def __init__(self, block: Eigen, place: Place, shift: Shift, space: Space) -> None:
        self.block, values = block, block.values
        self.apart = bool(place.bias) and isinstance(shift, dict) and block.basis_a.ndim == 3
        self.weight, self.bias = (shift_of(shift, place.regions[i].name) for i in (0, -1))
        if isinstance(shift, dict):
            shapes = {x.name: space.floats[x.name].shape for x in place.regions}
            given = place.take({k: jnp.broadcast_to(shift[k], x) for k, x in shapes.items()})
            mixed = [i for i, x in [(1, block.basis_a), (2, block.basis_g)] if x.ndim == 3]

            def even(x: Array) -> Array:
                most = x.max(mixed, keepdims=True)
                return jnp.where(x.min(mixed, keepdims=True) == most, most, jnp.nan)

            self.weight = even(given[:, :-1] if self.apart else given)
            self.bias = even(given[:, -1:])
        self.inverse = 1 / (values + self.weight)
        if not self.apart:
            return
        stack, inputs, _ = values.shape
        last = jax.nn.one_hot(jnp.full(stack, inputs - 1), inputs, dtype=values.dtype)
        u = linalg.rotate(last, block.basis_a)
        self.u = u[:, :, None] / jnp.linalg.norm(u, axis=1)[:, None, None]
        # Where one of the two is a constant, `c` is the limit of its ratio to that one's shift.
        self.held, held_bias = jnp.isinf(self.weight), jnp.isinf(self.bias)
        weight, bias = jnp.where(self.held, 0, self.weight), jnp.where(held_bias, 0, self.bias)
        self.z = self.u * jnp.where(self.held, 1, self.inverse)
        # As a mean of positive ratios, `c` cannot cancel to zero.
        self.c = jnp.sum(self.u * self.z * jnp.where(held_bias, 1, values + bias), 1, keepdims=True)
        excess = jnp.where(self.held, held_bias - 1.0, jnp.where(held_bias, 1, bias - weight))
        self.gain = excess / self.c
        self.root_gain = excess / (self.c + jnp.where(held_bias, 0, jnp.sqrt(self.c)))

    def logdet(self) -> Array:
        plain = log_of_finite(self.block.values + self.weight)
        return plain + jnp.log(self.c).sum() if self.apart else plain

    def log_ratio(self) -> Array:
        on_weight, on_bias = (self.block.values / x for x in (self.weight, self.bias))
        if not self.apart:
            return jnp.log1p(on_weight).sum()
        bias = jnp.sum(self.u**2 * (1 + on_bias) / (1 + on_weight), 1)
        return jnp.log1p(on_weight).sum() + jnp.log(bias).sum()

    def root(self, v: Array) -> Array:
        x = jax.lax.rsqrt(self.block.values + self.weight) * v
        if self.apart:
            along = jnp.sum(self.u * jnp.where(self.held, v, x), 1, keepdims=True)
            alone = jnp.sqrt(jnp.where(self.held, -self.gain, 1))
            x += self.z * jnp.where(self.held, alone, -self.root_gain) * along
        return linalg.sandwich(self.block.basis_a, x, self.block.basis_g)

    def diagonal(self) -> Array:
        a, g = self.block.basis_a, self.block.basis_g
        x = linalg.sandwich(a**2, self.inverse, g**2)
        if self.apart:
            along = linalg.sandwich(a, self.z, jnp.ones_like(x[:, 0])) ** 2
            x -= linalg.sandwich(jnp.ones_like(x[:, :, 0]), self.gain * along, g**2)
        return jnp.maximum(x, 0)

    def one_row_quadratic(self, outer: Outer) -> Array:
        """`(n, k, k)`, where an example's gradients are all `a gᵀ` with one `a`."""
        a, g = self.block.sides(outer)
        a, g = a[:, 0, 0], g[:, :, 0]
        weights = einsum("nsi,sio->nso", a**2, self.inverse)
        if self.apart:
            weights -= self.gain[None, :, 0] * einsum("nsi,sio->nso", a, self.z) ** 2
        return einsum("nkso,nlso->nkl", g * weights[:, None], g)

    def quadratic(self, example: Gradients, place: Place) -> Array:
        """`(k, k)`, for the rows of one example."""
        if outer := example.outer(place):
            x = self.block.coordinates(outer)
        else:
            leaves = {k: x[0] for k, x in example.leaves([r.name for r in place.regions]).items()}
            x = jax.vmap(lambda v: self.block.rotate(place.take(v)))(leaves)
        plain = inner(x * self.inverse[None], x)
        if not self.apart:
            return plain
        overlap = jnp.sum(self.z[None] * x, 2, keepdims=True)
        return plain - inner(self.gain[None] * overlap, overlap)


@trees.record
class Blockwise(Definite):
    """For the `blocks` of `Eigenfactors`. Entries outside them have the shift alone."""

    blocks: Statistics
    shift: Shift
    layout: Layout = jax.tree.static()
    space: Space = jax.tree.static()
    names: tuple[str, ...] = jax.tree.static()

    def __post_init__(self) -> None:
        for place in self.layout.blocks:
            own = {region.name for region in place.regions}
            if not own.isdisjoint(self.names) and not own.issubset(self.names):
                raise ValueError(
                    f"wrt selects only one of {' and '.join(sorted(own))}, which share a block of "
                    "the curvature. Estimate the curvature with the same wrt."
                )

    def _layers(self) -> dict[Place, _Layer]:
        places = [x for x in self.layout.blocks if x.weight.name in self.names]
        return {
            x: _Layer(Eigen.load(self.blocks[x.name]), x, self.shift, self.space) for x in places
        }

    def _values(self, name: str) -> Array:
        return blocks.load(self.blocks[name]).eigenbasis().eigenvalues

    def _rest(self) -> Vector:
        """`A` at the entries in no Kronecker block, and infinity at the others."""
        rest, floats = {}, self.space.floats
        for name in self.names:
            regions = [r for place in self.layout.blocks for r in place.regions if r.name == name]
            if sum(math.prod(r.shape) for r in regions) < floats[name].size:
                x = jnp.zeros(floats[name].shape, self.space.dtype) + shift_of(self.shift, name)
                for region in regions:
                    x = region.put(x, jnp.full(region.shape, jnp.inf))
                rest[name] = x + self._values(name) if name in self.layout.diagonals else x
        return rest

    def _assemble(self, rest: Vector, inside: Callable[[Place, _Layer], Array]) -> Vector:
        floats = self.space.floats
        leaves = {k: jnp.zeros(floats[k].shape, self.space.dtype) for k in self.names} | rest
        for place, layer in self._layers().items():
            place.put(leaves, inside(place, layer))
        return {k: jnp.where(jnp.isinf(shift_of(self.shift, k)), 0, x) for k, x in leaves.items()}

    @property
    @kernels.jit
    def singular(self) -> Array:
        pairs = [(x.block.values, x.weight) for x in self._layers().values()]
        flags = [(x + y).min() < jnp.finfo(x.dtype).eps / 4 * x.max() for x, y in pairs]
        return jnp.array(flags, bool).any()

    def root(self, v: Vector) -> Vector:
        rest = {k: v[k] * jax.lax.rsqrt(x) for k, x in self._rest().items()}
        return self._assemble(rest, lambda place, layer: layer.root(place.take(v)))

    def diagonal(self) -> Vector:
        rest = {k: 1 / x for k, x in self._rest().items()}
        return self._assemble(rest, lambda _, layer: layer.diagonal())

    def logdet(self) -> Array:
        layers = [layer.logdet() for layer in self._layers().values()]
        return total([*layers, *map(log_of_finite, self._rest().values())])

    def log_ratio(self) -> Array:
        names = [name for name in self.layout.diagonals if name in self.names]
        ratios = [jnp.log1p(self._values(k) / shift_of(self.shift, k)).sum() for k in names]
        ratios += [layer.log_ratio() for layer in self._layers().values()]
        return sum(ratios, jnp.zeros((), self.space.dtype))

    def quadratic(self, rows: Gradients) -> Array:
        def outside(example: Gradients) -> Array:
            leaves = example.leaves(rest).items()
            return total(inner(x[0] / rest[name][None], x[0]) for name, x in leaves)

        rest, passes = self._rest(), rows.size[1]
        size = sum(x.size for x in rest.values())
        parts = [map_alone(outside, rows, passes * size)] if rest else []
        for place, layer in self._layers().items():
            outer = rows.outer(place)
            if outer and outer.rows == 1 and outer.terms[0][0].shape[1] == 1:
                parts.append(layer.one_row_quadratic(outer))
            else:
                own = functools.partial(layer.quadratic, place=place)
                parts.append(map_alone(own, rows, passes * layer.inverse.size))
        return total(parts)
