"""Checks of the optimizers' numbers, made when an optimizer is built."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_RANGES: dict[str, Callable[[float], bool]] = {
    "a finite number, zero or more": lambda x: 0 <= x < math.inf,
    "a number, zero or more": lambda x: x >= 0,
    "a number from 0 up to but not including 1": lambda x: 0 <= x < 1,
    "an integer of at least 1": lambda x: 1 <= x < 2**31 and x == int(x),
}
NON_NEGATIVE, LIMIT, FRACTION, PERIOD = _RANGES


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


def at_step(value: Any, count: Array) -> Any:
    """A number, or a schedule's value after `count` steps."""
    return value(count) if callable(value) else value
