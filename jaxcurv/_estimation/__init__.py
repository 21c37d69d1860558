"""Estimate: backward passes through the tapped model, and the sums that they give."""
