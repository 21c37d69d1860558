"""Curvature for any JAX loss function, as pure functions that jit."""
