"""An optional progress bar."""

from collections.abc import Iterable
from typing import TypeVar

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
    try:
        from tqdm.auto import tqdm  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError(
            "progress=True needs tqdm, which is not installed. Run "
            "`pip install 'jaxcurv[progress]'`, or pass progress=False."
        ) from error
    return tqdm(iterable, total=total, desc=description)


def with_progress_if_slow(
    iterable: Iterable[T], total: int | None, description: str
) -> Iterable[T]:
    """Returns `iterable`, with a bar once it has taken seconds, given a terminal and tqdm."""
    try:
        from tqdm import tqdm  # type: ignore[import-untyped]
    except ImportError:
        return iterable
    return tqdm(iterable, description, total, leave=False, delay=PATIENCE, disable=None)
