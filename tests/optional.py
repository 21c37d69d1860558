"""Flax NNX uses private parts of JAX, so it may fail to import on a JAX that is newer than it."""

import functools
import importlib

import jax
import pytest

OLDEST_JAX = 0, 10


@functools.cache
def has_nnx():
    """On the oldest JAX a failure is an error, so that NNX never goes untested."""
    try:
        importlib.import_module("flax.nnx")
    except ImportError:
        if jax.__version_info__[:2] <= OLDEST_JAX:
            raise
        return False
    return True


def import_nnx():
    """The module, or else the test is skipped."""
    if not has_nnx():
        pytest.skip(f"flax.nnx cannot be imported on JAX {jax.__version__}.")
    return importlib.import_module("flax.nnx")
