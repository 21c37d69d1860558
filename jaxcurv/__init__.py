"""Curvature for any JAX loss function, as pure functions that jit."""

from jaxcurv import _released, batch_norm, gru, losses, plot, spectrum
from jaxcurv._analysis.curves import Fit, curve_fit
from jaxcurv._analysis.influence import TopExamples, influence, self_influence
from jaxcurv._analysis.laplace import laplace
from jaxcurv._analysis.posterior import Posterior
from jaxcurv._analysis.predictions import Prediction
from jaxcurv._estimation.dataset import Dataset
from jaxcurv._estimation.describe import describe
from jaxcurv._estimation.ekfac import ekfac
from jaxcurv._estimation.estimator import Estimate, fisher_estimator
from jaxcurv._matrices.display import Table
from jaxcurv._matrices.factors import Eigenfactors, Factors
from jaxcurv._operators.jacobian import Jacobian, jacobian
from jaxcurv._operators.operators import Operator, fisher, ggn, hessian
from jaxcurv._operators.products import Lop, Rop, gradients
from jaxcurv.batch_norm.precise import update_bn_stats
from jaxcurv.losses import identity_loss
from jaxcurv.optim.accumulate import accumulate_gradients
from jaxcurv.optim.kfac import KfacState, ScaleByKfacState, kfac, scale_by_kfac
from jaxcurv.optim.minimize import Minimum, minimize
from jaxcurv.optim.natural_gradient import NaturalGradientState, natural_gradient

__all__ = [
    "Dataset",
    "Eigenfactors",
    "Estimate",
    "Factors",
    "Fit",
    "Jacobian",
    "KfacState",
    "Lop",
    "Minimum",
    "NaturalGradientState",
    "Operator",
    "Posterior",
    "Prediction",
    "Rop",
    "ScaleByKfacState",
    "Table",
    "TopExamples",
    "accumulate_gradients",
    "batch_norm",
    "curve_fit",
    "describe",
    "ekfac",
    "fisher",
    "fisher_estimator",
    "ggn",
    "gradients",
    "gru",
    "hessian",
    "identity_loss",
    "influence",
    "jacobian",
    "kfac",
    "laplace",
    "losses",
    "minimize",
    "natural_gradient",
    "plot",
    "scale_by_kfac",
    "self_influence",
    "spectrum",
    "update_bn_stats",
]

_released.register()
