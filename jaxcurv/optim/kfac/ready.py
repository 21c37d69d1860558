"""Gives the estimator's factors the blocks that the optimizer's state has, where the two differ."""

from collections.abc import Callable, Collection

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._estimation.options import Options
from jaxcurv._layers import transformed
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Diagonal, Kronecker
from jaxcurv._matrices.factors import Factors
from jaxcurv._matrices.layout import Layout


def conformed(
    factors: Factors, names: Collection[str], options: Options, plan: Callable[[], Plan]
) -> Factors:
    """The blocks of the parameters `names`, as an optimizer with these `options` keeps them."""
    if not isinstance(factors, Factors):
        raise TypeError(
            f"factors is a {type(factors).__name__}. Pass the `factors` of what "
            "jaxcurv.fisher_estimator returns, or a sum or mean of them."
        )
    factors = _among(factors if options.experts else _without_experts(factors), names)
    shapes = (factors.space.floats[name].shape for name in factors.layout.diagonals)
    if options.fallback == "kronecker" and any(map(transformed.is_matrix, shapes)):
        return _with_transformed(factors, plan(), options.cap)
    return factors


def _among(factors: Factors, names: Collection[str]) -> Factors:
    blocks = tuple(block for block in factors.layout.blocks if block.weight.name in names)
    diagonals = tuple(name for name in factors.layout.diagonals if name in names)
    if hidden := [x.bias.name for x in blocks if x.bias and x.bias.name not in names]:
        raise ValueError(
            f"factors holds biases that are hidden from this optimizer:{trees.listing(hidden)}"
            "Estimate them with the optimizer's mask as wrt."
        )
    own = {name: factors.blocks[name] for name in (*(block.name for block in blocks), *diagonals)}
    return Factors(own, Layout(blocks, diagonals), factors.space)


def _without_experts(factors: Factors) -> Factors:
    """`factors` with only the diagonal of each parameter that holds routed experts."""
    layout, stored = factors.layout, dict(factors.blocks)
    names = sorted({place.weight.name for place in layout.blocks if place.routed})
    dropped = [place for place in layout.blocks if place.weight.name in names]
    diagonals: dict[str, Array] = {}
    for place in dropped:
        block = Kronecker.load(stored.pop(place.name))
        for region in place.regions:
            shape = factors.space.floats[region.name].shape
            diagonals.setdefault(region.name, jnp.zeros(shape, block.g.dtype))
        place.put(diagonals, block.entries())
    stored |= {name: Diagonal(x).store() for name, x in diagonals.items()}
    kept = tuple(place for place in layout.blocks if place not in dropped)
    return Factors(stored, Layout(kept, (*layout.diagonals, *diagonals)), factors.space)


def _with_transformed(factors: Factors, plan: Plan, cap: linalg.Cap) -> Factors:
    """A transformed weight's diagonal becomes the Kronecker block with the same partial traces."""
    layout, stored = factors.layout, dict(factors.blocks)
    places = [place for place in plan.transformed if place.name in layout.diagonals]
    for place in places:
        entries = place.take({place.name: Diagonal.load(stored[place.name]).diagonal})
        left, right = (
            linalg.add(jnp.zeros((len(x), *cap.shape(x.shape[1])), x.dtype), x)
            for x in (entries.sum(2), entries.sum(1))
        )
        stored[place.name] = sums.store(transformed.as_sums(left, right, plan.transformed[place]))
    rest = tuple(name for name in layout.diagonals if name not in {x.name for x in places})
    return Factors(stored, Layout((*layout.blocks, *places), rest), factors.space)
