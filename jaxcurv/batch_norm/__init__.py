"""Batch normalisation for any rank and channel axis, with PyTorch's conventions."""

from jaxcurv.batch_norm.layer import Stats, apply, init

__all__ = ["Stats", "apply", "init"]
