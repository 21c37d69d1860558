"""Everything that depends on how a release of JAX spells its jaxprs."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

# Calls that mean nothing to differentiation, by the parameter that holds their body.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "call": "call_jaxpr"}
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
REMAT = core.primitives.remat_p.name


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
    yield eqn.primitive.name
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from primitives_within(inner)
