"""The modules of release 0.1 that have moved, so that its imports and its pickles still resolve."""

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
    "layout": ("_matrices.layout", "Block=Place Layout"),
    "matrix": ("_matrices.base", "Matrix Space"),
    "operators": ("_operators.operators", "Operator _Curvature=_Batch _Sum fisher ggn hessian"),
    "precise_bn": ("batch_norm.precise", "update_bn_stats"),
    "products": ("_operators.products", "Lop Rop gradients"),
    "regions": ("_matrices.regions", "Region"),
    "tables": ("_matrices.display", "Table"),
}


def register(package: types.ModuleType) -> None:
    """Makes each of them importable from `package`."""
    for old, (new, names) in _MOVED.items():
        source = importlib.import_module(f"{package.__name__}.{new}")
        module = types.ModuleType(f"{package.__name__}.{old}", source.__doc__)
        for name in names.split():
            setattr(module, name.split("=")[0], getattr(source, name.split("=")[-1]))
        sys.modules[module.__name__] = module
        # `describe` and `ekfac` are functions there, as they were in that release.
        vars(package).setdefault(old, module)
