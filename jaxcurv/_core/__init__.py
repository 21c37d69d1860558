"""Pytrees, linear algebra, devices and checks: what knows nothing of curvature."""
