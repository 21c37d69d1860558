"""Curvature for any JAX loss function, as pure functions that jit."""

from jaxcurv import losses
from jaxcurv.describe import describe
from jaxcurv.estimator import fisher_estimator
from jaxcurv.factors import Eigenfactors, Factors
from jaxcurv.losses import identity_loss
from jaxcurv.products import Lop, Rop, gradients
