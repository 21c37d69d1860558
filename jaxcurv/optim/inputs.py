"""Turns what optax hands to `init` and `update` into named arrays, for any optimizer."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv._core import checks, kernels, linalg, replicas, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.estimator import as_arrays
from jaxcurv._estimation.options import selection
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import real_params

Named = dict[str, Array]


def check_args(name: str, args: Any) -> tuple:
    """`args` as a tuple, or an error about the argument `name`."""
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"{name} is a {type(args).__name__}. Pass a tuple of the arguments that follow params "
            f"in loss_fn, such as {name}=(x, y) or {name}=(batch,)."
        )
    return tuple(args)


def required(params: PyTree) -> PyTree:
    """`params`, which optax lets callers leave out."""
    if params is None:
        raise ValueError("params is missing. Call tx.update(grads, state, params, loss_args=...).")
    return params


def as_gradient(leaf: Any) -> Any:
    """A leaf of the gradients as an array; integer parameters have gradients of no dtype."""
    if getattr(leaf, "dtype", None) == jax.dtypes.float0:
        return np.zeros(leaf.shape, bool)
    return jnp.asarray(leaf) if isinstance(leaf, float) else leaf


def floats(tree: PyTree, params: PyTree = None, without: Collection[str] = ()) -> dict[str, Array]:
    """The floating-point leaves of `tree` by name, in float32 at least, which must fit `params`."""

    def kept(tree: PyTree) -> dict[str, Any]:
        return {name: x for name, x in real_params(tree).items() if name not in without}

    leaves = kept(tree)
    if params is not None:
        wanted = trees.shapes_of(kept(params))
        leaves = trees.matching_leaves(leaves, wanted, "grads", "params")
    dtypes = {name: linalg.statistics_dtype(jnp.result_type(x)) for name, x in leaves.items()}
    # An empty array needs no update, and orbax could not save its momentum.
    return {name: jnp.asarray(x, dtypes[name]) for name, x in leaves.items() if np.size(x)}


def frozen_names(frozen: PyTree, params: PyTree) -> list[str]:
    """The parameters that the mask `frozen` selects."""
    return [] if frozen is None else selection("frozen", frozen, required(params))


def like(grads: PyTree, updates: Mapping[str, Array]) -> PyTree:
    """`updates` in the structure and dtypes of `grads`, with zeros for all other parameters."""
    leaves = real_params(grads).items()
    found = [updates[k].astype(x.dtype) if k in updates else jnp.zeros_like(x) for k, x in leaves]
    return trees.fill(grads, found)


def whole_params(params: PyTree, whole: PyTree, remedy: str) -> PyTree:
    """All the parameters that the loss needs, of which optax may have hidden some in `params`."""
    if whole is not None:
        return as_arrays(whole)
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    if any(isinstance(x, optax.MaskedNode) for x in leaves):
        raise ValueError(
            "optax.masked or optax.partition hides some parameters from this optimizer, and "
            f"loss_fn needs them all. {remedy}"
        )
    return as_arrays(required(params))


def scored_weights(model: Model, axis_name: replicas.AxisName) -> list[Array]:
    """This replica's weights of the losses that `losses.score_function` marks."""
    pairs = zip(model.marks, model.weights(axis_name), strict=True)
    return [w for mark, w in pairs if mark.loss.scored]


def check_weights(model: Model) -> None:
    """Raises if the example, where it has values, gives a recognised loss a negative weight."""
    terms = [mark.term for mark in model.marks if mark.term.factors]
    values = list(model.values.values())
    outlines = any(isinstance(x, jax.ShapeDtypeStruct) for x in values)
    if not terms or model.axis_env or outlines or trees.is_traced(values) or kernels.is_staging():
        return

    @kernels.jit
    def are_signed(values: list) -> list[Array]:
        own = dataclasses.replace(model, values=dict(zip(model.values, values, strict=True)))
        return [w.min() < -1e-3 * w.max() for w in own.only(terms).weights()]

    for term, signed in zip(terms, are_signed(values), strict=True):
        if not trees.is_traced(signed) and signed:
            raise ValueError(
                f"On example_args, loss_fn gives some of its {term.name} a negative weight, so it "
                "has no minimum. If those weights are returns or energies, write "
                "jaxcurv.losses.score_function(log_density, cost) in place of the product. If they "
                "are meant, take the loss from jaxcurv.losses; they then add no curvature."
            )


def transformation(
    init: Callable, step: Callable[..., tuple[Named, Any]], frozen: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Puts optax's interface on `step(named grads, state, params, loss_args, factors, whole)`."""

    @trees.jit_arrays
    def compiled(
        real_step: Any, grads: PyTree, state: Any, params: PyTree, *given: Any
    ) -> tuple[Named, Any]:
        named = floats(grads, params, frozen_names(frozen, params))
        if real_step is None:
            return step(named, state, params, *given)
        checks.shape("real_step", real_step, (), "Pass one boolean.")
        idle = jax.tree.map(jnp.zeros_like, named), state
        return lax.cond(real_step, lambda: step(named, state, params, *given), lambda: idle)

    def update(
        grads: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        loss_args: tuple | None = None,
        factors: Any = None,
        loss_params: PyTree = None,
        real_step: ArrayLike | None = None,
        **for_other_links: Any,
    ) -> tuple[PyTree, Any]:
        real = jax.tree.map(as_gradient, grads)
        updates, state = compiled(real_step, real, state, params, loss_args, factors, loss_params)
        return like(real, updates), state

    def start(params: PyTree) -> Any:
        # As with optax's own optimizers, the parameters' shapes are enough.
        shapes, with_shapes = trees.select(params, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        state = init(with_shapes(list(map(jnp.zeros_like, shapes))) if shapes else params)
        # Where each device trains a model of its own, the whole state is its own too.
        return replicas.vary_like(state, [x for x in jax.tree.leaves(params) if trees.is_traced(x)])

    return optax.GradientTransformationExtraArgs(start, update)  # type: ignore[arg-type]


def check_state(stored: PyTree, expected: PyTree) -> None:
    """Raises unless a part of the state has the names and shapes of `expected`."""
    found, wanted = trees.shapes_of(stored), trees.shapes_of(expected)
    faults = [
        f"{name}: {found.get(name, 'absent')} in the state, {wanted.get(name, 'absent')} here"
        for name in wanted | found
        if found.get(name) != wanted.get(name)
    ]
    if faults:
        raise ValueError(
            f"state does not fit this model:{trees.listing(faults)}Pass a state that init made "
            "for the same parameters, loss function and options. Before 0.4, kfac's defaults "
            'were experts=False and fallback="diagonal".'
        )
