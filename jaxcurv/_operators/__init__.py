"""Matrices that are known by their products, and never formed."""
