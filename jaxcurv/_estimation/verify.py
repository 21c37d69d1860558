"""Checks a plan on one batch, by identities that hold exactly where K-FAC is an approximation.

For any cotangents `uᵢ` of the examples' outputs, and any numbers `cᵢ`:

- A block's rows give the gradient, `Σ a gᵀ = Σᵢ Jᵢᵀuᵢ`, and entries outside all blocks have none.
- The rows that are credited to example `i` give its own, so weighting them by `cᵢ` gives
  `Σᵢ cᵢ Jᵢᵀuᵢ`. With random `c`, one backward pass checks every example.
- The traced graph, on which all of this is computed, has the gradient of the user's function.
- A recognised term's loss, with its weights and labels, has the gradient of what was written.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._estimation.estimator import as_arrays, own_params
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes, by_step
from jaxcurv._layers.linear import Linear, Rows, indices
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing.evaluate import rerun
from jaxcurv._tracing.graph import walk
from jaxcurv._tracing.model import Model

_GRAPH = "the traced graph's gradient is not that of loss_fn"
_TERMS = "the recognised terms do not rebuild the gradient"
_TOTAL = "its block does not rebuild the gradient"
_EXAMPLES = "its block does not rebuild each example's gradient"


def _outer_sum(passes: Passes, use: Linear, rows: Rows, c: Array) -> tuple[Array, Array]:
    """`Σ c a gᵀ` over a use's rows, and the sum of the terms' squared norms."""
    if passes.plan.row_examples(use) is None:
        rows = by_step(use, rows)
    else:
        rows = passes.by_example(use, rows)
        rows = rows._replace(g=c[:, None, None, None].astype(rows.g.dtype) * rows.g)
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), rows)
    squares = jnp.sum(rows.g**2, -1)
    if not use.tap.lookup:
        size = jnp.sum(jnp.sum(rows.a**2, -1) * squares)
        return linalg.einsum("rsi,rso->sio", rows.a, rows.g), size
    _, stack, outputs = rows.g.shape
    table = jnp.zeros_like(rows.g, shape=(stack, use.tap.width, outputs))
    return table.at[jnp.arange(stack)[None], indices(rows)].add(rows.g), squares.sum()


def rebuild(passes: Passes, caught: list, c: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """`Σᵢ cᵢ gradientᵢ` of each tapped parameter, from one pass's sinks; and the size of its terms.

    Rows that belong to no one example are not weighted.
    """
    plan, sinks = passes.plan, dict(zip(passes.tapped.stacked, caught, strict=True))
    names = [name for name in plan.names if name not in plan.probed]
    gradients = {k: jnp.zeros(plan.model.params[k].shape, plan.dtype(k)) for k in names}
    sizes = {name: jnp.zeros((), x.dtype) for name, x in gradients.items()}
    for place, terms in plan.kronecker.items():
        total = place.take(gradients)
        for use in terms.uses:
            part, size = _outer_sum(passes, use, sinks[use.tap], c)
            part = part.mT if use in terms.transposed else part
            total += jnp.pad(part, [(0, 0), (0, total.shape[1] - part.shape[1]), (0, 0)])
            sizes |= {region.name: sizes[region.name] + size for region in place.regions}
        place.put(gradients, total)
    for name, uses in plan.elementwise.items():
        like = gradients[name]
        each = sum(use.scatter(sinks[use].astype(like.dtype), like.size) for use in uses)
        each = c[:, None].astype(like.dtype) * each
        gradients[name], sizes[name] = each.sum(0).reshape(like.shape), jnp.sum(each**2)
    return gradients, {name: jnp.sqrt(x) for name, x in sizes.items()}


def kept_apart(plan: Plan) -> list[str]:
    """The parameters for which the taps claim to know each example's own gradient."""
    shared = [x.name for place in plan.kronecker if plan.unmatched(place) for x in place.regions]
    others = {*shared, *plan.probed, *plan.interacting()}
    return [name for name in plan.names if name not in others]


def _terms(model: Model, options: Options) -> Iterator[tuple]:
    """The recognised terms' gradients, from their losses, weights and labels, and by autodiff."""
    terms = [term for term in model.terms if term.match]
    if not terms:
        return
    model, x = model.only(terms), model.param_values
    outputs, pull, targets = jax.vjp(model.outputs, x, has_aux=True)
    targets, weights = (
        model.with_labels(targets, options.axis_name),
        model.weights(options.axis_name),
    )
    each = zip(model.marks, weights, outputs, targets, strict=True)
    seeds = [modes.weigh(w, mark.loss.gradient(y, *own)) for mark, w, y, own in each]
    found, sizes = (pull(list(map(typed_like, y, outputs)))[0] for y in (seeds, map(abs, seeds)))
    sizes = {name: jnp.sqrt(jnp.sum(y**2)) for name, y in sizes.items()}
    yield _TERMS, found, jax.grad(model.part(terms))(x), sizes


def _comparisons(options: Options, plan: Plan, params: PyTree, args: tuple) -> Iterator[tuple]:
    """What is compared, the gradients found and expected, and the sizes of their terms."""
    model, total = plan.model, rerun(lambda x: options.total(trees.with_leaves(params, x), args)[0])
    graph = jax.grad(lambda x: model.total(x)[0])
    yield _GRAPH, graph(model.param_values), jax.grad(total)(model.param_values), {}
    passes = Passes(options, plan, None, by_example=True)
    outputs, plain = jax.vjp(lambda x: model.outputs(x)[0], model.param_values)

    yield from _terms(plan.model, options)

    def expected(seeds: list[Array]) -> dict[str, Array]:
        return plain(list(map(typed_like, seeds, outputs)))[0]

    keys = iter(jax.random.split(jax.random.key(0), 1 + len(outputs)))
    c = jax.random.normal(next(keys), (plan.examples,))
    # Padding may hold anything, and the estimator sends nothing back to it either.
    pairs = zip(passes.weights, outputs, strict=True)
    noise = [modes.weigh(jnp.sign(w), jax.random.normal(next(keys), y.shape)) for w, y in pairs]
    rebuilt = replicated(functools.partial(rebuild, passes))
    for count in sorted({mark.examples for mark in model.marks}):
        seeds = [x * (mark.examples == count) for mark, x in zip(model.marks, noise, strict=True)]
        caught = list(passes.pull_back(seeds)[1].values())
        found, sizes = rebuilt(caught, jnp.ones_like(c))
        yield _TOTAL, found, expected(seeds), sizes
        marked = zip(model.marks, seeds, strict=True)
        seeds = [x * modes.along_examples(mark, c[: mark.examples], x.ndim) for mark, x in marked]
        found, sizes = rebuilt(caught, c)
        yield _EXAMPLES, {name: found[name] for name in kept_apart(plan)}, expected(seeds), sizes


def _errors(options: Options, params: PyTree, args: tuple) -> dict[str, dict[str, list[Array]]]:
    """For each identity and parameter: the error, the gradient's norm and what rounding allows."""
    params = own_params(params, options.axis_name)
    plan = options.plan(params, args)
    if plan.model.forward_only:  # Then no block is read off a tap.
        return {}
    live = plan.model.live
    nodes = [x for op in walk(plan.model.program.ops) if op in live for x in op.outputs]
    eps = max(float(jnp.finfo(x.aval.dtype).eps) for x in nodes if x.inexact)

    def norm(x: Array) -> Array:
        return jnp.sqrt(jnp.sum(x.astype(linalg.statistics_dtype(x.dtype)) ** 2))

    errors: dict = defaultdict(lambda: defaultdict(list))
    for identity, found, expected, sizes in _comparisons(options, plan, params, args):
        # A gradient that is zero in exact arithmetic is left with the rounding of larger ones.
        floor = 8 * eps * functools.reduce(jnp.maximum, map(norm, expected.values()))
        for name, x in found.items():
            size = norm(expected[name])
            allowed = eps**0.5 * jnp.maximum(size, sizes.get(name, 0)) + floor
            errors[identity][name].append(jnp.stack([norm(x - expected[name]), size, allowed]))
    return {identity: dict(own) for identity, own in errors.items()}


def check_blocks(options: Options, params: PyTree, args: tuple) -> None:
    """Raises unless the blocks of `params` agree with plain autodiff on this batch."""
    leaves = jax.tree.leaves((params, args))
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in leaves):
        raise ValueError(
            "verify=True computes with params and the batch, but some of them have no values. "
            "Pass real arrays, outside jax.jit."
        )
    options = dataclasses.replace(options, mode="empirical", rows="all", strict=False)
    # The batch is checked as that of one replica.
    axis_names = replicas.axis_names(options.axis_name)

    def on_one_replica(params: PyTree, args: tuple) -> Any:
        compute = functools.partial(_errors, options, params, args)
        for name in axis_names:
            compute = jax.vmap(compute, axis_name=name, axis_size=1)
        return compute()

    with jax.default_matmul_precision("highest"):
        errors = jax.device_get(trees.jit_arrays(on_one_replica)(as_arrays(params), args))
    faults: dict[str, str] = {}
    spoiled = set()
    for identity in _GRAPH, _TERMS, _TOTAL, _EXAMPLES:
        for name, results in errors.get(identity, {}).items():
            for error, size, allowed in (x.ravel().tolist() for x in results):
                if not math.isfinite(size):
                    spoiled.add(name)
                elif not error <= allowed:
                    line = f"{name}: {identity} (an error of {error:.2g} in a norm of {size:.2g})"
                    faults.setdefault(name, line)
    if spoiled:
        raise ValueError(
            "verify=True cannot check this batch, since these gradients are not finite:"
            f"{trees.listing(sorted(spoiled))}Look for NaN or infinity in params and in the batch."
        )
    if faults:
        raise ValueError(
            f"verify=True, and these parameters disagree with plain autodiff:"
            f"{trees.listing(list(faults.values()))}Their curvature would be wrong. Leave them out "
            "with wrt or spell their layers another way, and report the model to jaxcurv."
        )
