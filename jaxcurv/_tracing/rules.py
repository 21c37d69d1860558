"""Looks into custom derivative rules, which need not be the derivatives of their functions."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxcurv._core import compat
from jaxcurv._tracing.graph import Node, Op, Program, build

_PACKAGE = str(pathlib.Path(__file__).parents[1] / "_")[:-1]


def is_own(op: Op) -> bool:
    """Whether the rule is one of jaxcurv's, which its tests hold to their functions."""
    return (compat.debug_info(op.eqn).func_filename or "").startswith(_PACKAGE)


def _pull_back(
    call: Callable, op: Op, wrt: Sequence[int], cotangents: list, args: list
) -> list[Array]:
    """The cotangents that `call(operands)` gives the operands numbered `wrt`."""

    def f(varied: list) -> list:
        new = dict(zip(wrt, varied, strict=True))
        results = call([new.get(i, x) for i, x in enumerate(args)])
        return [y for y, node in zip(results, op.outputs, strict=True) if node.inexact]

    return jax.vjp(f, [args[i] for i in wrt])[1](cotangents)[0]


def pullback(op: Op, wrt: Sequence[int], axis_env: Any) -> Program | None:
    """The rule as a program: its first inputs are the cotangents of the floating-point results, and
    its outputs those of the operands numbered `wrt`. `None` if it cannot be traced alone."""
    f = functools.partial(_pull_back, functools.partial(compat.bind, op.eqn), op, wrt)
    types = [x.aval for x in op.outputs if x.inexact], [x.aval for x in op.inputs]
    try:
        return build(jax.make_jaxpr(f, axis_env=axis_env)(*types))
    except Exception:  # The rule is the user's code. Its error comes again if the rule is needed.
        return None


def _sample(node: Node, rng: np.random.Generator, positive: bool) -> Any:
    """A constant's own value, or else a random one."""
    shape, dtype = node.shape, node.aval.dtype
    if node.mutable:
        return np.ones(shape, dtype)
    if node.constant is not None and not isinstance(node.constant, jax.core.Tracer):
        return node.constant
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.zeros(shape, dtype)
    if not node.inexact:
        return rng.integers(2, size=shape).astype(dtype)
    # Most entries are small, so that sums do not saturate, and some pass a rule's thresholds.
    x = np.asarray(rng.standard_normal(shape, np.float32) ** 3 / 2)
    return (np.abs(x) + 0.1 if positive else x).astype(dtype)


def departures(op: Op, wrt: Sequence[int]) -> list[int] | None:
    """Those of the operands `wrt` to which the rule gives another cotangent than autodiff of its
    function does, on random inputs. `None` if the two cannot be run apart from the model."""
    jaxpr, constants = compat.open_jaxpr(compat.body_of(op.eqn))
    body = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, constants))
    calls = functools.partial(compat.bind, op.eqn), lambda args: body(*args)
    floats = [x for x in op.inputs + op.outputs if x.inexact]
    tolerance = max(float(jnp.finfo(x.aval.dtype).eps) for x in floats) ** 0.5

    @jax.jit
    def errors(cotangents: list, args: list) -> Array:
        args = [
            jax.new_ref(x) if node.mutable else x for node, x in zip(op.inputs, args, strict=True)
        ]
        by_rule, by_body = (_pull_back(call, op, wrt, cotangents, args) for call in calls)
        pairs = zip(by_rule, by_body, strict=True)
        return jnp.stack([abs(x - y).max() - tolerance * abs(y).max() for x, y in pairs])

    rng = np.random.default_rng(0)
    # A function may be defined for positive numbers only.
    for positive in False, True:
        try:
            with jax.core.eval_context(), jax.default_matmul_precision("highest"):
                cotangents = [_sample(x, rng, False) for x in op.outputs if x.inexact]
                excess = np.asarray(
                    errors(cotangents, [_sample(x, rng, positive) for x in op.inputs])
                )
        except Exception:  # It needs a mapped axis or another platform.
            return None
        if np.isfinite(excess).all():
            return [index for index, x in zip(wrt, excess, strict=True) if x > 0]
    return None
