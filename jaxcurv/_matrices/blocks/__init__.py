"""The kinds of block, one to a file. Users store a block as a plain dictionary of its arrays."""

from jaxcurv._matrices.blocks.base import Block, Stored
from jaxcurv._matrices.blocks.diagonal import Diagonal
from jaxcurv._matrices.blocks.eigen import Eigen
from jaxcurv._matrices.blocks.kronecker import Kronecker

__all__ = ["Block", "Diagonal", "Eigen", "Kronecker", "Stored", "load"]


def load(stored: Stored) -> Block:
    """The block that `stored` holds."""
    return next(kind for kind in (Diagonal, Eigen, Kronecker) if kind.KEY in stored).load(stored)
