"""Finds `custom_vjp` rules, and those among them that are not linear in the cotangent."""

from collections.abc import Callable

import jax
import numpy as np

from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import compat
from jaxcurv._tracing.graph import Node, Op, build, downstream, walk
from jaxcurv._tracing.model import Model

_CURVED = {
    *("abs", "ceil", "clamp", "floor", "max", "min", "round", "sign", "ge", "gt", "le", "lt"),
    *("exp", "log", "log1p", "logistic", "tanh", "atan", "asinh", "sin", "cos", "erf"),
    *("integer_pow", "pow", "rsqrt", "sqrt", "square", "reduce_max", "reduce_min", "sort", "top_k"),
}


def has_custom_vjp(ops: list) -> bool:
    """Whether any of `ops` is or holds a `custom_vjp` call."""
    return any("custom_vjp_call" in compat.primitives_within(op.eqn) for op in ops)


def calls_custom_vjp(f: Callable, x: PyTree) -> bool:
    """Whether `f(x)` makes a `custom_vjp` call."""
    # Catching the error of `jax.jvp` would not do: under `jit` it comes only at lowering.
    return has_custom_vjp(build(jax.make_jaxpr(f)(x)).ops)


def _is_zero(node: Node) -> bool:
    """Whether `node` is a constant that is known to be zero."""
    unknown = node.constant is None or isinstance(node.constant, jax.core.Tracer) or node.mutable
    if unknown or not node.inexact:
        return False
    return not np.any(np.asarray(node.constant))


def _bends(op: Op, varying: set[Node], vanishing: set[Node]) -> bool:
    """Whether `op` is plainly not linear in those of its operands that are `varying`."""
    varies = [node in varying and node.inexact for node in op.inputs]
    if not any(varies):
        return False
    if op.name in ("add", "sub"):
        return not vanishing.issuperset(op.inputs)
    if op.name in ("mul", "dot_general", "conv_general_dilated"):
        return all(varies)
    return varies[1] if op.name == "div" else op.name in _CURVED


def check_linear(pullback: Callable, cotangent: PyTree) -> None:
    """Raises if `pullback`, which takes values like `cotangent`, is plainly not linear.

    Solvers and kernels are taken on trust: an adjoint equation is linear, though the steps that
    solve it depend on the cotangent.
    """
    program = build(jax.make_jaxpr(pullback)(cotangent))
    ops = list(walk(program.ops))
    varying = downstream(ops, program.inputs)
    zeros = [node for op in ops for node in op.inputs if _is_zero(node)]
    vanishing = downstream(ops, [*program.inputs, *zeros])
    for op in ops:
        trusted = any(outer.name == "custom_vjp_call" for outer in op.ancestors)
        if not trusted and _bends(op, varying, vanishing):
            raise ValueError(
                "A jax.custom_vjp in this function has a backward rule that is not linear in its "
                f"cotangent, which it passes through `{op.name}`. So the function has no Jacobian. "
                "Use the function without that rule here; if it clips gradients, clip them in the "
                "optimizer instead."
            )


def check_linear_rules(model: Model) -> None:
    """Raises if a backward rule between the parameters and the marks is not linear."""

    def check(params: dict) -> None:
        outputs, pullback = jax.vjp(lambda params: model.outputs(params)[0], params)
        check_linear(pullback, outputs)

    live = model.live
    if has_custom_vjp([op for op in model.program.ops if op in live]):
        jax.eval_shape(check, model.param_values)
