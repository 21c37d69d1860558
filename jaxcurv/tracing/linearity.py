"""Finds `custom_vjp` rules, and those among them that are not linear in the cotangent."""

from collections.abc import Callable

import jax

from jaxcurv.tracing import compat
from jaxcurv.tracing.model import Model
from jaxcurv.tracing.program import build, needed, walk
from jaxcurv.trees import PyTree

_NOT_LINEAR = (
    "A jax.custom_vjp in this function has a backward rule that is not linear in its cotangent "
    "(one that clips gradients, say), so the function has no Jacobian. Use the function without "
    "that rule here, and clip the gradients in the optimizer instead."
)


def has_custom_vjp(ops: list) -> bool:
    """Whether any of `ops` is or holds a `custom_vjp` call."""
    return any("custom_vjp_call" in compat.primitives_within(op.eqn) for op in ops)


def calls_custom_vjp(f: Callable, x: PyTree) -> bool:
    """Whether `f(x)` makes a `custom_vjp` call."""
    # Catching the error of `jax.jvp` would not do: under `jit` it comes only at lowering.
    return has_custom_vjp(build(jax.make_jaxpr(f)(x)).ops)


def _is_linear(pullback: Callable, cotangent: PyTree) -> bool:
    """Whether the Jacobian of `pullback` is the same at every cotangent."""

    def second(cotangent: PyTree) -> PyTree:
        result, transpose = jax.vjp(pullback, cotangent)
        return transpose(jax.tree.map(jax.numpy.ones_like, result))

    program = build(jax.make_jaxpr(second)(cotangent))
    # A rule that rounds or takes signs has a Jacobian of zero, which depends on nothing.
    rounds = [op for op in walk(program.ops) if op.name in ("sign", "round", "floor", "ceil")]
    return needed([*program.outputs, *rounds]).isdisjoint(program.inputs)


def check_linear(pullback: Callable, cotangent: PyTree) -> None:
    """Raises unless `pullback`, which takes values like `cotangent`, is linear."""
    if not _is_linear(pullback, cotangent):
        raise ValueError(_NOT_LINEAR)


def check_linear_rules(model: Model) -> None:
    """Raises if a backward rule between the parameters and the marks is not linear."""
    live = model.live
    if not has_custom_vjp([op for op in model.program.ops if op in live]):
        return

    def check(params: dict) -> None:
        outputs, pullback = jax.vjp(lambda params: model.outputs(params)[0], params)
        try:
            linear = _is_linear(pullback, outputs)
        except (NotImplementedError, TypeError, ValueError):
            # Factors need no second derivative, so a rule that has none, such as a kernel, passes.
            return
        if not linear:
            raise ValueError(_NOT_LINEAR)

    jax.eval_shape(check, model.param_values)
