"""Products with one batch's Hessian, Gauss-Newton matrix and Fisher.

Each function does the work that does not depend on the vector, and returns the linear map.
"""

from collections import defaultdict
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import compat, linalg, replicas, trees
from jaxcurv._core.sharding import sharded_like, typed_like
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.estimator import own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import sum_over
from jaxcurv._matrices.base import Product
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.evaluate import rerun
from jaxcurv._tracing.graph import build
from jaxcurv._tracing.linearity import check_linear, has_custom_vjp
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import real_params
from jaxcurv._tracing.terms import Mark


def hessian_product(options: Options, params: PyTree, args: tuple, key: None) -> Product:
    """`v ↦ ∇²(total) v`."""
    params = own_params(params, options.axis_name)
    floats = real_params(params)
    x = {name: floats[name] for name in options.selected(params)}
    total = rerun(lambda x: options.total(trees.with_leaves(params, x), args)[0])
    program = build(jax.make_jaxpr(total)(x))
    if derivatives.has_loop(program.ops) and derivatives.is_forward_only(total, x):

        def forward_twice(v: dict[str, Array]) -> dict[str, Array]:
            slope = derivatives.with_reverse_mode(lambda x: jax.jvp(total, (x,), (v,))[::-1])
            return jax.grad(slope, has_aux=True)(x)[0]

        return _over_replicas(forward_twice, x, options)
    if not has_custom_vjp(program.ops):
        return _over_replicas(jax.linearize(jax.grad(total), x)[1], x, options)
    loss, pullback = jax.vjp(total, x)
    check_linear(pullback, loss)
    if derivatives.works(lambda x: jax.vjp(jax.grad(total), x)[1](x), x):
        transpose = jax.vjp(jax.grad(total), x)[1]
        return _over_replicas(lambda v: transpose(v)[0], x, options)

    def over_reverse(v: dict[str, Array]) -> dict[str, Array]:
        return jax.jvp(jax.grad(total), (x,), (v,))[1]

    # Forward mode through a `custom_vjp` is traced without complaint, and fails only later.
    if derivatives.works(over_reverse, x) and not any(
        "custom_lin" in compat.primitives_within(op.eqn)
        for op in build(jax.make_jaxpr(over_reverse)(x)).ops
    ):
        return _over_replicas(over_reverse, x, options)
    raise derivatives.refusal(program, "so there is no Hessian. Use ggn, or another rule")


def fisher_product(options: Options, params: PyTree, args: tuple, key: Array | None) -> Product:
    """`v ↦ Jᵀ M J v`, where `M` is the sum of the outer products of the mode's `√w · s`."""
    model = options.trace(own_params(params, options.axis_name), args)
    return gauss_newton_product(options, model, options.selected(params), key)


def gauss_newton_product(
    options: Options, model: Model, names: Collection[str], key: Array | None
) -> Product:
    """The same for the marks of a traced `model`, over the parameters `names`."""
    mode, axis_name = options.kind, options.axis_name
    modes.check_marks(mode, model.marks)
    x = {name: model.param_values[name] for name in names}
    outputs, targets, push, pull = derivatives.linearize(model.outputs, x)
    if mode.needs == "gradient":
        targets = model.with_labels(targets, axis_name)
    wide = [y.astype(linalg.statistics_dtype(y.dtype)) for y in outputs]
    weights = model.weights(axis_name)
    roots = [modes.root_weight(w) for w in weights]

    def score(mark: Mark, root: Array, u: Array) -> Array:
        """`w · u`, which a score function's curvature gives in every mode."""
        w, axes = root * root, range(root.ndim)
        if mark.loss.centered:
            u = u.astype(linalg.statistics_dtype(u.dtype))
            mean = linalg.ratio(*replicas.pmean((modes.weigh(w, u).sum(axes), w.sum()), axis_name))
            u = u - jnp.broadcast_to(mean, u.shape)
        return modes.weigh(w, u)

    def exact(tangents: list[Array]) -> list[Array]:
        results = []
        for mark, y, others, w, u in zip(model.marks, wide, targets, roots, tangents, strict=True):
            root = getattr(mark.loss, mode.needs)(y, *others)
            (half,) = jax.vjp(root, y)[1](jnp.zeros_like(y) + u)
            results.append(modes.weigh(w * w, root(half)))
        return results

    def sampled(tangents: list[Array]) -> list[Array]:
        replica = replicas.replica_index(axis_name)
        directions = modes.directions(mode, model.marks, outputs, targets, key, replica)
        count = modes.count_passes(mode, model.marks, options.num_samples)

        def one_pass(index: Array) -> list[Array]:
            return _project(model.marks, list(map(modes.weigh, roots, directions(index))), tangents)

        return [total / count for total in sum_over(count, one_pass)]

    def product(v: dict[str, Array]) -> dict[str, Array]:
        tangents = push(v)
        results = (exact if mode.exact else sampled)(tangents)
        for i, mark in enumerate(model.marks):
            results[i] = score(mark, roots[i], tangents[i]) if mark.loss.scored else results[i]
        return pull(list(map(typed_like, results, outputs)))

    return _over_replicas(product, x, options)


def _project(marks: list[Mark], seeds: list[Array], tangents: list[Array]) -> list[Array]:
    """`s sᵀ u` for each example, whose `s` spans all the marks that have as many examples."""
    overlaps: dict[int, Array] = defaultdict(int)  # type: ignore[arg-type]
    for mark, s, u in zip(marks, seeds, tangents, strict=True):
        axes = [axis for axis in range(s.ndim) if axis != mark.example_axis]
        overlaps[mark.examples] += jnp.sum(s * u, axes) * (not mark.loss.scored)
    pairs = zip(marks, seeds, strict=True)
    return [s * modes.along_examples(mark, overlaps[mark.examples], s.ndim) for mark, s in pairs]


def _over_replicas(product: Product, x: dict[str, Array], options: Options) -> Product:
    """From one replica's product over the parameters `x` to the mean one, over all parameters."""

    def whole(v: dict[str, Array]) -> dict[str, Array]:
        # These zeros give the vector the parameters' sharding, and make it the replica's own. They
        # are not constants, since JAX 0.10.2 on a CPU can miscompile a product with a filled array.
        own = product({name: 0 * jnp.sign(p) + v[name].astype(p.dtype) for name, p in x.items()})
        mean = replicas.pmean({k: y.astype(v[k].dtype) for k, y in own.items()}, options.axis_name)
        return {
            name: sharded_like(mean[name], jax.typeof(y)) if name in x else jnp.zeros_like(y)
            for name, y in v.items()
        }

    return whole
