"""Tunes a peer, one setting at a time."""

import functools
import math
from collections.abc import Callable, Sequence


def tune(cost: Callable[..., float], **grids: Sequence) -> dict:
    """The best settings after one sweep of each grid, from the middle of all of them."""

    @functools.cache
    def cached(*values: object) -> float:
        found = cost(**dict(zip(grids, values, strict=True)))
        return math.inf if math.isnan(found) else found

    best = {name: grid[len(grid) // 2] for name, grid in grids.items()}
    for name, grid in grids.items():
        best[name] = min(grid, key=lambda x: cached(*(best | {name: x}).values()))
    return best


def describe(settings: dict) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items()) or "defaults"
