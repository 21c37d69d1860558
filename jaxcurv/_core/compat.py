"""All that differs between releases of JAX: how they spell jaxprs, and the compiler's options."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import optax
from jax.extend import core

# Calls that mean nothing to differentiation.
PLAIN_CALLS = ("jit", "closed_call", "call")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_LIBRARIES = tuple(x.__path__[0] + os.sep for x in (jax, optax))
_RENAMED = {core.primitives.remat_p.name: "remat"}
# Flags such as `jax_remat3` turn these into objects, which one primitive holds.
_OBJECTS = {
    "CheckpointName": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat",
}
# JAX 0.10's CPU compiler has two generators of kernels, and two libraries for convolutions. By
# default it takes those that need up to twice the time. Later releases have no such options.
_QUICKER = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    ),
}
COMPILER_OPTIONS = _QUICKER if jax.__version_info__ < (0, 11) else None


def transposes_remat() -> bool:
    """Whether `jax.checkpoint` may stand in a tangent rule. Under `jax_remat3` it may not."""
    return not getattr(jax.config, "jax_remat3", False)


def name_of(eqn: core.JaxprEqn) -> str:
    """What an equation does, by one name in every release and under every flag."""
    if "_prim" in eqn.params:
        kind = type(eqn.params["_prim"]).__name__
        return _OBJECTS.get(kind, kind)
    return _RENAMED.get(eqn.primitive.name, eqn.primitive.name)


def params_of(eqn: core.JaxprEqn) -> dict[str, Any]:
    """An equation's parameters."""
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def body_of(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of a call, of `remat`, or of the function that a custom rule belongs to."""
    params = params_of(eqn)
    if "traced" in params:
        return params["traced"].jaxpr
    return params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"]


def debug_info(eqn: core.JaxprEqn) -> Any:
    """The `func_name` and the `func_filename` of the function which an equation calls."""
    return open_jaxpr(body_of(eqn))[0].debug_info


def library_rule(eqn: core.JaxprEqn) -> str:
    """The name of the function that a call's custom rule is for, if that is JAX's or optax's."""
    if name_of(eqn) != "custom_jvp_call":
        return ""
    info = debug_info(eqn)
    return info.func_name if (info.func_filename or "").startswith(_LIBRARIES) else ""


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence]:
    """Splits a jaxpr from its constants. JAX 0.10 has two types for this, and 0.12 one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """The numbers of a scan's constants and carried values."""
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]


def bind(eqn: core.JaxprEqn, args: Sequence) -> list:
    """Applies an equation's primitive to new arguments."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def primitives_within(eqn: core.JaxprEqn) -> Iterator[str]:
    """The names of an equation's primitive and of all those in its bodies."""
    yield name_of(eqn)
    params = params_of(eqn)
    for jaxpr in core.jaxprs_in_params({"body": body_of(eqn)} if "traced" in params else params):
        for inner in jaxpr.eqns:
            yield from primitives_within(inner)
