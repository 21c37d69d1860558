"""Reads Fashion-MNIST from a folder of idx files, gzipped or plain."""

import argparse
import gzip
import math
import pathlib
import zlib
from typing import Literal

import numpy as np

DEFAULT_FOLDER = pathlib.Path("/usr/share/datasets/fashion-mnist")
_HOW_TO_GET = (
    "Install Debian's package (apt-get install dataset-fashion-mnist), or download the four idx "
    "files from https://github.com/zalandoresearch/fashion-mnist and pass their folder as --data."
)


class DataError(Exception):
    """A file of the data set is missing or damaged; the message gives the remedy."""


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--data`, the folder to pass to `load`."""
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        default=DEFAULT_FOLDER,
        metavar="FOLDER",
        help="the folder of Fashion-MNIST's idx files (default: %(default)s)",
    )


def load(
    split: Literal["train", "test"], folder: pathlib.Path | str = DEFAULT_FOLDER
) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 images in [0, 1], shaped `(n, 28, 28)`, and int32 labels, shaped `(n,)`."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images = _read_idx(pathlib.Path(folder) / f"{prefix}-images-idx3-ubyte", ndim=3)
    labels = _read_idx(pathlib.Path(folder) / f"{prefix}-labels-idx1-ubyte", ndim=1)
    if len(images) != len(labels):
        raise DataError(
            f"{folder} has {len(images)} {split} images but {len(labels)} labels. {_HOW_TO_GET}"
        )
    return images.astype(np.float32) / 255, labels.astype(np.int32)


def _read_idx(stem: pathlib.Path, ndim: int) -> np.ndarray:
    path = next((p for p in (stem, stem.with_suffix(".gz")) if p.is_file()), None)
    if path is None:
        raise DataError(f"Found neither {stem} nor {stem.name}.gz. {_HOW_TO_GET}")
    raw = path.read_bytes()
    # Browsers unpack a download and keep its name, so the content decides.
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.decompress(raw)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DataError(f"{path} is truncated or damaged: {error}. {_HOW_TO_GET}") from error
    header = 4 + 4 * ndim
    if len(raw) < header or raw[:4] != bytes([0, 0, 8, ndim]):
        raise DataError(f"{path} is truncated or not an idx{ndim}-ubyte file. {_HOW_TO_GET}")
    shape = np.frombuffer(raw, ">u4", count=ndim, offset=4).tolist()
    if len(raw) - header != math.prod(shape):
        raise DataError(
            f"{path} is truncated or damaged: its header promises {math.prod(shape)} bytes "
            f"and {len(raw) - header} follow. {_HOW_TO_GET}"
        )
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)
