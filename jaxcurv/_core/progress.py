"""An optional progress bar."""

from collections.abc import Iterable
from typing import TypeVar

from jaxcurv._core import checks

T = TypeVar("T")

# The seconds after which work counts as slow.
PATIENCE = 3.0


def with_progress(
    iterable: Iterable[T], enabled: bool, total: int | None = None, description: str = ""
) -> Iterable[T]:
    """Returns `iterable`, drawing a tqdm bar of `total` steps as it is consumed if `enabled`.

    >>> list(with_progress(range(3), enabled=False))
    [0, 1, 2]
    """
    if not enabled:
        return iterable
    tqdm = checks.optional("tqdm.auto", "progress", "progress=True", ", or pass progress=False")
    return tqdm.tqdm(iterable, total=total, desc=description)


def with_progress_if_slow(
    iterable: Iterable[T], total: int | None, description: str
) -> Iterable[T]:
    """Returns `iterable`, with a bar once it has taken seconds, given a terminal and tqdm."""
    try:
        from tqdm import tqdm  # type: ignore[import-untyped]
    except ImportError:
        return iterable
    return tqdm(iterable, description, total, leave=False, delay=PATIENCE, disable=None)
