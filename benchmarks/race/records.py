"""JSON files with one entry per task and optimizer, which several processes fill in turn."""

import json
import os
import pathlib
import platform
import re
from typing import Any

import jax

Record = dict[str, dict[str, dict[str, Any]]]


def read(path: pathlib.Path) -> Record:
    return json.loads(path.read_text()) if path.exists() else {}


def update(path: pathlib.Path, task: str, entries: dict[str, dict[str, Any]]) -> None:
    """Replaces these entries of a task and keeps the others."""
    record = read(path)
    record.setdefault(task, {}).update(entries)
    text = json.dumps(record, indent=1, allow_nan=False)
    # Each innermost list or object takes one line.
    text = re.sub(r"[\[{]\n[^\[\]{}]*[\]}]", lambda m: re.sub(r"\n *", " ", m[0]), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.tmp")
    partial.write_text(text + "\n")
    partial.replace(path)


def rounded(value: float) -> float | None:
    """Six significant digits; JSON has no infinity, so a divergence or a miss is `None`."""
    return float(f"{value:.6g}") if value < float("inf") else None


def environment() -> str:
    return (
        f"Python {platform.python_version()}, JAX {jax.__version__}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores"
    )
