"""The estimator's options, which the optimizer and `describe` share, and their checks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxcurv._core import checks, replicas, trees
from jaxcurv._core.linalg import Cap
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation import modes
from jaxcurv._layers.lengths import find_spans
from jaxcurv._layers.plan import Plan
from jaxcurv._tracing.model import Model
from jaxcurv._tracing.reading import CONVEX, check_total, real_params, trace

MAX_FACTOR_SIZE = 4097
_WITH_ANOTHER_MODE = (
    f'{CONVEX} and pass mode="curvature_prop_GGN". Otherwise wrap the per-example losses in '
    'jaxcurv.identity_loss and pass mode="empirical"'
)


def selection(what: str, mask: PyTree, params: PyTree) -> list[str]:
    """The names of the floating-point parameters that `mask`, called `what`, selects."""
    names = list(real_params(params))
    if mask is None:
        return names
    mask = mask(params) if trees.is_function(mask) else mask
    # Flax NNX wraps arrays in variables at one time and not at another, which changes no name.
    chosen = trees.named_leaves(mask)
    if chosen.keys() == trees.named_leaves(params).keys() and set(map(type, chosen.values())) == {
        bool
    }:
        return [name for name in names if chosen[name]]
    try:
        flags = jax.tree.map(lambda m, x: jax.tree.map(lambda _: bool(m), x), mask, params)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} does not fit params. Pass a pytree of Python booleans with the structure of "
            f"params or of a prefix of it, or a function that makes one. ({error})"
        ) from None
    chosen = trees.named_leaves(flags)
    return [name for name in names if chosen[name]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Options:
    """A loss function and how to estimate its curvature; `fisher_estimator` explains each field.

    It is a pytree, so that it crosses `jit` in a `trees.Bundle` with the arrays that it may hold.
    `for_steps` is the optimizer's own, and turns on `sums.weighted` among its other choices. So
    is `any_loss`, by which unrecognised losses stand in where the known ones miss a parameter.
    """

    loss_fn: Callable
    mode: str = "gradients"
    has_aux: bool = False
    axis_name: AxisName = None
    sharing: str = "expand"
    rows: str = "live"
    num_samples: int = 1
    wrt: PyTree = None
    allow_unused: bool = False
    strict: bool = False
    max_factor_size: int = MAX_FACTOR_SIZE
    block_size: int | None = None
    fallback: str = "diagonal"
    experts: bool = True
    for_steps: bool = False
    any_loss: bool = False

    def __post_init__(self) -> None:
        if not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn is a {type(self.loss_fn).__name__}. Pass the function "
                "loss_fn(params, *args) as the first argument."
            )
        self.kind = modes.find_mode(self.mode)
        self.sharing = checks.choice("sharing", self.sharing, ("expand", "reduce"))
        self.rows = checks.choice("rows", self.rows, ("live", "all"))
        self.fallback = checks.choice("fallback", self.fallback, ("diagonal", "kronecker"))
        self.num_samples = checks.positive_integer("num_samples", self.num_samples)
        self.max_factor_size = checks.positive_integer("max_factor_size", self.max_factor_size)
        if self.block_size is not None:
            self.block_size = checks.positive_integer("block_size", self.block_size)

    @classmethod
    def given(cls, caller: str, *args: Any, **options: Any) -> "Options":
        """From the keywords that the user passed to the function `caller`."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in (name for name in options if name not in known):
            raise TypeError(
                f"{caller}() got an unexpected keyword argument {name!r}. Beside its own, it takes "
                f"those of fisher_estimator: {', '.join(known[1:-3])}."
            )
        return cls(*args, **options)

    def __call__(self, params: PyTree, *args: Any) -> Any:
        return self.loss_fn(params, *args)

    def total(self, params: PyTree, args: Sequence) -> tuple[Array, Any]:
        """The loss and its `aux`, checked."""
        return check_total(self.loss_fn(params, *args), self.has_aux)

    @property
    def cap(self) -> Cap:
        """How much of a factor is kept."""
        size = min(self.max_factor_size, self.block_size or self.max_factor_size)
        return Cap(size, blocked=self.block_size is not None)

    def selected(self, params: PyTree) -> list[str]:
        """The names of the floating-point parameters that `wrt` selects."""
        return selection("wrt", self.wrt, params)

    def trace(self, params: PyTree, args: Sequence, names: Sequence[str] = ()) -> Model:
        """The loss on this batch, for the curvature of the parameters `names`."""
        unbound = replicas.unbound_axes(self.axis_name)
        remedy = CONVEX if self.kind.needs == "hessian_root" else _WITH_ANOTHER_MODE
        remedy += "" if self.any_loss else ". jaxcurv.kfac trains such a loss as it is"
        wanted = names if self.any_loss and self.kind.needs in ("sample", "gradient") else ()
        return trace(self.loss_fn, params, args, self.has_aux, unbound, remedy, wanted)

    def plan(self, params: PyTree, args: Sequence, visible: Sequence[str] | None = None) -> Plan:
        """Traces the loss and assigns blocks to the selected parameters among those `visible`."""
        names = [name for name in self.selected(params) if visible is None or name in visible]
        on = functools.partial(self.trace, params, names=names)
        model = on(args)
        plan = Plan(model, names, None, self.experts, self.fallback)
        if not self.allow_unused:
            plan.check_used(plan.outer if self.any_loss else ())
        if spans := find_spans(plan.uses, on, args):
            plan = Plan(model, names, spans, self.experts, self.fallback)
        reasons = plan.fallbacks(self.cap) if self.strict else {}
        if lines := [f"{k}: {reason}" for k, reason in reasons.items() if k not in plan.noisy]:
            raise ValueError(
                f"strict=True, and these parameters fall back:{trees.listing(lines)}"
                "Rewrite those layers, leave them out with wrt, or pass strict=False."
            )
        return plan
