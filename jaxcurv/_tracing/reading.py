"""Traces a user's loss function into a `Model`, and checks its parameters and its result."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import unrecognised
from jaxcurv._tracing.graph import build
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.terms import Term, read_terms

# What to do about a loss that has no term with curvature, for who takes its Gauss-Newton matrix.
CONVEX = (
    "If its per-example loss is smooth and convex in the model's outputs, wrap that function in "
    "jaxcurv.losses.convex"
)
_TAKES_A_MODEL = (
    "loss_fn is given the parameters, as an nnx.State, and uses them as a model. Split the model "
    "with graph, params, rest = nnx.split(model, nnx.Param, ...), and start loss_fn with "
    "model = nnx.merge(graph, params, rest)."
)


def check_total(result: Any, has_aux: bool) -> tuple[Array, Any]:
    """Splits what a loss function returned into its scalar and its `aux`."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("has_aux=True, but loss_fn did not return a pair. Return (loss, aux).")
    total, aux = result if has_aux else (result, None)
    if isinstance(total, tuple | list | dict):
        raise TypeError(
            f"loss_fn must return a scalar, but it returned a {type(total).__name__}. "
            "If it returns (loss, aux), pass has_aux=True."
        )
    if not trees.is_inexact(total) or jnp.shape(total) or jnp.iscomplexobj(total):
        found = jax.typeof(total).str_short() if trees.is_array(total) else repr(total)
        raise TypeError(
            f"loss_fn must return a real scalar, but it returned {found}. "
            "Reduce the losses to one floating-point number, with .mean() or .sum()."
        )
    return total, aux


def real_params(params: PyTree) -> dict[str, Any]:
    """The floating-point leaves of `params`, by name."""
    leaves = {k: x for k, x in trees.named_leaves(params).items() if trees.is_inexact(x)}
    if not leaves:
        raise ValueError("params holds no floating-point array. Pass the model's parameters.")
    if names := [
        k for k, x in leaves.items() if jnp.issubdtype(jnp.result_type(x), jnp.complexfloating)
    ]:
        raise TypeError(
            f"These parameters are complex, and jaxcurv's curvature is real:{trees.listing(names)}"
            "Store their real and imaginary parts as two real arrays."
        )
    return leaves


def read_loss(
    loss_fn: Callable, params: PyTree, args: Sequence, has_aux: bool, unbound: Sequence = ()
) -> Model:
    """Traces `loss_fn(params, *args)` without computing it, as if the `unbound` axes had size 1.

    No term gives curvature yet.
    """
    model = _unread(loss_fn, params, args, has_aux, unbound)
    return dataclasses.replace(model, terms=read_terms(model.program, model.params))


def _unread(
    loss_fn: Callable, params: PyTree, args: Sequence, has_aux: bool, unbound: Sequence
) -> Model:
    """`read_loss`, without the terms."""
    floats = real_params(params)
    _, with_floats = trees.select(params, trees.is_inexact)
    others, with_others = trees.select(
        (with_floats([0.0] * len(floats)), tuple(args)), trees.is_array
    )

    def total(floats: list, others: list) -> Array:
        params, args = with_others(others)
        params = trees.select(params, trees.is_inexact)[1](floats)
        try:
            return check_total(loss_fn(params, *args), has_aux)[0]
        except (TypeError, AttributeError) as error:
            if type(params).__name__ == "State" and "State" in str(error):
                raise TypeError(_TAKES_A_MODEL) from error
            raise

    values = [*floats.values(), *others]
    axes = [(name, 1) for name in unbound] or None
    program = build(jax.make_jaxpr(total, axis_env=axes)(list(floats.values()), others))
    nodes = dict(zip(floats, program.inputs, strict=False))
    inputs = dict(zip(program.inputs, values, strict=True))
    return Model(program, nodes, inputs, [], [], axes)


def losses_of(every: list[Term], remedy: str = CONVEX) -> list[Term]:
    """The marked and the recognised terms, once one of them proves to be no penalty."""
    terms = [x for x in every if x.loss]
    if any(x.emit or not x.penalty for x in terms):
        return terms
    others = [x for x in every if not x.loss]
    names = dict.fromkeys(f"`{x.name}`" for x in [x for x in others if not x.penalty] or others)
    cause = f"ends in {' and '.join(list(names)[:3])}" if names else "does not depend on params"
    raise ValueError(
        f"The result of loss_fn {cause}, and has no marked loss and no square, cross-entropy, "
        f"Huber's or Poisson's loss of the model's outputs, so its curvature has nowhere to start. "
        f"{remedy}. For samples drawn from the model, use jaxcurv.losses.score_function."
    )


def trace(
    loss_fn: Callable,
    params: PyTree,
    args: Sequence,
    has_aux: bool,
    unbound: Sequence = (),
    remedy: str = CONVEX,
    wanted: Collection[str] = (),
) -> Model:
    """`read_loss`, with curvature from the marked terms, or else the recognised ones of data.

    Where those would miss one of the `wanted` parameters, unrecognised losses give curvature too.
    """
    model = read_loss(loss_fn, params, args, has_aux, unbound)
    if missed := unrecognised.missed(model, wanted):
        unread = functools.partial(_unread, loss_fn, params, has_aux=has_aux, unbound=unbound)
        model = unrecognised.marked(unread, args, missed)
        return model.only(x for x in losses_of(model.terms, remedy) if not x.penalty)
    terms = losses_of(model.terms, remedy)
    return model.only([x for x in terms if x.emit] or [x for x in terms if not x.penalty])
