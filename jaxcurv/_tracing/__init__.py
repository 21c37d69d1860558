"""Trace: a loss function as one graph, with its marks and its axis of examples."""
