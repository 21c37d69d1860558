"""Public names for what pickles hold, and the modules of earlier releases that have moved."""

import importlib
import sys
import types

# Each module's present place, and the names that it offered or that its pickles hold.
_MOVED = {
    "dataset": ("_estimation.dataset", "Dataset"),
    "describe": ("_estimation.describe", "describe"),
    "ekfac": ("_estimation.ekfac", "ekfac"),
    "estimator": ("_estimation.estimator", "Estimate fisher_estimator"),
    "factors": ("_matrices.factors", "Eigenfactors Factors"),
    "layout": ("_matrices.layout", "Block=Place Layout Place"),
    "matrix": ("_matrices.base", "Matrix Space"),
    "low_rank": ("_matrices.low_rank", "LowRank"),
    "_analysis.low_rank": ("_matrices.low_rank", "LowRank"),
    "optim.assembly": ("optim.kfac.assembly", "KfacState ScaleByKfacState"),
    "optim.curvature": ("optim.kfac.curvature", "Curvature"),
    "optim.feedback": ("optim.kfac.feedback", "Feedback"),
    "optim.steps": ("optim.kfac.feedback", "Feedback"),
    "noises": ("_analysis.noises", "Parts"),
    "operators": ("_operators.operators", "Operator _Curvature=_Batch _Sum fisher ggn hessian"),
    "precise_bn": ("batch_norm.precise", "update_bn_stats"),
    "products": ("_operators.products", "Lop Rop gradients"),
    "regions": ("_matrices.regions", "Region"),
    "tables": ("_matrices.display", "Table"),
}


def register(package: types.ModuleType) -> None:
    """Makes each of them importable from `package`, and gives each class a public `__module__`."""
    for old, (new, names) in _MOVED.items():
        source = importlib.import_module(f"{package.__name__}.{new}")
        module = types.ModuleType(f"{package.__name__}.{old}", source.__doc__)
        for name in names.split():
            value = getattr(source, name.split("=")[-1])
            setattr(module, name.split("=")[0], value)
            if isinstance(value, type) and "=" not in name and "_" not in (old[0], name[0]):
                value.__module__ = module.__name__
        sys.modules[module.__name__] = module
        parent, _, last = module.__name__.rpartition(".")
        # `describe` and `ekfac` are functions there, as they were in release 0.1.
        vars(sys.modules[parent]).setdefault(last, module)
    for home in package, package.spectrum:
        for value in (getattr(home, name) for name in home.__all__):
            if isinstance(value, type):
                value.__module__ = home.__name__
