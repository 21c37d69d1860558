"""Curvature for any JAX loss function, as pure functions that jit."""

from jaxcurv import batch_norm, gru, losses
from jaxcurv.describe import describe
from jaxcurv.estimator import fisher_estimator
from jaxcurv.factors import Eigenfactors, Factors
from jaxcurv.losses import identity_loss
from jaxcurv.optim.accumulate import accumulate_gradients
from jaxcurv.precise_bn import update_bn_stats
from jaxcurv.products import Lop, Rop, gradients

__all__ = [
    "Eigenfactors",
    "Factors",
    "Lop",
    "Rop",
    "accumulate_gradients",
    "batch_norm",
    "describe",
    "fisher_estimator",
    "gradients",
    "gru",
    "identity_loss",
    "losses",
    "update_bn_stats",
]
