"""The places where the pickles of releases 0.1 to 0.3 look for classes that have moved."""

import importlib
import sys
import types

# Each former module, the present one, and the classes. `Old=New` is one that was renamed.
_MOVED = {
    "estimator": ("_estimation.estimator", "Estimate"),
    "factors": ("_matrices.factors", "Eigenfactors Factors"),
    "layout": ("_matrices.layout", "Block=Place Layout Place"),
    "matrix": ("_matrices.base", "Space"),
    "low_rank": ("_matrices.low_rank", "LowRank"),
    "_analysis.low_rank": ("_matrices.low_rank", "LowRank"),
    "optim.assembly": ("optim.kfac.assembly", "KfacState ScaleByKfacState"),
    "optim.curvature": ("optim.kfac.curvature", "Curvature"),
    "optim.feedback": ("optim.kfac.feedback", "Feedback"),
    "optim.steps": ("optim.kfac.feedback", "Feedback"),
    "regions": ("_matrices.regions", "Region"),
    "tables": ("_matrices.display", "Table"),
}


def register() -> None:
    """Lets `pickle` find them."""
    for old, (new, names) in _MOVED.items():
        source = importlib.import_module(f"jaxcurv.{new}")
        module = sys.modules[f"jaxcurv.{old}"] = types.ModuleType(f"jaxcurv.{old}")
        for name in names.split():
            setattr(module, name.split("=")[0], getattr(source, name.split("=")[-1]))
