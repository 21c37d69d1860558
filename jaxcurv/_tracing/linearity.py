"""Finds `custom_vjp` rules, and those among them that are not linear in the cotangent."""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxcurv._core import compat
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import axes
from jaxcurv._tracing.graph import Node, Op, build, downstream, walk

# What is linear in all its floating-point operands together, or only looks for zeros and NaN.
_LINEAR = """
add_any broadcast_in_dim complex concatenate conj convert_element_type copy cumsum device_put
dynamic_slice dynamic_update_slice eq fft gather imag is_finite ne neg optimization_barrier pad real
reduce_precision reduce_sum reduce_window_sum reshape rev scatter scatter-add scatter-sub
select_and_gather_add select_and_scatter_add select_n slice split squeeze stack stop_gradient tile
transpose triangular_solve tridiagonal_solve unstack
"""
# The primitives of arithmetic. All others are control flow, communication, solvers and kernels.
_ARITHMETIC = {
    x.name.replace("_", y) for x in vars(lax).values() if isinstance(x, Primitive) for y in "_-"
} | {x.name for x in vars(lax.linalg).values() if isinstance(x, Primitive)}
_TRUSTED = """
all_gather all_to_all cond custom_linear_solve pmax pmin ppermute psum pvary ragged_all_to_all scan
sharding_constraint while
"""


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
    if op.name in ("mul", *axes.PRODUCTS):
        return sum(varies) > 1
    if op.name == "convert_element_type":
        return not op.outputs[0].inexact
    unknown = op.name in _ARITHMETIC and op.name not in (_LINEAR + _TRUSTED).split()
    return varies[1] if op.name == "div" else unknown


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
