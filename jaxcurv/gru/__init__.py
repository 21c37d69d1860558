"""A multi-layer GRU on `lax.scan`, with the cell of PyTorch and cuDNN.

The parameters are a list with one dict per layer. Its keys are `"forward"` and, if the GRU is
bidirectional, `"reverse"`, and each holds the four arrays of one `cell`.
"""

from jaxcurv.gru.layers import apply, backward, cell
from jaxcurv.gru.params import from_torch, init, to_torch

__all__ = ["apply", "backward", "cell", "from_torch", "init", "to_torch"]
