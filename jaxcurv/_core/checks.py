"""Checks of the options and arrays that users give, made when they give them."""

import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core.sharding import closed_over

_RANGES: dict[str, Callable[[float], bool]] = {
    "a finite number, zero or more": lambda x: 0 <= x < math.inf,
    "a positive, finite number": lambda x: 0 < x < math.inf,
    "a number, zero or more": lambda x: x >= 0,
    "a number from 0 up to but not including 1": lambda x: 0 <= x < 1,
    "an integer of at least 1": lambda x: 1 <= x < 2**31 and x == int(x),
}
NON_NEGATIVE, POSITIVE, LIMIT, FRACTION, PERIOD = _RANGES
# The steps at which a schedule is read, and the least that it must reach there.
_COUNTS, _LEAST_PEAK = np.geomspace(1, 1e9, 400).astype(np.int32) - 1, 0.05


def check(
    name: str, value: Any, wanted: str, optional: bool = True, schedule: bool = False
) -> None:
    """Raises unless `value` is in the range `wanted`. A schedule's first value stands for it."""
    if value is None and optional:
        return
    number = value(jnp.zeros((), jnp.int32)) if schedule and callable(value) else value
    # `optax.inject_hyperparams` builds the optimizer again in each step, from traced numbers.
    if isinstance(number, jax.core.Tracer) and not number.shape:
        return
    real = isinstance(number, int | float | np.number | np.ndarray | jax.Array)
    if (
        not real
        or isinstance(number, bool)
        or np.shape(number)
        or not _RANGES[wanted](float(number))
    ):
        found = (
            f"{name}={value!r}"
            if number is value
            else f"{name}, a schedule that starts at {number},"
        )
        raise ValueError(f"{found} is out of range. Pass {wanted}.")


def multiplier(schedule: Any) -> None:
    """Raises unless `schedule` can multiply steps. One that stays tiny was meant for a rate."""
    check("schedule", schedule, NON_NEGATIVE, schedule=True)
    if not callable(schedule) or isinstance(schedule(jnp.zeros((), jnp.int32)), jax.core.Tracer):
        return
    peak = jax.jit(lambda counts: jax.vmap(schedule)(counts).max())(_COUNTS)
    if not isinstance(peak, jax.core.Tracer) and 0 < peak < _LEAST_PEAK:
        raise ValueError(
            f"schedule peaks at {peak:.2g}, as a learning rate would. It multiplies steps whose "
            "length is already chosen, so it should peak at 1. Divide it by its peak."
        )


def positive_integer(name: str, value: Any) -> int:
    """`value` as an `int`, or an error about the option `name`."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} fixes shapes, so it cannot be traced. With optax.inject_hyperparams, list it "
            "in static_args."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name}={value!r} is out of range. Pass an integer of at least 1.")
    return operator.index(value)


def shape(name: str, x: Any, expected: tuple[int | None, ...], remedy: str) -> None:
    """Raises unless `x`, called `name`, has the shape `expected`, in which `None` is any size."""
    try:
        chex.assert_shape(jax.ShapeDtypeStruct(np.shape(x), bool), expected)
    except AssertionError:
        wanted = str(expected).replace("None", "any")
        raise ValueError(f"{name} has shape {np.shape(x)}, not {wanted}. {remedy}") from None


def choice(name: str, value: Any, known: tuple[str, str]) -> str:
    """`value` in lower case, or an error about the option `name`."""
    if not isinstance(value, str) or value.lower() not in known:
        raise ValueError(f'{name}={value!r} is not known. Use "{known[0]}" or "{known[1]}".')
    return value.lower()


def optional(module: str, extra: str, user: str, other_remedy: str = "") -> Any:
    """Imports a `module` that `user` needs, and that the `extra` of jaxcurv installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} needs {module.partition('.')[0]}, which is not installed. Run "
            f"`pip install 'jaxcurv[{extra}]'`{other_remedy}."
        ) from error


def at_step(value: Any, count: Array) -> Any:
    """A number, or a schedule's value after `count` steps."""
    return value(count) if callable(value) else closed_over(value)
