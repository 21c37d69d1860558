"""The norm in which a step is the shortest that fits the batch: `M ≈ (A ⊗ G)^½` for each layer.

`A = ΣΓΓᵀ` and `G = ΣΓᵀΓ` are sums over the layer's rows `Γ`. A parameter that is in no layer has
`M ≈ diag(RᵀR)^½`. In the coordinates `M^½ θ` that norm is the plain one, so a step is solved there.

Such a metric reaches small eigenvalues sooner, and fits noise sooner too: on noisy regressions it
ended 3 to 50 times higher. So its power rises from 0 only as the fit becomes exact.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import kernels, linalg, replicas, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.replicas import AxisName
from jaxcurv._matrices.gradients import Gradients
from jaxcurv._matrices.layout import Place
from jaxcurv._matrices.outer import Outer
from jaxcurv.optim.inputs import Named

# The metric's power at full strength, and each factor's damping as a share of its mean eigenvalue.
POWER, DAMPING = 0.45, 1e-3
# The strength rises from 0 to 1 as `‖ρ‖² / Σ ‖R‖² mean(θ²)` falls between these.
NEAR, EXACT = 1e-5, 1e-7
# The most by which a block's weight in the metric may differ from the usual one.
SPREAD = 30
# A factor is dense up to this size, or up to this share of the rows. Past both, decomposing it
# would cost more than the step, and it is diagonal.
_DENSE, _DENSE_SHARE = 128, 0.25
# The work that padding may add to a batch of decompositions.
_SLACK = 48**3


def _layers(rows: list[Gradients]) -> list[Place]:
    """The blocks that any loss has, with their biases where one has those."""
    found: list[Place] = []
    owners: dict[str, int] = {}
    places = [(i, place) for i, own in enumerate(rows) for place in own.places]
    for i, place in sorted(places, key=lambda x: x[1].bias is None):
        if all(owners.get(region.name, i) == i for region in place.regions):
            owners |= {region.name: i for region in place.regions}
            found.append(place)
    return found


def _by_layer(rows: Gradients, places: list[Place]) -> tuple[list[Outer | Array | None], Named]:
    """Each layer's rows, as outer products or else as matrices, and the other parameters' rows."""
    outers = dict(zip((x.regions for x in rows.places), rows.outers, strict=True))
    reached = {*rows.dense, *(region.name for own in outers for region in own)}
    for place in places:
        # A network's derivative has its last weight, and not the bias.
        if place.bias and place.bias.name not in reached and place.regions[:1] in outers:
            outers[place.regions] = _with_blank_bias(outers.pop(place.regions[:1]))
    known = {place.regions for place in places}
    dense = {*rows.dense, *(region.name for own in outers if own not in known for region in own)}
    for place in [*places, *places]:
        names = {region.name for region in place.regions}
        dense |= names if names & dense else set()
    leaves = rows.leaves(dense)

    def of(place: Place) -> Outer | Array | None:
        if place.weight.name in dense:
            return jax.vmap(jax.vmap(place.take))(leaves)
        return outers.get(place.regions)

    return list(map(of, places)), leaves


def _with_blank_bias(outer: Outer) -> Outer:
    def padded(left: Array) -> Array:
        return jnp.pad(left, [*[(0, 0)] * 4, (0, 1)]) if trees.is_inexact(left) else left

    stack, inputs, outputs = outer.shape
    return Outer(tuple((padded(a), g) for a, g in outer.terms), (stack, inputs + 1, outputs))


def _side(rows: Outer | Array, side: int, dense: bool) -> Array:
    """`A` or `G`. Of outer products it takes each by itself, without their cross terms."""
    if not isinstance(rows, Outer):
        x = rows.swapaxes(-1, -2) if side == 0 else rows
        return linalg.gram(x.swapaxes(2, 3).reshape(-1, x.shape[2], x.shape[4]), dense)
    parts = []
    for term in rows.terms:
        own, other = term[side], term[1 - side]
        squares = other**2 if trees.is_inexact(other) else jnp.ones_like(other, rows.dtype)
        sizes = squares.sum((1, 4) if own.shape[1] < other.shape[1] else 4, keepdims=True)
        if trees.is_inexact(own):
            parts.append(linalg.gram((own * jnp.sqrt(sizes)).reshape(-1, *own.shape[3:]), dense))
        else:
            ids, sizes = (x.reshape(-1, x.shape[3]) for x in jnp.broadcast_arrays(own, sizes))
            blank = jnp.zeros_like(sizes, shape=(rows.shape[0], rows.shape[1 + side]))
            parts.append(blank.at[jnp.arange(len(blank))[None], ids].add(sizes, mode="drop"))
    return total(parts)


def _is_looked_up(rows: Outer | Array, side: int) -> bool:
    return isinstance(rows, Outer) and not all(trees.is_inexact(x[side]) for x in rows.terms)


def _roots(factor: Array, sizes: np.ndarray, strength: Array) -> tuple[Array, Array, Array]:
    """Each matrix's part of `M^-½` and of `M^½`, and the share of its trace that the first leaves.

    Past its size, it holds zeros.
    """
    mean = linalg.trace(factor) / sizes
    values, vectors = linalg.eigh(linalg.scale(factor, linalg.ratio(1, mean)))
    roots = (values + DAMPING) ** (strength * POWER / 2)
    kept = jnp.sum(values / roots**2, 1) / sizes
    if factor.ndim == 2:
        return 1 / roots, roots, kept
    # Only the change from the identity has the eigenvectors' rounding.
    changes = (
        linalg.einsum("sij,sj,skj->sik", vectors, x - 1, vectors) for x in (1 / roots, roots)
    )
    down, up = (linalg.add(x, jnp.ones_like(roots)) for x in changes)
    return down, up, kept


def _all_roots(factors: list[Array], strength: Array) -> list[tuple[Array, ...]]:
    """`_roots` of each. Small ones are padded and taken together, which compiles once."""
    found: dict[int, tuple[Array, ...]] = {}
    for ndim in 2, 3:
        numbers = [i for i, x in enumerate(factors) if x.ndim == ndim]
        for group in kernels.groups([factors[i] for i in numbers], 2 * ndim - 3, _SLACK):
            own = [factors[numbers[i]] for i in group]
            sizes = np.concatenate([[x.shape[1]] * len(x) for x in own]).astype(own[0].dtype)
            down, up, kept = _roots(kernels.together(own), sizes, strength)
            kepts = jnp.split(kept, np.cumsum(list(map(len, own)))[:-1].tolist())
            parts = zip(kernels.apart(down, own), kernels.apart(up, own), kepts, strict=True)
            found.update(zip((numbers[i] for i in group), parts, strict=True))
    return [found[i] for i in range(len(factors))]


def _factors(rows: list[Gradients], places: list[Place], height: int) -> tuple[list, list[str]]:
    """`A` and `G` of each layer and then of each other parameter, and the names of those.

    They are diagonal unless `height`, the number of rows, is given.
    """
    layers, leaves = zip(*(_by_layer(x, places) for x in rows), strict=True)
    factors = []
    for place, found in zip(places, zip(*layers, strict=True), strict=True):
        own, pair = [x for x in found if x is not None], []
        for side, size in enumerate(
            [place.weight.shape[1] + bool(place.bias), place.weight.shape[2]]
        ):
            dense = height > 0 and size <= max(_DENSE, _DENSE_SHARE * height)
            dense &= not any(_is_looked_up(x, side) for x in own)
            pair.append(total(_side(x, side, dense) for x in own))
        factors.append(pair)
    inside = {region.name for place in places for region in place.regions}
    others = sorted({name for own in leaves for name in own} - inside)
    for name in others:
        squares = total(jnp.sum(x[name] ** 2, (0, 1)) for x in leaves if name in x)
        factors.append([squares.reshape(1, -1), jnp.sum(squares).reshape(1, 1)])
    return factors, others


@trees.record
class Metric:
    """`M^-½` and `M^½`: two factors for each of `places`, and the entries of other parameters.

    Attributes:
        strength: From 0, where only the parameters' units are taken out, to 1.
    """

    layers: tuple[list[tuple[Array, Array]], ...]
    entries: tuple[Named, ...]
    strength: Array
    places: tuple[Place, ...] = jax.tree.static()
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = jax.tree.static()

    @classmethod
    def of(
        cls, rows: list[Gradients], params: Named, decay: Array, misfit: Any, axis_name: AxisName
    ) -> "Metric":
        """That of these losses' `rows`, or the plain one if a weight `decay` is above rounding.

        `misfit` is `‖ρ‖²`, or `None` for losses that are not squares, which get no strength.
        """
        places = _layers(rows)
        height = replicas.replica_count(axis_name) * sum(math.prod(x.size) for x in rows)
        factors, others = _factors(rows, places, 0 if misfit is None else height)
        factors = replicas.pmean(factors, axis_name)
        stacks = [len(a) for a, _ in factors]
        traces = jnp.concatenate([linalg.trace(a) for a, _ in factors])
        sizes = np.repeat([a.shape[1] * g.shape[1] for a, g in factors], stacks).astype(
            traces.dtype
        )
        blocks = [x.take(params) for x in places] + [params[k].reshape(1, 1, -1) for k in others]
        weights = jnp.concatenate([jnp.mean(x.astype(traces.dtype) ** 2, (1, 2)) for x in blocks])
        reach = jnp.sum(traces * weights)
        # A gradient that another program computed differs by rounding, which looks like decay.
        wanted = decay <= 4 * jnp.finfo(traces.dtype).eps * traces.sum()
        closeness = jnp.log(
            linalg.ratio(NEAR * reach, 0 * reach if misfit is None else misfit, 1.0)
        )
        strength = wanted * jnp.clip(jnp.nan_to_num(closeness / math.log(NEAR / EXACT)), 0, 1)

        roots = _all_roots([x for pair in factors for x in pair], strength)
        pairs = list(zip(roots[::2], roots[1::2], strict=True))
        kept = jnp.concatenate([a[2] * g[2] for a, g in pairs])
        logs = jnp.log(_scales(traces / sizes, weights, kept, sizes))
        # With no strength, layers of about the usual size are left as they are.
        slack = math.log(SPREAD) * (np.arange(len(sizes)) < len(sizes) - len(others))
        logs -= (1 - strength) * jnp.clip(logs, *np.array([-slack, slack], logs.dtype))
        logs, stops = jnp.where(wanted, logs, 0), np.cumsum(stacks)[:-1].tolist()

        layers, entries, shapes = [], [], dict(rows[0].shapes)
        for i, scales in enumerate(jnp.exp(jnp.stack([logs, -logs]))):
            scaled = zip(pairs, jnp.split(scales, stops), strict=True)
            own = [(linalg.scale(a[i], c), g[i]) for (a, g), c in scaled]
            layers.append(own[: len(places)])
            rest = zip(others, own[len(places) :], strict=True)
            entries.append({name: (a * g).reshape(shapes[name]) for name, (a, g) in rest})
        return cls(tuple(layers), tuple(entries), strength, tuple(places), rows[0].shapes)

    def _times(self, which: int, v: Named, each: Callable = lambda f: f) -> Named:
        entries = self.entries[which]
        found = {k: x * entries[k].astype(x.dtype) if k in entries else x for k, x in v.items()}

        def layers(v: Named) -> Named:
            found = dict(v)
            for place, (a, g) in zip(self.places, self.layers[which], strict=True):
                if place.weight.name in v:
                    place.put(found, linalg.sandwich(a, place.take(v), g))
            return found

        return each(layers)(found)

    def _flat(self, which: int, v: Array) -> Array:
        shapes = dict(self.shapes)
        return trees.ravel(self._times(which, trees.unravel(v, shapes)), shapes).astype(v.dtype)

    def whiten(self, v: Array) -> Array:
        """`M^-½ v`: a gradient in the new coordinates, or a step in the old ones."""
        return self._flat(0, v)

    def colour(self, v: Array) -> Array:
        """`M^½ v`: a step in the new coordinates."""
        return self._flat(1, v)

    def rows(self, rows: Gradients) -> Gradients:
        """`R M^-½`. Outer products stay such, since each of their sides is whitened alone."""
        layers, leaves = _by_layer(rows, list(self.places))
        outers = {}
        for place, own, roots in zip(self.places, layers, self.layers[0], strict=True):
            if isinstance(own, Outer):
                terms = (_whitened(term, roots) for term in own.terms)
                outers[place] = Outer(tuple(terms), own.shape)
        with jax.numpy_rank_promotion("allow"):
            dense = self._times(0, leaves, lambda f: jax.vmap(jax.vmap(f)) if leaves else f)
        return Gradients(tuple(outers.values()), dense, tuple(outers), rows.shapes)


def _whitened(term: tuple[Array, Array], roots: tuple[Array, Array]) -> tuple[Array, Array]:
    sides = list(term)
    for i, root in enumerate(roots):
        if not trees.is_inexact(term[i]):
            picked = root.at[jnp.arange(len(root)).reshape(1, 1, 1, -1, 1), term[i]]
            sides[1 - i] = sides[1 - i] * picked.get(mode="fill", fill_value=0)
        elif root.ndim == 2:
            sides[i] = sides[i] * root[None, None, None]
        else:
            sides[i] = linalg.rotate(sides[i], root)
    return sides[0], sides[1]


def _scales(rows: Array, weights: Array, kept: Array, sizes: np.ndarray) -> Array:
    """The multiplier of each block's rows, from the mean squares of those and of its `weights`.

    A block's share of the kernel is then in proportion to `‖R‖ ‖θ‖`, which has no unit.
    """

    def typical(x: Array) -> Array:
        counted = sizes * (x > 0)
        return jnp.exp(
            linalg.ratio(jnp.sum(counted * jnp.log(jnp.where(x > 0, x, 1))), counted.sum())
        )

    rows, weights = jnp.sqrt(rows), jnp.sqrt(weights)
    own = rows * weights / typical(rows * weights)
    # Weights near zero tell no unit. Where their rows are tiny too, those may be mere rounding.
    least = jnp.minimum(rows / typical(rows), 1 / SPREAD)
    # A small block, such as the first layer, gains by more than its entries' share.
    share = jnp.clip(own, least, SPREAD) * kept / jnp.sqrt(sizes)
    share *= linalg.ratio(sizes.sum(), jnp.sum(sizes * share))
    return linalg.ratio(typical(rows) * jnp.sqrt(linalg.ratio(share, kept)), rows, 1.0)
