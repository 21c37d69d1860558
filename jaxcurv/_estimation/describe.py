"""The table of what each parameter gets."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxcurv._core import replicas, trees
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.arguments import one_batch
from jaxcurv._estimation.dataset import dataset_of
from jaxcurv._estimation.footprint import state_size
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import outline
from jaxcurv._estimation.verify import check_blocks
from jaxcurv._layers import transformed
from jaxcurv._layers.plan import Plan
from jaxcurv._matrices.display import Table, factor_shapes, memory
from jaxcurv._matrices.layout import Place
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.linearity import has_custom_vjp
from jaxcurv._tracing.term_counts import counted_terms


def describe(
    loss_fn: Callable, params: PyTree, *args: Any, verify: bool = False, **options: Any
) -> Table:
    """Tells which block each parameter gets, by tracing `loss_fn` without computing it.

    `params` and `args` may hold `jax.ShapeDtypeStruct`s; a `Dataset` stands for its first batch.
    `options` are those of `fisher_estimator`, except that unused parameters are listed by default.
    The table prints in a terminal and displays in a notebook, and its `rows` are dictionaries of
    text. So are its `terms`, which list the loss's. Its note gives the size of `kfac`'s state for
    the parameters that `wrt` selects. Where only an unrecognised loss depends on a parameter, the
    block shown is `kfac`'s.

    `verify=True` also computes, at the cost of a few gradients: it checks on this batch that the
    terms rebuild the loss's gradient, and each block each example's. It raises a `ValueError` that
    names the parameters for which they do not.

    >>> import jax.numpy as jnp, jaxcurv, optax
    >>> def loss_fn(p, x):
    ...     return optax.l2_loss((x @ p["w"] + p["b"]) @ jnp.sin(p["v"])).mean()
    >>> params = {"w": jnp.ones((4, 3)), "b": jnp.ones(3), "v": jnp.ones((3, 2))}
    >>> jaxcurv.describe(loss_fn, params, jnp.ones((8, 4)))
    parameter  shape   block            factors    memory  reason
    b          (3,)    Kronecker, in w
    v          (3, 2)  diagonal         diag 6     24 B    it passes through `sin`, not a layer
    w          (4, 3)  Kronecker dense  5×5 ⊗ 3×3  140 B
    164 B in all; max_factor_size=4097
    kfac gives factors to matrices that fall back, as fallback="kronecker" does here.
    kfac's state would take 468 B, 5.6× the parameters.
    <BLANKLINE>
    term     kind        count               curvature
    l2_loss  recognised  the batch's length  yes
    """
    options.pop("compute_params_stats", None)
    settings = Options.given("describe", loss_fn, **{"allow_unused": True, **options})
    settings.any_loss = True
    if settings.axis_name is None:
        data = dataset_of(args)
        args = next(data._pass(False)).open() if data else one_batch(loss_fn, params, args)
    plan = settings.plan(params, args)
    if verify:
        check_blocks(settings, params, args)
    blocks = outline(settings, plan)
    reasons = plan.fallbacks(settings.cap)
    fallback = options.get("fallback", "kronecker")
    for_kfac = dataclasses.replace(settings, fallback=fallback, strict=False)
    kfac_plan = for_kfac.plan(params, args) if _fallen_matrices(plan) else plan
    rows = []
    for name, leaf in trees.named_leaves(params).items():
        own = [block for block in plan.layout.blocks if block.weight.name == name]
        stored = [blocks[block.name] for block in own] or ([blocks[name]] if name in blocks else [])
        notes = [reasons.get(name), *_notes(plan, name, own)]
        rows.append(
            {
                "parameter": name,
                "shape": str(getattr(leaf, "shape", ())),
                "block": _kind(plan, name, own),
                "factors": ", ".join(map(factor_shapes, stored)),
                "memory": memory(jax.tree.leaves(stored)) if stored else "",
                "reason": "; ".join(filter(None, notes)),
            }
        )
    total = memory(jax.tree.leaves(blocks))
    caption = f"{total} in all; max_factor_size={settings.max_factor_size}"
    caption += f"; block_size={settings.block_size}" if settings.block_size else ""
    if count := len(plan.interacting()):
        caption += f"; batch norm mixes the examples' gradients of {count} of the parameters"
    note = "\n".join([*_hints(plan, fallback), state_size(for_kfac, kfac_plan)])
    return Table(caption, rows, note, _terms(settings, params, args, plan))


def _terms(options: Options, params: PyTree, args: tuple, plan: Plan) -> list[dict[str, str]]:
    """A row for each term. Weight decay has one, however many parameters it adds up."""
    unbound = replicas.unbound_axes(options.axis_name)
    counted = counted_terms(options.loss_fn, params, args, options.has_aux, unbound)
    marked, rows = any(term.emit for term in counted), []
    for term, count in counted.items():
        if term.emit or (term.loss and not (term.penalty or marked)):
            curvature = "yes"
        elif term.penalty:
            curvature = "no: it is a penalty, which kfac adds to its damping"
        elif term.loss:
            curvature = "no: the loss has marks, which choose the terms"
        elif plan.model.any_loss and term.name not in [x.name for x in plan.model.unmarked]:
            curvature = "only kfac has a stand-in for it; for the rest, mark it with losses.convex"
        else:
            curvature = "no: it is not a known loss; mark it with losses.convex"
        name = "weight decay" if term.is_decay else term.name if term.loss else f"`{term.name}`"
        row = {"term": name, "kind": term.kind, "count": count or "none", "curvature": curvature}
        rows += [row] if row not in rows or (term.loss and not term.penalty) else []
    return rows


def _fallen_matrices(plan: Plan) -> list[str]:
    fallen = (k for k in plan.layout.diagonals if k in plan.reasons and k not in plan.noisy)
    return [k for k in fallen if transformed.is_matrix(plan.model.params[k].shape)]


def _hints(plan: Plan, fallback: str) -> Iterator[str]:
    """What the model costs for want of a derivative, and what would give it more blocks."""
    if has_custom_vjp(plan.model.program.ops) and not plan.model.transposes():
        yield (
            f"The backward rule of {derivatives.custom_rules(plan.model.program)} loops or has "
            "no derivative, so Gauss-Newton products take a backward pass for each output."
        )
    if _fallen_matrices(plan) and fallback == "kronecker":
        yield 'kfac gives factors to matrices that fall back, as fallback="kronecker" does here.'


def _kind(plan: Plan, name: str, own: list[Place]) -> str:
    if any(block in plan.transformed for block in own):
        return "Kronecker, approximate"
    if own:
        uses = [use for block in own for use in plan.kronecker[block].uses]
        return "Kronecker " + " + ".join(sorted({use.tap.kind for use in uses}))
    hosts = [block.name for block in plan.layout.blocks if block.bias and block.bias.name == name]
    if hosts:
        return "Kronecker, in " + ", ".join(hosts)
    return "diagonal" if name in plan.layout.diagonals else "none"


def _notes(plan: Plan, name: str, own: list[Place]) -> list[str]:
    if _kind(plan, name, own) == "none":
        if name not in plan.model.params:
            return ["it is not floating point"]
        if name not in plan.names:
            return ["wrt leaves it out"]
        if name in plan.outer:
            return ["it enters after the examples' losses are summed; kfac measures its curvature"]
        return [
            "no marked or recognised loss depends on it"
            if name in plan.unused
            else "no gradient reaches it"
        ]
    if any(block in plan.transformed for block in own):
        return ["its factors are the partial traces of its curvature, from its own gradients"]
    uses = [use for block in own for use in plan.kronecker[block].uses]
    notes = []
    if any(map(plan.unmatched, own)):
        notes.append(
            "its rows cannot be matched to examples, so any that they share add noise to G, and "
            "ekfac and jacobian take more passes"
        )
    if any(plan.uses.entered.intersection(use.tap.op.ancestors) for use in uses):
        notes.append("the custom rule around it is taken to be the derivative of its function")
    return notes
