"""The loss as a list of terms, each `Σ w·ℓ(z)`: marked, recognised, or other."""

from jaxcurv._tracing.terms.reading import read_terms
from jaxcurv._tracing.terms.term import Mark, Site, Term

__all__ = ["Mark", "Site", "Term", "read_terms"]
