"""Meshes with explicit axes, under which JAX wants to be told how each result is sharded."""

from collections.abc import Callable


def replicated(f: Callable) -> Callable:
    return f
