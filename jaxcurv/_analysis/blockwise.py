"""Block-diagonal curvature plus a prior, solved exactly in the blocks' eigenbases."""

import functools
import math
from collections import Counter
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._analysis.priors import Prior, precision_of
from jaxcurv._core.linalg import einsum
from jaxcurv._estimation.rows import Gradients
from jaxcurv._matrices import blocks
from jaxcurv._matrices.blocks import Eigen
from jaxcurv._matrices.factors import Eigenfactors
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer, map_in_pieces, total


class _Layer:
    """A Kronecker block plus a precision `λ` for its weight and another for its bias.

    The bias is the block's last input. So in the eigenbasis the sum is, for each output,
    `D + δuuᵀ`: `D` is the eigenvalues plus `λ`, `δ` the bias's excess over `λ`, and `u` that
    input's coordinates. Its determinant is `c det D` with `c = 1 + δuᵀD⁻¹u`, and by Sherman and
    Morrison its inverse is `D⁻¹ − (δ / c) D⁻¹uuᵀD⁻¹`.
    """

    def __init__(self, block: Eigen, place: Place, prior: Prior) -> None:
        self.block, values = block, block.eigenvalues
        weight = precision_of(prior, place.weight.name)
        self.inverse = 1 / (values + weight)
        self.log_ratio = jnp.log1p(values / weight).sum()
        self.apart = place.bias is not None and isinstance(prior, dict)
        if place.bias and self.apart:
            bias, (stack, inputs, _) = precision_of(prior, place.bias.name), block.shape
            last = jax.nn.one_hot(jnp.full(stack, inputs - 1), inputs, dtype=values.dtype)
            u = block.rotate_inputs(last)
            self.u = u[:, :, None] / jnp.linalg.norm(u, axis=1)[:, None, None]
            # As a mean of positive ratios, `c` cannot cancel to zero.
            self.c = jnp.sum(self.u**2 * (values + bias) * self.inverse, 1)
            self.excess = bias - weight
            self.log_ratio += jnp.log(self.c * (weight / bias)).sum()

    def draw(self, noise: Array) -> Array:
        """Turns standard normal noise into a draw whose precision is this matrix."""
        x = self.block.apply(lambda _: jnp.sqrt(self.inverse), noise)
        if not self.apart:
            return x
        gain = -self.excess / (self.c + jnp.sqrt(self.c))
        bias = jnp.zeros_like(x).at[:, -1].set(x[:, -1])
        return x + self.block.apply(lambda _: gain[:, None] * self.inverse, bias)

    def one_row_covariance(self, outer: Outer) -> Array:
        """`(n, k, k)`, where an example's gradients are all `a gᵀ` with one `a`."""
        a, g = outer.factors()
        a, g = self.block.rotate_inputs(a[:, 0, 0]), self.block.rotate_outputs(g[:, :, 0])
        weights = einsum("nsi,sio->nso", a**2, self.inverse)
        if self.apart:
            overlap = einsum("nsi,sio->nso", a, self.u * self.inverse)
            weights -= (self.excess / self.c)[None] * overlap**2
        return einsum("nkso,nlso->nkl", g * weights[:, None], g)

    def covariance(self, example: Gradients, place: Place) -> Array:
        """`(k, k)`, for the rows of one example."""
        outer = example.outer(place)
        # Few rows are cheaper to rotate than their gradient; many are not.
        if outer and outer.rows < min(outer.shape[1:]):
            a, g = outer.factors()
            rotated = self.block.rotate_inputs(a), self.block.rotate_outputs(g)
            x = Outer((rotated,), outer.shape).matrices()[0]
        else:
            x = jax.vmap(self.block.rotate)(example.matrices(place)[0])
        solved = x * self.inverse[None]
        if not self.apart:
            return _inner(solved, x)
        overlap = jnp.sum(self.u[None] * solved, 2)
        return _inner(solved, x) - _inner((self.excess / self.c)[None] * overlap, overlap)


def _inner(x: Array, y: Array) -> Array:
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    # A plain sum fuses with what made its terms.
    return jnp.sum(x * y, 1, keepdims=True) if len(x) == 1 else einsum("kp,lp->kl", x, y)


class BlockPrecision:
    """`H + Λ` for block-diagonal `H`. Entries outside its blocks have the prior alone.

    Attributes:
        log_ratio: `logdet(I + Λ⁻¹H)`.
    """

    def __init__(self, matrix: Eigenfactors, prior: Prior) -> None:
        self.prior, layout = prior, matrix.layout
        self.layers = {
            x: _Layer(Eigen.load(matrix.blocks[x.name]), x, prior) for x in layout.blocks
        }
        self.diagonals = {
            name: blocks.load(matrix.blocks[name]).eigenbasis().eigenvalues
            for name in layout.diagonals
        }
        ratios = [jnp.log1p(x / precision_of(prior, k)).sum() for k, x in self.diagonals.items()]
        ratios += [layer.log_ratio for layer in self.layers.values()]
        self.log_ratio = sum(ratios, jnp.zeros((), matrix.space.dtype))

    def _outside_layers(self, name: str) -> Array:
        return precision_of(self.prior, name) + self.diagonals.get(name, 0)

    def draw(self, key: Array, noise: dict[str, Array]) -> dict[str, Array]:
        """A draw of covariance `(H + Λ)⁻¹`, from standard normal `noise`. It needs no more."""
        drawn = {k: x * jax.lax.rsqrt(self._outside_layers(k)) for k, x in noise.items()}
        for place, layer in self.layers.items():
            place.put(drawn, layer.draw(place.take(noise)))
        return drawn

    def covariance(self, rows: Gradients) -> Array:
        """`J (H + Λ)⁻¹ Jᵀ` for each example's rows `J`: `(n, k, k)`."""
        shapes, parts = dict(rows.shapes), []

        def by_example(f: Callable[[Gradients], Array], size: int) -> Array:
            def one(example: Gradients) -> Array:
                return f(jax.tree.map(lambda x: x[None], example))

            return map_in_pieces(one, rows, rows.size[1] * size)

        covered: Counter[str] = Counter()
        for place, layer in self.layers.items():
            if place.weight.name not in shapes:
                continue
            covered.update({region.name: math.prod(region.shape) for region in place.regions})
            outer = rows.outer(place)
            if outer and outer.rows == 1 and outer.terms[0][0].shape[1] == 1:
                parts.append(layer.one_row_covariance(outer))
            else:
                own = functools.partial(layer.covariance, place=place)
                parts.append(by_example(own, layer.inverse.size))
        if rest := {k: shape for k, shape in shapes.items() if covered[k] < math.prod(shape)}:
            own = functools.partial(self._rest_covariance, rest)
            parts.append(by_example(own, sum(map(math.prod, rest.values()))))
        return total(parts)

    def _rest_covariance(self, names: dict[str, tuple], example: Gradients) -> Array:
        """`(k, k)`, from the entries that lie in no Kronecker block."""
        parts = []
        for name, x in example.leaves(names).items():
            variance = jnp.ones(names[name], x.dtype) / self._outside_layers(name)
            for region in (r for place in self.layers for r in place.regions if r.name == name):
                variance = region.put(variance, jnp.zeros(region.shape))
            parts.append(_inner(x[0] * variance[None], x[0]))
        return total(parts)
