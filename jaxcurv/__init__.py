"""Curvature for any JAX loss function, as pure functions that jit."""

from jaxcurv import batch_norm, gru, losses, plot, spectrum
from jaxcurv.dataset import Dataset
from jaxcurv.describe import describe
from jaxcurv.ekfac import ekfac
from jaxcurv.estimator import fisher_estimator
from jaxcurv.factors import Eigenfactors, Factors
from jaxcurv.losses import identity_loss
from jaxcurv.operators import Operator, fisher, ggn, hessian
from jaxcurv.optim.accumulate import accumulate_gradients
from jaxcurv.optim.kfac import kfac, scale_by_kfac
from jaxcurv.precise_bn import update_bn_stats
from jaxcurv.products import Lop, Rop, gradients

__all__ = [
    "Dataset",
    "Eigenfactors",
    "Factors",
    "Lop",
    "Operator",
    "Rop",
    "accumulate_gradients",
    "batch_norm",
    "describe",
    "ekfac",
    "fisher",
    "fisher_estimator",
    "ggn",
    "gradients",
    "gru",
    "hessian",
    "identity_loss",
    "kfac",
    "losses",
    "plot",
    "scale_by_kfac",
    "spectrum",
    "update_bn_stats",
]
