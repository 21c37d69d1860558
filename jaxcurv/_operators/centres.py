"""Centres a data set's scores on their mean over all of it, though batches come one at a time.

With `W = Σw` and `m = Σ w ∇log_density`, a batch's centred matrix is its plain one less `m mᵀ / W`.
Plain matrices, `m` and `W` all add over batches, so the term is put back first and taken off last.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.options import Options

Centre = tuple[dict[str, Array], Array]


def centres(options: Options, params: PyTree, args: tuple) -> list[Centre]:
    """`(m, W)` for each centred loss, and for its imaginary part."""
    model = options.trace(params, args)
    if not any(mark.loss.centered for mark in model.marks):
        return []
    x = {name: model.param_values[name] for name in options.selected(params)}
    outputs, pull = jax.vjp(lambda x: model.outputs(x)[0], x)
    found = []
    for i, (mark, y, w) in enumerate(zip(model.marks, outputs, model.weights(), strict=True)):
        w = modes.root_weight(w) ** 2
        for part in range(y.shape[-1] if mark.loss.centered else 0):
            seeds = [jnp.zeros_like(z) for z in outputs]
            seeds[i] += modes.weigh(w, jnp.zeros_like(y).at[..., part].set(1))
            found.append((pull(seeds)[0], w.sum()))
    return found


def shifted(
    product: dict[str, Array], v: dict[str, Array], means: list[Centre], sign: int
) -> dict[str, Array]:
    """`product + sign · Σ m mᵀv / W`."""
    for m, weight in means:
        share = sign * linalg.ratio(sum(jnp.sum(x * v[k]) for k, x in m.items()), weight)
        product = product | {k: product[k] + (share * x).astype(v[k].dtype) for k, x in m.items()}
    return product
